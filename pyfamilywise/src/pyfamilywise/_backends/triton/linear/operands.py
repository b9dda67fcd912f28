"""The arguments that the fused layer's kernels share, and the shapes of their tiles."""

from typing import Any

import torch
from torch import Tensor

from ...._linear.records import Layer, Options
from .. import launching
from ..launching import ceil_div
from . import products

GROUP: int = products.GROUP.value
BLOCK = 1024  # The numbers that a program holds where it works along rows.
ENOUGH = 512  # Programs, to keep a large device busy.


def _precision(input: Tensor) -> str:
    if not launching.has_tensor_cores(input):
        return "ieee"
    if input.dtype is not torch.float32:
        return "half"
    return "tf32" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "ieee"


def operands(layer: Layer, labels: Tensor, options: Options) -> dict[str, Any]:
    (classes, features), precision = layer.weight.shape, _precision(layer.input)
    return {
        "input": layer.input.contiguous(),
        "weight": layer.weight.contiguous(),
        "bias": None if layer.bias is None else layer.bias.contiguous(),
        "labels": labels.contiguous(),
        "softcap": options.softcap or None,
        "rows": len(labels),
        "listed": labels.shape[1],
        "classes": classes,
        "groups": ceil_div(classes, GROUP),
        "ignore_index": int(options.ignore_index),
        "mass_bits": launching.to_bits(options.temperature),
        "samples": min(options.samples, classes),
        "FEATURES": features,
        "PRECISION": precision,
        # Three stages of the largest tiles take 96 KB of shared memory, and Ampere has 99 or more.
        "DEPTH": 16 if precision == "ieee" else 128 // layer.weight.element_size(),
        "TILE": 64 if precision == "ieee" else 128,
        "BATCH": 32 if precision == "ieee" else 64,
    }


def along_rows(kernel: Any, count: int, length: int, shared: dict[str, Any], **own: Any) -> None:
    """Launch a kernel on `count` rows of up to `length` numbers. Short rows share a program."""
    span = 128 if length <= 128 else 512 if length <= 512 else BLOCK
    rows = BLOCK // span
    launching.launch(kernel, ceil_div(count, rows), shared, **own, ROWS=rows, SPAN=span)
