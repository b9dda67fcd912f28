"""The files of a run. docs/trackexp.md describes them."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

VERSION = 1
META, METRICS, LOCK = "meta.json", "metrics.jsonl", "lock"
ATTEMPT = "_attempt"  # In the rows that a resumed run logs: how often it has been resumed.


class FormatError(ValueError):
    """A run's file is damaged, or was written by a later version."""


def spell(number: float) -> float | str:
    """JSON has no NaN and no infinity, so they are written as text."""
    return number if math.isfinite(number) else json.dumps(number)


def encode(value: Any, where: str) -> Any:
    """A config or a note as strict JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$float": spell(value)}
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return {str(key): encode(item, f"{where}.{key}") for key, item in value.items()}
    if isinstance(value, Sequence):
        return [encode(item, where) for item in value]
    raise TypeError(f"{where} is a {type(value).__name__}, which JSON cannot hold")


def decode(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"$float"}:
            return float(value["$float"])
        return {key: decode(item) for key, item in value.items()}
    return [decode(item) for item in value] if isinstance(value, list) else value


def folder_prefix(name: str, config: Mapping[str, Any]) -> str:
    """Runs of one name and config share this, so finding them reads no other run's files."""
    identity = json.dumps([name, encode(config, "config")], sort_keys=True)
    slug = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:40] or "run"
    return f"{slug}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}-"


def write_meta(folder: Path, meta: Mapping[str, Any]) -> None:
    draft = folder / f"{META}.draft"
    with draft.open("w", encoding="utf-8") as file:
        file.write(json.dumps(meta, allow_nan=False))
        file.flush()
        os.fsync(file.fileno())
    draft.replace(folder / META)


def read_meta(folder: Path) -> dict[str, Any]:
    path = folder / META
    try:
        meta = json.loads(path.read_bytes())
        version = meta["format_version"]
    except (ValueError, KeyError, TypeError) as error:
        raise FormatError(f"{path} is damaged: {error!r}") from None
    if version != VERSION:
        raise FormatError(
            f"{path} has format {version!r}, but this trackexp reads format {VERSION}"
        )
    if lacking := {"name", "config", "status", "notes", "timers", "attempts"} - meta.keys():
        raise FormatError(f"{path} is damaged: it lacks {', '.join(sorted(lacking))}")
    return meta


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """The logged rows, as written. A last line that was cut off is passed over."""
    path = folder / METRICS
    *lines, tail = path.read_bytes().split(b"\n")
    # A row holds no nested object and ends in a number, so only a whole one ends like this.
    if re.search(rb'"step":-?\d+}\s*$', tail):
        lines.append(tail)
    try:
        return json.loads(b"[%b]" % b",".join(lines))
    except ValueError:
        pass
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            rows += [json.loads(line)] if line.strip() else []
        except ValueError:
            raise FormatError(f"{path} is damaged: line {number} is not JSON") from None
    return rows
