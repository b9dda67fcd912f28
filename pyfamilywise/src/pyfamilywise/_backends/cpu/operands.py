"""The compiled kernels for this processor, and the records that csrc/module.cpp reads by name."""

import functools
import importlib
import importlib.util
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._spec import Spec

_BUILDS = {"AVX512": "_avx512", "AVX2": "_avx2"}
_DTYPES = {torch.float64: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


# CMakeLists.txt installs this marker in place of the kernels where the compiler cannot build them.
# Kernels that are missing for any other reason are an error, since going on would be silently slow.
BUILT = importlib.util.find_spec("._not_built", __package__) is None


@functools.cache
def kernels() -> Any:
    """The compiled module. It follows torch's choice, which ATEN_CPU_CAPABILITY can lower."""
    if not BUILT:
        raise RuntimeError("this needs the C++ kernels, which MSVC cannot build: use GCC or Clang")
    build = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), "_default")
    return importlib.import_module(f".{build}", __package__)


def view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.shape, tensor.stride()


class Problem(NamedTuple):
    """What the loss kernels are given. Its tensors are contiguous; a `view` has any strides.

    A view holds a bare address, so the caller keeps its tensor alive until the kernel returns.
    """

    spec: Spec
    logits: tuple[Any, ...]
    labels: Tensor | None
    proportions: tuple[Any, ...] | None
    weight: Tensor | None
    state: Tensor
    support: Tensor | None
    width: int  # Of each row's record of its support.
    threads: int


def problem(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor | None,
) -> Problem:
    labels = proportions = None
    if target is not None:
        if target.dtype is torch.int64:
            labels = target.contiguous()
        else:
            proportions = view(target)
    fields = (
        spec,
        view(logits),
        labels,
        proportions,
        None if weight is None else weight.contiguous(),
        state.contiguous(),
        None if support is None else support.contiguous(),
        0 if support is None else support.shape[-1],
        torch.get_num_threads(),
    )
    return tuple.__new__(Problem, fields)  # In half the time of `Problem(*fields)`.
