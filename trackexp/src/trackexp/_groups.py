"""Sorting runs into groups whose members differ in nothing but their seed."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ._format import FormatError
from ._records import Record
from ._settings import Settings, differing, fingerprint, keys_of, settings_of, unknown

Curve = dict[int, float]  # One run's values of a metric, in the order of their steps.


@dataclass
class Group:
    """Runs that may be averaged. `label` has the settings that tell it from the other groups."""

    label: Settings
    settings: Settings  # All that its runs share.
    curves: list[Curve] = field(default_factory=list)

    def has(self, key: str) -> bool:
        return key in self.settings or self.label[key] is not None


def groups_of(
    runs: Sequence[Record], by: Sequence[str], metric: str, over: Sequence[str] | None
) -> list[Group]:
    """The finished runs' curves, grouped. Warns of each kind of run that it leaves out."""
    runs = sorted(runs, key=lambda run: run.meta["attempts"][0]["started"])
    settings = settings_of(runs)
    if not settings:
        raise ValueError("there are no runs to compare")
    known = keys_of(settings)
    by = expand(by, known)
    over = [key for key in (["seed"] if over is None else expand(over, known)) if key not in by]

    left_out: Counter[str] = Counter()
    metrics: dict[str, Any] = {}
    members: dict[tuple[str, ...], tuple[Settings, Curve]] = {}
    identity = [key for key in known if key != "run_id" or key in (*by, *over)]
    for run, own in zip(runs, settings, strict=True):
        if run.status != "finished":
            left_out[run.status] += 1
            continue
        try:
            rows = run.rows()
        except (FormatError, OSError) as error:
            left_out[f"unreadable ({error})"] += 1
            continue
        curve = {row["step"]: row[metric] for row in rows if metric in row}
        if not curve:
            left_out[f"without {metric!r}"] += 1
            metrics |= dict.fromkeys(keys_of(rows))
            continue
        same = tuple(fingerprint(own, key) for key in identity)
        if same in members:
            left_out["repeated by a newer run with the same config and seed"] += 1
        members[same] = own, curve
    reasons = ", ".join(f"{count} {reason}" for reason, count in left_out.items())
    if not members:
        if metrics:
            raise unknown("metric", metric, metrics)
        raise ValueError(f"there are no finished runs to compare: {reasons}")
    if left_out:
        warnings.warn(f"Runs left out: {reasons}.", stacklevel=3)

    kept = [own for own, _ in members.values()]
    keys = telling(kept, by, [key for key in differing(kept) if key not in ("run_id", *over)])
    groups: dict[tuple[str, ...], Group] = {}
    for own, curve in members.values():
        label = {key: own.get(key) for key in keys}
        shared = {key: value for key, value in own.items() if key not in ("run_id", *over)}
        group = groups.setdefault(tuple(fingerprint(own, k) for k in keys), Group(label, shared))
        group.curves.append(curve)
    # The added keys sort first, which puts the groups that the user compares side by side.
    order = [*keys[len(by) :], *by]
    return sorted(groups.values(), key=lambda group: [_rank(group.label[key]) for key in order])


def hidden_differences(groups: Sequence[Group], by: Sequence[str]) -> list[str]:
    """The keys that change along with those of `by`, and so may be the cause of a difference."""
    rivals: dict[tuple[str, ...], list[Settings]] = {}
    for group in groups:
        context = tuple(fingerprint(group.settings, key) for key in group.label if key not in by)
        rivals.setdefault(context, []).append(group.settings)
    keys = dict.fromkeys(key for own in rivals.values() for key in differing(own))
    return [key for key in keys if key not in groups[0].label]


def expand(keys: Sequence[str], known: list[str]) -> list[str]:
    """The keys, checked. The name of a nested mapping stands for every key in it."""
    expanded = []
    for key in keys:
        inside = [name for name in known if name == key or name.startswith(f"{key}.")]
        if not inside:
            raise unknown("config key", key, known)
        expanded += inside
    return list(dict.fromkeys(expanded))


def telling(settings: list[Settings], by: list[str], others: list[str]) -> list[str]:
    """`by`, then as few of the `others` as it takes to tell apart runs that differ in any of them."""
    prints = {key: [fingerprint(own, key) for own in settings] for key in (*by, *others)}

    def count(keys: list[str]) -> int:
        return len(set(zip(*(prints[key] for key in keys), strict=True))) or 1

    keys = list(by)
    if "name" in others and "name" not in keys:
        keys.append("name")
    while count(keys) < count([*by, *others]):
        # Of keys that split alike, the first is the user's choice, and the rest follow from it.
        keys.append(next(key for key in _plain_first(others) if count([*keys, key]) > count(keys)))
    for key in reversed(keys[len(by) :]):
        if key != "name" and count([k for k in keys if k != key]) == count(keys):
            keys.remove(key)
    return keys


def _plain_first(keys: list[str]) -> list[str]:
    return sorted(keys, key=lambda key: key.count("."))


def _rank(value: Any) -> tuple[int, float, str]:
    number = isinstance(value, int | float) and value == value
    return (0, value, "") if number else (1, 0, str(value))
