"""Collect an experiment's declared sweep from its runs into tidy CSV files.

`runs.csv` has a row for each declared run, finished or not, and `curves.csv` has what they logged.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd

import trackexp
from experiments.base.errors import ExperimentError, as_messages
from experiments.driver import composing, declared, lifecycle, overrides, sweeping
from experiments.driver.composing import Composer
from experiments.driver.launching import Outcome
from experiments.driver.lifecycle import Planned

from .stored import Layout, labels, read_logged, read_runs, turn, write_csv

_WHERE = ("profile", "runs_dir", "data_dir", "reuse")
_BOOKKEEPING = ("shared", "code", "code_parts")


def _facts(record: trackexp.Record) -> dict[str, Any]:
    attempt = record.meta["attempts"][-1]
    return {
        "code": lifecycle.code_of(record),
        "hardware": attempt["hardware"]["gpu"] or attempt["hardware"]["cpu"],
        "threads": attempt["threads"],
        "torch": attempt["packages"]["torch"],
        **{key: fact for key, fact in record.meta["notes"].items() if key not in _BOOKKEEPING},
    }


def _look_up(run: Planned | Outcome) -> tuple[trackexp.Record | None, str]:
    """The finished run, if there is one; or what stands in its way, if anything does."""
    if isinstance(run, Outcome):
        return None, f"{run.status}: {run.detail}"
    try:
        return run.finished(), ""
    except ExperimentError as error:
        return None, f"failed: {error}"


def gather(composer: Composer, given: Sequence[str]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The declared runs, and their metrics. Of `given`, only where and how runs are made counts."""
    given = [own for own in given if overrides.root(own) in _WHERE]
    layout, runs, rows = Layout.of(composer.experiment), [], []
    for name, stage in declared.stages(composer, given)[0].items():
        found = [
            (dict(overrides.flat(settings)), *_look_up(run))
            for job in stage.jobs(composer, given)
            for settings, run in zip(job.runs, sweeping.planned(job, download=False), strict=True)
        ]
        # A stage that may be left out counts only when it has done all that it has data for.
        optional = stage.on_request or stage.needs_gpu
        if optional and any(record is None and not cause for _, record, cause in found):
            continue
        for settings, record, _ in found:
            label = {key: settings.get(key) for key in layout.keys}
            if record:
                logged = record.rows()
                facts = _facts(record) | {"logged_rows": len(logged)}
                runs.append(label | {"stage": name, "finished": True} | facts)
                # The wall clock of a run that shared the machine says nothing.
                timed = stage.alone or settings.get("clock") == "processor"
                for row in logged:
                    kept = {k: row[k] for k in row if timed or not k.endswith("_seconds")}
                    rows.append(label | {layout.step: kept.pop("step")} | kept)
            elif not optional:
                runs.append(label | {"stage": name, "finished": False})
    return (
        pd.DataFrame(runs, columns=None if runs else [*layout.keys, "stage", "finished"]),
        pd.DataFrame(rows, columns=None if rows else [*layout.keys, layout.step]),
    )


def store(runs: pd.DataFrame, curves: pd.DataFrame, folder: Path) -> str:
    """Write the results, unless that would lose a run that `folder` holds. Says why it did not."""
    layout = Layout.of(folder.name)
    if not runs["finished"].any():
        return f"no declared run has finished, so {folder} stays as it is"
    place, stages = [layout.part, "stage"], composing.written(folder.name).sweeps
    old = read_runs(folder, layout) if (folder / "runs.csv").exists() else None
    if old is not None:  # A stage that has not been begun here keeps what it has stored.
        begun = {*runs["stage"][runs["finished"]]}
        begun |= {name for name, own in stages.items() if own.get("best", {}).get("stage") in begun}
        stored_stages = labels(old[old["finished"]], place)
        runs = runs[runs["stage"].isin(begun) | ~labels(runs, place).isin(stored_stages)]
    names = labels(runs, layout.keys)
    files = labels(curves, layout.keys).map(
        dict(zip(names, runs["stage"].map(layout.file), strict=True))
    )
    tables = {name: curves[files == name] for name in dict.fromkeys(layout.files.values())}

    if old is not None:
        # A stage that may be left out is replaced only when it has been run again.
        replaced = labels(old, place).isin(labels(runs, place))
        old_names = labels(old, layout.keys)
        held, done = old[replaced & old["finished"]], runs[runs["finished"]]
        for name, stage in stages.items():
            # Other runs may have been chosen as the best, so only their number can be compared.
            if "best" in stage and (done["stage"] == name).sum() >= (held["stage"] == name).sum():
                held = held[held["stage"] != name]
        if lost := {*old_names[held.index]} - {*names[done.index]}:
            return f"{folder} holds {len(lost)} runs that these lack, so it stays as it is"
        staying = old[~replaced & ~old_names.isin(names)]
        for name in {*staying["stage"].map(layout.file)}:
            stored = read_logged(folder, name, layout)
            stays = stored[labels(stored, layout.keys).isin(old_names[staying.index])]
            tables[name] = pd.concat([tables[name], stays]) if len(stays) else tables[name]
        runs = pd.concat([runs, staying]) if len(staying) else runs
    for name, table in (tables | {"runs.csv": runs}).items():
        if len(table) or (folder / name).exists():
            write_csv(table, folder / name)
    return ""


def collect(composer: Composer, given: Sequence[str], results: Path) -> str:
    """Gather and store. Returns a line that says how it went."""
    runs, curves = gather(composer, given)
    with turn(results):
        obstacle = store(runs, curves, results / composer.experiment)
    count = f"{runs['finished'].sum()} of {len(runs)} declared runs have finished"
    return f"{composer.experiment}: {count}{f'; {obstacle}' * bool(obstacle)}."


def folder(base: Path, given: Sequence[str]) -> Path:
    """Output from stand-in data stays apart, in `quick`."""
    profiles = [overrides.parsed(own).value() for own in given if overrides.key(own) == "profile"]
    return base / "quick" if profiles[-1:] == ["quick"] else base


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.collect", description=__doc__)
    parser.add_argument("experiment", choices=composing.names())
    parser.add_argument("overrides", nargs="*", help="profile=, runs_dir=, data_dir= or reuse=")
    parser.add_argument("--results", type=Path, default=Path("results"))
    args = parser.parse_intermixed_args()
    given = [overrides.standard(override) for override in args.overrides]
    if unread := [own for own in given if overrides.root(own) not in _WHERE]:
        parser.error(f"the declared sweep is collected, so {unread[0]} cannot take effect")
    print(collect(Composer(args.experiment), given, folder(args.results, given)))


if __name__ == "__main__":
    with as_messages():
        main()
