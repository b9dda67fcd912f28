"""Run an experiment's declared sweep: python -m experiments.sweep EXPERIMENT [OVERRIDE ...]"""

import subprocess
import sys

from hydra.errors import HydraException

from .base import config, declared
from .base.errors import ExperimentError


def sweep(experiment: str, overrides: list[str]) -> bool:
    """Run each stage as one Hydra multirun. Returns whether all of them succeeded."""
    own = [override for override in overrides if not override.startswith("hydra")]
    settings = config.resolved(config.compose(experiment, own))
    if unknown := set(settings["stages"]) - settings["sweeps"].keys():
        raise ExperimentError(
            f"{experiment} has no stage {unknown.pop()}: choose from {', '.join(settings['sweeps'])}"
        )
    succeeded = True
    for name in settings["stages"]:
        stage = settings["sweeps"][name]
        launcher = f"hydra/launcher={'basic' if stage.get('alone') else 'joblib'}"
        # Where the user gives a key, such as the launcher or the seeds, theirs stands.
        given = {override.partition("=")[0] for override in overrides}
        ours = [launcher, *declared.arguments(stage)]
        kept = [a for a in ours if a.partition("=")[0].removeprefix("+each.") not in given]
        print(f"{experiment}, profile={settings['profile']}, stage {name}", flush=True)
        command = [sys.executable, "-m", f"experiments.{experiment}", "-m", *kept, *overrides]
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
