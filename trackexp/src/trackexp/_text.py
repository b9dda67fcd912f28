"""Values and tables as text for a terminal."""

import json
import unicodedata
from collections.abc import Sequence
from typing import Any

Column = list[str]  # The heading, then a cell for each row.
GAP = 2


def printable(text: str, allowed: str = "") -> str:
    """Users' text cannot move the cursor or recolour a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in allowed else ascii(c)[1:-1] for c in text)


def exact(value: Any) -> str:
    """A value with all its digits."""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)


def rounded(values: Sequence[float | None]) -> list[str]:
    """Numbers with four digits, or as many more as it takes to tell them apart."""
    floats = {value for value in values if isinstance(value, float) and value == value}
    digits = next(n for n in range(4, 18) if len({f"{x:.{n}g}" for x in floats}) == len(floats))

    def spell(value: float | None) -> str:
        if not isinstance(value, float):
            return "" if value is None else str(value)
        text = f"{value:.{digits}g}"
        return f"{value:.0f}" if "e+" in text and abs(value) < 1e9 else text

    return [spell(value) for value in values]


def _cells(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def width(column: Column) -> int:
    return max(_cells(printable(cell)) for cell in column)


def shortened(text: str, limit: int) -> str:
    """Without its middle if it is too long, since paths and dotted names differ at their ends."""
    text = printable(text)
    short, half = text, min(limit - 3, len(text)) // 2
    while _cells(short) > limit and half >= 0:
        short, half = f"{text[:half]}...{text[len(text) - half :]}", half - 1
    return short


def table(columns: Sequence[Column]) -> str:
    padded = []
    for column in columns:
        size = width(column)
        padded.append([cell + " " * (size - _cells(cell)) for cell in map(printable, column)])
    return "\n".join((" " * GAP).join(row).rstrip() for row in zip(*padded, strict=True))
