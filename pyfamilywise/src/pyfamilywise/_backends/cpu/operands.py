"""The compiled kernels for this processor, and tensors in the form that csrc/module.cpp parses.

The kernels get bare addresses, so the caller keeps each tensor alive until the kernel returns.
"""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from ..._spec import Spec

_BUILDS = {"AVX512": "_avx512", "AVX2": "_avx2"}
_DTYPES = {torch.float64: 0, torch.float32: 1, torch.bfloat16: 2, torch.float16: 3}


@functools.cache
def kernels() -> Any:
    """The compiled module. It follows torch's choice, which ATEN_CPU_CAPABILITY can lower."""
    build = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), "_default")
    return importlib.import_module(f".{build}", __package__)


def view(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), _DTYPES[tensor.dtype], tensor.shape, tensor.stride()


def problem(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor,
) -> tuple[tuple[Any, ...], object]:
    """The kernels' `Problem`, and the contiguous tensors that it points into."""
    state, support = state.contiguous(), support.contiguous()
    labels, proportions, class_weights = 0, None, 0
    if target is not None:
        if target.dtype is torch.int64:
            labels = (target := target.contiguous()).data_ptr()
        else:
            proportions = view(target)
    if weight is not None:
        class_weights = (weight := weight.contiguous()).data_ptr()
    kind, dtype, ignore_index, smoothing, _ = spec
    operands = (
        kind,
        view(logits),
        labels,
        proportions,
        class_weights,
        ignore_index,
        smoothing,
        dtype is torch.float64,
        state.data_ptr(),
        support.data_ptr(),
        support.shape[-1],
        torch.get_num_threads(),
    )
    return operands, (state, support, target, weight)
