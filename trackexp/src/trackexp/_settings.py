"""A run's settings: its id, name and status, and its config under flat names."""

import difflib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from ._records import Record

Settings = dict[str, Any]
OWN = ("run_id", "name", "status")


def _leaves(config: Mapping[str, Any], above: tuple[str, ...] = ()) -> Iterator[Any]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def settings_of(runs: Sequence[Record]) -> list[Settings]:
    """Each run's settings. A name means the same key in all of them, and no two keys share one."""
    configs = [dict(_leaves(run.config)) for run in runs]
    paths = {path for config in configs for path in config}
    names: dict[tuple[str, ...], str] = {}
    taken = set(OWN)
    # A key with a dot of its own comes last, so it is the one that is quoted in a clash.
    for path in sorted(paths, key=lambda path: ("".join(path).count("."), path)):
        name = ".".join(path)
        if name in taken:
            name = ".".join(f'"{part}"' if "." in part else part for part in path)
        names[path] = name = unused(name, taken)
        taken.add(name)
    return [
        {"run_id": run.run_id, "name": run.name, "status": run.status}
        | {names[path]: value for path, value in config.items()}
        for run, config in zip(runs, configs, strict=True)
    ]


def unused(key: str, taken: Collection[str]) -> str:
    """A config's key, with `config.` before it if a table needs the name for something else."""
    while key in taken:
        key = f"config.{key}"
    return key


def keys_of(tables: Sequence[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(key for table in tables for key in table))


def fingerprint(settings: Settings, key: str) -> str:
    """Equal for equal values: 1 is 1.0 and NaN is NaN, but 1 is not True and absent is not None."""
    if key not in settings:
        return ""
    value = settings[key]
    whole = isinstance(value, float) and value.is_integer()
    return json.dumps(int(value) if whole else value, sort_keys=True)


def differing(settings: Sequence[Settings]) -> list[str]:
    return [key for key in keys_of(settings) if len({fingerprint(s, key) for s in settings}) > 1]


def unknown(kind: str, name: str, known: Collection[str]) -> ValueError:
    """The error for a name that no run has, with those that the user may have meant."""
    close = difflib.get_close_matches(name, known)
    hint = f"Did you mean {' or '.join(map(repr, close))}?"
    hint = hint if close else f"They have {', '.join(known)}."
    return ValueError(f"no run has the {kind} {name!r}. {hint}")
