"""`trackexp export`: every config and metric as CSV, with all its digits."""

import csv
from collections.abc import Iterator, Sequence
from typing import Any, TextIO

from . import _text
from ._records import Record, readable
from ._settings import OWN, keys_of, settings_of


def lines_of(runs: Sequence[Record]) -> Iterator[list[Any]]:
    """The header, then a line for each run and step. A run without metrics has one line."""
    rows = {run.run_id: own for run, own in readable(runs, Record.rows)}
    settings = settings_of(runs)
    keys = keys_of(settings) or list(OWN)
    metrics = keys_of([{"step": 0}, *(row for own in rows.values() for row in own)])
    headings: list[str] = []
    for key in keys:
        heading = key
        while heading in metrics or (heading != key and heading in (*keys, *headings)):
            heading += ".config"
        headings.append(heading)
    yield [*headings, *metrics]
    for own in settings:
        start = [own.get(key) for key in keys]
        for row in rows.get(own["run_id"]) or [{}]:
            yield [*start, *map(row.get, metrics)]


def write(lines: Iterator[list[Any]], file: TextIO, escape: bool) -> None:
    """With `escape`, control characters are spelled out, for output that may reach a terminal."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str | list | dict):
            return value
        text = _text.exact(value)
        if text.startswith(("=", "+", "-", "@", "\t", "\r")):
            text = f"'{text}"  # Or a spreadsheet would run it as a formula.
        return _text.printable(text, allowed="\n\t") if escape else text

    # A carriage return in a cell is quoted only if the lines end with one.
    writer = csv.writer(file, lineterminator="\n" if escape else "\r\n")
    writer.writerows([*map(cell, line)] for line in lines)
