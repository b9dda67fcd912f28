"""The race on large catalogues. The papers make no claim about it."""

from .. import race
from ..markup import Section
from ..stored import Results

TITLE = "The race on large catalogues"
QUESTION = "With tens of thousands of classes, which loss reaches cross entropy's score soonest?"
HAS_CLAIMS = False
CHOICES = """\
- "The race" in `docs/experiments.md` has the whole protocol."""


def section(results: Results) -> Section:
    raced = race.section(results)
    raced.body = raced.body or ["No task has all its runs. Run `make catalogues`."]
    return raced
