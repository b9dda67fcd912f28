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

from . import validation
from .config import Settings
from .errors import ExperimentError

_NOT_IDENTITY = {
    *("runs_dir", "data_dir", "download", "force", "threads", "each", "sources"),
    *("sweeps", "stages", "alone"),
}
_DEFAULT_THREADS = torch.get_num_threads()


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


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


def finished(settings: Settings) -> trackexp.Record | None:
    """The newest finished run of this identity. With `alone`, only one whose clock can be used."""
    return _finished(settings, identity(settings))


def _finished(settings: Settings, own_identity: Settings) -> trackexp.Record | None:
    try:
        found = trackexp.find(settings["experiment"], own_identity, settings["runs_dir"])
    except trackexp.FormatError as error:
        raise ExperimentError(f"{error}. Move that run's folder away to make it again.") from None
    for run in reversed(found):
        if run.status == "finished" and not (settings["alone"] and run.meta["notes"].get("shared")):
            return run
    return None


def execute(settings: Settings, shared: bool = False) -> bool:
    """Make one run, on a machine that may be `shared`. Returns False if it had finished before."""
    validation.check(settings)
    force, own_identity = settings["force"], identity(settings)
    if not force and _finished(settings, own_identity):
        return False
    torch.set_num_threads(settings["threads"] or (1 if shared else min(_DEFAULT_THREADS, cores())))
    torch.manual_seed(settings["seed"])
    module = _module(settings)
    resume = getattr(module, "RESUMES", False) and not force
    with trackexp.init(settings["experiment"], own_identity, settings["runs_dir"], resume) as run:
        if shared:
            run.note(shared=True)
        module.run(OmegaConf.create(settings | {"sweeps": None}), run)
    return True
