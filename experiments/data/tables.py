"""What the readers of tabular data share."""

from pathlib import Path

import numpy as np

from ..base.errors import DamagedDataError


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except UnicodeDecodeError as error:
        raise DamagedDataError(path, f"it is not UTF-8 text ({error})") from None
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def standardised(features: np.ndarray, by: np.ndarray) -> np.ndarray:
    """Scaled by the mean and deviation of `by`. Columns that are constant there become 0."""
    constant = by.min(0) == by.max(0)
    return (features - by.mean(0)) / np.where(constant, np.inf, by.std(0, ddof=1))
