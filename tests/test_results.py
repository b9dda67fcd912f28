"""From runs to results, and from results to verdicts."""

import io
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest

from experiments.base.errors import DamagedDataError, ExperimentError
from experiments.driver import declared
from experiments.driver.composing import Composer
from experiments.driver.lifecycle import Planned
from scripts import collect, markup, publish, verdicts
from scripts.sections import mnist
from scripts.stored import Results, read_csv
from scripts.verdicts import Claim, Interval, Verdict

ROOT = Path(__file__).parents[1]
RUNS = """profile,seed,finished,hardware,torch,error
paper,0,True,"13th Gen (family 6, model 2)",2.14.1,1.5e-05
paper,1,False,,,
"""
RESAVED = {
    "windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "capitals": lambda text: text.replace("True", "TRUE").replace("profile,seed", "Profile,SEED"),
    "empty rows": lambda text: ",,,,,\n" + text.replace("\n", "\n,,,,,\n \n"),
    "empty column": lambda text: text.replace("\n", ",\n"),
    "spaces": lambda text: text.replace("paper,", "paper , ").replace("seed,", " seed ,"),
}


@pytest.mark.parametrize(
    ("counts", "low", "high", "p_value"),
    [((15, 9), 0.431, 0.819, 0.3075), ((44, 22), 0.553, 0.780, 0.0092)],
)
def test_wald_on_the_papers_counts(counts, low, high, p_value):
    share, p = verdicts.wald(*counts)
    assert (round(share.low, 3), round(share.high, 3), round(p, 4)) == (low, high, p_value)


def test_the_rules():
    assert verdicts.mean_interval([1, 2, 3]) == pytest.approx((2, 2 - 2.4841, 2 + 2.4841), abs=1e-4)
    assert math.isnan(verdicts.wald(0, 0)[1])
    intervals = [
        Interval(2, 1, 3),
        Interval(0, -1, 1),
        Interval(-2, -3, -1),
        verdicts.mean_interval([5]),
    ]
    words = ["reproduced", "inconclusive", "not reproduced", "inconclusive"]
    assert [verdicts.above(interval).word for interval in intervals] == words
    assert verdicts.below(intervals[2]).word == "reproduced"
    assert verdicts.across("x", {1: Verdict(words[0]), 2: Verdict(words[2])}) == (
        "inconclusive",
        "it depends on x",
    )
    assert (
        verdicts.capped(Claim("", "", "", "", Verdict(words[2])), "cpu").verdict.word
        == "inconclusive"
    )


def test_names_stay_text():
    assert markup.text("a|b\n<i>_c_ d_e") == r"a\|b \<i\>\_c\_ d_e"
    assert markup.latex_text(r"a_b & \c") == r"a\_b \& \textbackslash{}c"


@pytest.mark.parametrize("saved", RESAVED.values(), ids=RESAVED)
def test_results_saved_by_git_or_a_spreadsheet(tmp_path, saved):
    (path := tmp_path / "runs.csv").write_bytes(saved(RUNS).encode())
    pd.testing.assert_frame_equal(read_csv(path), pd.read_csv(io.StringIO(RUNS)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "its first line must name the columns"),
        (RUNS.replace(",", ";"), "with commas between"),
        (RUNS.replace("1.5e-05", '"0,5"'), "column error has '0,5', where it needs a number"),
        (RUNS.replace("paper,1", "paper,#REF!"), "column seed has '#REF!'"),
        (RUNS.replace("True", "WAHR"), "column finished has 'WAHR'"),
        (RUNS + "Total,1\n", "column profile has 'Total'"),
        (RUNS + "paper,2,True,,,0,5\n", "Expected 6 fields in line 4"),
    ],
)
def test_results_that_could_be_misread_are_refused(tmp_path, text, message):
    (path := tmp_path / "runs.csv").write_text(text)
    with pytest.raises(DamagedDataError, match=message):
        read_csv(path)


def test_collecting(tmp_path, run_of):
    composer, given = Composer("uci"), ["profile=quick", f"runs_dir={tmp_path / 'runs'}"]
    folder = tmp_path / "results" / "uci"
    jobs = declared.stages(composer, given)[0]["study"].jobs(composer, given)
    study = [Planned(settings) for job in jobs for settings in job.runs]
    for run in study[:11]:
        run.make()
    for undeclared in ("validation_share=0.5", "threads=2", "optimizer=adam"):
        run_of("uci", "dataset=digits", undeclared)
    run_of("uci", "loss=sparsemax")  # One run of a stage that is run on request.
    runs, curves = collect.gather(composer, given)
    assert (runs["finished"].sum(), len(runs), set(curves["dataset"])) == (11, 24, {"iris", "wine"})
    assert collect.store(runs, curves, folder) == ""
    assert set(read_csv(folder / "runs.csv")["code"].dropna()) == {r.code.digest for r in study}

    publish.publish(folder.parent, tmp_path / "figures")
    assert "13 of 24 declared runs are missing" in (folder.parent / "REPORT.md").read_text("utf-8")
    wald = pd.read_csv(folder / "wald.csv")
    assert wald[["familywise", "cross_entropy", "ties"]].sum(axis=1).tolist() == [2, 2, 2, 0, 0, 0]

    before = (folder / "curves.csv").read_bytes()
    shutil.rmtree(study[0].finished().path)
    study[12].make()
    assert "holds 1 runs that these lack" in collect.store(*collect.gather(composer, given), folder)
    assert (folder / "curves.csv").read_bytes() == before


FACTS = {"stage": "timed", "hardware": "a CPU", "threads": 2}
LATER = {"model": "cifar", "criterion.temperature": None}


