"""`trackexp show`: one run on a screen."""

import shlex
from collections.abc import Mapping
from typing import Any

from . import _format, _text
from ._records import Record, is_alive
from ._secrets import Masker
from ._settings import OWN, keys_of, settings_of


def summary(run: Record, width: int) -> str:
    config = {key: value for key, value in settings_of([run])[0].items() if key not in OWN}
    sections = [_pairs(_facts(run))]
    for title, pairs in (("Config", config), ("Notes", run.meta["notes"])):
        if pairs:
            room = max(width - _text.width(list(pairs)) - _text.GAP, 40)
            cut = {key: _text.shortened(_text.exact(value), room) for key, value in pairs.items()}
            sections.append(f"{title}\n{_pairs(cut)}")
    try:
        sections.append(_metrics(run.rows()))
    except (OSError, _format.FormatError) as error:
        sections.append(_text.printable(f"The metrics cannot be read: {error}"))
    return "\n\n".join(sections)


def _pairs(pairs: Mapping[str, Any]) -> str:
    return _text.table([list(pairs), [_text.exact(value) for value in pairs.values()]])


def _facts(run: Record) -> dict[str, Any]:
    attempts = run.meta["attempts"]
    last = attempts[-1]
    git, hardware = last.get("git"), last.get("hardware", {})
    unsure = run.status == "running" and is_alive(run.path, run.meta) is None
    facts = {
        "run_id": run.run_id,
        "name": run.name,
        "status": "running or killed: its file system has no locks" if unsure else run.status,
        "error": run.meta.get("error"),
        "started": _time(attempts[0]["started"]),
        "ended": _time(run.meta.get("ended")),
        "attempts": len(attempts) if len(attempts) > 1 else None,
        "command": shlex.join(Masker().command(last.get("command", []))),
        "git": git and git["commit"][:12] + " with uncommitted changes" * git["dirty"],
        "hardware": hardware.get("gpu") or hardware.get("cpu"),
        "threads": last.get("threads"),
        "all facts": run.path / _format.META,
    }
    return {key: fact for key, fact in facts.items() if fact}


def _time(stamp: str | None) -> str | None:
    return stamp and f"{stamp[:19].replace('T', ' ')} UTC"


def _metrics(rows: list[dict[str, Any]]) -> str:
    lines = [["metric", "last", "at step", "lowest", "highest", "values"]]
    for name in keys_of(rows):
        if name != "step":
            curve = {row["step"]: row[name] for row in rows if name in row}
            numbers = [value for value in curve.values() if value == value]
            step, ends = max(curve), (min(numbers, default=None), max(numbers, default=None))
            last, *extremes = _text.rounded([curve[step], *ends])
            lines.append([name, last, str(step), *extremes, str(len(curve))])
    return _text.table([*map(list, zip(*lines, strict=True))]) if lines[1:] else "No metrics"
