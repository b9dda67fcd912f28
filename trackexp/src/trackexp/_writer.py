"""A run's open files, which its threads, signal handlers and forked children all write."""

import contextlib
import errno
import json
import mmap
import os
import weakref
from collections.abc import Callable
from io import FileIO
from pathlib import Path
from typing import Any

from . import _format, _liveness
from ._mutex import Mutex
from ._timers import Timers

Meta = dict[str, Any]
_NEXT_STEP, _WRITING = range(2)
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


class Writer:
    """Only the process that opened the run holds its lock, and only that one can end it."""

    def __init__(self, folder: Path, lock: FileIO | None, next_step: int, timers: Timers) -> None:
        self._folder, self._lock, self._timers, self._owner = folder, lock, timers, os.getpid()
        self._mutex = Mutex()
        self._file = FileIO(folder / _format.METRICS, "a")
        self._shared = memoryview(mmap.mmap(-1, 16)).cast("q")  # Forked children see it too.
        self._shared[_NEXT_STEP] = next_step
        self._changes: list[Callable[[Meta], None]] = []
        self._ended = False
        _writers.add(self)

    def append(self, row: dict[str, Any], step: int | None) -> None:
        self._mutex.call(self._append, row, step)

    def update(self, change: Callable[[Meta], None]) -> None:
        """Change the stored metadata. `change` may be applied more than once."""
        self._mutex.call(self._update, change)

    def end(self, change: Callable[[Meta], None] | None) -> None:
        """Store the last change and give the run up. Only the first call counts."""
        try:
            self._mutex.call(self._end, change)
        finally:
            self._mutex.close()

    def abandon(self) -> None:
        """End a run that nothing refers to any more. Without a lock, readers have to be told."""
        with contextlib.suppress(OSError, _format.FormatError):
            self.end(None if self._lock else lambda meta: meta.update(status="killed"))

    def after_fork(self) -> None:
        self._mutex.after_fork()
        self._timers.after_fork()
        self._changes = []
        if self._lock:
            self._lock.close()  # Or a child that outlives a killed parent would keep it running.

    def _append(self, row: dict[str, Any], step: int | None) -> None:
        if self._ended:
            raise ValueError(f"run {self._folder.name} has ended")
        shared = self._shared
        # No call stands between reading and writing the counter, so no signal handler can either.
        if step is None:
            step = shared[_NEXT_STEP]
        if step >= shared[_NEXT_STEP]:
            shared[_NEXT_STEP] = step + 1
        row["step"] = step
        line = f"{_to_json(row)}\n".encode()
        if shared[_WRITING]:  # The last writer was interrupted or killed, perhaps within its line.
            _format.mend_last_line(self._folder)
        shared[_WRITING] = True
        if (written := self._file.write(line)) < len(line):
            self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
            raise OSError(errno.ENOSPC, "No space for a row", str(self._file.name))
        shared[_WRITING] = False

    def _update(self, change: Callable[[Meta], None]) -> None:
        earlier, stored = len(self._changes), 0
        try:
            self._changes.append(change)
            # If a signal handler adds a change meanwhile, this write may undo it, and is repeated.
            while stored < len(self._changes):
                stored = len(self._changes)
                meta = _format.read_meta(self._folder)  # A forked child may have changed it.
                for pending in self._changes:
                    pending(meta)
                _format.write_meta(self._folder, meta)
        finally:
            if not earlier:
                self._changes.clear()

    def _end(self, change: Callable[[Meta], None] | None) -> None:
        if self._ended:
            return
        self._ended = True
        with self._file:
            if os.getpid() != self._owner:
                return
            try:
                if change:
                    os.fsync(self._file.fileno())
                    self._update(change)
            finally:
                _liveness.release(self._lock)


_writers: weakref.WeakSet[Writer] = weakref.WeakSet()


def _after_fork() -> None:
    for writer in _writers:
        writer.after_fork()


os.register_at_fork(after_in_child=_after_fork)
