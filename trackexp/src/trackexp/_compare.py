"""Comparing groups of runs by the final value of a metric."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ._groups import Group, groups_of
from ._records import Record, Root, records
from ._settings import unused
from ._tables import frame

if TYPE_CHECKING:
    import pandas as pd


class Estimate(NamedTuple):
    """A mean over runs, with Student's 95% interval."""

    runs: int
    mean: float
    low: float
    high: float


def estimate(values: Sequence[float]) -> Estimate:
    """One run has no interval. A run that diverged is not dropped: the mean is not finite."""
    from scipy.special import stdtrit

    count = len(values)
    mean, half = sum(values) / count, math.nan
    if count > 1:
        spread = math.hypot(*(value - mean for value in values))
        half = float(stdtrit(count - 1, 0.975)) * spread / math.sqrt(count * (count - 1))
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
