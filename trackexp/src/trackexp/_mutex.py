"""Taking turns among a run's threads and forked children."""

import errno
import fcntl
import tempfile
import threading
from collections.abc import Callable
from typing import Any


class Mutex:
    """Excludes other threads and forked processes, and is freed if its holder is killed.

    A signal handler runs on top of the holder, which cannot go on until the handler returns. So a
    handler is let in, and every action must allow for another in its middle.
    """

    def __init__(self) -> None:
        # Not in the run's folder, whose file system may be remote, or have no locks.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self.after_fork()

    def after_fork(self) -> None:
        """The thread that held it does not exist in a child."""
        self._threads, self._held = threading.RLock(), False

    def call(self, action: Callable[..., object], *arguments: Any) -> None:
        # Not a context manager, where a KeyboardInterrupt at either end could leave it held.
        with self._threads:
            outermost, locked = not self._held, True
            try:
                self._held = True
                locked = self._lock()
                action(*arguments)
            finally:
                if outermost:
                    self._held = False
                    if locked and not self._file.closed:
                        fcntl.lockf(self._file, fcntl.LOCK_UN)

    def close(self) -> None:
        """From now on it excludes threads alone."""
        with self._threads:
            self._file.close()

    def _lock(self) -> bool:
        while not self._file.closed:
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX)
                return True
            except OSError as error:
                # The kernel takes two threads that wait for two runs for a deadlock.
                if error.errno != errno.EDEADLK:
                    break
        return False
