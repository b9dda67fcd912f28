"""A writer holds a POSIX lock, which ends with its process. Readers only ask whether it is held."""

import fcntl
import os
import threading
from pathlib import Path

from ._format import LOCK

# A process does not see its own POSIX locks, and loses one by closing any handle on its file. So it
# lists them here, by process (a forked child inherits none) and file, and never opens those again.
_held: dict[tuple[int, int, int], int] = {}
_guard = threading.Lock()


def _key(status: os.stat_result) -> tuple[int, int, int]:
    return os.getpid(), status.st_dev, status.st_ino


def acquire(folder: Path) -> int | None:
    """Become the run's one writer. Returns None if it has one."""
    path = folder / LOCK
    with _guard:
        if path.exists() and _key(path.stat()) in _held:
            return None
        handle = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(handle)
            return None
        _held[_key(os.fstat(handle))] = handle
        return handle


def release(handle: int) -> None:
    with _guard:
        _held.pop(_key(os.fstat(handle)), None)
        os.close(handle)


def has_writer(folder: Path) -> bool:
    path = folder / LOCK
    with _guard:
        if not path.exists():
            return False
        if _key(path.stat()) in _held:
            return True
        with path.open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
        return False
