"""Each row's fused loss and its backward pass: straight to the backend, or as operators if traced."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from .. import _backends, _private
from .._ops import Operator
from . import arguments, smoothing
from .records import (
    Gradients,
    Layer,
    Lists,
    LogitGradient,
    Needs,
    Options,
    Retrieved,
    empty_retrieved,
)
from .targets import label_shares

LAYER = "Tensor input, Tensor linear_weight, Tensor? bias"


def row_losses(
    options: Options, layer: Layer, labels: Tensor, weight: Tensor | None, seed: Tensor | None
) -> Tensor:
    if _private.is_traced(*layer, labels, weight):
        return _forward_op(options, *layer, labels, weight, seed)[0]
    return _eager(*layer, labels, weight, seed, options)


def new_seed(device: torch.device, generator: torch.Generator | None) -> Tensor:
    if generator is None:
        return torch.randint(2**62, (), device=device)
    return torch.randint(2**62, (), device=generator.device, generator=generator).to(device)


def _retrieve(options: Options, layer: Layer, labels: Tensor, seed: Tensor | None) -> Retrieved:
    backend = _backends.select(layer.input).linear
    if options.sampled:
        return backend.sample(layer, labels, options, seed)
    return backend.support(layer, labels, options)


def _forward(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
    """The losses, then what the backward pass needs: the lists, and smoothing's sum of weights."""
    layer, (labels, weight, seed) = Layer(*tensors[:3]), tensors[3:]
    arguments.require_in_range(labels, len(layer.weight), options.ignore_index)
    with arguments.full_precision(layer.input):
        losses, normaliser, lists = _retrieve(options, layer, labels, seed)
        if weight is None and labels.shape[1] == 1 and not options.smoothing:
            return losses.squeeze(1), *_saved(lists, losses.new_empty(0))
        shares = label_shares(labels, weight, options.ignore_index, layer.dtype)
        shares *= 1 - options.smoothing
        losses = (shares * losses.masked_fill((shares == 0) & losses.isinf(), 0)).sum(1)
        if not options.smoothing:
            return losses, *_saved(lists, losses.new_empty(0))
        even = smoothing.even_shares(layer, weight, options.smoothing)
        weight_sum = smoothing.weight_sum(layer, even)
        spread = smoothing.row_losses(layer, even, weight_sum, normaliser)
        kept = (labels != options.ignore_index).any(1)
        return torch.where(kept, losses + spread, 0), *_saved(lists, weight_sum)


def _saved(lists: Lists, weight_sum: Tensor) -> tuple[Tensor, ...]:
    shares = weight_sum.new_empty(0) if lists.shares is None else lists.shares
    return lists.sizes, lists.classes, shares, weight_sum


