"""Argument checks, made once at the public functions."""

import math
from numbers import Integral, Real
from typing import NoReturn

import torch
from torch import Tensor

from . import _private
from ._sharded import is_dtensor
from ._spec import REDUCTIONS, Spec, row_shape

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)
_MOST_CLASSES = 2**32 - 1  # The kernels list classes in 32 bits.
# Between these, a threshold and a row's sums are normal numbers in float32.
_COLDEST, _HOTTEST = 1e-30, 1e30
CONSTANT_WEIGHT = "weight requires a gradient, but class weights are not differentiable"


class TargetError(IndexError, ValueError):
    """A target is out of range. It is an IndexError because that is what torch raises."""


def _reject_type(name: str, value: object) -> NoReturn:
    if isinstance(value, torch.fx.Proxy):
        raise TypeError(
            "torch.fx.symbolic_trace cannot trace into pyfamilywise: "
            "make this call a leaf with torch.fx.wrap, or use torch.export"
        )
    raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")


def autocasting(input: Tensor) -> bool:
    return not input.is_meta and torch.is_autocast_enabled(input.device.type)


def check_floats(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        _reject_type(name, tensor)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float64, float32, bfloat16 or float16, not {tensor.dtype}")
    if tensor.layout is not torch.strided:
        raise TypeError(f"{name} must be a dense tensor, not {tensor.layout}")


def check_classes(classes: int, shape: torch.Size, most: int = _MOST_CLASSES) -> None:
    if not 0 < classes <= most:
        raise ValueError(
            f"there must be 1 to {most} classes, but shape {tuple(shape)} has {classes}"
        )


def check_device(name: str, tensor: Tensor, input: Tensor) -> None:
    if not (tensor.is_cpu and input.is_cpu) and tensor.device != input.device:
        raise ValueError(f"{name} is on {tensor.device}, but input is on {input.device}")


def check_options(ignore_index: int, reduction: str, label_smoothing: float) -> None:
    if type(ignore_index) is not int and not isinstance(ignore_index, Integral | torch.SymInt):
        raise TypeError(f"ignore_index must be an integer, not {ignore_index!r}")
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if not 0.0 <= label_smoothing <= 1.0:
        raise ValueError(f"label_smoothing must lie in [0, 1], not {label_smoothing}")


def check_temperature(temperature: float, name: str = "temperature") -> float:
    """Returns it as a float."""
    if type(temperature) is not float and (
        isinstance(temperature, bool) or not isinstance(temperature, Real | torch.SymFloat)
    ):
        kind = "a tensor" if isinstance(temperature, Tensor) else repr(temperature)
        raise TypeError(f"{name} must be a positive finite number, not {kind}")
    if not _COLDEST <= (value := float(temperature)) <= _HOTTEST:
        raise ValueError(
            f"{name} must be a positive finite number, from {_COLDEST} to {_HOTTEST}, "
            f"not {temperature}"
        )
    return value


def checked_spec(spec: Spec) -> Spec:
    check_options(spec.ignore_index, spec.reduction, spec.smoothing)
    if type(temperature := spec.temperature) is float and _COLDEST <= temperature <= _HOTTEST:
        return spec
    return spec._replace(temperature=check_temperature(temperature))


def check_sparse_grad(sparse_grad: bool, label_smoothing: float, proportions: bool = False) -> None:
    if sparse_grad and (label_smoothing or proportions):
        cause = "a target of probabilities" if proportions else f"label_smoothing={label_smoothing}"
        raise ValueError(f"sparse_grad=True cannot be used with {cause}, whose gradient is dense")


def check_target(target: Tensor, input: Tensor, name: str = "target") -> None:
    if not isinstance(target, Tensor):
        _reject_type(name, target)
    check_device(name, target, input)


def checked_labels(target: Tensor, expected: tuple[int, ...], input: Tensor) -> Tensor:
    if target.dtype is not torch.int64:
        if target.dtype not in INTEGERS:
            raise TypeError(f"class indices must be integers, but target is {target.dtype}")
        target = target.long()
    if target.shape != expected:
        raise ValueError(
            f"input of shape {tuple(input.shape)} needs class indices of shape {expected}, "
            f"but target has shape {tuple(target.shape)}"
        )
    return target


def check_proportions(target: Tensor, input: Tensor, ignore_index: int) -> None:
    check_floats("target", target)
    if target.shape != input.shape:
        raise ValueError(
            f"a {target.dtype} target holds proportions and must have input's shape "
            f"{tuple(input.shape)}, not {tuple(target.shape)}; class indices must be integers"
        )
    if ignore_index >= 0:
        raise ValueError(f"ignore_index={ignore_index} needs class indices, not proportions")


def check_per_class(name: str, tensor: Tensor, classes: int, input: Tensor) -> None:
    check_floats(name, tensor)
    check_device(name, tensor, input)
    if tensor.shape != (classes,):
        raise ValueError(f"{name} must have shape ({classes},), not {tuple(tensor.shape)}")


def checked_weight(weight: Tensor, classes: int, input: Tensor, dtype: torch.dtype) -> Tensor:
    check_per_class("weight", weight, classes, input)
    if weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(CONSTANT_WEIGHT)
    return weight.to(dtype)


def check_operands(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None
) -> None:
    """Check an operator's tensors, since a traced graph calls it without the public function."""
    check_floats("input", logits)
    if logits.ndim not in (2, 3):
        raise ValueError(f"input of shape {tuple(logits.shape)} has another rank than was traced")
    check_classes(logits.shape[1], logits.shape)
    if logits.dtype is torch.float64:
        check_as_traced("input", logits, logits.shape, spec.dtype)
    if target is not None:
        check_device("target", target, logits)
        if target.is_floating_point():
            check_proportions(target, logits, spec.ignore_index)
        else:
            check_as_traced("target", target, row_shape(logits), torch.int64)
    if weight is not None:
        check_device("weight", weight, logits)
        check_as_traced("weight", weight, logits.shape[1:2], spec.dtype)


def check_as_traced(name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> None:
    if tensor.shape != shape or tensor.dtype is not dtype:
        raise ValueError(
            f"the traced graph needs {name} of shape {tuple(shape)} and {dtype}, "
            f"not {tuple(tensor.shape)} and {tensor.dtype}"
        )


def sum_tolerance(spec: Spec, proportions: Tensor) -> float:
    """How far from 1 rounding can take the sum of a row: in storing, and in summing it."""
    stored, classes = torch.finfo(proportions.dtype), proportions.shape[1]
    summed = torch.float64 if spec.dtype is proportions.dtype is torch.float64 else torch.float32
    subnormal = stored.tiny * stored.eps
    return 2 * stored.eps + classes * subnormal + 4 * math.sqrt(classes) * torch.finfo(summed).eps


def reject_row(target: Tensor, classes: int, row: int) -> NoReturn:
    if not target.is_floating_point():
        label = int(target.reshape(-1)[row])
        raise TargetError(f"Target {label} is out of bounds for {classes} classes (row {row}).")
    shares = target.detach().movedim(1, -1).reshape(-1, classes)[row].cpu().double()
    raise TargetError(
        f"Target proportions must be non-negative and sum to 1, but those of row {row} "
        f"sum to {float(shares.sum()):.12g} and the least is {float(shares.min()):.6g}."
    )


def require_valid(valid: Tensor, target: Tensor, classes: int) -> None:
    """Report the rows that are not `valid`. On CUDA this does not wait for the device."""
    if valid.is_cuda:
        _private.assert_on_device(valid.all(), "pyfamilywise: a target is out of range")
    elif not valid.all():
        reject_row(target, classes, int(valid.reshape(-1).byte().argmin()))


def require_labels_in_range(labels: Tensor, classes: int, ignore_index: int) -> None:
    valid = (labels.clamp(0, classes - 1) == labels) | (labels == ignore_index)
    require_valid(valid, labels, classes)


def as_rows(input: Tensor, dim: int) -> Tensor:
    """Check `input`, and view it as (outer, K, inner) around `dim`, or as (outer, K)."""
    check_floats("input", input)
    if type(input) is not Tensor and is_dtensor(input):
        raise TypeError(
            "input must be a plain tensor, not a DTensor: pass its to_local() if each rank holds "
            "whole rows, or else its full_tensor()"
        )
    if not -input.ndim <= dim < input.ndim:
        raise IndexError(f"dim={dim} is out of range for input of shape {tuple(input.shape)}")
    shape, dim = input.shape, dim % input.ndim
    check_classes(shape[dim], shape)
    if dim == input.ndim - 1:
        return input if dim == 1 else input.reshape(-1, shape[dim])
    return input.reshape(
        math.prod(list(shape[:dim])), shape[dim], math.prod(list(shape[dim + 1 :]))
    )
