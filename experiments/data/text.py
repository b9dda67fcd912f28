"""Text for fine-tuning: a user's file, or Python's own reference topics."""

import random
import re
from pathlib import Path
from pydoc_data import topics

from ..base.errors import MissingDataError
from .decoding import read_text


def source(text: str | None) -> Path:
    path = Path(topics.__file__ if text is None else str(text))
    if not path.is_file():
        raise MissingDataError(f"text={text} is not a file")
    return path


def read(text: str | None) -> list[str]:
    """The distinct paragraphs, in order. A repeat could otherwise be both trained and tested on."""
    whole = "\n\n".join(topics.topics.values()) if text is None else read_text(source(text))
    paragraphs = re.split(r"\n\s*\n", whole)
    if len(paragraphs) < 20:  # A file with a paragraph to a line.
        paragraphs = whole.split("\n")
    distinct: dict[str, str] = {}
    for paragraph in filter(str.strip, paragraphs):
        distinct.setdefault(" ".join(paragraph.split()), paragraph.strip("\n"))
    return list(distinct.values())


def split(paragraphs: list[str], held_out_share: float) -> list[str]:
    """Training, calibration and test text, drawn in short stretches and the same for every seed."""
    length = max(1, min(8, len(paragraphs) // 100))
    stretches = ["\n\n".join(paragraphs[i : i + length]) for i in range(0, len(paragraphs), length)]
    random.Random(0).shuffle(stretches)
    held = max(1, round(held_out_share * len(stretches)))
    return [
        "\n\n".join(part)
        for part in (stretches[2 * held :], stretches[:held], stretches[held : 2 * held])
    ]
