"""What became of each job of a sweep. Hydra itself reports only the first failure."""

import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from . import drafts
from .config import points

_FILE = "outcome.json"


class Problem(NamedTuple):
    """A run or a job that did not finish. `kind` is "failed", "missing" or "optional"."""

    kind: str
    what: str
    cause: str


class Listener(Callback):
    """Notes a sweep's jobs before they start, since a job whose worker dies reports nothing."""

    jobs: dict[Path, str] | None = None

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        parser = OverridesParser.create(GlobalHydra.instance().config_loader())
        params = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
        overrides = parser.parse_overrides([*params, *config.hydra.overrides.task])
        swept = {
            override.key_or_group: list(override.sweep_string_iterator())
            for override in {override.key_or_group: override for override in overrides}.values()
            if override.is_sweep_override()
        }
        folder = Path(config.hydra.sweep.dir)
        Listener.jobs = {
            folder / str(number): " ".join(f"{key}={value}" for key, value in point.items())
            for number, point in enumerate(points(swept))
        }
        for job in Listener.jobs:
            (job / _FILE).unlink(missing_ok=True)


def record(job_folder: Path, made: int, skipped: int, problems: list[Problem]) -> None:
    with drafts.replacing(job_folder / _FILE) as file:
        file.write(json.dumps([made, skipped, problems]).encode())


def report(jobs: dict[Path, str]) -> bool:
    """Print everything that is failed or missing. Returns whether the sweep has succeeded."""
    made = skipped = 0
    problems = []
    for folder, job in jobs.items():
        if not (folder / _FILE).exists():
            problems.append(Problem("missing", job, "the job did not run to its end"))
            continue
        job_made, job_skipped, own = json.loads((folder / _FILE).read_text())
        made, skipped = made + job_made, skipped + job_skipped
        problems += [Problem(kind, f"{job} {run}".strip(), cause) for kind, run, cause in own]
    print(f"{made} runs made, {skipped} finished before.", flush=True)
    for kind, what, cause in problems:
        label = "missing (optional)" if kind == "optional" else kind
        print(f"{label}: {what}: {cause}", file=sys.stderr)
    succeeded = all(problem.kind == "optional" for problem in problems)
    if not succeeded:
        print("Run the same command again to do only what is listed.", file=sys.stderr)
    return succeeded
