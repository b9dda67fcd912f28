"""Stored runs as pandas tables."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ._records import Record, Root, records

if TYPE_CHECKING:
    import pandas as pd

_OWN_COLUMNS = ["run_id", "name", "status"]


def _flat(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"config.{key}" if prefix + key in _OWN_COLUMNS else prefix + key, value


def read_runs(root: Root = "runs") -> "pd.DataFrame":
    """A row per run, oldest first: `run_id`, `name`, `status`, and the config's keys.

    Nested keys are joined with dots. A key named like one of the first three gets `config.` first.
    """
    import pandas as pd

    rows = [
        {"run_id": run.run_id, "name": run.name, "status": run.status, **dict(_flat(run.config))}
        for run in records(root)
    ]
    return pd.DataFrame(rows, columns=None if rows else _OWN_COLUMNS)


def read_metrics(root: Root = "runs") -> "pd.DataFrame":
    """A row per run and step: `run_id`, `step`, and a column per metric."""
    return metrics_of(records(root))


def metrics_of(runs: Iterable[Record]) -> "pd.DataFrame":
    import pandas as pd

    rows, run_ids = [], []
    for run in runs:
        rows += (own := run.rows())
        run_ids += [run.run_id] * len(own)
    table = pd.DataFrame(rows, columns=None if rows else ["step"])
    table.insert(0, "step", table.pop("step"))
    table.insert(0, "run_id", run_ids)
    return table
