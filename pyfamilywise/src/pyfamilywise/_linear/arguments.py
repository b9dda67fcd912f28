"""The fused layer's argument checks."""

import contextlib
import math
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from .. import _checks, _private
from .records import Layer

_MOST_CLASSES = 2**31 - 64  # Lists count in int32.
_UNCHANGED = contextlib.nullcontext()


def check_layer(input: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    _checks.check_floats("input", input)
    _checks.check_floats("linear_weight", weight)
    _checks.check_device("linear_weight", weight, input)
    shape = weight.shape
    if len(shape) != 2 or not input.ndim or input.shape[-1] != shape[1] or not shape[1]:
        raise ValueError(
            "input (..., D) and linear_weight (K, D) must share a D above 0, but have shapes "
            f"{tuple(input.shape)} and {tuple(shape)}"
        )
    _checks.check_classes(shape[0], shape, _MOST_CLASSES)
    if bias is not None:
        _checks.check_per_class("linear_bias", bias, shape[0], input)
    if input.dtype is not weight.dtype and not _checks.autocasting(input):
        raise TypeError(f"input is {input.dtype}, but linear_weight is {weight.dtype}")


def flat_layer(input: Tensor, weight: Tensor, bias: Tensor | None, may_round: bool) -> Layer:
    """The input as rows. On a GPU, autocast rounds it and the weight, as it does for `F.linear`."""
    if input.ndim != 2:
        input = input.reshape(-1, input.shape[-1])
    if input.dtype is torch.float64 or weight.dtype is torch.float64:
        return Layer(input, weight.double(), bias)
    if input.is_cuda and _checks.autocasting(input):
        half = torch.get_autocast_dtype("cuda")
        # A weight with a sparse gradient is not copied: the kernels round it as they read it.
        return Layer(input.to(half), weight.to(half) if may_round else weight, bias)
    return Layer(input, weight, bias)


def check_as_traced(layer: Layer, labels: Tensor, weight: Tensor | None) -> None:
    """Check an operator's tensors, since a traced graph calls it without the public function."""
    input, linear_weight, bias = layer
    check_layer(input.new_empty(input.shape[-1:], dtype=linear_weight.dtype), linear_weight, bias)
    _checks.check_device("target", labels, input)
    _checks.check_as_traced("input", input, (len(labels), linear_weight.shape[1]), input.dtype)
    _checks.check_as_traced("target", labels, (len(input), labels.shape[-1]), torch.int64)
    if weight is not None:
        _checks.check_as_traced("weight", weight, linear_weight.shape[:1], layer.dtype)


def full_precision(input: Tensor) -> Any:
    """A context without autocast."""
    return (
        torch.autocast(input.device.type, enabled=False)
        if _checks.autocasting(input)
        else _UNCHANGED
    )


def check_count(name: str, value: int, most: float = math.inf) -> int:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, Integral | torch.SymInt)
    ):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 1 <= value <= most:
        limit = "at least 1" if most == math.inf else f"from 1 to the {most} classes"
        raise ValueError(f"{name} must be {limit}, not {value}")
    return value if isinstance(value, torch.SymInt) else int(value)


def check_softcap(softcap: float | None) -> float | None:
    return None if softcap is None else _checks.check_temperature(softcap, "softcap")


def label_table(name: str, labels: Tensor, input: Tensor, single: bool) -> Tensor:
    """Labels of shape (..., L), or also (...) if `single`, as a table with a row for each input."""
    rows, shape = input.shape[:-1], labels.shape
    if labels.dtype is not torch.int64:
        if labels.dtype not in _checks.INTEGERS:
            raise TypeError(f"class indices must be integers, but {name} is {labels.dtype}")
        labels = labels.long()
    if single and shape == rows:
        return labels.reshape(-1, 1)
    if not shape or shape[:-1] != rows:
        listed = ", ".join([*map(str, rows), "L"])
        raise ValueError(
            f"input of shape {tuple(input.shape)} needs class indices of shape "
            f"{f'{tuple(rows)} or ' * single}({listed}), but {name} has shape {tuple(shape)}"
        )
    return labels.reshape(math.prod(list(rows)), shape[-1])


def require_in_range(labels: Tensor, classes: int, padding: int, name: str = "Target") -> None:
    """On CUDA this does not wait for the device."""
    if labels.is_cuda:
        valid = (labels.clamp(0, classes - 1) == labels) | (labels == padding)
        _private.assert_on_device(valid.all(), f"pyfamilywise: {name} is out of range")
        return
    own = labels.masked_fill(labels == padding, 0)
    if not torch.equal(own.clamp(0, classes - 1), own):
        row, place = (own.clamp(0, classes - 1) != own).nonzero()[0].tolist()
        raise _checks.TargetError(
            f"{name} {int(own[row, place])} is out of bounds for {classes} classes (row {row})."
        )
