"""Writing a run."""

import contextlib
import operator
import sys
import traceback
import weakref
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Self

from . import _folders, _format, _provenance, _records
from ._secrets import Masker
from ._timers import Timers
from ._writer import Meta, Writer

_RESERVED = frozenset({"step", "run_id", _format.ATTEMPT})
_STEP_LIMIT = 2**63 - 1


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
    if not isinstance(config, Mapping):
        raise TypeError(f"config must be a mapping, not {type(config).__name__}")
    if isinstance(command, str):
        raise TypeError("command must be a list of arguments, not one string")
    masker = Masker()
    new = {
        "format_version": _format.VERSION,
        "name": name,
        "config": masker.values(_format.encode(config, "config")),
        "notes": {},
        "timers": {},
        "attempts": [],
    }
    attempt = {
        "started": _now(),
        "command": masker.command(sys.orig_argv if command is None else command),
        **_provenance.describe(),
    }
    with _folders.claim(name, config, _records.path_of(root).absolute(), resume) as claim:
        meta = claim.meta or new
        meta["attempts"].append(attempt | {"locked": claim.lock is not None})
        return Run(claim, meta, masker)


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

    Any thread, signal handler or forked child may use it.

    Attributes:
        path: The run's folder, which is also the place for its checkpoints.
        resumed: Whether it continues an earlier attempt.
    """

    def __init__(self, claim: _folders.Claim, meta: Meta, masker: Masker) -> None:
        self.path, self.resumed = claim.folder, claim.meta is not None
        self._attempt, self._masker = len(meta["attempts"]) - 1, masker
        rows = []
        if self.resumed:
            rows = _format.read_rows(self.path)
            _format.mend_last_line(self.path)
        last = rows[-1] if rows else {}
        meta["timers"] = {name: last.get(f"{name}_seconds", 0.0) for name in meta["timers"]}
        self._timers = Timers(meta["timers"])
        next_step = max((row["step"] for row in rows), default=-1) + 1
        self._writer = Writer(self.path, claim.lock, next_step, self._timers)
        _format.write_meta(self.path, meta | {"status": "running", "ended": None, "error": None})
        # Not at exit, where the user's own handler may yet finish the run.
        weakref.finalize(self, self._writer.abandon).atexit = False

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def timers(self) -> dict[str, float]:
        """Each timer's seconds. Set them to turn the clocks back to a checkpoint."""
        return self._timers.totals

    @timers.setter
    def timers(self, seconds: Mapping[str, float]) -> None:
        self._timers.totals = dict(seconds)

    def log(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        """Append numbers, and each timer's `<name>_seconds`. `step` defaults to the highest plus 1.

        Once this returns, the row outlives the process. Calls for one step add to its row; after
        a resume, they replace the row that the earlier attempt left.
        """
        row: dict[str, Any] = {}
        if self._timers.totals:
            row = {f"{name}_seconds": total for name, total in self._timers.seconds().items()}
        for key, value in metrics.items():
            if key in _RESERVED or not isinstance(key, str):
                raise ValueError(f"{key!r} cannot be the name of a metric")
            row[key] = _format.spell(value) if type(value) is float else _number(key, value)
        if self._attempt:
            row[_format.ATTEMPT] = self._attempt
        if step is not None and abs(step := operator.index(step)) >= _STEP_LIMIT:
            raise ValueError(f"step {step} does not fit in 64 bits")
        self._writer.append(row, step)

    def timer(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A `with` block whose time adds to the timer `name`. It waits for the GPU at both ends."""
        if name not in self.timers:
            self._writer.update(lambda meta: meta["timers"].setdefault(name, 0.0))
            self.timers.setdefault(name, 0.0)
        return self._timers.running(name)

    def note(self, /, **facts: Any) -> None:
        """Record facts that are not part of the config, such as a choice made at run time."""
        facts = self._masker.values(_format.encode(facts, "note"))
        self._writer.update(lambda meta: meta["notes"].update(facts))

    def finish(self, error: BaseException | None = None) -> None:
        """End the run: as finished, or, given an exception, as failed or killed.

        In a forked child it ends only that child's logging, and leaves the status to the parent.
        """
        status, message = "finished", None
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            status = "killed" if isinstance(error, KeyboardInterrupt) else "failed"
            message = self._masker.message("".join(traceback.format_exception_only(error)).strip())

        def change(meta: Meta) -> None:
            meta.update(status=status, ended=_now(), error=message)
            meta["timers"].update(self._timers.seconds())
            meta["attempts"][-1]["hardware"] = _provenance.hardware()

        try:
            self._writer.end(change)
        except (OSError, _format.FormatError):
            # On a full disk the first error is the one to report, and the run shows as killed.
            if status == "finished":
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self.finish(error)