def test_a_smaller_profile_never_replaces_a_larger(tmp_path):
    for profile, accuracy in (("paper", 0.7), ("cpu", 0.2), ("cpu", 0.3)):
        label = {"profile": [profile], "optimizer": "dog", "loss": "familywise", "seed": 0}
        runs = pd.DataFrame(label | LATER | FACTS | {"finished": True})
        curves = pd.DataFrame(label | LATER | {"epoch": 1, "test_accuracy": accuracy})
        collect.store(runs, curves, tmp_path / "cifar100")
    stored = read_csv(tmp_path / "cifar100" / "curves.csv")
    assert stored.set_index("profile")["test_accuracy"].to_dict() == {"paper": 0.7, "cpu": 0.3}


def test_a_stage_that_is_run_alone_joins_the_stored_ones(tmp_path):
    for made in ("timed", "sgd"):
        label = {"profile": "cpu", "optimizer": ["dog", "sgd"], "loss": "familywise", "seed": 0}
        runs = pd.DataFrame(label | LATER | FACTS | {"stage": ["timed", "sgd"]})
        runs["finished"] = runs["stage"] == made
        curves = pd.DataFrame(label | LATER | {"epoch": 1})[runs["finished"]]
        assert collect.store(runs, curves, tmp_path / "cifar100") == ""
    tables = {path.name: read_csv(path) for path in (tmp_path / "cifar100").iterdir()}
    assert {name: len(table) for name, table in tables.items()} == {
        "runs.csv": 2,
        "curves.csv": 1,
        "sgd.csv": 1,
    }
    assert tables["runs.csv"]["finished"].all()


def test_a_larger_profile_is_drawn_once_it_is_as_complete(tmp_path):
    (folder := tmp_path / "support").mkdir()
    for finished, drawn in ((False, "cpu"), (True, "paper")):
        runs = {"profile": ["cpu", "cpu", "paper", "paper"], "finished": [True] * 3 + [finished]}
        pd.DataFrame(runs | FACTS | {"seed": [0, 1, 0, 1]}).to_csv(folder / "runs.csv")
        assert Results.load(folder, tmp_path).profile == drawn


def blanked(table):
    return table.assign(test_accuracy=table["test_accuracy"].mask(table.index == 24))


DAMAGE = {
    "curves.csv is damaged: it lacks a run that runs.csv lists: .*seed=2": lambda t: t[
        t["seed"] < 2
    ],
    "curves.csv is damaged: it lacks a run .* and 119 more": lambda t: t[:0],
    "curves.csv is damaged: it has no column test_accuracy": lambda t: t.rename(
        columns={"test_accuracy": "accuracy"}
    ),
    "curves.csv is damaged: it has no column train_seconds": lambda t: t.drop(
        columns="train_seconds"
    ),
    "curves.csv is damaged: it has no column seed": lambda t: t.drop(columns="seed"),
    "curves.csv is damaged: it repeats a row": lambda t: pd.concat([t, t[:1]]),
    "curves.csv is damaged: it lacks or adds rows": lambda t: t.drop(24),
    "curves.csv is damaged: column test_accuracy has empty cells": blanked,
    "curves.csv is damaged: runs.csv does not list a run": lambda t: pd.concat(
        [t, t[:1].assign(seed=99)]
    ),
    "curves.csv is damaged: column test_accuracy has '.*no number": lambda t: t.assign(
        test_accuracy="x"
    ),
    "curves.csv is missing": None,
    "runs.csv is damaged: it lists no finished run": lambda t: t[:0],
    "runs.csv is damaged: it lists a run twice": lambda t: pd.concat([t, t[:1]]),
    "runs.csv is damaged: it has no column finished": lambda t: t.drop(columns="finished"),
    "runs.csv is missing": None,
}


@pytest.mark.parametrize("release", ["today", "0.1.0"])
@pytest.mark.parametrize("message", DAMAGE)
def test_results_are_checked_against_their_runs(tmp_path, message, release):
    folder = shutil.copytree(ROOT / "results" / "mnist", tmp_path / "mnist")
    if release == "0.1.0":
        as_released(folder)
    path = folder / message.partition(" ")[0]
    if DAMAGE[message]:
        DAMAGE[message](pd.read_csv(path)).to_csv(path, index=False)
    else:
        path.unlink()
    with pytest.raises(ExperimentError, match=message):
        mnist.section(Results.load(folder, tmp_path))


def as_released(folder):
    runs = pd.read_csv(folder / "runs.csv", dtype=str)
    runs.drop(columns=["code", "logged_rows"]).to_csv(folder / "runs.csv", index=False)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("results/*/runs.csv")), ids=lambda p: p.parent.name
)
def test_each_committed_run_names_its_code(path):
    runs = read_csv(path)
    assert runs["code"].notna().tolist() == runs["finished"].tolist()


def test_the_committed_results_give_the_committed_report_also_as_0_1_0_stored_them(tmp_path):
    results = shutil.copytree(
        ROOT / "results", tmp_path / "results", ignore=shutil.ignore_patterns("quick")
    )
    (results / "REPORT.md").unlink()
    for path in results.glob("*/runs.csv"):
        if set(read_csv(path)["code"].dropna()) == {"v0.1.0"}:
            as_released(path.parent)
    publish.publish(results, tmp_path / "figures")
    assert (results / "REPORT.md").read_text("utf-8") == (ROOT / "results" / "REPORT.md").read_text(
        "utf-8"
    )
    drawn = {path.name for path in (tmp_path / "figures").iterdir()}
    assert drawn == {
        path.name for kind in ("png", "pdf") for path in (ROOT / "figures").glob(f"*.{kind}")
    }
    assert {name[:4] for name in drawn} >= {f"fig{number}" for number in range(1, 8)}
