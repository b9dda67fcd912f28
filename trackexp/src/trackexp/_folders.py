"""Claiming a run's folder: a new one, or that of a run to resume."""

import contextlib
import secrets
import shutil
import warnings
from collections.abc import Iterator, Mapping
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

from . import _format, _liveness, _records


class Claim(NamedTuple):
    """`lock` is None on a file system without locks, and `meta` is None in a new folder."""

    folder: Path
    lock: FileIO | None
    meta: dict[str, Any] | None


@contextlib.contextmanager
def claim(name: str, config: Mapping[str, Any], root: Path, resume: bool) -> Iterator[Claim]:
    """The folder stays claimed after the block, unless that raises."""
    with contextlib.ExitStack() as undo:
        claimed = _resumable(name, config, root, undo) if resume else None
        if claimed is None:
            folder = root / f"{_format.folder_prefix(name, config)}{secrets.token_hex(6)}"
            folder.mkdir(parents=True)  # Fails, and so erases nothing, if the name is taken.
            undo.callback(shutil.rmtree, folder, ignore_errors=True)
            claimed = Claim(folder, _liveness.acquire(folder), None)
            undo.callback(_liveness.release, claimed.lock)
        yield claimed
        undo.pop_all()


def _resumable(
    name: str, config: Mapping[str, Any], root: Path, undo: contextlib.ExitStack
) -> Claim | None:
    originals: dict[str, _records.Record] = {}
    for run in _records.find(name, config, root):
        originals.setdefault(run.meta["attempts"][0]["started"], run)  # A backup sorts after it.
    for run in reversed(originals.values()):
        if run.status == "running" and _records.is_alive(run.path, run.meta) is None:
            warnings.warn(
                f"{run.path} is not resumed: its file system has no locks, so it may be running. "
                f'If it has ended, set "status" to "killed" in its {_format.META}.',
                stacklevel=5,
            )
        if run.status in ("killed", "failed"):
            with contextlib.ExitStack() as attempt:
                if claimed := _take_over(run, attempt):
                    undo.push(attempt.pop_all())
                    return claimed
    return None


def _take_over(run: _records.Record, undo: contextlib.ExitStack) -> Claim | None:
    attempts = len(run.meta["attempts"])
    try:
        lock = _liveness.acquire(run.path)
        undo.callback(_liveness.release, lock)
        if lock is None:  # Of those that try at once, only one can create this file.
            marker = run.path / f"{_format.LOCK}.{attempts}"
            marker.touch(exist_ok=False)
            undo.callback(marker.unlink)
    except (_liveness.HeldError, FileExistsError):
        return None
    meta = _format.read_meta(run.path)
    unchanged = (len(meta["attempts"]), meta["status"]) == (attempts, run.meta["status"])
    return Claim(run.path, lock, meta) if unchanged else None
