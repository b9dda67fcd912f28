"""Collect an experiment's declared sweep from its runs into tidy CSV files.

`runs.csv` has a row for each declared run, finished or not, and `curves.csv` has what they logged.
"""

import argparse
import itertools
import sys
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

import trackexp
from experiments.base import config, declared, lifecycle
from experiments.base.errors import ExperimentError, MissingDataError

from .stored import PROFILES, read_csv, write_csv, write_text


class Layout(NamedTuple):
    keys: list[str]  # What tells the runs apart.
    step: str = "step"
    part: str = "profile"  # Results with different values of this key stand side by side.


LAYOUTS = {
    "timing": Layout(["device"], part="device"),
    "support": Layout(["seed"]),
    "mnist": Layout(["loss", "last_tanh", "seed"]),
    "uci": Layout(["dataset", "loss", "seed"], "iterations"),
    "proportions": Layout(["dataset", "loss"]),
    "cifar100": Layout(["optimizer", "loss", "seed"], "epoch"),
    "language": Layout(["loss", "seed"]),
}


def _facts(record: trackexp.Record) -> dict[str, Any]:
    attempt = record.meta["attempts"][-1]
    return {
        "hardware": attempt["hardware"]["gpu"] or attempt["hardware"]["cpu"],
        "threads": attempt["threads"],
        "torch": attempt["packages"]["torch"],
        **{key: fact for key, fact in record.meta["notes"].items() if key != "shared"},
    }


def _look_up(settings: config.Settings) -> tuple[trackexp.Record | None, str]:
    """The finished run, if there is one; or what stands in its way, if anything does."""
    try:
        return lifecycle.finished(settings), ""
    except ExperimentError as error:
        optional = isinstance(error, MissingDataError) and error.optional
        return None, f"{'(optional) ' * optional}{error}"


def gather(experiment: str, overrides: list[str]) -> tuple[pd.DataFrame, pd.DataFrame, list[str]]:
    """The declared runs, their metrics, and a line for each thing that is missing."""
    layout, runs, rows = LAYOUTS[experiment], [], []
    declaration = config.resolved(config.compose(experiment, overrides))
    gaps: dict[str, None] = {}
    for stage, members in itertools.groupby(
        declared.runs(experiment, overrides), lambda run: run[0]
    ):
        found = [(settings, *_look_up(settings)) for _, settings in members]
        # A stage that is run on request counts only when it has done all that it has data for.
        on_request = stage not in declaration["stages"]
        if on_request and any(record is None and not cause for _, record, cause in found):
            continue
        for settings, record, cause in found:
            label = {key: settings[key] for key in ("profile", *layout.keys)}
            if record:
                runs.append(label | {"stage": stage, "finished": True} | _facts(record))
                for row in record.rows():
                    # The clock of a run that shared the machine says nothing.
                    clocks = [] if settings["alone"] else [k for k in row if k.endswith("_seconds")]
                    rows.append(label | {key: row[key] for key in row if key not in clocks})
            elif not on_request:
                runs.append(label | {"stage": stage, "finished": False})
                name = " ".join(f"{key}={value}" for key, value in label.items())
                gaps[f"{experiment}: {cause or f'{name} has not finished'}"] = None
    curves = pd.DataFrame(rows, columns=None if rows else [*label, "step"])
    curves.insert(len(label), layout.step, curves.pop("step"))
    return pd.DataFrame(runs), curves, list(gaps)


def store(experiment: str, runs: pd.DataFrame, curves: pd.DataFrame, folder: Path) -> list[str]:
    """Write the results, unless that would lose a run that `folder` holds."""
    layout = LAYOUTS[experiment]
    tables = {"curves.csv": curves, "runs.csv": runs}
    if experiment == "cifar100":
        is_sgd = curves["optimizer"] == "sgd"
        tables = {"sgd.csv": curves[is_sgd], "curves.csv": curves[~is_sgd], "runs.csv": runs}
    if not runs["finished"].any():
        return [f"{experiment}: no run has finished, so {folder} stays as it is"]

    if (folder / "runs.csv").exists():
        old = read_csv(folder / "runs.csv")
        # A stage that is run on request is replaced only when it has been run again.
        replaced = old[old[layout.part].isin(runs[layout.part]) & old["stage"].isin(runs["stage"])]
        key = ["profile", *layout.keys]

        def labels(table: pd.DataFrame) -> pd.MultiIndex:
            return pd.MultiIndex.from_frame(table[key])

        lost = labels(replaced[replaced["finished"]]).difference(labels(runs[runs["finished"]]))
        if len(lost):
            return [
                f"{experiment}: {folder} holds {len(lost)} runs that these lack, so it stays as it is"
            ]
        for name, table in tables.items():
            stored = read_csv(folder / name)
            stays = stored[~labels(stored).isin(labels(replaced))]
            tables[name] = pd.concat([table, stays]) if len(stays) else table
    for name, table in tables.items():
        write_csv(table, folder / name)
    return []


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.collect", description=__doc__)
    parser.add_argument("experiment", choices=LAYOUTS)
    parser.add_argument("--profile", default="paper", choices=PROFILES)
    parser.add_argument("--runs", type=Path, default=Path("runs"))
    parser.add_argument(
        "--results", type=Path, default=Path("results"), help="quick results go to its quick/"
    )
    args = parser.parse_args()
    runs_dir = str(args.runs).replace("'", r"\'")
    results = args.results / "quick" if args.profile == "quick" else args.results
    try:
        runs, curves, gaps = gather(
            args.experiment, [f"profile={args.profile}", f"runs_dir='{runs_dir}'", "download=false"]
        )
        gaps += store(args.experiment, runs, curves, results / args.experiment)
    except (ExperimentError, trackexp.FormatError) as error:
        sys.exit(f"error: {error}")
    print(
        f"{args.experiment}: {runs['finished'].sum()} of {len(runs)} declared runs have finished."
    )
    # `make` repeats these lines at its very end.
    write_text("".join(f"{gap}\n" for gap in gaps), args.runs / f"{args.experiment}.missing")


if __name__ == "__main__":
    main()
