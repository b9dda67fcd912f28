"""The command that each experiment's module starts.

An experiment is a module of `experiments` with:
    Config                          the types of its config's keys (see `schema`)
    files(config) -> list[Path]     fetches the data, and names the files that the run reads
    run(config, run)                trains or measures, and logs to the trackexp run
One that continues from checkpoints also sets RESUMES = True. One that reports its peak memory
sets OWN_PROCESS = True, and each of its timed runs then starts in a fresh process.
"""

import argparse
import sys

import hydra

from ..driver import composing, overrides, sweeping
from ..driver.composing import Composer
from .errors import ExperimentError, as_messages


def main(experiment: str) -> None:
    parser = argparse.ArgumentParser(f"python -m experiments.{experiment}", add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--multirun", "-m", action="store_true")
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--config-name", "-cn")
    with as_messages():
        if {argument.partition("=")[0] for argument in sys.argv[1:]} & _SHOWING:
            return _show(experiment)
        args = parser.parse_intermixed_args()
        composer = Composer(experiment, args.config_name, args.config_dir)
        given = [overrides.standard(override) for override in args.overrides]
        if declared := {overrides.root(override) for override in given} & {*composing.DECLARATION}:
            raise ExperimentError(f"only `make {experiment}` reads the key {declared.pop()}")
        succeeded = sweeping.command(composer, given, args.multirun)
    sys.exit(0 if succeeded else 1)


# Hydra's flags that show something and run nothing.
_SHOWING = {
    *[
        "--help",
        "-h",
        "--hydra-help",
        "--version",
        "--cfg",
        "-c",
        "--info",
        "-i",
        "--shell-completion",
        "-sc",
    ]
}


def _show(experiment: str) -> None:
    composer = Composer(experiment)
    for place, argument in enumerate(sys.argv):
        if place and "=" in argument and not argument.startswith("-"):
            sys.argv[place] = composer.in_full(overrides.standard(argument))
    hydra.main(str(composing.CONFIGS), experiment, version_base="1.3")(lambda _: None)()
