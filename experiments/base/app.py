"""The Hydra app that each experiment's module starts."""

import contextlib
import itertools
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

import filelock
import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from . import config, lifecycle, outcomes
from .config import Settings
from .errors import ExperimentError, MissingDataError


def main(experiment: str) -> None:
    try:
        hydra.main(str(config.CONFIGS), experiment, version_base="1.3")(_job)()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        jobs = outcomes.Listener.jobs
        succeeded = jobs is None or outcomes.report(jobs)
    if not succeeded:
        sys.exit(1)


def _job(job_config: DictConfig) -> None:
    try:
        job = config.resolved(job_config)
        runs = config.runs_of(job)
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            _sweep_job(runs)
        else:
            for settings in runs:
                _single_run(settings)
    except ExperimentError as error:
        sys.exit(f"error: {error}")


def _single_run(settings: Settings) -> None:
    made = lifecycle.execute(settings)
    run = lifecycle.finished(settings)
    assert run is not None
    print(f"{run.path} {'finished.' if made else 'had finished before; force=true runs it again.'}")
    print("  ".join(f"{key}={value:.6g}" for key, value in run.rows()[-1].items()))


def _sweep_job(runs: list[Settings]) -> None:
    hydra_config = HydraConfig.get()
    made: list[bool] = []
    problems = []
    with _turn(hydra_config.launcher._target_, hydra_config.sweep.dir, runs[0]) as shared:
        for settings in runs:
            run = " ".join(f"{key}={settings[key]}" for key in settings["each"])
            try:
                made.append(lifecycle.execute(settings, shared))
            except MissingDataError as error:
                # The job's other runs read the same data.
                problems.append(
                    outcomes.Problem("optional" if error.optional else "missing", "", str(error))
                )
                break
            except ExperimentError as error:
                problems.append(outcomes.Problem("failed", run, str(error)))
            except Exception as error:
                traceback.print_exc()
                problems.append(outcomes.Problem("failed", run, repr(error)))
    outcomes.record(Path(hydra_config.runtime.output_dir), sum(made), made.count(False), problems)


@contextlib.contextmanager
def _turn(launcher: str, sweep_dir: str, job: Settings) -> Iterator[bool]:
    """Wait for a job's turn, and say whether other jobs run on its machine meanwhile.

    submitit's local launcher starts every job at once, and joblib's would put several on one GPU,
    so a job first takes one of a few slots.
    """
    if not launcher.endswith(("JoblibLauncher", "LocalLauncher")):
        yield False
        return
    exclusive = job["alone"] or job.get("device", "cpu") != "cpu"
    slots = 1 if exclusive else max(1, lifecycle.cores() // (job["threads"] or 1))
    for slot in itertools.cycle(range(slots)):
        lock = filelock.FileLock(Path(sweep_dir, f"slot-{slot}.lock"))
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            time.sleep(0.2 / slots)
            continue
        try:
            yield slots > 1
        finally:
            lock.release()
        return
