import os
import subprocess
import sys
import tempfile

import pytest
import torch

from experiments.driver import lifecycle, overrides
from experiments.driver.composing import Composer
from experiments.driver.lifecycle import Planned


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
    monkeypatch.setattr(lifecycle, "_DEFAULT_THREADS", 1)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def own_machine(monkeypatch, tmp_path_factory):
    """Runs take turns through locks in the temporary folder, so each test has its own."""
    folder = str(tmp_path_factory.mktemp("locks"))
    monkeypatch.setenv("TMPDIR", folder)
    monkeypatch.setattr(tempfile, "tempdir", folder)


@pytest.fixture
def jobs(tmp_path):
    """The jobs of a quick command, with its runs kept under the test's folder."""

    def make(experiment, *given, config_dir=None):
        ours = ["profile=quick", f"runs_dir={tmp_path / 'runs'}"]
        composer = Composer(experiment, folder=config_dir)
        return composer.jobs([overrides.standard(own) for own in (*ours, *given)])

    return make


@pytest.fixture
def planned(jobs):
    def make(*arguments, **options):
        ((_, (settings,)),) = jobs(*arguments, **options)
        return Planned(settings)

    return make


@pytest.fixture
def run_of(planned):
    """Makes a run in this process, and returns its record."""

    def make(*arguments, **options):
        run = planned(*arguments, **options)
        run.make()
        return run.finished()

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
