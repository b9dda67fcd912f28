"""The files in results/."""

from pathlib import Path
from typing import NamedTuple

import pandas as pd

PROFILES = ["quick", "cpu", "paper"]  # From the smallest to the largest.


def read_csv(path: Path) -> pd.DataFrame:
    return pd.read_csv(path, keep_default_na=False, na_values=[""])


def write_text(text: str, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(text, "utf-8")
    draft.replace(path)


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
