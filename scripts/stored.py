"""The files in results/."""

import io
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from experiments.base import drafts
from experiments.base.errors import DamagedDataError
from experiments.data.decoding import read_lines

PROFILES = ["quick", "cpu", "paper"]  # From the smallest to the largest.


def read_csv(path: Path) -> pd.DataFrame:
    """A table that `collect` wrote, and that git or a spreadsheet may have saved since."""
    lines = [line for _, line in read_lines(path) if line.strip(", ")]
    header = [name.strip('" ').lower() for name in lines[0].split(",")] if lines else []
    if "profile" not in header:
        raise DamagedDataError(
            path, "its first line must name the columns, profile among them, with commas between"
        )
    try:
        table = pd.read_csv(
            io.StringIO("\n".join([",".join(header), *lines[1:]])),
            index_col=False,
            skipinitialspace=True,
            keep_default_na=False,
            na_values=[""],
        )
    except pd.errors.ParserError as error:
        raise DamagedDataError(path, str(error).strip()) from None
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
    for name in table.select_dtypes(exclude="number").columns.difference(["torch"]):
        cells = table[name].dropna().astype(str)
        if cells.str.fullmatch(r"[-+]?\d[-+\d.,eE%]*").any():
            refuse(cells[pd.to_numeric(cells, errors="coerce").isna()], "a number such as 0.5")


def write_text(text: str, path: Path) -> None:
    with drafts.replacing(path) as file:
        file.write(text.encode())


def write_csv(table: pd.DataFrame, path: Path) -> None:
    write_text(table.to_csv(index=False, float_format="%.7g", lineterminator="\n"), path)


class Results(NamedTuple):
    """One experiment's collected results under one profile."""

    folder: Path
    figures: Path
    profile: str
    runs: pd.DataFrame

    @classmethod
    def load(cls, folder: Path, figures: Path, stages: list[str] | None = None) -> "Results":
        """The largest profile that has finished as many runs of `stages` as any other."""
        runs = read_csv(folder / "runs.csv")
        runs = runs if stages is None else runs[runs["stage"].isin(stages)]
        counts = runs.groupby("profile")["finished"].sum().to_dict()
        profile = str(max(counts, key=lambda name: (counts[name], PROFILES.index(str(name)))))
        return cls(folder, figures, profile, runs[runs["profile"] == profile])

    def table(self, name: str = "curves.csv") -> pd.DataFrame:
        table = read_csv(self.folder / name)
        return table[table["profile"] == self.profile]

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
