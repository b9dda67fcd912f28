"""Tables in Markdown and LaTeX, and the parts of the report."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from .verdicts import Claim


def text(value: object) -> str:
    """A name from a config or a machine, which must stay text in Markdown."""
    return re.sub(r"([\\`*\[\]<>|]|(?<!\w)_|_(?!\w))", r"\\\1", " ".join(str(value).split()))


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def latex_text(value: object) -> str:
    special = {"\\": r"\textbackslash{}", "~": r"\~{}", "^": r"\^{}", "<": "$<$", "≥": r"$\geq$"}
    return re.sub(r"[\\~^<≥&%$#_{}]", lambda m: special.get(m[0], f"\\{m[0]}"), str(value))


def latex_table(header: Sequence[str], rows: Iterable[Sequence[object]], caption: str) -> str:
    head, *body = (" & ".join(map(latex_text, line)) + r" \\" for line in (header, *rows))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\begin{{tabular}}{{{'l' * len(header)}}}",
        r"\hline",
    ]
    lines += [head, r"\hline", *body, r"\hline", r"\end{tabular}"]
    return "\n".join([*lines, rf"\caption{{{latex_text(caption)}}}", r"\end{table}", ""])


@dataclass
class Figure:
    path: Path
    caption: str
    profile: str
    hardware: str


@dataclass
class Section:
    """What one experiment adds to the report."""

    claims: list[Claim] = field(default_factory=list)
    body: list[str | Figure] = field(default_factory=list)
    profile: str = ""  # That of the claims, where an experiment draws on more than one.
    finding: str = ""  # What came out, in a sentence or two. The report also opens with it.
    comparison: Claim | None = None  # Its part of the abstract's claim.
