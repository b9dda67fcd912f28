"""Finding stored runs."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _format, _liveness

Root = str | os.PathLike[str]


@dataclass(frozen=True)
class Record:
    """A stored run. `status` is "running", "finished", "failed" or "killed"."""

    path: Path
    name: str
    status: str
    config: dict[str, Any]
    meta: dict[str, Any]

    @property
    def run_id(self) -> str:
        return self.path.name

    def rows(self) -> list[dict[str, Any]]:
        """A dictionary of numbers for each step, in the order of the steps."""
        logged = _format.read_rows(self.path)
        try:
            return _by_step(logged)
        except (KeyError, TypeError, ValueError) as error:
            raise _format.FormatError(
                f"{self.path / _format.METRICS} is damaged: a row needs a step and numbers ({error})"
            ) from None


def _by_step(logged: list[dict[str, Any]]) -> list[dict[str, Any]]:
    steps: dict[int, dict[str, Any]] = {}
    for row in logged:
        earlier = steps.setdefault(row["step"], row)
        if earlier is not row:
            same_attempt = earlier.get(_format.ATTEMPT) == row.get(_format.ATTEMPT)
            steps[row["step"]] = earlier | row if same_attempt else row
    for row in steps.values():
        row.pop(_format.ATTEMPT, None)
        if str in map(type, row.values()):
            row.update({key: float(x) for key, x in row.items() if isinstance(x, str)})
    return [steps[step] for step in sorted(steps)]


def _read(folder: Path) -> Record:
    meta = _format.read_meta(folder)
    status = meta["status"]
    if status == "running" and not _liveness.has_writer(folder):
        # It may have ended, or even been resumed, since the first look.
        earlier, meta = meta, _format.read_meta(folder)
        status = "killed" if meta == earlier else meta["status"]
    meta = _format.decode(meta)
    return Record(folder, meta["name"], status, meta["config"], meta)


def _read_all(root: Root, prefix: str) -> list[Record]:
    folders = (Path(root, name) for name in os.listdir(root) if name.startswith(prefix))  # noqa: PTH208
    found = [_read(folder) for folder in folders if (folder / _format.META).is_file()]
    return sorted(found, key=lambda record: record.meta["attempts"][0]["started"])


def records(root: Root = "runs") -> list[Record]:
    """Every run under `root`, oldest first."""
    return _read_all(root, "")


def find(name: str, config: Mapping[str, Any], root: Root = "runs") -> list[Record]:
    """The runs with this name and config, oldest first."""
    return _read_all(root, _format.folder_prefix(name, config)) if Path(root).is_dir() else []
