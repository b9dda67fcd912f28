import os
import subprocess
import sys

import pytest
import torch

from experiments.base import config, lifecycle


@pytest.fixture(autouse=True)
def no_downloads(monkeypatch, tmp_path):
    """No test may reach a data set's real address, or the user's data."""
    monkeypatch.setenv("DOWNLOAD", "false")
    monkeypatch.setenv("DATA_DIR", str(tmp_path / "data"))


@pytest.fixture(autouse=True)
def repeatable(monkeypatch):
    """No test's numbers depend on the number of cores, or on the tests before it."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def settings(tmp_path):
    """One quick run's settings, with its runs kept under the test's folder."""

    def make(experiment, *overrides):
        ours = ["profile=quick", f"runs_dir={tmp_path / 'runs'}", "threads=1"]
        return config.resolved(config.compose(experiment, [*ours, *overrides]))

    return make


@pytest.fixture
def run_of(settings):
    """Makes a run in this process, and returns its record."""

    def make(experiment, *overrides):
        own = settings(experiment, *overrides)
        lifecycle.execute(own)
        return lifecycle.finished(own)

    return make


@pytest.fixture
def command(tmp_path):
    """Runs `python -m ...` from the test's folder, which Python also searches for modules."""

    def run(*arguments):
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join([str(tmp_path), *filter(None, [os.getenv("PYTHONPATH")])])
        }
        return subprocess.run(
            [sys.executable, "-m", *map(str, arguments)],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
        )

    return run
