"""Locks by which runs take turns, within a sweep and between commands."""

import contextlib
import fcntl
import itertools
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock


def cores() -> int:
    """How many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextlib.contextmanager
def slot(folder: Path, name: str, slots: int) -> Iterator[None]:
    """Wait for one of a few slots."""
    for number in itertools.cycle(range(slots)):
        lock = filelock.FileLock(folder / f"{name}-{number}.lock")
        try:
            held = lock.acquire(blocking=False)
        except filelock.Timeout:
            time.sleep(0.2 / slots)
            continue
        with held:
            yield
        return


@contextlib.contextmanager
def machine(alone: bool, stand_in: bool) -> Iterator[Callable[[], bool]]:
    """Hold the machine, alone or with others. Gives a function: has another run been on it since?

    The clock of a run on stand-in data says nothing, so it is alone only among its own kind.
    """
    with contextlib.ExitStack() as held:
        if stand_in:
            held.enter_context(_held("quick", alone))
        had_company = held.enter_context(_held("all", alone and not stand_in))
        yield (lambda: False) if alone else had_company


@contextlib.contextmanager
def _held(name: str, exclusive: bool) -> Iterator[Callable[[], bool]]:
    path = Path(tempfile.gettempdir(), f"experiments-{os.getuid()}-{name}.lock")
    with os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600), "rb") as file:

        def take(kind: int) -> bool:
            try:
                fcntl.flock(file, kind | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
            return True

        first, kind = take(fcntl.LOCK_EX), fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH
        start = time.monotonic()
        while not take(kind):
            if time.monotonic() > start + 10:
                print("Waiting: a timed run must have this machine to itself.", file=sys.stderr)
                fcntl.flock(file, kind)
            time.sleep(0.05)
        # Whoever comes later overwrites the mark.
        os.pwrite(file.fileno(), mark := secrets.token_bytes(8), 0)
        yield lambda: not first or os.pread(file.fileno(), 8, 0) != mark
