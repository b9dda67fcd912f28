"""The files in results/."""

import contextlib
import fcntl
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from experiments.base import drafts
from experiments.base.errors import DamagedDataError, ExperimentError
from experiments.data.decoding import read_lines
from experiments.driver import composing, released

CURVES = "curves.csv"
_LINUX_ONLY = ("peak_bytes",)
PROFILES = ["quick", "cpu", "paper"]  # From the smallest to the largest.


def read_csv(path: Path) -> pd.DataFrame:
    """A table that `collect` wrote, and that git or a spreadsheet may have saved since."""
    if not path.is_file():
        raise ExperimentError(f"{path} is missing")
    lines = [line for _, line in read_lines(path) if line.strip(", ")]
    header = [name.strip('" ').lower() for name in lines[0].split(",")] if lines else []
    if "profile" not in header:
        raise DamagedDataError(
            path, "its first line must name the columns, profile among them, with commas between"
        )
    if twice := [name for name in header if name and header.count(name) > 1]:
        raise DamagedDataError(path, f"it has two columns named {twice[0]}")
    try:
        table = pd.read_csv(
            io.StringIO("\n".join([",".join(header), *lines[1:]])),
            index_col=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
            dtype={"code": str, "torch": str},
        )
    except pd.errors.ParserError as error:
        raise DamagedDataError(path, str(error).strip()) from None
    for name in table.select_dtypes(exclude=["number", "bool"]):
        table[name] = table[name].map(
            lambda cell: " ".join(cell.split()) if isinstance(cell, str) else cell
        )
    _check(table, path)
    return table.loc[:, ~table.columns.str.startswith("Unnamed")]


def _check(table: pd.DataFrame, path: Path) -> None:
    def refuse(bad: pd.Series, wanted: str) -> None:
        if len(bad):
            raise DamagedDataError(
                path, f"column {bad.name} has '{bad.iloc[0]}', where it needs {wanted}"
            )

    refuse(table["profile"][~table["profile"].isin(PROFILES)], " or ".join(PROFILES))
    for name in table.columns.intersection(["finished", "last_tanh"]):
        flags = table[name]
        refuse(flags[~flags.astype(str).str.lower().isin(["true", "false"])], "True or False")
    # One cell that is no number makes pandas read a whole column of numbers as text.
    for name in table.select_dtypes(exclude="number").columns.difference(["torch", "code"]):
        cells = table[name].dropna().astype(str)
        if cells.str.fullmatch(r"[-+]?\d[-+\d.,eE%]*").any():
            refuse(cells[pd.to_numeric(cells, errors="coerce").isna()], "a number such as 0.5")


@contextlib.contextmanager
def turn(results: Path) -> Iterator[None]:
    """Keeps two commands from reading and writing a folder of results at once."""
    results.mkdir(parents=True, exist_ok=True)
    handle = os.open(results, os.O_RDONLY)
    try:
        fcntl.flock(handle, fcntl.LOCK_EX)
        yield
    finally:
        os.close(handle)


def write_text(text: str, path: Path) -> None:
    with drafts.replacing(path) as file:
        file.write(text.encode())


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_text(table.to_csv(index=False, float_format="%.7g", lineterminator="\n"), path)


def labels(table: pd.DataFrame, keys: Sequence[str]) -> pd.Series:
    """Each row's run, as text such as `profile=paper loss=familywise seed=0`."""

    def spelled(value: object) -> str:
        return f"{value:.7g}" if isinstance(value, float) else str(value)

    rows = table[list(keys)].itertuples(index=False)
    names = [
        " ".join(f"{key}={spelled(x)}" for key, x in zip(keys, row, strict=True) if pd.notna(x))
        for row in rows
    ]
    return pd.Series(names, table.index, dtype=str)


class Layout(NamedTuple):
    """How an experiment's results are stored: the `results` key of its config, and its stages."""

    keys: list[str]  # What tells the runs apart.
    step: str
    part: str
    files: dict[str, str]  # By stage.
    added: dict[str, object]  # The labels that earlier results lack, with their values.

    @classmethod
    def of(cls, experiment: str) -> "Layout":
        config = composing.written(experiment)
        files = {name: stage.get("file", CURVES) for name, stage in config.sweeps.items()}
        own = config.results
        return cls(["profile", *own.labels], own.step, own.part, files, dict(own.added))

    def read(self, path: Path) -> pd.DataFrame:
        table = read_csv(path)
        is_earlier = table.columns.intersection([*self.added]).empty
        return table.assign(**self.added) if is_earlier else table

    def file(self, stage: str) -> str:
        return self.files.get(stage, CURVES)


def _require(table: pd.DataFrame, path: Path, columns: Sequence[str]) -> None:
    if lacking := [name for name in columns if name not in table]:
        raise DamagedDataError(path, f"it has no column {lacking[0]}")


def _refuse_runs(path: Path, runs: Iterable[str], cause: str) -> None:
    if runs := list(dict.fromkeys(runs)):
        more = f" and {len(runs) - 1} more" * (len(runs) > 1)
        raise DamagedDataError(path, f"{cause}: {runs[0]}{more}")


