"""Reading UTF-8 text, with any line ends and with or without a byte-order mark."""

from pathlib import Path

from ..base.errors import DamagedDataError


def read_text(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise DamagedDataError(path, f"it is not UTF-8 text ({error})") from None


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, stripped, each with its number."""
    lines = read_text(path).split("\n")
    return [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
