"""What an install does with its compiled kernels, and without them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pyfamilywise

WITHOUT_KERNELS = """
import sys, pytest, torch
# An editable install finds the package ahead of sys.path.
sys.meta_path = [finder for finder in sys.meta_path if "editable" not in type(finder).__module__]
import pyfamilywise as fw
assert fw.__file__.startswith(sys.argv[1])
z, y = torch.tensor([[1.0, 0.8, 0.1, -1.0]]), torch.tensor([0])
"""


def run_without_kernels(folder, code, marked):
    copy = folder / "pyfamilywise"
    ignore = shutil.ignore_patterns("*.so", "*.pyd", "_not_built.*")
    shutil.copytree(Path(pyfamilywise.__file__).parent, copy, ignore=ignore)
    if marked:
        (copy / "_backends/cpu/_not_built.py").touch()
    subprocess.run([sys.executable, "-c", WITHOUT_KERNELS + code, folder], cwd=folder, check=True)


def test_pure_pytorch_serves_where_the_compiler_could_not_build(tmp_path):
    code = """
assert fw.familywise_loss(z, y) == pytest.approx(0.4)
assert fw.baselines.topk(z, y) == pytest.approx(0.4)
w = torch.cat([z.T, torch.full((100_000, 1), -1.0)]).requires_grad_()
fw.linear_familywise_loss(torch.ones(1, 1), w, y).backward()
assert w.grad[:3, 0].tolist() == [-0.5, 0.5, 0]
with pytest.raises(RuntimeError, match="MSVC"):
    fw.baselines.heaps(z, y)
"""
    run_without_kernels(tmp_path, code, marked=True)


def test_kernels_that_went_missing_are_an_error(tmp_path):
    code = """
with pytest.raises(ImportError, match="_backends.cpu._"):
    fw.familywise_loss(z, y)
"""
    run_without_kernels(tmp_path, code, marked=False)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_kernels_run_on_the_threads_of_torch():
    code = """
import os, re, torch, pyfamilywise
def runtimes():
    return set(re.findall(r"/\\S*lib[gi]?omp[^/\\s]*", open("/proc/self/maps").read()))
def threads():
    return len(os.listdir("/proc/self/task"))
z, y = torch.empty(512, 1024), torch.zeros(512, dtype=torch.long)
torch.set_num_threads(3)
loaded, alone = runtimes(), threads()
pyfamilywise.familywise_loss(z, y)
assert (pooled := threads()) == alone + 2
z.exp_()
assert (runtimes(), threads()) == (loaded, pooled)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
