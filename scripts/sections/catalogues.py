"""The race on large catalogues. The papers make no claim about it."""

from .. import race
from ..markup import Section
from ..stored import Results

TITLE = "The race on large catalogues"
HAS_CLAIMS = False
CHOICES = """\
- The whole experiment is ours. "The race" in `docs/experiments.md` has its protocol."""


def section(results: Results) -> Section:
    return Section([], race.parts(results) or ["No task has all its runs. Run `make catalogues`."])
