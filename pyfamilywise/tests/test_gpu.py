"""What the interpreter cannot show: that the kernels compile, and how they behave on a device."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from oracle import assert_near, value_and_gradient

import pyfamilywise as fw

BACKEND = Path(fw.__file__).parent / "_backends" / "triton"
PRODUCTS = {"scan_layer", "fill_cells", "sum_dense_rows", "weight_gradient"}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize("architecture", [75, 80, 90])
def test_triton_kernels_compile(architecture):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_kernels.py")
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(
        [sys.executable, script, str(architecture)], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]
    facts = [json.loads(line) for line in done.stdout.splitlines()]
    sources = "".join(file.read_text() for file in BACKEND.rglob("*.py"))
    kernels = {"nothing", *re.findall(r"(?:launch|along_rows)\(\s*\w+\.(\w+)", sources)}
    assert {own["kernel"] for own in facts} == kernels
    assert max(own["shared"] for own in facts) <= (64 if architecture == 75 else 99) * 1024
    on_tensor_cores = {own["kernel"] for own in facts if own["tensor_cores"]}
    assert on_tensor_cores == (set() if architecture == 75 else PRODUCTS)
    # The first case has an odd number of classes.
    summarise, gradient = (
        next(own for own in facts if own["kernel"] == name) for name in ("summarise", "gradient")
    )
    assert summarise["vector_loads"]
    assert gradient["vector_stores"]


@needs_gpu
def test_triton_in_a_cuda_graph():
    logits, labels = torch.randn(8, 50_000, device="cuda"), torch.arange(8, device="cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        value_and_gradient(fw.familywise_loss, logits, labels)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = value_and_gradient(fw.familywise_loss, logits, labels)
    logits.normal_()
    graph.replay()
    wanted = value_and_gradient(fw.familywise_loss, logits.cpu(), labels.cpu())
    for got, other in zip(captured, wanted, strict=True):
        assert_near(got.cpu(), other)


@needs_gpu
@pytest.mark.parametrize("target", ["[0, 2**40]", "[[0.5, 0.5], [0.5, 0.4]]"])
def test_triton_asserts_on_a_target_out_of_range(target):
    call = f"fw.sparsemax_loss(torch.zeros(2, 2).cuda(), torch.tensor({target}).cuda()).item()"
    command = [sys.executable, "-c", f"import torch, pyfamilywise as fw; {call}"]
    assert "device-side assert" in subprocess.run(command, capture_output=True, text=True).stderr
