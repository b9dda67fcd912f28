"""Putting features on one scale."""

import numpy as np


def standardised(features: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Scaled by the mean and deviation of `by`. Columns that are constant there become 0."""
    constant = by.min(0) == by.max(0)
    return (features - by.mean(0)) / np.where(constant, np.inf, by.std(0, ddof=1))
