"""Writing a run."""

import contextlib
import json
import operator
import os
import secrets
import sys
import threading
import traceback
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from . import _format, _liveness, _provenance, _records
from ._secrets import Masker
from ._timers import Timers

_RESERVED = frozenset({"step", "run_id", _format.ATTEMPT})
_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode


def init(
    name: str,
    config: Mapping[str, Any] | None = None,
    root: _records.Root = "runs",
    resume: bool = False,
    command: Sequence[str] | None = None,
) -> "Run":
    """Start a run in a new folder under `root`. Use it in a `with` block, or call `finish`.

    With `resume=True` it continues the newest killed or failed run that has this name and config,
    if there is one. `command` is recorded in place of this process's command line.

    Example:
        >>> import tempfile, trackexp
        >>> with tempfile.TemporaryDirectory() as root:
        ...     with trackexp.init("demo", {"seed": 0}, root) as run:
        ...         run.log({"loss": 0.3}, step=10)
        ...     trackexp.read_metrics(root)[["step", "loss"]].values.tolist()
        [[10.0, 0.3]]
    """
    config = {} if config is None else config
    command = Masker().command(sys.orig_argv if command is None else command)
    root = Path(root).absolute()
    for record in reversed(_records.find(name, config, root) if resume else []):
        if record.status != "finished" and (lock := _liveness.acquire(record.path)) is not None:
            meta = _format.read_meta(record.path)
            if meta["status"] != "finished":
                return Run(record.path, meta, lock, command)
            _liveness.release(lock)

    prefix = _format.folder_prefix(name, config)
    root.mkdir(parents=True, exist_ok=True)
    folder = root / f"{prefix}{secrets.token_hex(6)}"
    folder.mkdir()  # Fails, and so erases nothing, if the name is taken.
    meta = {
        "format_version": _format.VERSION,
        "name": name,
        "config": _format.encode(config, "config"),
        "notes": {},
        "timers": {},
        "attempts": [],
    }
    lock = _liveness.acquire(folder)
    assert lock is not None
    return Run(folder, meta, lock, command)


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def _number(key: str, value: Any) -> float | str:
    if hasattr(value, "item"):
        try:
            value = value.item()
        except (ValueError, RuntimeError) as error:
            raise TypeError(f"metric {key!r} must be one number: {error}") from None
    if not isinstance(value, int | float):
        raise TypeError(f"metric {key!r} must be a number, not {type(value).__name__}")
    return _format.spell(value) if isinstance(value, float) else value


class Run:
    """A run that is being written. `init` makes one.

    Attributes:
        path: The run's folder, which is also the place for its checkpoints.
        resumed: Whether it continues an earlier attempt.
        timers: Each timer's seconds. Set them to turn the clocks back to a checkpoint.
    """

    def __init__(self, path: Path, meta: dict[str, Any], lock: int, command: Sequence[str]) -> None:
        self.path, self.resumed = path, bool(meta["attempts"])
        self.timers: dict[str, float] = dict(meta["timers"])
        self._meta, self._attempt, self._next_step = meta, len(meta["attempts"]), 0
        self._timers = Timers(self.timers)
        self._writing = threading.Lock()
        with contextlib.ExitStack() as resources:
            resources.callback(_liveness.release, lock)
            self._file = resources.enter_context((path / _format.METRICS).open("ab", buffering=0))
            if self.resumed:
                self._recover()
            meta["attempts"].append(
                {"started": _now(), "command": command, **_provenance.describe()}
            )
            self._save(status="running", ended=None, error=None)
            self._resources = resources.pop_all()

    @property
    def run_id(self) -> str:
        return self.path.name

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Append numbers, and each timer's `<name>_seconds`. `step` defaults to the next one.

        Once this returns, the row outlives the process. Calls for one step add to its row; after
        a resume, they replace the row that the earlier attempt left.
        """
        row: dict[str, Any] = self._timers.columns() if self.timers else {}
        for key, value in metrics.items():
            if key in _RESERVED or not isinstance(key, str):
                raise ValueError(f"{key!r} cannot be the name of a metric")
            row[key] = _format.spell(value) if type(value) is float else _number(key, value)
        if self._attempt:
            row[_format.ATTEMPT] = self._attempt
        with self._writing:
            if self._file.closed:
                raise ValueError(f"run {self.run_id} has ended")
            row["step"] = self._next_step if step is None else operator.index(step)
            self._append(f"{_to_json(row)}\n".encode())
            self._next_step = row["step"] + 1

    def timer(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A `with` block whose time adds to the timer `name`. It waits for the GPU at both ends."""
        if name not in self.timers:
            self.timers[name] = 0.0
            self._save()  # A resume must know which columns are timers.
        return self._timers.running(name)

    def note(self, **facts: Any) -> None:
        """Record facts that are not part of the config, such as a choice made at run time."""
        self._save(notes=self._meta["notes"] | _format.encode(facts, "note"))

    def finish(self, error: BaseException | None = None) -> None:
        """End the run: as finished, or, given an exception, as failed or killed."""
        if self._file.closed:
            return
        with self._resources:
            self._meta["attempts"][-1]["hardware"] = _provenance.hardware()
            if error is None or (isinstance(error, SystemExit) and not error.code):
                os.fsync(self._file.fileno())
                self._save(status="finished", ended=_now())
                return
            status = "killed" if isinstance(error, KeyboardInterrupt) else "failed"
            message = "".join(traceback.format_exception_only(error)).strip()
            # On a full disk the first error is the one to report, and the run shows as killed.
            with contextlib.suppress(OSError):
                self._save(status=status, ended=_now(), error=message)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.finish(error)

    def _save(self, **changes: Any) -> None:
        self._meta |= changes | {"timers": dict(self.timers)}
        _format.write_meta(self.path, self._meta)

    def _append(self, line: bytes) -> None:
        written = 0
        try:
            while written < len(line):
                written += self._file.write(line[written:])
        except OSError:
            self._file.truncate(os.fstat(self._file.fileno()).st_size - written)
            raise

    def _recover(self) -> None:
        """Mend a last line that was cut off, and continue the steps and timers of the last row."""
        rows = _format.read_rows(self.path)
        data = (self.path / _format.METRICS).read_bytes()
        self._file.truncate(data.rfind(b"\n") + 1)
        if len(rows) > sum(bool(line.strip()) for line in data.split(b"\n")[:-1]):
            self._append(data.rpartition(b"\n")[2] + b"\n")
        last = rows[-1] if rows else {}
        self._next_step = last.get("step", -1) + 1
        self.timers.update({name: last.get(f"{name}_seconds", 0.0) for name in self.timers})