def read_runs(folder: Path, layout: Layout) -> pd.DataFrame:
    runs = layout.read(path := folder / "runs.csv")
    _require(runs, path, [*layout.keys, "stage", "finished", "hardware", "threads"])
    if not runs["finished"].any():
        raise DamagedDataError(path, "it lists no finished run")
    names = labels(runs, layout.keys)
    _refuse_runs(path, names[names.duplicated()], "it lists a run twice")
    for column in ("stage", "hardware", "threads"):
        _refuse_runs(path, names[runs["finished"] & runs[column].isna()], f"a run has no {column}")
    if "code" not in runs:
        runs.insert(len(layout.keys) + 2, "code", runs["finished"].map({True: released.CODE}))
    return runs


def read_logged(
    folder: Path, name: str, layout: Layout, columns: Sequence[str] = ()
) -> pd.DataFrame:
    """A file of metrics, which must hold every row of the finished runs in runs.csv, and no other."""
    runs, path = read_runs(folder, layout), folder / name
    runs = runs[runs["finished"] & (runs["stage"].map(layout.file) == name)]
    if runs.empty and not path.exists():
        return pd.DataFrame(columns=[*layout.keys, layout.step, *columns])
    table = layout.read(path)
    _require(table, path, [*layout.keys, layout.step])
    if len(table) or len(runs):
        _require(table, path, columns)
    for column in table.select_dtypes(exclude=["number", "bool"]).columns.difference(layout.keys):
        if column in (layout.step, *columns) and len(cells := table[column].dropna()):
            raise DamagedDataError(path, f"column {column} has '{cells.iloc[0]}', and no number")
    runs, names = runs.set_axis(labels(runs, layout.keys)), labels(table, layout.keys)
    _refuse_runs(path, runs.index[~runs.index.isin(names)], "it lacks a run that runs.csv lists")
    _refuse_runs(path, names[~names.isin(runs.index)], "runs.csv does not list a run as finished")
    _refuse_runs(path, names[table.duplicated([*layout.keys, layout.step])], "it repeats a row of")

    table = table.reindex(columns=[*dict.fromkeys([*table, *columns])])
    filled = table[[layout.step, *columns]].notna().groupby(names).sum().reindex(runs.index)
    # Release 0.1.0 stored no counts of rows. The runs of each of its stages logged equally many.
    peers = [runs["profile"], runs["stage"]]
    rows = filled[layout.step].groupby(peers).transform("max")
    rows = runs["logged_rows"].fillna(rows) if "logged_rows" in runs else rows
    _refuse_runs(path, runs.index[filled[layout.step] != rows], "it lacks or adds rows of")
    for column in columns:
        most = filled[column].groupby([*peers, rows]).transform("max")
        _refuse_runs(
            path, runs.index[filled[column] < most], f"column {column} has empty cells for"
        )
        if len(table) and not most.any() and column not in _LINUX_ONLY:
            raise DamagedDataError(path, f"column {column} is empty")
    return table


class Results(NamedTuple):
    """One experiment's collected results under one profile. `folder` has the experiment's name."""

    folder: Path
    figures: Path
    profile: str
    runs: pd.DataFrame

    @classmethod
    def load(cls, folder: Path, figures: Path, stages: list[str] | None = None) -> "Results":
        """The largest profile that has finished as many runs of `stages` as any other."""
        runs = read_runs(folder, Layout.of(folder.name))
        counts = dict.fromkeys(runs["profile"], 0)
        runs = runs if stages is None else runs[runs["stage"].isin(stages)]
        counts |= runs.groupby("profile")["finished"].sum().to_dict()
        profile = str(max(counts, key=lambda name: (counts[name], PROFILES.index(str(name)))))
        return cls(folder, figures, profile, runs[runs["profile"] == profile])

    def table(self, *columns: str, file: str = CURVES) -> pd.DataFrame:
        """What the runs logged, checked against runs.csv. Name the `columns` that you will read."""
        table = read_logged(self.folder, file, Layout.of(self.folder.name), columns)
        return table[table["profile"] == self.profile]

    def notes(self, *columns: str) -> pd.DataFrame:
        """The finished runs, each of which must have a value in `columns`."""
        done, path = self.runs[self.runs["finished"]], self.folder / "runs.csv"
        _require(done, path, columns)
        if empty := [name for name in columns if done[name].isna().any()]:
            raise DamagedDataError(path, f"column {empty[0]} has an empty cell")
        return done

    def has(self, *stages: str) -> bool:
        """Whether a run of one of these stages has finished."""
        return bool(self.runs["finished"][self.runs["stage"].isin(stages)].any())

    def only(self, **values: object) -> "Results":
        """The same, speaking of some of the runs."""
        return self._replace(
            runs=self.runs[(self.runs[list(values)] == pd.Series(values)).all(axis=1)]
        )

    @property
    def reduced(self) -> bool:
        return self.profile != "paper"

    @property
    def hardware(self) -> str:
        done = self.runs[self.runs["finished"]]
        threads = " or ".join(f"{count:g}" for count in sorted(done["threads"].unique()))
        return f"{'; '.join(done['hardware'].unique())}, threads: {threads}"

    @property
    def missing(self) -> pd.DataFrame:
        return self.runs[~self.runs["finished"]]
