"""The files of a run. docs/trackexp.md describes them."""

import hashlib
import itertools
import json
import math
import os
import re
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

VERSION = 1
META, METRICS, LOCK = "meta.json", "metrics.jsonl", "lock"
ATTEMPT = "_attempt"  # In the rows that a resumed run logs: how often it has been resumed.
_STATUSES = ("running", "finished", "failed", "killed")
_NOT_FINITE = ("NaN", "Infinity", "-Infinity")
_FIELDS = {
    "name": str,
    "config": dict,
    "status": str,
    "notes": dict,
    "timers": dict,
    "attempts": list,
}
_NUMBERS = {int, float, bool}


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
        encoded = {str(key): encode(item, f"{where}.{key}") for key, item in value.items()}
        if len(encoded) < len(value):
            raise ValueError(f"{where} has two keys that are the same as text")
        if "$float" in encoded:
            raise ValueError(f"{where} has the key '$float', which the format reserves")
        return encoded
    if isinstance(value, Sequence):
        return [encode(item, where) for item in value]
    raise TypeError(f"{where} is a {type(value).__name__}, which JSON cannot hold")


def decode(value: Any) -> Any:
    if isinstance(value, dict):
        if value.keys() == {"$float"} and value["$float"] in _NOT_FINITE:
            return float(value["$float"])
        return {key: decode(item) for key, item in value.items()}
    return [decode(item) for item in value] if isinstance(value, list) else value


def folder_prefix(name: str, config: Mapping[str, Any]) -> str:
    """Runs of one name and config share this, so finding them reads no other run's files."""
    identity = json.dumps([name, encode(config, "config")], sort_keys=True)
    slug = re.sub(r"[^A-Za-z0-9_]+", "_", name)[:40] or "run"
    return f"{slug}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}-"


def write_meta(folder: Path, meta: Mapping[str, Any]) -> None:
    draft = folder / f"{META}.{secrets.token_hex(4)}.draft"  # A signal handler writes its own.
    try:
        with draft.open("w", encoding="utf-8") as file:
            file.write(json.dumps(meta, allow_nan=False))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(folder / META)
    finally:
        draft.unlink(missing_ok=True)


def read_meta(folder: Path) -> dict[str, Any]:
    path = folder / META
    try:
        meta = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{path} is damaged: it is not JSON ({error})") from None
    if not isinstance(meta, dict) or "format_version" not in meta:
        raise FormatError(f"{path} is damaged or not trackexp's: it lacks format_version")
    if (version := meta["format_version"]) != VERSION:
        raise FormatError(
            f"{path} has format {version!r}, but this trackexp reads format {VERSION}"
        )
    if lacking := [key for key, kind in _FIELDS.items() if not isinstance(meta.get(key), kind)]:
        raise FormatError(f"{path} is damaged: it lacks {', '.join(sorted(lacking))}")
    if meta["status"] not in _STATUSES:
        raise FormatError(f"{path} is damaged: its status is none of {', '.join(_STATUSES)}")
    starts = [isinstance(a, dict) and isinstance(a.get("started"), str) for a in meta["attempts"]]
    if not (starts and all(starts)):
        raise FormatError(f"{path} is damaged: it lacks the start of an attempt")
    return meta


def _split_tail(data: bytes) -> tuple[bytes, bytes]:
    """The whole lines, and what follows them if it is a whole row: no part of one is valid JSON."""
    end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
    try:
        json.loads(data[end:])
    except ValueError:
        return data[:end], b""
    return data[:end], data[end:]


def mend_last_line(folder: Path) -> None:
    """Make the file fit to append to: remove a row that was cut off, or end the line of one."""
    with (folder / METRICS).open("r+b") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
        if file.read() == b"\n":
            return
        file.seek(0)
        lines, row = _split_tail(file.read())
        if row:
            file.write(b"\n")
        elif len(lines) < file.tell():
            file.truncate(len(lines))


def read_rows(folder: Path) -> list[dict[str, Any]]:
    """The logged rows, in the order of writing. A last line that was cut off is passed over."""
    path = folder / METRICS
    lines = b"".join(_split_tail(path.read_bytes())).splitlines()
    try:  # Most files can be parsed in one call, and checked without a loop.
        rows = json.loads(b"[%b]" % b",".join(lines))
        if {type(row["step"]) for row in rows} <= {int}:
            values = itertools.chain.from_iterable(map(dict.values, rows))
            return rows if set(map(type, values)) <= _NUMBERS else list(map(_numbers, rows))
    except (ValueError, KeyError, TypeError):
        pass
    return [_row(line, path, number) for number, line in enumerate(lines, 1) if line.strip()]


def _numbers(row: dict[str, Any]) -> dict[str, Any]:
    if set(map(type, row.values())) <= _NUMBERS:
        return row
    return {key: x if type(x) in _NUMBERS else float(x) for key, x in row.items()}


def _row(line: bytes, path: Path, number: int) -> dict[str, Any]:
    damaged = f"{path} is damaged: line {number}"
    try:
        row = json.loads(line)
    except ValueError:
        raise FormatError(f"{damaged} is not JSON") from None
    if not isinstance(row, dict) or type(row.get("step")) is not int:
        raise FormatError(f"{damaged}: a row needs a step that is an integer")
    try:
        return _numbers(row)
    except (ValueError, TypeError) as error:
        raise FormatError(f"{damaged}: a metric must be a number ({error})") from None
