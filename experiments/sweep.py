"""Run an experiment's declared sweep: python -m experiments.sweep EXPERIMENT [OVERRIDE ...]"""

import subprocess
import sys

from hydra.errors import HydraException

from .base import config, declared
from .base.errors import ExperimentError


def _key(override: str) -> str:
    return override.partition("=")[0].removeprefix("+each.")


def sweep(experiment: str, overrides: list[str]) -> bool:
    """Run each stage as one Hydra multirun. Returns whether all of them succeeded."""
    # Where the user narrows the sweep, or picks a launcher, their choice stands.
    given = {_key(override) for override in overrides} & {
        "seed",
        "loss",
        "dataset",
        "hydra/launcher",
    }
    own = [o for o in overrides if _key(o) not in given and not o.startswith("hydra")]
    settings = config.resolved(config.compose(experiment, own))
    if unknown := set(settings["stages"]) - settings["sweeps"].keys():
        raise ExperimentError(
            f"{experiment} has no stage {unknown.pop()}: choose from {', '.join(settings['sweeps'])}"
        )
    succeeded = True
    for name in settings["stages"]:
        stage = settings["sweeps"][name]
        ours, theirs = ["hydra/launcher=joblib", *declared.arguments(stage)], overrides
        if stage.get("alone") and "hydra/launcher" not in given:
            ours, theirs = ours[1:], [o for o in overrides if not o.startswith("hydra.launcher.")]
        kept = [argument for argument in ours if _key(argument) not in given]
        if clash := {*map(_key, kept)} & {*map(_key, theirs)}:
            raise ExperimentError(
                f"stage {name} sets {clash.pop()} itself: use python -m experiments.{experiment} -m"
            )
        print(f"{experiment}, profile={settings['profile']}, stage {name}", flush=True)
        command = [sys.executable, "-m", f"experiments.{experiment}", "-m", *kept, *theirs]
        succeeded &= subprocess.run(command, check=False).returncode == 0
    return succeeded


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    try:
        sys.exit(0 if sweep(sys.argv[1], sys.argv[2:]) else 1)
    except (ExperimentError, HydraException) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
