"""The rules by which a claim is judged. They were fixed before the runs."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

REPRODUCED, NOT_REPRODUCED, INCONCLUSIVE, NOT_RUN = VERDICTS = (
    "reproduced",
    "not reproduced",
    "inconclusive",
    "not run",
)

RULES = """\
- A claim that A beats B is **reproduced** if the 95% interval of the paired difference (over seeds,
  data sets or repeats) lies on its side, **not reproduced** if it lies on the other, and otherwise
  **inconclusive**.
- A claimed value is reproduced within 0.5 points of accuracy, 0.01 of squared error, or 20% for
  κ̄ and for equal costs. Otherwise it is not reproduced.
- Where the paper leaves a choice open and our variants of it disagree, the verdict is inconclusive
  and names the choice.
- A reduced profile gives at most inconclusive. A GPU claim measured on a CPU is **not run**.
- With one seed, the interval is the paired one over the test examples, which leaves out the spread
  of seeds.

The last column says whether the paper's own figure lies inside our interval, since an inconclusive
row can still rule that figure out or agree with it. A dash means that the paper gives no figure, or
that we have no interval."""


class Verdict(NamedTuple):
    word: str
    reason: str = ""


class Claim(NamedTuple):
    source: str
    text: str
    paper: str
    ours: str
    verdict: Verdict
    basis: str = ""  # The interval or the tolerance that the verdict uses.
    inside: str = ""  # Whether the paper's own figure lies inside our interval.
    profile: str = ""  # That of its runs, if not that of its section.


class Interval(NamedTuple):
    estimate: float
    low: float
    high: float

    def __format__(self, spec: str) -> str:
        if math.isnan(self.estimate):
            return "–"
        bounds = "" if math.isnan(self.low) else f" [{self.low:{spec}}, {self.high:{spec}}]"
        return f"{self.estimate:{spec}}{bounds}"


def mean_interval(values: Iterable[float]) -> Interval:
    """The mean and its 95% interval. Missing values are left out, and one value has no interval."""
    x = np.array([value for value in values if not math.isnan(value)])
    if len(x) < 2:
        return Interval(x[0] if len(x) else math.nan, math.nan, math.nan)
    half = stats.t.ppf(0.975, len(x) - 1) * stats.sem(x)
    return Interval(x.mean(), x.mean() - half, x.mean() + half)


def ratio_interval(ratios: Iterable[float]) -> Interval:
    return Interval(*map(math.exp, mean_interval(map(math.log, ratios))))


def median_interval(values: Iterable[float]) -> Interval:
    """The median and its 95% interval from the order statistics, which needs six values."""
    if not (x := [value for value in values if not math.isnan(value)]):
        return Interval(math.nan, math.nan, math.nan)
    return Interval(float(np.median(x)), *stats.quantile_test(x).confidence_interval())


def contains(interval: Interval, value: float) -> str:
    """Whether the interval holds the value: "yes", "no", or nothing where there is no interval."""
    if math.isnan(interval.low):
        return ""
    return "yes" if interval.low <= value <= interval.high else "no"


def standing(lead: Interval, digits: int = 2) -> str:
    """A lead in words, such as "0.26 [0.18, 0.34] points ahead of"."""
    if lead.estimate < 0:
        return f"{Interval(-lead.estimate, -lead.high, -lead.low):.{digits}f} points behind"
    return f"{lead:.{digits}f} points ahead of"


def wald(wins: int, losses: int) -> tuple[Interval, float]:
    """The share of wins with its Wald interval, and the two-sided binomial p-value."""
    if not (n := wins + losses):
        return Interval(math.nan, math.nan, math.nan), math.nan
    p = wins / n
    half = 1.96 * math.sqrt(p * (1 - p) / n)
    return Interval(p, p - half, p + half), float(stats.binomtest(wins, n).pvalue)


def above(interval: Interval, level: float = 0) -> Verdict:
    """The verdict on a claim that the quantity exceeds `level`."""
    if interval.low > level:
        return Verdict(REPRODUCED)
    return Verdict(NOT_REPRODUCED if interval.high < level else INCONCLUSIVE)


def below(interval: Interval, level: float = 0) -> Verdict:
    return above(Interval(-interval.estimate, -interval.high, -interval.low), -level)


def within(distance: float, tolerance: float) -> Verdict:
    if math.isnan(distance):
        return Verdict(NOT_RUN)
    return Verdict(REPRODUCED if abs(distance) <= tolerance else NOT_REPRODUCED)


def every(parts: Iterable[Verdict]) -> Verdict:
    """The verdict on a claim that several things all hold."""
    return min(
        parts, key=lambda part: (NOT_REPRODUCED, NOT_RUN, INCONCLUSIVE, REPRODUCED).index(part.word)
    )


def across(choice: str, variants: Mapping[Any, Verdict]) -> Verdict:
    """One verdict from those of our variants of a choice that the paper leaves open."""
    if len(words := {verdict.word for verdict in variants.values()}) == 1:
        return Verdict(words.pop())
    return Verdict(INCONCLUSIVE, f"it depends on {choice}")


def capped(claim: Claim, profile: str) -> Claim:
    if (claim.profile or profile) == "paper" or claim.verdict.word == NOT_RUN:
        return claim
    lean = {
        REPRODUCED: ", and it supports the claim",
        NOT_REPRODUCED: ", and it goes against the claim",
    }.get(claim.verdict.word, "")
    return claim._replace(verdict=Verdict(INCONCLUSIVE, f"we made only a reduced run{lean}"))
