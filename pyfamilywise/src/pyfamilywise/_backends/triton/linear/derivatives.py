"""The launches of the backward pass. Only a sparse gradient, for its size, waits for the device."""

from typing import Any

import torch
from torch import Tensor

from ...._linear.records import Gradients, Layer, LogitGradient, Needs, Options
from ..launching import ceil_div, launch, power_of_2
from . import backward
from .operands import BLOCK, ENOUGH, along_rows, operands

_ENTRIES = 16


def _block(call: dict[str, Any], most: int) -> int:
    """How many features a program takes."""
    return min(most, max(16, power_of_2(call["FEATURES"])))


def _picking(call: dict[str, Any]) -> dict[str, int]:
    """The tile of a kernel that picks the weight's rows."""
    block = _block(call, 256)
    return {"ROWS": 4 * BLOCK // (_ENTRIES * block), "ENTRIES": _ENTRIES, "BLOCK": block}


def _by_input(call: dict[str, Any]) -> Tensor:
    rows, features, tile = call["rows"], call["FEATURES"], _picking(call)
    out = call["input"].new_empty((rows, features), dtype=torch.float32)
    dense: dict[str, Any] = {"parts": 0, "partial": None}
    if call["lists"] is not None and call["shares"] is None:
        block = _block(call, 128)
        tiles = ceil_div(rows, call["BATCH"]) * ceil_div(features, block)
        parts = max(1, min(ENOUGH // max(1, tiles), call["classes"] // 1024))
        dense = {"parts": parts, "partial": out.new_empty((rows, parts, features))}
        launch(backward.sum_dense_rows, tiles * parts, call, **dense, BLOCK=block)
    programs = ceil_div(rows, tile["ROWS"]) * ceil_div(features, tile["BLOCK"])
    # Fused multiply-adds would leave a remainder where a label cancels its own class.
    launch(backward.input_gradient, programs, call | dense | tile, out=out, enable_fp_fusion=False)
    return out


def _marks(call: dict[str, Any]) -> dict[str, Tensor]:
    """For each group, the rows that touch it."""
    rows, groups, room = call["rows"], call["groups"], call["room"]
    dtype = torch.int32 if rows * (room + 1) < 2**31 else torch.int64
    marks = call["labels"].new_zeros((groups, rows), dtype=dtype)
    lengths = marks.new_empty(groups, dtype=torch.int32)
    along_rows(backward.mark_groups, rows, room, call, marks=marks)
    along_rows(backward.pack_marks, groups, rows, call, marks=marks, lengths=lengths)
    return {"marks": marks, "lengths": lengths}


def _by_class(call: dict[str, Any], **outputs: Tensor | None) -> None:
    outputs = dict.fromkeys(("out", "places", "by_bias", "touched")) | outputs
    block = _block(call, 256 if call["PRECISION"] == "half" else 128)
    blocks = 1 if outputs["out"] is None else ceil_div(call["FEATURES"], block)
    tile = {"BLOCK": block, "num_warps": 8 if block >= 128 else 4}
    launch(backward.weight_gradient, call["groups"] * blocks, call | outputs, **tile)


def _sparse_by_weight(call: dict[str, Any], by_bias: Tensor | None) -> Tensor:
    weight = call["weight"]
    touched = weight.new_empty(len(weight), dtype=torch.bool)
    _by_class(call, touched=touched, by_bias=by_bias)
    indices = touched.nonzero().T
    rows = weight.new_empty((indices.shape[1], weight.shape[1]))
    _by_class(call, out=rows, places=touched.cumsum(0).mul_(touched).sub_(1))
    return torch.sparse_coo_tensor(
        indices, rows, weight.shape, check_invariants=False, is_coalesced=True
    )


def gradients(
    layer: Layer, labels: Tensor, options: Options, g: LogitGradient, needs: Needs
) -> Gradients:
    sizes, lists, shares = g.lists or (None, None, None)
    given = g._asdict() | {"sizes": sizes, "lists": lists, "shares": shares, "slopes": None}
    call = operands(layer, labels, options) | {"room": 0 if lists is None else lists.shape[1]}
    call |= {name: x if x is None else x.contiguous() for name, x in given.items()}
    if options.softcap:
        tile, shape = _picking(call), (len(labels), call["listed"] + call["room"])
        call["slopes"] = labels.new_empty(shape, dtype=torch.float32)
        launch(backward.find_slopes, ceil_div(len(labels), tile["ROWS"]), call | tile)

    by_input, by_weight = _by_input(call) if needs.input else None, None
    by_bias = labels.new_empty(call["classes"], dtype=torch.float32) if needs.bias else None
    if needs.weight and options.sparse_grad:
        by_weight = _sparse_by_weight(call | _marks(call), by_bias)
    elif needs.weight or needs.bias:
        by_weight = layer.weight.new_empty(layer.weight.shape) if needs.weight else None
        _by_class(call | _marks(call), out=by_weight, by_bias=by_bias)
    return by_input, by_weight, by_bias
