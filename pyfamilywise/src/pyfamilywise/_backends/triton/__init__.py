"""The CUDA backend: Triton kernels for the threshold and the gradient. It never waits for the device."""

import struct
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import _checks, _formulas
from ..._spec import FIELDS, Forward, Spec, compute_dtype, is_spread, row_shape
from .. import portable
from . import gradient, threshold

_GROUP = 128  # Classes.
_TILE = 32  # Groups that one program streams.
_HOT_TILE = 8  # Groups that one step of the solver reads.
_SPAN = 1024  # Groups whose maxima the solver holds at once.

linear = portable.linear
sparsemax_backward = portable.sparsemax_backward


def _groups(classes: int) -> int:
    return (classes + _GROUP - 1) // _GROUP


def empty_support(logits: Tensor) -> Tensor:
    """The maximum of each group."""
    shape = (*row_shape(logits), _groups(logits.shape[1]))
    return logits.new_empty(shape, dtype=compute_dtype(logits.dtype))


def _strides(prefix: str, tensor: Tensor | None) -> dict[str, int]:
    strides = (0, 0, 0) if tensor is None else (*tensor.stride(), 0)
    return dict(
        zip((f"{prefix}_outer", f"{prefix}_class", f"{prefix}_inner"), strides, strict=False)
    )


def _bits(number: float) -> int:
    """For `from_bits`."""
    return struct.unpack("q", struct.pack("d", number))[0]


def _operands(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None, maxima: Tensor
) -> dict[str, Any]:
    """The arguments that every kernel takes."""
    labels = target.contiguous() if target is not None and target.dtype is torch.int64 else None
    proportions = target if labels is None else None
    classes, groups = logits.shape[1], maxima.shape[-1]
    return {
        "logits": logits,
        **_strides("z", logits),
        "labels": labels,
        "proportions": proportions,
        **_strides("y", proportions),
        "weight": None if weight is None else weight.contiguous(),
        "maxima": maxima.contiguous(),
        "inner": logits.shape[2] if logits.ndim == 3 else 1,
        "classes": classes,
        "groups": groups,
        "ignore_index": spec.ignore_index,
        "smoothing_bits": _bits(spec.smoothing),
        "mass_bits": _bits(spec.mass),
        "COMPUTE": tl.float64 if spec.dtype is torch.float64 else tl.float32,
        "GROUP": min(_GROUP, max(16, triton.next_power_of_2(classes))),
        "TILE": min(_TILE, triton.next_power_of_2(groups)),
    }


def _traits(spec: Spec) -> dict[str, bool]:
    return {"UNIFORM": spec.loss.uniform, "TARGET_AWARE": spec.loss.target_aware}


def _launch(kernel: Any, programs: int, **arguments: Any) -> None:
    if programs:
        with torch.cuda.device_of(arguments["logits"]):
            kernel[(programs,)](**arguments)


def _solve(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, ...]:
    shape, maxima = row_shape(logits), empty_support(logits)
    state = logits.new_empty((FIELDS, *shape), dtype=spec.dtype)
    losses, valid = state.new_empty(shape), state.new_empty(shape, dtype=torch.bool)
    rows, groups = losses.numel(), maxima.shape[-1]
    sums = state.new_empty(3 * maxima.numel()) if is_spread(spec, target) else None
    hot = torch.empty_like(maxima, dtype=torch.int32)
    proportions = target is not None and target.is_floating_point()
    tolerance = _checks.sum_tolerance(spec, target) if proportions and target is not None else 0.0

    operands = _operands(spec, logits, target, weight, maxima)
    if (tiles := triton.cdiv(groups, _TILE)) > 1:
        _launch(threshold.summarise, rows * tiles, **operands, sums=sums)
    _launch(
        threshold.solve,
        rows,
        **operands,
        **_traits(spec),
        sums=sums,
        hot=hot,
        state=state,
        losses=losses,
        valid=valid,
        rows=rows,
        tolerance=tolerance,
        SPAN=min(_SPAN, max(2, triton.next_power_of_2(groups))),
        HOT_TILE=min(_HOT_TILE, operands["TILE"]),
        ONE_TILE=tiles == 1,
    )
    return losses, state, maxima, valid


def forward(spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Forward:
    if spec.loss.exponential:
        loss, state, _, divisor = portable.forward(spec, logits, target, weight)
        return loss, state, empty_support(logits), divisor
    losses, state, maxima, valid = _solve(spec, logits, target, weight)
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
    if spec.loss.exponential:
        return portable.backward(spec, logits, target, weight, state, support, upstream, divisor)
    out, rows = torch.empty_like(logits), state[0].numel()
    operands = _operands(spec, logits, target, weight, support)
    _launch(
        gradient.gradient,
        rows * triton.cdiv(support.shape[-1], _TILE),
        **operands,
        **_traits(spec),
        state=state.contiguous(),
        rows=rows,
        upstream=(upstream / divisor).contiguous(),
        upstream_step=int(upstream.ndim > 0),
        out=out,
        **_strides("out", out),
        SPREAD=is_spread(spec, target),
    )
    return out
