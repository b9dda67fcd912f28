"""Choosing runs by their settings, as `--where` does."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from . import _text
from ._records import Record
from ._settings import keys_of, settings_of, unknown


def where(runs: Sequence[Record], conditions: Sequence[str]) -> list[Record]:
    """The runs that meet every `KEY=VALUE`. Commas, or a repeated key, allow several values."""
    allowed: dict[str, list[str]] = {}
    for condition in conditions:
        key, equals, value = condition.partition("=")
        if not equals:
            raise ValueError(f"--where takes KEY=VALUE, not {condition!r}")
        allowed.setdefault(key, []).extend([value, *value.split(",")])
    kept = list(zip(runs, settings_of(runs), strict=True))
    known = keys_of([own for _, own in kept])
    for key, texts in allowed.items():
        if key not in known:
            raise unknown("config key", key, known)
        present = dict.fromkeys(_text.exact(own[key]) for _, own in kept if key in own)
        kept = [(r, own) for r, own in kept if key in own and any(_is(own[key], t) for t in texts)]
        if not kept:
            left = _text.shortened(", ".join(present), 200) or "nothing"
            raise ValueError(f"no run has {' and '.join(conditions)}. For {key} there is {left}.")
    return [run for run, _ in kept]


def _is(value: Any, text: str) -> bool:
    if text == _text.exact(value):
        return True
    if value is None or isinstance(value, bool):
        return text.lower() in (str(value).lower(), json.dumps(value))
    with contextlib.suppress(ValueError):
        if isinstance(value, int | float):
            return value == (int(text) if text.lstrip("+-").isdigit() else float(text))
        if isinstance(value, list | dict):
            return value == json.loads(text)
    return False
