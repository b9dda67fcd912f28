"""A writer holds a lock, which ends with its process. Readers only ask whether it is held.

The lock belongs to an open file, not to the process as a POSIX record lock does, which is lost when
the process closes any handle on that file. The two kinds exclude each other, and one query sees both,
so a writer that holds a record lock counts as alive too.
"""

import contextlib
import fcntl
import os
import struct
import sys
from io import FileIO
from pathlib import Path

from ._format import LOCK

_F_OFD_SETLK = 37  # Linux's number. A Python that was built on an old C library lacks the name.


class HeldError(Exception):
    """The run has a writer."""


def _set(file: FileIO, locked: bool) -> None:
    if sys.platform == "linux":
        kind = fcntl.F_WRLCK if locked else fcntl.F_UNLCK
        fcntl.fcntl(file, _F_OFD_SETLK, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
    else:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB if locked else fcntl.LOCK_UN)


def acquire(folder: Path) -> FileIO | None:
    """Become the run's one writer. Returns None if the file system has no locks."""
    file = FileIO(folder / LOCK, "a")
    try:
        _set(file, True)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError | PermissionError):
            raise HeldError from None
        return None
    return file


def release(lock: FileIO | None) -> None:
    if lock is not None and not lock.closed:
        # Closing alone would leave the lock with a child that has only just been forked.
        with lock, contextlib.suppress(OSError):
            _set(lock, False)


def has_writer(folder: Path) -> bool | None:
    """None if it cannot be known."""
    try:
        with (folder / LOCK).open("rb") as file:
            try:
                os.lockf(file.fileno(), os.F_TEST, 0)
            except (BlockingIOError, PermissionError):
                return True
    except FileNotFoundError:
        return False
    except OSError:
        return None
    return False
