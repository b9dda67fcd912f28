"""The paths that the conformance tests run over."""

import importlib
import importlib.util
import os
import sys

import pytest
import torch

from pyfamilywise import _backends
from pyfamilywise._backends import cpu, portable

GPU = torch.cuda.is_available()
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True, scope="session")
def quick_interpreter():
    """The interpreter patches Triton's language anew at each call inside a kernel, which takes
    most of its time. Once for each launch and each of the language's modules is enough."""
    if GPU or not _backends.HAS_TRITON:
        return
    from triton.runtime import interpreter

    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if (key := "tl" in function.__globals__) not in done:
            done[key] = patch(function)
        return done[key]

    def launch_afresh(*arguments, **named):
        done.clear()
        with interpreter.np.errstate(all="ignore"):  # A GPU is silent on lanes that are masked.
            return launch(*arguments, **named)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh


FASTER = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}
BUILDS = [*FASTER.get(torch.backends.cpu.get_cpu_capability(), []), "default"]
# The same build as avx512, on its matrix registers.
BUILDS += ["amx"] * ("avx512" in BUILDS and cpu.linear.has_amx())


def use_build(build, monkeypatch):
    monkeypatch.setattr(cpu.linear, "has_amx", lambda: build == "amx")
    file = build.replace("amx", "avx512")
    kernels, current = importlib.import_module(f"{cpu.__name__}._{file}"), cpu.kernels
    for name, module in list(sys.modules.items()):
        if name.startswith("pyfamilywise.") and getattr(module, "kernels", None) is current:
            monkeypatch.setattr(module, "kernels", lambda: kernels)


@pytest.fixture(params=BUILDS)
def build(request, monkeypatch):
    """Each build of the C++ kernels that this processor can run."""
    use_build(request.param, monkeypatch)


@pytest.fixture(params=[*(build for build in BUILDS if build != "amx"), "portable", "triton"])
def path(request, monkeypatch):
    """Sends every call down one path. Tensors made in the test are on that path's device."""
    name, device = request.param, "cpu"
    if name in BUILDS:
        use_build(name, monkeypatch)
    else:
        backend = portable
        if name == "triton":
            pytest.importorskip("triton")
            backend = importlib.import_module("pyfamilywise._backends.triton")
        monkeypatch.setattr(_backends, "select", lambda logits: backend)
        device = "cuda" if GPU else "cpu"
    torch.set_default_device(None if device == "cpu" else device)
    yield name
    torch.set_default_device(None)


@pytest.fixture(autouse=True)
def seeded():
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    yield
    torch.set_num_threads(threads)
