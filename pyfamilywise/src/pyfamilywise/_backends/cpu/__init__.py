"""The CPU backend: C++ kernels."""

import math

import torch
from torch import Tensor

from ... import _checks
from ..._spec import COUNT, FIELDS, Forward, Spec, is_spread, row_shape
from . import linear as linear
from . import memory
from .operands import kernels, problem, view

# Shorter rows are read again in the backward pass, which costs less than a list of their support.
_LEAST_LISTED = 256
# On small inputs each allocation counts, and `empty_like` is the cheapest.
_SCALARS = {
    dtype: torch.empty((), dtype=dtype, device="cpu") for dtype in (torch.float32, torch.float64)
}


def empty_support(logits: Tensor) -> Tensor:
    classes = logits.shape[1]
    width = 0 if classes < _LEAST_LISTED else 32 + classes // 64
    return logits.new_empty((*row_shape(logits), width), dtype=torch.int32)


def forward(spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Forward:
    rows, reduced, scalar = row_shape(logits), spec.reduction != "none", _SCALARS[spec.dtype]
    state = scalar.new_empty(FIELDS, *rows)
    loss = torch.empty_like(scalar) if reduced else scalar.new_empty(rows)
    # A reduced loss never passes through an operator, whose outputs must be its own.
    support = None if reduced and logits.shape[1] < _LEAST_LISTED else empty_support(logits)
    tolerance = 0.0
    if target is not None and target.is_floating_point() and not spec.loss.uniform:
        tolerance = _checks.sum_tolerance(spec, target)
    operands = problem(spec, logits, target, weight, state, support)
    divisor, invalid_row = kernels().forward(
        operands, loss, reduced, spec.reduction == "mean", tolerance
    )
    if invalid_row >= 0 and target is not None:
        _checks.reject_row(target, logits.shape[1], invalid_row)
    return loss, state, support, divisor


def _gradient_memory(
    spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
) -> tuple[Tensor, bool]:
    """Room for the gradient, and whether it holds zeros."""
    if not memory.is_large(logits):
        return torch.empty_like(logits), False
    sparse = not spec.loss.exponential and not is_spread(spec, target)
    sparse = sparse and memory.may_stay_sparse(logits, state[0].numel())
    return memory.large_like(logits, float((state[COUNT] + 1).nansum()) if sparse else math.inf)


def backward(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor | None,
    upstream: Tensor,
    divisor: Tensor | float,
) -> Tensor:
    gradient, zeroed = _gradient_memory(spec, logits, target, state)
    upstream = upstream.contiguous()
    operands = problem(spec, logits, target, weight, state, support)
    step = upstream.ndim > 0
    kernels().backward(operands, upstream, step, float(divisor), view(gradient), zeroed)
    return gradient


def sparsemax_backward(
    spec: Spec, logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor
) -> Tensor:
    gradient, zeroed = _gradient_memory(spec, logits, None, state)
    operands = problem(spec, logits, None, None, state, support)
    kernels().sparsemax_backward(operands, view(upstream), view(gradient), zeroed)
    return gradient
