"""Stored runs as pandas tables."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ._records import Record, Root, readable, records
from ._settings import OWN, settings_of

if TYPE_CHECKING:
    import pandas as pd


def frame(rows: list[dict[str, Any]], columns_if_empty: Sequence[str] = ()) -> "pd.DataFrame":
    """A table in which no integer is rounded, as pandas would beside a gap or a float."""
    import pandas as pd

    table = pd.DataFrame(rows, columns=None if rows else list(columns_if_empty))
    for name, column in table.select_dtypes("float").items():
        large = column.index[column.abs() >= 2**53]
        if any(isinstance(rows[index][name], int) for index in large):
            table[name] = pd.Series([row.get(name, float("nan")) for row in rows], dtype=object)
    return table


def read_runs(root: Root = "runs") -> "pd.DataFrame":
    """A row per run, oldest first: `run_id`, `name`, `status`, and the config's keys.

    Nested keys are joined with dots. A key named like one of the first three gets `config.` first,
    and a key with a dot of its own is put in quotes if a nested one has its name.
    """
    return frame(settings_of(records(root)), OWN)


def read_metrics(root: Root = "runs") -> "pd.DataFrame":
    """A row per run and step: `run_id`, `step`, and a column per metric."""
    rows, run_ids = [], []
    for run, own in readable(records(root), Record.rows):
        rows += own
        run_ids += [run.run_id] * len(own)
    table = frame(rows, ["step"])
    table.insert(0, "step", table.pop("step"))
    table.insert(0, "run_id", run_ids)
    return table
