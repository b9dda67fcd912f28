"""`trackexp ls`: a table for each experiment, cut to the terminal's width."""

import contextlib
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from . import _text
from ._format import FormatError
from ._groups import telling
from ._records import Record
from ._settings import OWN, Settings, differing, keys_of, settings_of

_LONGEST_CELL = 28


def listing(runs: Sequence[Record], width: int | None) -> Iterator[str]:
    """With no `width`, nothing is cut."""
    experiments: dict[str, list[Record]] = {}
    for run in runs:
        experiments.setdefault(run.name, []).append(run)
    for own in experiments.values():
        yield _table(own, width)


def _last_metrics(run: Record) -> dict[str, Any]:
    last: dict[str, Any] = {}
    try:
        for row in run.rows():
            last |= row
    except (OSError, FormatError) as error:
        warnings.warn(f"Metrics passed over: {error}", stacklevel=1)
    return last


def _table(runs: list[Record], width: int | None) -> str:
    settings, last = settings_of(runs), [_last_metrics(run) for run in runs]
    # A key that never differs says nothing about which run is which.
    keys = [k for k in (differing if len(runs) > 1 else keys_of)(settings) if k not in OWN]
    metrics = sorted(keys_of(last), key=lambda name: (name == "step", name.endswith("_seconds")))
    columns = {("setting", key): _setting(key, settings, metrics) for key in (*OWN, *keys)}
    columns |= {("metric", m): [m, *_text.rounded([row.get(m) for row in last])] for m in metrics}
    if width is None or _size(list(columns.values())) <= width:
        return _text.table(list(columns.values()))

    with contextlib.suppress(StopIteration):  # The end of an id is its random part.
        size = next(n for n in range(6, 13) if len({r.run_id[-n:] for r in runs}) == len(runs))
        columns["setting", "run_id"] = ["run_id", *(run.run_id[-size:] for run in runs)]
    columns = {k: [_text.shortened(cell, _LONGEST_CELL) for cell in c] for k, c in columns.items()}
    needed = [("setting", key) for key in telling(settings, [], keys)]
    scores = [("metric", name) for name in metrics]
    shown = {("setting", key) for key in OWN}
    for wish in (*scores[:1], *needed, *scores, *columns):
        if _size([columns[key] for key in shown | {wish}]) <= width:
            shown.add(wish)
    text = _text.table([column for key, column in columns.items() if key in shown])
    if hidden := len(columns) - len(shown):
        text += "\n" + textwrap.fill(f"({hidden} of {len(columns)} columns need --wide)", width)
    return text


def _setting(key: str, settings: list[Settings], metrics: list[str]) -> _text.Column:
    cells = (_text.exact(own[key]) if key in own else "" for own in settings)
    return [f"{key}.config" if key in metrics else key, *cells]


def _size(columns: list[_text.Column]) -> int:
    return sum(_text.width(column) + _text.GAP for column in columns) - _text.GAP
