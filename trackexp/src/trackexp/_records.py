"""Finding stored runs."""

import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from . import _format, _liveness

Root = str | os.PathLike[str]
Source = TypeVar("Source")
Content = TypeVar("Content")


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
        steps: dict[int, dict[str, Any]] = {}
        for row in _format.read_rows(self.path):
            earlier = steps.setdefault(row["step"], row)
            if earlier is not row:
                later_by = row.get(_format.ATTEMPT, 0) - earlier.get(_format.ATTEMPT, 0)
                if later_by == 0:
                    earlier.update(row)
                elif later_by > 0:  # A child of a killed attempt may log on after the resume.
                    steps[row["step"]] = row
        for row in steps.values():
            row.pop(_format.ATTEMPT, None)
        return [steps[step] for step in sorted(steps)]


def path_of(path: Root) -> Path:
    # Path.expanduser would also expand "./~", the only way to name a folder that is called "~".
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_alive(folder: Path, meta: Mapping[str, Any]) -> bool | None:
    """Whether the last attempt's writer is. None if the writer or the reader has no locks."""
    return _liveness.has_writer(folder) if meta["attempts"][-1].get("locked", True) else None


def readable(
    sources: Iterable[Source], read: Callable[[Source], Content]
) -> Iterator[tuple[Source, Content]]:
    """Each source with its content. One that cannot be read is named in a warning.

    Damage is raised only if it leaves nothing, since "no runs" would then be a false answer.
    """
    errors, content = [], None
    for source in sources:
        try:
            own = read(source)
        except (OSError, _format.FormatError) as error:
            errors.append(error)
            continue
        if own is not None:
            yield source, (content := own)
    damage = next((error for error in errors if isinstance(error, _format.FormatError)), None)
    fatal = damage if content is None else None
    for skipped in errors:
        if skipped is not fatal:
            warnings.warn(f"Passed over: {skipped}", stacklevel=4)
    if fatal:
        raise fatal


def _read(folder: Path) -> Record | None:
    try:
        meta = _format.read_meta(folder)
    except (FileNotFoundError, NotADirectoryError):
        return None
    status = meta["status"]
    if status == "running" and is_alive(folder, meta) is False:
        # It may have ended, or even been resumed, since the first look.
        earlier, meta = meta, _format.read_meta(folder)
        resumed = len(meta["attempts"]) > len(earlier["attempts"])
        status = meta["status"] if resumed or meta["status"] != "running" else "killed"
    meta = _format.decode(meta)
    return Record(folder, meta["name"], status, meta["config"], meta)


def _read_all(root: Path, prefix: str) -> list[Record]:
    names = sorted(name for name in os.listdir(root) if name.startswith(prefix))  # noqa: PTH208
    found = [record for _, record in readable(map(root.joinpath, names), _read) if record]
    return sorted(found, key=lambda record: record.meta["attempts"][0]["started"])


def records(root: Root = "runs") -> list[Record]:
    """Every run under `root`, oldest first. A folder that cannot be read is named in a warning."""
    return _read_all(path_of(root), "")


def find(name: str, config: Mapping[str, Any], root: Root = "runs") -> list[Record]:
    """The runs with this name and config, oldest first."""
    root = path_of(root)
    return _read_all(root, _format.folder_prefix(name, config)) if root.is_dir() else []
