"""Run declared sweeps, collect them into results/, and publish.

A failure stops nothing: the rest is run and published, and the last lines say what is missing.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from experiments.base.errors import ExperimentError, as_messages
from experiments.driver import composing, declared, overrides, slurm, summary, sweeping
from experiments.driver.composing import Composer
from experiments.driver.launching import FAILED

from . import collect, publish

_FIRST_READ = ("profile", "hydra/launcher")


class Sweep:
    """One experiment's declared sweep, under the user's overrides."""

    def __init__(self, experiment: str, given: list[str]) -> None:
        self.composer, self.plan = Composer(experiment), composing.written(experiment).plan
        keys = {*map(overrides.key, given)}
        self._own_launcher = "hydra/launcher" in keys
        chosen = self.composer.composed([o for o in given if overrides.key(o) in _FIRST_READ])
        self.profile = chosen.profile
        self.has_gpu = slurm.is_used(chosen.hydra.launcher) or torch.cuda.is_available()
        self.reduced = bool(
            self.plan.without_gpu
            and self.profile == "paper"
            and not self.has_gpu
            and "device" not in keys
        )
        if self.reduced:
            self.profile = self.plan.without_gpu
        runs = "runs/quick" if self.profile == "quick" else "runs"
        self.given = [f"runs_dir={runs}", *given, f"profile={self.profile}"]

    def announcement(self) -> str:
        time = f"about {self.plan.minutes} min on two cores" if self.plan.minutes else ""
        if self.profile == "quick":
            time = "under a minute"
        elif self.reduced:
            time += (
                "\n    There is no GPU, so this is the reduced recipe. With one, it is the paper's."
            )
        elif self.plan.without_gpu and self.profile == "paper":
            time = f"about {self.plan.gpu_minutes} min on an H100 (an estimate, not yet measured)"
        return f"  {self.composer.experiment:12} profile={self.profile:6} {time}"

    def run(self, show: Callable[["Sweep"], object]) -> summary.Outcomes:
        """`show` is called after each stage that asks to be published."""
        stages, names = declared.stages(self.composer, self.given)
        # All stages are expanded first, so that an override that one refuses costs no time.
        jobs = {name: stages[name].jobs(self.composer, self.given) for name in names}
        outcomes = []
        for name in names:
            profile = stages[name].profile or self.profile
            title = f"{self.composer.experiment}, profile={profile}, stage {name}"
            if stages[name].needs_gpu and not self.has_gpu:
                print(f"{title}: left out, since it needs a GPU.", flush=True)
                continue
            if stages[name].best:  # Only now can it know its runs.
                jobs[name] = stages[name].jobs(self.composer, self.given)
            if not jobs[name]:
                print(f"{title}: left out, since the runs that it chooses from are missing.")
                continue
            print(title, flush=True)
            given = self.given
            if not self._own_launcher:  # Timed runs go one at a time, and the others side by side.
                serial = [
                    own for own in given if not overrides.key(own).startswith("hydra.launcher.")
                ]
                given = serial if stages[name].alone else ["hydra/launcher=joblib", *given]
            config = sweeping.hydra_config(self.composer, given, jobs[name][0])
            outcomes += (own := sweeping.sweep(self.composer, config, jobs[name]))
            print(summary.counts(own), flush=True)
            if stages[name].publish:
                show(self)
        return outcomes


def reproduce(experiments: list[str], given: list[str], draw: bool = True) -> bool:
    """Returns whether every sweep has succeeded."""
    results, figures = (collect.folder(Path(name), given) for name in ("results", "figures"))
    sweeps, problems = [Sweep(name, given) for name in experiments], []
    print("Plan. Finished runs are skipped, and cut ones resume or start again:")
    print("\n".join(sweep.announcement() for sweep in sweeps), flush=True)
    collected = []

    def show(sweep: Sweep) -> None:
        print(collect.collect(sweep.composer, sweep.given, results), flush=True)
        with contextlib.suppress(ExperimentError):  # The last publishing reports it.
            if draw:
                publish.publish(results, figures)

    for sweep in sweeps:
        name = sweep.composer.experiment
        try:
            outcomes = sweep.run(show)
            problems += summary.problems(outcomes, f"{name} ")
            summary.compare(name, outcomes)
            collected.append(collect.collect(sweep.composer, sweep.given, results))
        except ExperimentError as error:
            problems.append(f"{FAILED}: {name}: {error}")
    if draw and collected:
        try:
            publish.publish(results, figures)
        except ExperimentError as error:
            problems.append(f"{FAILED}: {error}")
    print(*collected, sep="\n")
    return summary.report(problems)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.reproduce", description=__doc__)
    parser.add_argument(
        "words", nargs="*", metavar="EXPERIMENT or KEY=VALUE", help="by default, every experiment"
    )
    parser.add_argument("--no-publish", action="store_true", help="stop after collecting")
    args, known = parser.parse_intermixed_args(), composing.names()
    experiments = [word for word in args.words if "=" not in word and not word.startswith("~")]
    if unknown := [name for name in experiments if name not in known]:
        parser.error(f"there is no experiment {unknown[0]}: choose from {', '.join(known)}")
    given = [overrides.standard(word) for word in args.words if word not in experiments]
    if fixed := {*map(overrides.root, given)} & {"plan", "results"}:
        parser.error(f"the key {fixed.pop()} is read from the experiment's file alone")
    sys.exit(0 if reproduce(experiments or known, given, not args.no_publish) else 1)


if __name__ == "__main__":
    with as_messages():
        main()
