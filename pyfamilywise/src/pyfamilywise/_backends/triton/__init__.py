"""The CUDA backend: Triton kernels for the threshold and the gradient. It never waits for the device."""

import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _checks, _formulas
from ..._spec import (
    FAMILYWISE,
    FIELDS,
    LOGISTIC,
    Forward,
    Spec,
    compute_dtype,
    is_spread,
    row_shape,
)
from .. import portable
from . import gradient, threshold

_GROUP = 128  # Classes.
_TILE = 32  # Groups that one program streams.
_HOT_TILE = 8  # Groups that one step of the solver reads.
_SPAN = 1024  # Groups whose maxima the solver holds at once.

sparsemax_backward = portable.sparsemax_backward


def _groups(classes: int) -> int:
    return (classes + _GROUP - 1) // _GROUP


def empty_support(logits: Tensor) -> Tensor:
    """The maximum of each group."""
    shape = (*row_shape(logits), _groups(logits.shape[1]))
    return logits.new_empty(shape, dtype=compute_dtype(logits.dtype))


def _strided(tensor: Tensor | None) -> tuple[Any, ...]:
    return (None, 0, 0, 0) if tensor is None else (tensor, *tensor.stride(), 0)[:4]


def _operands(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None, maxima: Tensor
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments that every kernel starts with, and the constants that all of them take."""
    labels = target.contiguous() if target is not None and target.dtype is torch.int64 else None
    classes, groups = logits.shape[1], maxima.shape[-1]
    arguments = (
        *_strided(logits),
        labels,
        *_strided(target if labels is None else None),
        None if weight is None else weight.contiguous(),
        maxima.contiguous(),
        logits.shape[2] if logits.ndim == 3 else 1,
        classes,
        groups,
        spec.ignore_index,
        struct.unpack("q", struct.pack("d", spec.smoothing))[0],
    )
    constants = {
        "COMPUTE": tl.float64 if spec.dtype is torch.float64 else tl.float32,
        "GROUP": min(_GROUP, max(16, triton.next_power_of_2(classes))),
        "TILE": min(_TILE, triton.next_power_of_2(groups)),
    }
    return arguments, constants


def _launch(kernel: Any, programs: int, *arguments: Any, **constants: Any) -> None:
    if programs:
        with torch.cuda.device_of(arguments[0]):
            kernel[(programs,)](*arguments, **constants)


def _solve(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None, listed: Tensor | None
) -> tuple[Tensor, ...]:
    shape, maxima = row_shape(logits), empty_support(logits)
    state = logits.new_empty((FIELDS, *shape), dtype=spec.dtype)
    losses, valid = state.new_empty(shape), state.new_empty(shape, dtype=torch.bool)
    rows, groups = losses.numel(), maxima.shape[-1]
    sums = state.new_empty(3 * maxima.numel()) if is_spread(spec, target) else None
    hot = torch.empty_like(maxima, dtype=torch.int32)
    proportions = target is not None and target.is_floating_point()
    tolerance = _checks.sum_tolerance(spec, target) if proportions and target is not None else 0.0
    capacity = 0 if listed is None else listed.shape[1] - 1

    arguments, constants = _operands(spec, logits, target, weight, maxima)
    if (tiles := triton.cdiv(groups, _TILE)) > 1:
        _launch(threshold.summarise, rows * tiles, *arguments, sums, **constants)
    _launch(
        threshold.solve,
        rows,
        *arguments,
        *(sums, hot, state, losses, valid, rows, tolerance, listed, capacity),
        **constants,
        KIND=spec.kind,
        SPAN=min(_SPAN, max(2, triton.next_power_of_2(groups))),
        HOT_TILE=min(_HOT_TILE, constants["TILE"]),
        ONE_TILE=tiles == 1,
    )
    return losses, state, maxima, valid


def forward(spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Forward:
    if spec.kind >= LOGISTIC:  # These have no threshold.
        loss, state, _, divisor = portable.forward(spec, logits, target, weight)
        return loss, state, empty_support(logits), divisor
    losses, state, maxima, valid = _solve(spec, logits, target, weight, None)
    if target is not None:
        _checks.require_valid(valid, target, logits.shape[1])
    loss, divisor = _formulas.reduce(spec, losses, target, weight)
    return loss, state, maxima, divisor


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
    if spec.kind >= LOGISTIC:
        return portable.backward(spec, logits, target, weight, state, support, upstream, divisor)
    out, rows = torch.empty_like(logits), state[0].numel()
    arguments, constants = _operands(spec, logits, target, weight, support)
    _launch(
        gradient.gradient,
        rows * triton.cdiv(support.shape[-1], _TILE),
        *arguments,
        *(state.contiguous(), rows, (upstream / divisor).contiguous(), int(upstream.ndim > 0)),
        *_strided(out),
        **constants,
        KIND=spec.kind,
        SPREAD=is_spread(spec, target),
    )
    return out


def list_support(logits: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    listed = logits.new_zeros((len(logits), 1 + capacity), dtype=torch.int32)
    _solve(Spec(FAMILYWISE, logits.dtype), logits, None, None, listed)
    return listed[:, 1:], listed[:, 0]