def _checked_forward(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
    arguments.check_as_traced(Layer(*tensors[:3]), *tensors[3:5])
    return _forward(options, *tensors)


def _fake_forward(options: Options, *tensors: Any) -> tuple[Tensor, ...]:
    layer, (labels, _weight, seed) = Layer(*tensors[:3]), tensors[3:]
    losses, _, lists = empty_retrieved(layer, labels, options, draws=seed is not None)
    weight_sum = losses.new_empty(layer.weight.shape[1] if options.smoothing else 0)
    return losses.new_empty(labels.shape[0]), *_saved(lists, weight_sum)


def _gradients(options: Options, saved: Sequence[Any], upstream: Tensor, needs: Needs) -> Gradients:
    layer, (labels, weight, seed, sizes, classes, shares, weight_sum) = Layer(*saved[:3]), saved[3:]
    lists = Lists(sizes, classes, None if seed is None else shares)
    with arguments.full_precision(layer.input):
        if options.sampled and seed is None:  # The graph was traced with no gradient in view.
            lists = _retrieve(options, layer, labels, new_seed(labels.device, None)).lists
        backend = _backends.select(layer.input).linear
        if weight is None and labels.shape[1] == 1 and not options.smoothing:
            g = LogitGradient(lists, upstream := upstream.contiguous(), upstream.unsqueeze(1))
            return backend.gradients(layer, labels, options, g, needs)

        kept = (labels != options.ignore_index).any(1)
        upstream = torch.where(kept, upstream, 0)
        label_scale = label_shares(labels, weight, options.ignore_index, layer.dtype)
        label_scale *= (1 - options.smoothing) * upstream[:, None]
        if not options.smoothing:
            g = LogitGradient(lists, label_scale.sum(1), label_scale)
            return backend.gradients(layer, labels, options, g, needs)

        even = smoothing.even_shares(layer, weight, options.smoothing)
        input_sum = upstream @ torch.where(kept[:, None], layer.input, 0).to(layer.dtype)
        scale = label_scale.sum(1) + even.sum() * upstream
        g = LogitGradient(lists, scale, label_scale, even, -input_sum)
        by_input, by_weight, by_bias = backend.gradients(layer, labels, options, g, needs)
        if by_input is not None:
            by_input.addr_(upstream, weight_sum, alpha=-1)
        if by_bias is not None:
            by_bias -= even * upstream.sum()
        return by_input, by_weight, by_bias


def _backward(options: Options, *operands: Any) -> tuple[Tensor, ...]:
    *saved, upstream, needs = operands
    return as_outputs(Layer(*saved[:3]), _gradients(options, saved, upstream, Needs(*needs)))


def as_outputs(layer: Layer, gradients: Gradients) -> tuple[Tensor, ...]:
    """As an operator returns them: in their tensors' dtypes, and empty if they are not needed."""
    return tuple(
        layer.input.new_empty(0) if gradient is None or x is None else gradient.to(x.dtype)
        for x, gradient in zip(layer, gradients, strict=True)
    )


def fake_backward(_options: Options, *operands: Any) -> tuple[Tensor, ...]:
    """The operands start with the layer, and end with which gradients are needed."""
    return tuple(
        x.new_empty(x.shape) if needed else operands[0].new_empty(0)
        for x, needed in zip(operands[:3], operands[-1], strict=True)
    )


def refuse_derivative(*_: Any) -> NoReturn:
    raise RuntimeError(
        "the fused layer has only first derivatives, one at a time: for create_graph=True or "
        "vectorize=True, use familywise_loss or cross_entropy on the logits of F.linear"
    )


def pull_back(operator: Operator) -> Any:
    """The derivative of an operator on a layer, by way of the operator of its backward pass."""

    def pull(options: Any, saved: Sequence[Any], upstream: Tensor, needs: Sequence[bool]) -> Any:
        if torch.is_grad_enabled() or not _private.has_storage(upstream):
            refuse_derivative()
        gradients = operator(options, *saved, upstream, list(needs[:3]))
        return [gradients[i] if i < 3 and needed else None for i, needed in enumerate(needs)]

    return pull


_OPERANDS = f"{LAYER}, Tensor labels, Tensor? weight, Tensor? seed"
_SAVED = "Tensor sizes, Tensor classes, Tensor shares, Tensor weight_sum"
_forward_op = Operator(
    "linear_forward",
    Options,
    _OPERANDS,
    "(Tensor, Tensor, Tensor, Tensor, Tensor)",
    _checked_forward,
    _fake_forward,
    waits=True,
)
_backward_op = Operator(
    "linear_backward",
    Options,
    f"{_OPERANDS}, {_SAVED}, Tensor upstream, bool[] needs",
    "(Tensor, Tensor, Tensor)",
    _backward,
    fake_backward,
    waits=True,
)
_pull = pull_back(_backward_op)
_forward_op.differentiate(_pull, refuse_derivative)


class _Eager(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        *tensors, ctx.options = operands
        losses, *saved = _forward(ctx.options, *tensors)
        ctx.save_for_backward(*tensors, *saved)
        return losses.detach()  # It may be a view, which a Function's caller could not change.

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        needs = ctx.needs_input_grad
        if torch.is_grad_enabled() or _private.is_traced(upstream):
            return tuple(_pull(ctx.options, ctx.saved_tensors, upstream, needs))
        gradients = _gradients(ctx.options, ctx.saved_tensors, upstream, Needs(*needs[:3]))
        return *gradients, None, None, None, None


_eager = _private.untraced_apply(_Eager)
