"""Timing contenders side by side, and measuring a process's peak memory."""

import contextlib
import ctypes
import math
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

Call = Callable[[], object]
_LEAST_SAMPLE = 2e-3  # Seconds. Shorter calls are timed several at a time.


def loss_and_backward(
    loss: Callable[..., Tensor], leaf: Tensor, *arguments: Any
) -> Callable[[], Tensor]:
    """A call that computes a fresh gradient, and returns it."""
    leaf = leaf.detach().requires_grad_()

    def call() -> Tensor:
        loss(leaf, *arguments).backward()
        gradient, leaf.grad = leaf.grad, None
        assert gradient is not None
        return gradient

    return call


def _seconds(call: Call, times: int) -> float:
    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    for _ in range(times):
        call()
    return (now() - start) / times


def interleaved(contenders: Mapping[str, Call], repeats: int) -> dict[str, list[float]]:
    """Each contender's seconds per call, taken in turns after two calls to warm up."""
    times = {}
    for name, call in contenders.items():
        call()
        times[name] = math.ceil(_LEAST_SAMPLE / _seconds(call, 1))
    rounds = [
        {name: _seconds(call, times[name]) for name, call in contenders.items()}
        for _ in range(repeats)
    ]
    return {name: [one[name] for one in rounds] for name in contenders}


def keep_freed_memory() -> None:
    """From now on glibc reuses large blocks. By default, each one's pages are faulted in afresh."""
    trim_threshold, mmap_max = -1, -4
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(mmap_max, 0)
        mallopt(trim_threshold, -1)


def reset_peak_memory() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def resident_bytes(peak: bool = False) -> float:
    """The process's resident memory, or its peak since the last reset. NaN except on Linux."""
    status, field = Path("/proc/self/status"), "VmHWM" if peak else "VmRSS"
    found = re.search(rf"{field}:\s*(\d+) kB", status.read_text()) if status.exists() else None
    return 1024 * float(found[1]) if found else math.nan
