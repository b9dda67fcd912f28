"""A sweep: skip what has finished, launch the rest, and say what came of it."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

from hydra.types import RunMode
from omegaconf import DictConfig

from ..base.errors import ExperimentError, MissingDataError
from . import launching, overrides, slurm, summary
from .composing import Composer, Job, Settings
from .launching import FAILED, MADE, MISSING, NO_DATA, OPTIONAL, QUEUED, SKIPPED, Outcome
from .lifecycle import Planned, device_of, require_device
from .summary import Outcomes


def hydra_config(composer: Composer, given: Sequence[str], job: Job) -> DictConfig:
    """The config that a launcher is set up with."""
    return composer.composed([*(o for o in given if overrides.root(o) == "hydra"), *job.overrides])


def command(composer: Composer, given: list[str], multirun: bool) -> bool:
    """One run, or a sweep with its comparison. Returns whether it succeeded."""
    for_hydra = [own for own in given if overrides.root(own) == "hydra"]
    hydra = composer.composed(for_hydra).hydra
    if not hydra.sweeper._target_.endswith("BasicSweeper") or hydra.sweeper.max_batch_size:
        raise ExperimentError(
            "a sweep is a grid, launched at once: hydra/sweeper cannot change that"
        )
    swept = [overrides.standard(f"{key}={x}") for key, x in (hydra.sweeper.params or {}).items()]
    launched = not hydra.launcher._target_.endswith("BasicLauncher")
    multirun = multirun or launched or bool(swept) or hydra.mode == RunMode.MULTIRUN
    jobs = composer.jobs([*swept, *given])
    if len(jobs) > 1 and not multirun:
        raise ExperimentError("to sweep over several values, add -m")
    config = hydra_config(composer, given, jobs[0])
    if not multirun and len(jobs[0].runs) == 1:
        return _single(composer, config, jobs[0].runs[0])
    outcomes = sweep(composer, config, jobs)
    print(summary.counts(outcomes))
    summary.compare(composer.experiment, outcomes)
    return summary.report(summary.problems(outcomes))


def _single(composer: Composer, config: DictConfig, settings: Settings) -> bool:
    require_device(settings)
    planned = Planned(settings)
    if not settings["force"] and not planned.finished() and (reason := planned.why_again()):
        print(f"The stored run {reason}. Making it again.", flush=True)
    status, detail = launching.single(composer, config, settings)
    if status == FAILED:
        raise ExperimentError(detail)
    print(
        f"{detail} {'finished.' if status == MADE else 'had finished before; force=true runs it again.'}"
    )
    for row in record.rows()[-1:] if (record := planned.finished()) else []:
        print("  ".join(f"{key}={value:.6g}" for key, value in row.items()))
    return True


def planned(job: Job, download: bool = True) -> Iterator[Planned | Outcome]:
    """Each of a job's runs, or what stands in its way."""
    missing: dict[Any, Outcome] = {}
    for settings in job.runs:
        data = settings.get("dataset")  # A failed download is not tried for each seed and loss.
        try:
            yield missing.get(data) or Planned(
                settings if download else settings | {"download": False}
            )
        except MissingDataError as error:
            yield missing.setdefault(
                data, Outcome(OPTIONAL if error.optional else NO_DATA, str(error))
            )
        except ExperimentError as error:
            yield Outcome(FAILED, str(error))


def sweep(composer: Composer, config: DictConfig, jobs: list[Job]) -> Outcomes:
    """Make the runs that are neither finished nor in Slurm's queue."""
    launcher, runs = config.hydra.launcher, [run for job in jobs for run in job.runs]
    roots = {run["runs_dir"] for run in runs}
    in_queue: dict[str, str] = {}
    if on_slurm := slurm.is_used(launcher):
        in_queue = {key: job for root in roots for key, job in slurm.queued(root).items()}
    else:
        for settings in runs:
            require_device(settings)

    outcomes: dict[int, Outcome] = {}
    again: collections.Counter[str] = collections.Counter()
    waiting: list[tuple[Job, list[str]]] = []
    for job in jobs:
        due = []
        for settings, run in zip(job.runs, planned(job), strict=True):
            if outcome := run if isinstance(run, Outcome) else _settled(run, in_queue):
                outcomes[id(settings)] = outcome
            elif isinstance(run, Planned):
                due.append(run)
                again["" if settings["force"] else run.why_again()] += 1
        if due:
            waiting.append((Job(job.overrides, [r.settings for r in due]), [r.key for r in due]))
    for reason, count in again.items():
        if reason:
            print(f"Making {count} runs again: each {reason}.", flush=True)

    if waiting:
        launched = [run for job, _ in waiting for run in job.runs]
        if on_slurm:
            gpu = any(device_of(run).type == "cuda" for run in launched)
            slurm.request(launcher, any(run["alone"] for run in launched), gpu)
            slurm.register(launcher, launched[0]["runs_dir"], [keys for _, keys in waiting])
        ended = launching.launch(composer, config, [job for job, _ in waiting])
        in_queue = slurm.queued(launched[0]["runs_dir"]) if on_slurm else {}
        keys = [key for _, own in waiting for key in own]
        for settings, key, outcome in zip(launched, keys, ended, strict=True):
            left = outcome.status == MISSING and key in in_queue
            outcomes[id(settings)] = _in_queue(in_queue[key]) if left else outcome
    return [(settings, outcomes[id(settings)]) for settings in runs]


def _in_queue(job_id: str) -> Outcome:
    return Outcome(QUEUED, f"Slurm's job {job_id} is still waiting or running")


def _settled(run: Planned, in_queue: dict[str, str]) -> Outcome | None:
    """The outcome of a run that is not to be launched."""
    try:
        if not run.config.force and (record := run.finished()):
            return Outcome(SKIPPED, str(record.path))
    except ExperimentError as error:
        return Outcome(FAILED, str(error))
    return _in_queue(in_queue[run.key]) if run.key in in_queue else None
