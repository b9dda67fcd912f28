"""A benchmark's result, and how it is timed."""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

from experiments.base import stopwatch


class Result(NamedTuple):
    """`ratio` is peer / ours, so above 1 we are ahead, and `target` is the least ratio wanted."""

    function: str
    case: str
    peer: str
    unit: str
    ours: float
    theirs: float
    target: float = math.nan

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def median_ms(contenders: Mapping[str, stopwatch.Call], repeats: int = 15) -> dict[str, float]:
    seconds = stopwatch.interleaved(contenders, repeats)
    return {name: 1e3 * statistics.median(own) for name, own in seconds.items()}
