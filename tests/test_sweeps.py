"""Commands and sweeps, as real processes."""

import concurrent.futures
import itertools
import json
import os

import pytest
import submitit
import torch
import yaml
from hydra.core.hydra_config import HydraConfig

import trackexp
from experiments.base import drafts
from experiments.driver import composing, declared, turns
from scripts import reproduce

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


def test_a_sweep_keeps_its_runs_and_its_command_whatever_hydra_does(command, tmp_path):
    arguments = [
        *("profile=quick", "loss=familywise,cross_entropy", "+each.seed=[0,1]"),
        *("hydra/launcher=joblib", "hydra.launcher.n_jobs=2"),
        *("hydra.job.chdir=true", "hydra.sweep.subdir=${loss}"),
    ]
    done = command("experiments.uci", "-m", *arguments)
    assert done.returncode == 0, done.stderr
    assert "4 runs made" in done.stdout
    runs = trackexp.records(tmp_path / "runs")
    assert [run.meta["attempts"][0]["command"][2:] for run in runs] == [
        ["experiments.uci", "-m", *arguments]
    ] * 4
    scores = [run.rows()[-1]["test_accuracy"] for run in runs if run.config["loss"] == "familywise"]
    row = next(line.split() for line in done.stdout.splitlines() if "familywise" in line)
    assert (row[1], float(row[2])) == ("2", pytest.approx(sum(scores) / 2, abs=1e-3))


@pytest.mark.parametrize("experiment", composing.names())
def test_a_config_can_be_shown_resolved(experiment, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["app", "--cfg", "job", "--resolve", "+seed=3"])
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)  # Hydra would leave it set.
    composing.module(experiment).app.main(experiment)
    shown = capsys.readouterr().out
    assert yaml.safe_load(shown)["seed"] == 3
    assert "${" not in shown


def test_two_sweeps_at_once_make_each_run_once_and_time_it_alone(command, tmp_path):
    sweep = [
        "scripts.reproduce",
        "mnist",
        "profile=quick",
        "stages=[recipe,ablation]",
        "--no-publish",
    ]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda _: command(*sweep), range(2)))
    assert [one.returncode for one in done] == [0, 0], done[0].stderr + done[1].stderr
    runs = [run.meta for run in trackexp.records(tmp_path / "runs" / "quick")]
    assert len(runs) == 8
    assert all(a["ended"] <= b["attempts"][0]["started"] for a, b in itertools.pairwise(runs))


def test_a_timed_run_and_any_other_never_overlap():
    def enter(alone):
        with turns.machine(alone, stand_in=False):
            pass

    for first, second in ((True, True), (True, False), (False, True)):
        with concurrent.futures.ThreadPoolExecutor() as pool:
            with turns.machine(first, stand_in=False):
                waiting = pool.submit(enter, second)
                assert not concurrent.futures.wait([waiting], timeout=0.2).done
            waiting.result(timeout=30)


def test_a_run_knows_whether_it_had_company():
    with turns.machine(False, stand_in=False) as first:
        assert not first()
        with turns.machine(False, stand_in=True) as second:
            assert second()
        assert first()


def test_two_writers_have_a_draft_each(tmp_path):
    with drafts.replacing(tmp_path / "file") as outer:
        outer.write(b"outer")
        with drafts.replacing(tmp_path / "file") as inner:
            inner.write(b"the inner one")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"outer"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    """Stand-ins for Slurm's commands. The first job of an array dies, and the others wait."""
    commands = {
        "srun": "",
        "sbatch": 'cat "$1" >> submitted; echo "Submitted batch job $(grep -c "^#!" submitted)"',
        "sacct": 'echo "JobID|State|NodeList"; for n in 1 2; do echo "$n|FAILED|a"; '
        'echo "${n}_0|FAILED|a"; echo "${n}_[1-9]|PENDING|"; done',
    }
    (folder := tmp_path / "bin").mkdir()
    for name, script in commands.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(submitit.Job, "_results_timeout_s", 0)
    monkeypatch.setattr(submitit.SlurmJob, "watcher", submitit.slurm.slurm.SlurmInfoWatcher(0))

    def submit(experiment, *given):
        assert not reproduce.reproduce([experiment], ["hydra/launcher=slurm", *given], draw=False)
        return (tmp_path / "submitted").read_text().split("#!/bin/bash")[1:]

    return submit


def test_slurm_is_not_given_again_what_it_still_holds(cluster, tmp_path, capsys):
    (first,) = cluster("uci", "profile=quick")
    _, second = cluster("uci", "profile=quick")
    assert "--array=0-3" in first
    assert "--array" not in second
    assert "--exclusive" not in first
    arrays = [json.loads(path.read_text()) for path in tmp_path.glob("runs/quick/sweeps/slurm/*")]
    again, whole = sorted((array["keys"] for array in arrays), key=len)
    assert again == whole[:1]
    assert "dataset=wine seed=0: Slurm's job 1_1 is still waiting" in capsys.readouterr().err


def test_a_login_node_submits_the_gpu_timing_to_a_node_of_its_own(cluster):
    on_cpu, on_gpu = cluster("timing", "profile=quick")
    assert all("#SBATCH --exclusive\n" in script for script in (on_cpu, on_gpu))
    assert ["--gpus-per-node=1" in script for script in (on_cpu, on_gpu)] == [False, True]


def test_cifar100_is_reduced_only_where_no_gpu_can_be_had(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    sweeps = [reproduce.Sweep("cifar100", given) for given in ([], ["hydra/launcher=slurm"])]
    assert [sweep.profile for sweep in sweeps] == ["cpu", "paper"]
    assert ["min on an H100" in sweep.announcement() for sweep in sweeps] == [False, True]


@pytest.mark.parametrize(("profile", "device"), [("cpu", "cpu"), ("paper", "cuda")])
def test_a_stage_with_its_own_profile_stays_on_the_device(profile, device):
    composer, given = composing.Composer("cifar100"), [f"profile={profile}"]
    stages = declared.stages(composer, given)[0]
    for name, own in {"lag": "cpu", "long": "paper"}.items():
        runs = [run for job in stages[name].jobs(composer, given) for run in job.runs]
        assert {(run["profile"], run["device"]) for run in runs} == {(own, device)}
