"""A run from start to end: its identity, skipping, seeding, threads and logging.

An experiment is a module of `experiments` with two functions:
    files(config) -> list[Path]     fetches the data, and names the files that the run reads
    run(config, run)                trains or measures, and logs to the trackexp run
One that continues from checkpoints also sets RESUMES = True.
"""

import functools
import hashlib
import importlib
import os
from pathlib import Path
from typing import Any

import torch
from omegaconf import OmegaConf

import trackexp

from .config import Settings

_NOT_IDENTITY = {
    *("runs_dir", "data_dir", "download", "force", "threads", "each", "sources"),
    *("sweeps", "stages"),
}
_DEFAULT_THREADS = torch.get_num_threads()


def _module(settings: Settings) -> Any:
    return importlib.import_module(f"experiments.{settings['experiment']}")


@functools.cache
def _file_hash(path: Path, _size: int, _modified: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def identity(settings: Settings) -> Settings:
    """What decides a run's result: its config and the hash of its data."""
    needed = {key: value for key, value in settings.items() if key not in ("sweeps", "stages")}
    files = _module(settings).files(OmegaConf.create(needed))
    hashes = [_file_hash(path, path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    kept = {key: value for key, value in settings.items() if key not in _NOT_IDENTITY}
    return kept | {"data_hash": hashlib.sha256(b"".join(hashes)).hexdigest()[:16]}


def finished(config: Settings, runs_dir: str) -> trackexp.Record | None:
    """The newest finished run with this identity."""
    found = trackexp.find(config["experiment"], config, runs_dir)
    return next((run for run in reversed(found) if run.status == "finished"), None)


def execute(settings: Settings) -> bool:
    """Make one run. Returns False if it had finished before."""
    config, force = identity(settings), settings["force"]
    if not force and finished(config, settings["runs_dir"]):
        return False
    allowed = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    torch.set_num_threads(settings["threads"] or min(_DEFAULT_THREADS, len(allowed)))
    torch.manual_seed(settings["seed"])
    module = _module(settings)
    resume = getattr(module, "RESUMES", False) and not force
    with trackexp.init(settings["experiment"], config, settings["runs_dir"], resume) as run:
        module.run(OmegaConf.create(settings | {"sweeps": None}), run)
    return True
