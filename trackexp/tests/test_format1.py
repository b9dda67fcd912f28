"""Runs that the first release wrote open whole, and resume."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import trackexp

CONFIG = {"seed": 2**63 + 1, "optimizer": {"lr": 1.2e-6}, "clip": math.inf}


@pytest.fixture
def root(tmp_path):
    return shutil.copytree(Path(__file__).parent / "format1/runs", tmp_path / "runs")


def test_they_open(root, cli):
    finished, failed, killed = runs = trackexp.records(root)
    assert [run.status for run in runs] == ["finished", "failed", "killed"]
    assert [run.config for run in runs] == [CONFIG] * 3
    assert finished.rows() == [{"loss": 0.5, "norm": math.inf, "accuracy": 0.75, "step": 0}]
    assert finished.meta["notes"] == {"precision": "float32"}
    assert math.isnan(failed.rows()[0]["loss"])
    assert [(row["loss"], row.get("stale")) for row in killed.rows()] == [
        (3, 1),
        (2, None),
        (1, None),
    ]
    assert "ValueError: diverged" in cli("show", failed.run_id, root).out


def test_they_resume(root):
    (killed,) = trackexp.find("killed", CONFIG, root)
    before = killed.rows()
    with trackexp.init("killed", CONFIG, root, resume=True) as run:
        assert run.path == killed.path
        run.log({"loss": 0.5})
    seconds = before[-1]["train_seconds"]
    assert killed.rows() == [*before, {"train_seconds": seconds, "loss": 0.5, "step": 3}]
    (resumed,) = trackexp.find("killed", CONFIG, root)
    assert (resumed.status, resumed.meta["attempts"][:2]) == ("finished", killed.meta["attempts"])


def test_a_live_one_is_running_and_is_not_resumed(root):
    (killed,) = trackexp.find("killed", CONFIG, root)
    # The first release's writer holds a POSIX record lock.
    code = "import fcntl, sys; f = open(sys.argv[1], 'a'); fcntl.lockf(f, fcntl.LOCK_EX); print(); input()"
    command = [sys.executable, "-u", "-c", code, killed.path / "lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert trackexp.find("killed", CONFIG, root)[0].status == "running"
        with trackexp.init("killed", CONFIG, root, resume=True) as run:
            assert not run.resumed
        writer.communicate(b"\n")
