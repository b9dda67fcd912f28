"""The CUDA backend: Triton kernels. Those of the losses on logits never wait for the device."""

import math
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from ... import _checks, _formulas
from ..._spec import FIELDS, Forward, Spec, compute_dtype, is_spread, row_shape
from .. import portable
from . import gradient, pixels, threshold
from . import linear as linear
from .launching import ceil_div, launch, power_of_2, to_bits

_GROUP = 128  # Classes.
_TILE = 32  # Groups that one program streams.
_HOT_TILE = 8  # Groups that one step of the solver reads.
_SPAN = 1024  # Groups whose maxima the solver holds at once.
# At most this many rows, of at least this many classes, get this many sweeps, in this many parts.
_FEW, _LONG, _SWEEPS, _PARTS = 64, 2**19, 6, 128
_PIXELS, _CHUNK = 128, 8  # The pixels of one program, and the classes that it reads at once.

sparsemax_backward = portable.sparsemax_backward


def _groups(classes: int) -> int:
    """Rows of more than one tile have room for the shift of `tiles.aligned_start`."""
    shift: Any = torch.sym_min(classes // (_TILE * _GROUP), 1) * torch.sym_min(classes % 16, 1) * 15
    return (classes + shift + _GROUP - 1) // _GROUP


def _pixel_tile(logits: Tensor) -> dict[str, int] | None:
    """The tile of the kernels in `pixels`, if they suit this shape."""
    if logits.ndim == 2 or (inner := logits.shape[2]) < 2:
        return None
    # Many classes are a long loop, which takes many pixels to hide.
    if logits.shape[1] > _GROUP and logits.shape[0] * inner < 128 * logits.shape[1]:
        return None
    count = min(_PIXELS, 1 << inner.bit_length() - 1)
    return {"PIXELS": count, "CHUNK": _CHUNK}


def empty_support(logits: Tensor) -> Tensor:
    """The maximum of each group."""
    shape = (*row_shape(logits), _groups(logits.shape[1]))
    return logits.new_empty(shape, dtype=compute_dtype(logits.dtype))


def _strides(prefix: str, tensor: Tensor | None) -> dict[str, int]:
    strides = (0, 0, 0) if tensor is None else (*tensor.stride(), 0)
    return dict(
        zip((f"{prefix}_outer", f"{prefix}_class", f"{prefix}_inner"), strides, strict=False)
    )


def _operands(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None, maxima: Tensor
) -> dict[str, Any]:
    """The arguments that the kernels share."""
    labels = target.contiguous() if target is not None and target.dtype is torch.int64 else None
    proportions = target if labels is None else None
    classes, groups = logits.shape[1], maxima.shape[-1]
    odd = classes >= _TILE * _GROUP and classes % 16 != 0
    return {
        "logits": logits,
        **_strides("z", logits),
        "labels": labels,
        "proportions": proportions,
        **_strides("y", proportions),
        "weight": None if weight is None else weight.contiguous(),
        "maxima": maxima.contiguous(),
        "inner": logits.shape[2] if logits.ndim == 3 else 1,
        "rows": math.prod(row_shape(logits)),
        "classes": classes,
        "groups": groups,
        "ignore_index": int(spec.ignore_index),
        "smoothing_bits": to_bits(spec.smoothing),
        "mass_bits": to_bits(spec.mass),
        "COMPUTE": tl.float64 if spec.dtype is torch.float64 else tl.float32,
        "GROUP": min(_GROUP, max(16, power_of_2(classes))),
        "TILE": min(_TILE, power_of_2(groups)),
        "SPAN": min(_SPAN, max(2, power_of_2(groups))),
        "PARTS": _PARTS,
        "ODD": odd,
        "SHIFTED": odd and logits.ndim == 2 and logits.stride() == (classes, 1),
        "UNIFORM": spec.loss.uniform,
        "TARGET_AWARE": spec.loss.target_aware,
        "SPREAD": is_spread(spec, target),
    }


def _swept(operands: dict[str, Any]) -> Tensor:
    """The reports of the last sweep."""
    programs = operands["rows"] * _PARTS
    shape = (2, programs, threshold.REPORTED.value)
    earlier, reports = operands["maxima"].new_empty(shape, dtype=torch.float64)
    for step in range(_SWEEPS):
        earlier, reports = reports, earlier
        launch(threshold.sweep, programs, operands, step=step, earlier=earlier, reports=reports)
    return reports


def _solve(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, ...]:
    shape, maxima = row_shape(logits), empty_support(logits)
    state = logits.new_empty((FIELDS, *shape), dtype=spec.dtype)
    losses, valid = state.new_empty(shape), state.new_empty(shape, dtype=torch.bool)
    rows, groups = losses.numel(), maxima.shape[-1]
    proportions = target is not None and target.is_floating_point()
    tolerance = _checks.sum_tolerance(spec, target) if proportions and target is not None else 0.0
    operands = _operands(spec, logits, target, weight, maxima)
    operands |= {"state": state, "losses": losses, "valid": valid, "tolerance": tolerance}

    if tile := _pixel_tile(logits):
        programs = len(logits) * ceil_div(logits.shape[2], tile["PIXELS"])
        launch(pixels.solve_pixels, programs, operands | tile)
        return losses, state, maxima.fill_(torch.inf), valid  # Any group may reach the support.

    operands["sums"] = state.new_empty(3 * maxima.numel()) if operands["SPREAD"] else None
    if (tiles := ceil_div(groups, _TILE)) > 1:
        launch(threshold.summarise, rows * tiles, operands)
    shared = rows <= _FEW and logits.shape[1] >= _LONG and not spec.loss.target_aware
    launch(
        threshold.solve,
        rows,
        operands,
        reports=_swept(operands) if shared else None,
        hot=torch.empty_like(maxima, dtype=torch.int32),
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
    out = torch.empty_like(logits)
    operands = _operands(spec, logits, target, weight, support) | _strides("out", out)
    operands |= {"state": state.contiguous(), "out": out, "upstream_step": int(upstream.ndim > 0)}
    if not isinstance(divisor, Tensor) and divisor != 1:
        upstream = upstream / divisor
    operands["upstream"] = upstream.contiguous()
    operands["divisor"] = divisor if isinstance(divisor, Tensor) else None
    if tile := _pixel_tile(logits):
        programs = len(logits) * ceil_div(logits.shape[2], tile["PIXELS"])
        launch(pixels.pixel_gradient, programs, operands | tile)
    else:
        programs = operands["rows"] * ceil_div(support.shape[-1], _TILE)
        launch(gradient.gradient, programs, operands, STEP=min(_HOT_TILE, operands["TILE"]))
    return out
