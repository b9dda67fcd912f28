"""Fetch every data set that the declared sweeps read, and say which could not be had."""

import sys

from .base.errors import as_messages
from .driver import composing, declared, overrides, summary, sweeping
from .driver.launching import Outcome


def main() -> None:
    given, outcomes = [overrides.standard(override) for override in sys.argv[1:]], []
    for experiment in composing.names():
        if composing.written(experiment).sources:
            composer = composing.Composer(experiment)
            stages, names = declared.stages(composer, given)
            for job in (job for name in names for job in stages[name].jobs(composer, given)):
                if isinstance(first := next(sweeping.planned(job)), Outcome):
                    outcomes.append((job.runs[0], first))
    sys.exit(0 if summary.report(summary.problems(outcomes)) else 1)


if __name__ == "__main__":
    with as_messages():
        main()
