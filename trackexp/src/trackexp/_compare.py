"""Comparing groups of runs by the final value of a metric."""

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ._groups import Group, groups_of
from ._records import Record, Root, records
from ._settings import unused
from ._tables import frame

if TYPE_CHECKING:
    import pandas as pd


class Estimate(NamedTuple):
    """A mean over runs, with Student's 95% interval."""

    runs: int
    mean: Any
    low: Any
    high: Any


def estimate(values: Sequence[Any]) -> Estimate:
    """Of a number for each run, or of a list for each run, place by place.

    One run has no interval. A run that diverged is not dropped: the mean is then not finite.
    """
    import numpy as np
    from scipy.special import stdtrit

    count, array = len(values), np.array(values, dtype=float)
    with np.errstate(all="ignore"):
        mean = array.mean(axis=0)
        error = np.sqrt(np.square(array - mean).sum(axis=0) / (count * (count - 1)))
        half = stdtrit(count - 1, 0.975) * error
        return Estimate(count, mean, mean - half, mean + half)


def final(group: Group) -> Estimate:
    return estimate([curve[max(curve)] for curve in group.curves])


def compare(
    runs: Root | Iterable[Record],
    by: str | Sequence[str],
    metric: str,
    over: str | Sequence[str] | None = None,
) -> "pd.DataFrame":
    """A row for each group of runs: the keys `by`, then `runs`, `mean`, `low` and `high`.

    `mean` is that of each run's last value of `metric`, and `low` to `high` is its 95% interval.
    A group's runs differ only in the keys `over`, by default `seed`: any other difference splits
    the group, and gets a column after those of `by`. Runs that are unfinished, lack the metric or
    were repeated by a newer run are left out, with a warning that counts them.

    Args:
        runs: A root folder, or records.

    Raises:
        ValueError: If no run has a key or the metric, or no run is left.

    Example:
        >>> import tempfile, trackexp
        >>> with tempfile.TemporaryDirectory() as root:
        ...     for seed in range(3):
        ...         with trackexp.init("demo", {"lr": 0.1, "seed": seed}, root) as run:
        ...             run.log({"score": 10 + seed})
        ...     trackexp.compare(root, "lr", "score").round(2)
            lr  runs  mean   low   high
        0  0.1     3  11.0  8.52  13.48
    """
    found = records(runs) if isinstance(runs, str | os.PathLike) else list(runs)
    by, over = [by] if isinstance(by, str) else by, [over] if isinstance(over, str) else over
    groups = groups_of(found, by, metric, over)
    keys = groups[0].label
    names = [unused(k, {*keys, *Estimate._fields}) if k in Estimate._fields else k for k in keys]
    return frame(
        [dict(zip(names, g.label.values(), strict=True)) | final(g)._asdict() for g in groups]
    )
