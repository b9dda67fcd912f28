"""What a sweep prints at its end."""

import collections
import dataclasses
import sys
from collections.abc import Sequence

import trackexp

from . import composing
from .composing import Settings
from .launching import MADE, NO_DATA, OPTIONAL, SKIPPED, Outcome
from .lifecycle import NOT_IDENTITY, Planned
from .overrides import flat

Outcomes = list[tuple[Settings, Outcome]]
_FIRST = ("profile", "task", "optimizer", "loss")  # Each brings other keys with it.


def _telling_keys(runs: Sequence[Settings]) -> list[str]:
    """Few keys that tell the runs apart: one that follows from those before it is left out."""
    rows = [dict(flat({k: x for k, x in run.items() if k not in NOT_IDENTITY})) for run in runs]
    keys = dict.fromkeys(key for row in rows for key in row)
    chosen: list[str] = []

    def groups(by: list[str]) -> int:
        return len({repr([row.get(key) for key in by]) for row in rows})

    for key in sorted(keys, key=lambda key: (key not in _FIRST, "." in key, key == "seed")):
        if groups([*chosen, key]) > groups(chosen):
            chosen.append(key)
    return chosen


def counts(outcomes: Outcomes) -> str:
    seen = collections.Counter(outcome.status for _, outcome in outcomes)
    return f"{seen[MADE]} runs made, {seen[SKIPPED]} finished before."


def problems(outcomes: Outcomes, prefix: str = "") -> list[str]:
    """A line for each run that has not finished, or one for all that lack the same data."""
    keys = _telling_keys([settings for settings, _ in outcomes])
    lines: dict[str, None] = {}
    for settings, (status, cause) in outcomes:
        if status not in (MADE, SKIPPED):
            values = dict(flat(settings))
            run = " ".join(f"{key}={values[key]}" for key in keys if key in values)
            what = (
                settings["experiment"] if status in (NO_DATA, OPTIONAL) or not run else prefix + run
            )
            lines[f"{status}: {what}: {cause}"] = None
    return list(lines)


def report(lines: Sequence[str]) -> bool:
    """Print the problems. Returns whether the sweep has succeeded all the same."""
    sys.stdout.flush()
    for line in lines:
        print(line, file=sys.stderr)
    succeeded = all(line.startswith(OPTIONAL) for line in lines)
    if not succeeded:
        print("Run the same command again to do only what is listed.", file=sys.stderr)
    return succeeded


def compare(experiment: str, outcomes: Outcomes) -> None:
    """Print the final score of each setting, with its interval over the seeds."""
    metric = composing.written(experiment).results.metric
    done = {detail: run for run, (status, detail) in outcomes if status in (MADE, SKIPPED)}
    if not metric or not done:
        return
    runs = [*done.values()]
    by = _telling_keys([run | {"seed": 0} for run in runs]) or [
        "loss" if "loss" in runs[0] else "profile"
    ]
    by.sort(key=lambda key: key == "loss")  # So that the losses stand side by side.
    records = []
    for run in runs:
        if record := Planned(run).finished():
            # A reused run may be stored under other keys than it has today.
            label = {key: value for key, value in flat(run) if key in (*by, "seed")}
            records.append(dataclasses.replace(record, config=label))
    table = trackexp.compare(records, by, metric)
    print(f"\nFinal {metric}, with its 95% interval over the seeds:")
    print(table.to_string(index=False, max_rows=60, na_rep="", float_format="{:.4g}".format))
