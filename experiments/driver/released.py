"""The migration for runs that release 0.1.0 stored, which name no code and have other keys."""

from typing import Any

CODE = "v0.1.0"
# Then, these experiments had one optimizer each, and ran on the CPU.
_PAIRED = {"mnist": "gdtuo", "uci": "prodigy"}
# Keys that came later, with the value that they then had in effect.
_FIXED: dict[str, dict[str, Any]] = {
    "cifar100": {"model": "cifar", "clock": "wall", "note_answers": False, "may_diverge": False},
    "proportions": {"encoding": "one_hot"},
}


def config_of(identity: dict[str, Any]) -> dict[str, Any] | None:
    """The config under which that release stored this run, if it could make it."""
    old, experiment = dict(identity), identity["experiment"]
    del old["threads"]
    if any(old.pop(key) != value for key, value in _FIXED.get(experiment, {}).items()):
        return None
    if experiment not in _PAIRED:
        return old
    fixed = [old.pop(key, None) for key in ("optimizer", "device", "averager", "schedule", "label")]
    if fixed != [_PAIRED[experiment], "cpu", None, None, None]:
        return None
    stepper = old.pop("stepper")
    if experiment == "mnist":
        return old | {key: value for key, value in stepper.items() if key != "_target_"}
    return old if stepper == {"_target_": "prodigyopt.Prodigy"} else None
