"""Commands and sweeps, as real processes."""

import pytest

import trackexp

# A loss that fails, or kills its process, for one seed each while a marker file exists.
FAULTY = """
import os, pathlib, signal, torch

def criterion():
    if torch.initial_seed() == 1 and pathlib.Path("raise").exists():
        raise RuntimeError("on purpose")
    if torch.initial_seed() == 2 and pathlib.Path("kill").exists():
        os.kill(os.getpid(), signal.SIGKILL)
    return torch.nn.CrossEntropyLoss()
"""
SWEEP = ["experiments.uci", "-m", "profile=quick", "criterion._target_=faulty.criterion"]


def finished_seeds(root):
    runs = trackexp.read_runs(root / "runs")
    return sorted(runs.loc[runs["status"] == "finished", "seed"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["loss=hinge"], "Could not find 'loss/hinge'"),
        (["epoch=3"], "mnist does not read the key epoch"),
        (["profile=cpu"], "mnist has no profile=cpu: choose from paper, quick"),
        ([], "train-images-idx3-ubyte: not found. Get it from https://"),
    ],
)
def test_bad_input_gives_one_message(command, arguments, message):
    done = command("experiments.mnist", *arguments)
    assert done.returncode == 1
    assert message in done.stderr
    assert "Traceback" not in done.stderr


def test_a_sweep_lists_all_that_went_wrong_and_a_rerun_does_only_that(command, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    for marker in ("raise", "kill"):
        (tmp_path / marker).touch()
    sweep = [*SWEEP, "seed=range(4)", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    first = command(*sweep)
    survivors = finished_seeds(tmp_path)
    assert first.returncode == 1
    assert "missing: seed=2" in first.stderr
    assert all(f": seed={seed}:" in first.stderr for seed in {0, 1, 2, 3} - set(survivors))

    for marker in ("raise", "kill"):
        (tmp_path / marker).unlink()
    second = command(*sweep)
    assert second.returncode == 0
    assert f"{4 - len(survivors)} runs made, {len(survivors)} finished before" in second.stdout
    assert finished_seeds(tmp_path) == [0, 1, 2, 3]


def test_submitit_with_a_run_that_raises(command, tmp_path):
    (tmp_path / "faulty.py").write_text(FAULTY)
    (tmp_path / "raise").touch()
    done = command(
        *SWEEP,
        "dataset=iris,wine",
        "+each.seed=[1,2]",
        "hydra/launcher=submitit_local",
        "threads=null",
    )
    assert done.returncode == 1
    assert all(f"failed: dataset={name} seed=1: " in done.stderr for name in ("iris", "wine"))
    assert finished_seeds(tmp_path) == [2, 2]
    assert {run.meta["attempts"][0]["threads"] for run in trackexp.records(tmp_path / "runs")} == {
        1
    }


def test_the_slurm_launcher_composes(command):
    assert (
        "SlurmLauncher"
        in command("experiments.uci", "hydra/launcher=slurm", "--cfg", "hydra").stdout
    )


@pytest.mark.parametrize(("dataset", "status"), [("miniboone", 0), ("iris", 1)])
def test_only_an_optional_set_may_be_missing(command, dataset, status):
    done = command("experiments.uci", "-m", f"dataset={dataset}")
    assert done.returncode == status
    assert f"{dataset}.txt: not found" in done.stderr
