"""Worlds of two and three gloo processes on loopback. sharded_cases.py says what they run."""

import datetime
import json
import os
import re
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import torch
from sharded_cases import CASES
from torch import distributed
from torch.distributed.device_mesh import init_device_mesh

from pyfamilywise._linear import logits

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
MANUAL = Path(__file__).parents[2] / "docs/distributed.md"


def run_rank(rank, size, folder):
    torch.set_num_threads(1)
    logits._TINY_ON_CPU = 0
    distributed.init_process_group(
        "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), size, rank
    )
    mesh, outcomes = init_device_mesh("cpu", (size,)), {}
    for case in CASES:
        torch.manual_seed(0)
        try:
            case(mesh)
            outcomes[case.__name__] = "passed"
        except (Exception, pytest.fail.Exception):
            outcomes[case.__name__] = traceback.format_exc()
            break  # The ranks may be out of step now. Leaving ends the others' waits.
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))
    distributed.destroy_process_group()
    os._exit(0)  # A thread of gloo that frees a tensor while Python exits would abort.


# One test for each world, so that xdist cannot spawn a world twice.
@pytest.mark.parametrize("size", [2, 3])
def test_world(size, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    torch.multiprocessing.spawn(run_rank, (size, tmp_path), nprocs=size)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(size)]
    failures = [text for outcomes in ranks for text in outcomes.values() if text != "passed"]
    if failures:
        pytest.fail("\n".join(dict.fromkeys(failures)), pytrace=False)
    assert all(len(outcomes) == len(CASES) for outcomes in ranks)


def test_importing_the_package_leaves_dtensor_out():
    code = "import sys, pyfamilywise; sys.exit('torch.distributed.tensor' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_manuals_example(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    script, command = re.findall(r"(?s)```(?:py|sh)\n(.*?)```", MANUAL.read_text("utf-8"))
    (tmp_path / "train.py").write_text(script)
    launcher, *arguments = command.split()
    assert launcher == "torchrun"
    command = [sys.executable, "-m", "torch.distributed.run", *arguments]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    assert "accuracy 1.00" in printed
