"""Named clocks that run only inside their `with` blocks."""

import contextlib
import sys
import time
from collections.abc import Iterator


def _settled_time() -> float:
    """The time once the GPU, if one is in use, has finished what it was given."""
    if (torch := sys.modules.get("torch")) is not None:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        elif torch.backends.mps.is_available():
            torch.mps.synchronize()
    return time.perf_counter()


class Timers:
    def __init__(self, totals: dict[str, float]) -> None:
        self.totals = totals
        self._starts: dict[str, float] = {}

    @contextlib.contextmanager
    def running(self, name: str) -> Iterator[None]:
        if name in self._starts:  # Inside itself, a timer is already counting.
            yield
            return
        self.totals.setdefault(name, 0.0)
        self._starts[name] = _settled_time()
        try:
            yield
        finally:
            self.totals[name] += _settled_time() - self._starts.pop(name)

    def columns(self) -> dict[str, float]:
        now = time.perf_counter()
        return {
            f"{name}_seconds": total + (now - self._starts.get(name, now))
            for name, total in self.totals.items()
        }
