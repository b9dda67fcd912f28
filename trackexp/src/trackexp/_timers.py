"""Named clocks that run only inside their `with` blocks."""

import contextlib
import math
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator


def _settled_time() -> float:
    """The time once the GPUs that are in use have finished what they were given."""
    if (torch := sys.modules.get("torch")) is not None:
        if torch.cuda.is_initialized():
            if (count := torch.cuda.device_count()) <= 1:
                torch.cuda.synchronize()
            else:  # Waiting for an unused one would take memory on it.
                for device in filter(torch.cuda.memory_reserved, range(count)):
                    torch.cuda.synchronize(device)
        elif torch.backends.mps.is_available():
            torch.mps.synchronize()
    return time.perf_counter()


class Timers:
    """A timer runs while any block of its name is open, in any thread."""

    def __init__(self, totals: dict[str, float]) -> None:
        self.totals = totals
        self._starts: dict[str, float] = {}
        self._open: Counter[str] = Counter()
        self._latest = -math.inf  # Threads may arrive in another order than they read the clock.
        self.after_fork()

    def after_fork(self) -> None:
        self._guard = threading.RLock()  # A signal handler may come in on top of its holder.

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        now = _settled_time()
        with self._guard:
            self._latest = max(self._latest, now)
            self._open[name] += 1
            self._starts.setdefault(name, self._latest)
        try:
            yield
        finally:
            try:
                now = _settled_time()
            except BaseException:  # Such as Ctrl-C during the wait for the GPU.
                now = time.perf_counter()
                raise
            finally:
                self._leave(name, now)

    def _leave(self, name: str, now: float) -> None:
        with self._guard:
            self._latest = max(self._latest, now)
            self.totals.setdefault(name, 0.0)
            self._open[name] -= 1
            if not self._open[name]:
                self.totals[name] += self._latest - self._starts[name]
                del self._starts[name]

    def seconds(self) -> dict[str, float]:
        """Each timer's total, with the part of an open block that has passed."""
        with self._guard:
            totals, starts = {**self.totals}, {**self._starts}
        now = time.perf_counter()
        return {name: total + (now - starts.get(name, now)) for name, total in totals.items()}
