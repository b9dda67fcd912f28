"""The output layer and `topk`, fused. It retrieves each row's k best classes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _backends, _checks, _private
from .._ops import Operator
from .._sharded import is_dtensor
from . import arguments, autograd
from .logits import is_tiny, logits_of, tiny_logits, top_of
from .records import Layer, LogitGradient, Needs, Options


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class _Count(NamedTuple):
    k: int


def linear_topk(
    input: Tensor,
    linear_weight: Tensor,
    k: int,
    *,
    linear_bias: Tensor | None = None,
    exclude: Tensor | None = None,
) -> TopK:
    """`F.linear(input, linear_weight, linear_bias).topk(k)`, without the logits.

    The result is exact: it is that of float32 products of the given inputs (float64 for float64).
    On a GPU, autocast and torch's TF32 setting round the factors, as they do for `F.linear`.
    The values are differentiable. As in `torch.topk`, NaN ranks first and ties fall in no set order.

    Args:
        input: Features of shape (..., D).
        linear_weight: The layer's weight, of shape (K, D).
        k: How many classes to return for each row.
        linear_bias: The layer's bias, of shape (K).
        exclude: The classes that each row must not return, such as the items that a user has seen.
            It has shape (..., L), and is padded with -1.

    Returns:
        `values` and `indices`, each of shape (..., k), with the largest first.

    Example:
        >>> features, table = torch.eye(2), torch.tensor([[1.0, 0.0], [0.5, 2.0], [-1.0, 1.0]])
        >>> linear_topk(features, table, 2, exclude=torch.tensor([[-1], [1]])).indices
        tensor([[0, 1],
                [2, 0]])
    """
    if exclude is None and (logits := tiny_logits(input, linear_weight, linear_bias)) is not None:
        return TopK(*logits.topk(arguments.check_count("k", k, logits.shape[1])))
    arguments.check_layer(input, linear_weight, linear_bias)
    k = arguments.check_count("k", k, linear_weight.shape[0])
    if is_dtensor(linear_weight) or is_dtensor(input):
        from .._sharded import topk

        return topk.top(input, linear_weight, linear_bias, k, exclude)
    layer = arguments.flat_layer(input, linear_weight, linear_bias, may_round=True)
    if is_tiny(layer) or _private.is_transformed():
        return _result(input, *_of_logits(logits_of(layer), k, input, exclude))
    excluded = _excluded(exclude, input)
    if _private.is_traced(*layer, excluded) or _private.needs_derivative(layer):
        return _result(input, *_forward_op(_Count(k), *layer, excluded))
    return _result(input, *_top(layer, excluded, k))


def topk_through(
    linear: Callable[[Tensor], Tensor], input: Tensor, k: int, exclude: Tensor | None
) -> TopK:
    """The same, unfused, on the logits of any layer."""
    logits = linear(input)
    k = arguments.check_count("k", k, logits.shape[-1])
    return _result(input, *_of_logits(logits.reshape(-1, logits.shape[-1]), k, input, exclude))


def _of_logits(logits: Tensor, k: int, input: Tensor, exclude: Tensor | None) -> tuple[Tensor, ...]:
    if exclude is None:
        return logits.topk(k)
    excluded = _excluded(exclude, input)
    if not _private.is_traced(excluded):
        _require_enough(excluded, logits.shape[1], k)
    return top_of(logits, excluded, k)


def _excluded(exclude: Tensor | None, input: Tensor) -> Tensor:
    if exclude is None:
        return input.new_empty((input.numel() // input.shape[-1], 0), dtype=torch.int64)
    _checks.check_target(exclude, input, "exclude")
    return arguments.label_table("exclude", exclude, input, single=False).sort(1).values


def _require_enough(excluded: Tensor, classes: int, k: int) -> None:
    arguments.require_in_range(excluded, classes, -1, "Excluded class")
    if excluded.shape[1] + k <= classes:
        return
    distinct = excluded.diff(dim=1, prepend=torch.full_like(excluded[:, :1], -1)).count_nonzero(1)
    if (short := (classes - distinct < k).nonzero()).numel():
        row = int(short[0])
        raise ValueError(
            f"k={k} is more than the {classes - int(distinct[row])} classes "
            f"that exclude leaves in row {row}"
        )


def _result(input: Tensor, values: Tensor, indices: Tensor) -> TopK:
    if values.dtype is not input.dtype and not _checks.autocasting(input):
        values = values.to(input.dtype)
    if input.ndim == 2:
        return TopK(values, indices)
    shape = (*input.shape[:-1], values.shape[1])
    return TopK(values.reshape(shape), indices.reshape(shape))


def _top(layer: Layer, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    if excluded.shape[1]:
        _require_enough(excluded, len(layer.weight), k)
    with arguments.full_precision(layer.input):
        return _backends.select(layer.input).linear.top(layer, excluded, k)


def _forward(count: _Count, *tensors: Any) -> tuple[Tensor, Tensor]:
    layer, excluded = Layer(*tensors[:3]), tensors[3]
    arguments.check_as_traced(layer, excluded, None)
    return _top(layer, excluded, arguments.check_count("k", count.k, len(layer.weight)))


def _fake_forward(count: _Count, *tensors: Any) -> tuple[Tensor, Tensor]:
    indices = tensors[3].new_empty((tensors[3].shape[0], count.k))
    return torch.empty_like(indices, dtype=Layer(*tensors[:3]).dtype), indices


def _backward(_count: _Count, *operands: Any) -> tuple[Tensor, ...]:
    layer, (_excluded, indices, upstream, needs) = Layer(*operands[:3]), operands[3:]
    backend, g = _backends.select(layer.input).linear, LogitGradient(None, None, -upstream)
    with arguments.full_precision(layer.input):
        gradients = backend.gradients(layer, indices, Options(), g, Needs(*needs))
    return autograd.as_outputs(layer, gradients)


_OPERANDS = f"{autograd.LAYER}, Tensor excluded"
_forward_op = Operator(
    "linear_topk", _Count, _OPERANDS, "(Tensor, Tensor)", _forward, _fake_forward, waits=True
)
_backward_op = Operator(
    "linear_topk_backward",
    _Count,
    f"{_OPERANDS}, Tensor indices, Tensor upstream, bool[] needs",
    "(Tensor, Tensor, Tensor)",
    _backward,
    autograd.fake_backward,
    waits=True,
)
_forward_op.differentiate(autograd.pull_back(_backward_op), autograd.refuse_derivative)
