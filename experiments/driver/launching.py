"""Handing jobs to a Hydra launcher, and learning what became of each of their runs."""

import contextlib
import json
import multiprocessing
import secrets
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from hydra._internal.callbacks import Callbacks
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import run_job
from hydra.types import HydraContext
from omegaconf import DictConfig
from tqdm import tqdm

from ..base import drafts, progress
from ..base.errors import ExperimentError
from . import composing, turns
from .composing import Composer, Job, Settings
from .lifecycle import Planned, device_of

MADE, SKIPPED, FAILED, MISSING, QUEUED = "made", "finished before", "failed", "missing", "queued"
NO_DATA, OPTIONAL = "missing data", "missing (optional)"


class Outcome(NamedTuple):
    status: str
    detail: str  # The folder of a finished run, or else the cause.


def _attempt(settings: Settings, command: list[str], crowded: bool = False) -> Outcome:
    try:
        path, made = Planned(settings).make(command, crowded)
    except ExperimentError as error:
        return Outcome(FAILED, str(error))
    except Exception as error:
        traceback.print_exc()
        return Outcome(FAILED, repr(error))
    return Outcome(MADE if made else SKIPPED, str(path))


def _attempt_afresh(settings: Settings, command: list[str], crowded: bool) -> Outcome:
    """In a process of its own, which is forked from one that has only done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    imported = {name for name in sys.modules if name.startswith(("experiments.", "scripts."))}
    # Each process runs the main module again, which Python warns of if it is already imported.
    imported.discard(getattr(sys.modules["__main__"].__spec__, "name", ""))
    context.set_forkserver_preload([*sorted(imported), "torch._dynamo"])
    with futures.ProcessPoolExecutor(1, context) as pool:
        try:
            return pool.submit(_attempt, settings, command, crowded).result()
        except futures.BrokenExecutor:
            return Outcome(FAILED, "its process was killed")


@dataclass
class _Task:
    """What a worker does. Each outcome goes to a file, since a worker that dies returns nothing."""

    jobs: list[list[Settings]]
    folder: Path
    command: list[str]
    side_by_side: bool

    def __call__(self, _config: DictConfig) -> None:
        number = HydraConfig.get().job.num
        progress.hidden = self.side_by_side
        with self._turn(self.jobs[number][0]) as crowded:
            for place, settings in enumerate(self.jobs[number]):
                wanted = getattr(composing.module(settings["experiment"]), "OWN_PROCESS", False)
                attempt = _attempt_afresh if wanted and settings["alone"] else _attempt
                outcome = attempt(settings, self.command, crowded)
                with drafts.replacing(self.folder / f"{number}-{place}.json") as file:
                    file.write(json.dumps(outcome).encode())
        progress.hidden = False

    @contextlib.contextmanager
    def _turn(self, settings: Settings) -> Iterator[bool]:
        """submitit's local launcher starts all jobs at once, and joblib's puts several on a GPU."""
        if not self.side_by_side:
            yield False
            return
        device = device_of(settings)
        exclusive = settings["alone"] or device.type != "cpu"
        slots = 1 if exclusive else max(1, turns.cores() // (settings["threads"] or 1))
        with turns.slot(self.folder, f"{device.type}{device.index or 0}", slots):
            yield slots > 1


@contextlib.contextmanager
def _bar(total: int, label: str, count: Callable[[], int]) -> Iterator[None]:
    # In a log file, a line a minute is enough.
    pace: dict[str, Any] = {} if sys.stderr.isatty() else {"delay": 60, "mininterval": 60}
    ended = threading.Event()
    with tqdm(desc=label, total=total, unit="run", leave=False, miniters=0, **pace) as bar:

        def follow() -> None:
            while not ended.wait(1):
                bar.update(count() - bar.n)

        watcher = threading.Thread(target=follow, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            ended.set()
            watcher.join()


def _context(composer: Composer, config: DictConfig) -> HydraContext:
    return HydraContext(composer.loader, Callbacks(config))


def single(composer: Composer, config: DictConfig, settings: Settings) -> Outcome:
    """Make one run in this process, as a Hydra job."""
    context, name = _context(composer, config), config.hydra.job.config_name
    context.callbacks.on_run_start(config=config, config_name=name)
    returned = run_job(
        lambda _: _attempt(settings, sys.orig_argv), config, "hydra.run.dir", None, context
    )
    context.callbacks.on_run_end(config=config, config_name=name, job_return=returned)
    return returned.return_value


def launch(composer: Composer, config: DictConfig, jobs: list[Job]) -> list[Outcome]:
    """The outcome of each run of each job, in order."""
    folder = Path(config.hydra.sweep.dir, f"outcomes-{secrets.token_hex(6)}").absolute()
    folder.mkdir(parents=True)
    side_by_side = config.hydra.launcher._target_.endswith(("JoblibLauncher", "LocalLauncher"))
    task = _Task([job.runs for job in jobs], folder, sys.orig_argv, side_by_side)
    files = [folder / f"{n}-{i}.json" for n, job in enumerate(jobs) for i in range(len(job.runs))]
    context, name = _context(composer, config), config.hydra.job.config_name
    launcher = Plugins.instance().instantiate_launcher(context, task, config)
    cause = "its job did not run to its end"
    context.callbacks.on_multirun_start(config=config, config_name=name)
    try:
        with _bar(len(files), composer.experiment, lambda: len([*folder.glob("*.json")])):
            for returned in launcher.launch([job.overrides for job in jobs], 0):
                _ = returned.return_value  # Raises what the job raised.
    except Exception as error:  # A worker died, or the cluster refused the jobs.
        print(f"{type(error).__name__}: {str(error).strip()}", file=sys.stderr)
    context.callbacks.on_multirun_end(config=config, config_name=name)
    return [
        Outcome(*json.loads(path.read_text())) if path.exists() else Outcome(MISSING, cause)
        for path in files
    ]
