"""The CPU backend: C++ kernels."""

import torch
from torch import Tensor

from .. import _checks
from .._spec import (
    COUNT,
    FAMILYWISE,
    FIELDS,
    LOGISTIC,
    REDUCTIONS,
    SPARSEMAX,
    Forward,
    Spec,
    row_shape,
)
from . import memory
from .operands import kernels, problem, view

# Shorter rows are read again in the backward pass, which costs less than a list of their support.
_LEAST_LISTED = 256


def empty_support(logits: Tensor) -> Tensor:
    classes = logits.shape[1]
    width = 0 if classes < _LEAST_LISTED else 32 + classes // 64
    return logits.new_empty((*row_shape(logits), width), dtype=torch.int32)


def forward(spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Forward:
    rows, reduction = row_shape(logits), REDUCTIONS[spec.reduction]
    state = logits.new_empty((FIELDS, *rows), dtype=spec.dtype)
    loss = state.new_empty(() if reduction else rows)
    support = empty_support(logits)
    tolerance = 0.0
    if spec.kind != FAMILYWISE and target is not None and target.is_floating_point():
        tolerance = _checks.sum_tolerance(spec, target)
    operands, _alive = problem(spec, logits, target, weight, state, support)
    divisor, invalid_row = kernels.forward(operands, loss.data_ptr(), reduction, tolerance)
    if invalid_row >= 0 and target is not None:
        _checks.reject_row(target, logits.shape[1], invalid_row)
    return loss, state, support, divisor


def _gradient_memory(logits: Tensor, state: Tensor, sparse: bool) -> tuple[Tensor, bool]:
    """A tensor for the gradient, and whether it holds zeros."""
    if not memory.is_fresh(logits):
        return torch.empty_like(logits), False
    writes = float(state[COUNT].nansum()) + state[COUNT].numel() if sparse else logits.numel()
    return memory.fresh_zeros(logits, writes), True


def backward(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor,
    upstream: Tensor,
    divisor: Tensor | float,
) -> Tensor:
    spread = spec.smoothing or (target is not None and target.dtype is not torch.int64)
    sparse = spec.kind < LOGISTIC and not spread and support.numel() > 0
    gradient, zeroed = _gradient_memory(logits, state, sparse)
    upstream = upstream.contiguous()
    operands, _alive = problem(spec, logits, target, weight, state, support)
    step = upstream.ndim > 0
    kernels.backward(operands, upstream.data_ptr(), step, float(divisor), view(gradient), zeroed)
    return gradient


def sparsemax_backward(logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor) -> Tensor:
    gradient, zeroed = _gradient_memory(logits, state, sparse=support.numel() > 0)
    operands, _alive = problem(Spec(SPARSEMAX, state.dtype), logits, None, None, state, support)
    kernels.sparsemax_backward(operands, view(upstream), view(gradient), zeroed)
    return gradient
