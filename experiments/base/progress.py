"""A run's progress bar."""

from collections.abc import Iterable
from typing import Any

from tqdm import tqdm

hidden = False  # The runs of a parallel sweep would draw over each other.


def bar(items: Iterable[Any], label: str) -> tqdm:
    """On terminals only. Its `set_postfix` shows the latest scores."""
    return tqdm(items, label, leave=False, disable=hidden or None)
