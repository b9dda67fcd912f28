"""A run's identity includes its code, and what release 0.1.0 stored stays usable."""

import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pandas as pd
import pytest

import pyfamilywise
import trackexp
from experiments.driver import code, composing
from scripts import collect

ROOT = Path(__file__).parents[1]


def forget():
    """As a new process would."""
    for cached in (code._code, code._source, code._places, code._package_hash):
        cached.cache_clear()


@pytest.fixture(autouse=True)
def fresh():
    forget()
    yield
    forget()


def test_a_changed_loss_makes_the_run_again_and_says_why(planned, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_scale.py").write_text("SCALE = 1")
    (tmp_path / "my_loss.py").write_text("import my_scale\nfrom torch.nn import CrossEntropyLoss")
    arguments = ["uci", "iterations=[2]", "criterion._target_=my_loss.CrossEntropyLoss"]
    assert [planned(*arguments).make()[1] for _ in range(2)] == [True, False]
    (tmp_path / "my_scale.py").write_text("SCALE = 2")
    forget()
    assert "other code (my_scale changed)" in planned(*arguments).why_again()
    assert [planned(*arguments, *more).make()[1] for more in (["reuse=true"], [])] == [False, True]


def test_the_code_is_what_decides_the_result_and_no_more(planned):
    parts = planned("mnist").code.parts.keys()
    assert parts >= {
        *("experiments.mnist", "experiments.base.optimizer", "experiments.data.images"),
        *("experiments.models.hyper_adam", "gradient-descent-the-ultimate-optimizer"),
        *("pyfamilywise", "torch"),
    }
    foreign = ("experiments.uci", "experiments.data.uci", "experiments.driver", "scripts", "dog")
    assert [name for name in parts if name.startswith(foreign)] == []
    other = planned("uci", "loss=cross_entropy").code.parts
    assert ("prodigyopt" in other, "pyfamilywise" in other) == (True, False)


@pytest.mark.parametrize("pattern", ["*.py", "*.so"])
def test_the_librarys_sources_and_kernels_count(planned, tmp_path, monkeypatch, pattern):
    for folder in pyfamilywise.__path__:
        shutil.copytree(folder, tmp_path / "copy", dirs_exist_ok=True)
    monkeypatch.setattr(pyfamilywise, "__path__", [str(tmp_path / "copy")])
    before = planned("uci").code
    with max((tmp_path / "copy").rglob(pattern)).open("ab") as file:
        file.write(b"\n")
    forget()
    assert planned("uci").code.changes(before.parts) == ["pyfamilywise"]


@pytest.fixture
def released(tmp_path, monkeypatch):
    """Quick runs by release 0.1.0, with their lists of packages shortened. CIFAR-100's is cut."""
    with tarfile.open(Path(__file__).with_name("runs-0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    return {run.name: run for run in trackexp.records("runs")}


@pytest.mark.parametrize(
    "arguments",
    [
        ["uci"],
        ["mnist", "epochs=1"],
        ["proportions"],
        ["support"],
    ],
    ids=lambda arguments: arguments[0],
)
def test_released_runs_are_reused_on_request(released, planned, arguments):
    assert "other code (v0.1.0)" in planned(*arguments).why_again()
    assert planned(*arguments).finished() is None
    path, made = planned(*arguments, "reuse=true").make()
    assert (path.name, made) == (released[arguments[0]].run_id, False)
    assert planned(*arguments, "reuse=true", "threads=3").finished() is None


def test_a_released_run_stands_for_no_other_optimizer(released, planned):
    for more in ("optimizer=dog", "stepper.d0=1e-3"):
        assert planned("uci", "reuse=true", more).finished() is None


def test_released_runs_are_collected(released, tmp_path):
    given = ["profile=quick", "reuse=true"]
    collect.collect(composing.Composer("support"), given, tmp_path / "results")
    assert pd.read_csv("results/support/runs.csv")["code"].tolist() == ["v0.1.0"]


@pytest.mark.parametrize("reuse", [True, False])
def test_a_released_checkpoint_is_resumed_on_request(released, run_of, reuse):
    cut = released["cifar100"]
    first_epoch = cut.rows()[0]
    short = ["width=1", "max_steps=2", "epochs=2", "batch_size=16", "precision=float32"]
    run = run_of("cifar100", *short, f"reuse={reuse}")
    kept = run.run_id == cut.run_id, run.rows()[0] == first_epoch
    assert (*kept, run.meta["notes"]["code"].startswith("v0.1.0+")) == (reuse,) * 3
    assert [row["step"] for row in run.rows()] == [1, 2]


TOY = {
    "experiments/toy.py": """
from .base import app

def files(config):
    return []

def run(config, run):
    run.log({"score": config.lr * config.seed})

if __name__ == "__main__":
    app.main("toy")
""",
    "configs/toy.yaml": """
defaults: [base, _self_]
experiment: toy
lr: 0.5
sweeps: {all: {alone: true, grid: {seed: [1, 2]}}}
""",
    "scripts/sections/toy.py": """
from ..markup import Section

TITLE, CHOICES, HAS_CLAIMS = "Toy", "None.", False

def section(results):
    return Section([], [f"The scores add up to {results.table('score')['score'].sum()}."])
""",
}


def test_an_experiment_is_three_files_and_runs_through_make(tmp_path):
    for name in ("experiments", "configs", "scripts"):
        shutil.copytree(ROOT / name, tmp_path / name)
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, tmp_path)
    for name, text in TOY.items():
        (tmp_path / name).write_text(text)
    # An editable install would lead back to the checkout, so its import hook is left out.
    places = [
        *(Path(package.__file__).parents[1] for package in (pyfamilywise, trackexp)),
        *sys.path,
    ]
    done = subprocess.run(
        ["make", "toy", "PROFILE=quick", f"PYTHON={sys.executable} -S"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, places)), "MAKEFLAGS": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "The scores add up to 1.5." in (tmp_path / "results/quick/REPORT.md").read_text("utf-8")
