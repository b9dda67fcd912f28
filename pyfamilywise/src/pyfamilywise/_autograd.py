"""Autograd for the losses: a lean path for plain calls, and operators for all that traces them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _backends, _checks, _formulas, _private
from ._ops import Operator
from ._spec import FIELDS, Method, Spec, row_shape

Gradients = tuple[Tensor | None, ...]


def loss(
    spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None, method: Method | None
) -> Tensor:
    if _private.is_traced(logits, target, weight):
        losses = forward(spec._replace(reduction="none"), logits, target, weight)[0]
        return _formulas.reduce(spec, losses, target, weight)[0]
    return _eager(logits, target, weight, spec, method or _backends.select(logits))


class _Eager(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, spec: Spec, method: Method
    ) -> Tensor:
        loss, state, support, divisor = method.forward(spec, logits, target, weight)
        # The backward pass frees the saved tensors. What sits on `ctx` lives as long as the loss.
        if type(divisor) is Tensor:
            ctx.save_for_backward(logits, target, weight, state, support, divisor)
            ctx.call = spec, method, None
        else:
            ctx.save_for_backward(logits, target, weight, state, support, None)
            ctx.call = spec, method, divisor
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        spec, method, divisor = ctx.call
        logits, target, weight, state, support, on_device = ctx.saved_tensors
        if divisor is None:
            divisor = on_device
        # A kernel's output can be neither differentiated nor traced.
        if torch.is_grad_enabled() or _private.is_traced(upstream):
            by_logits = _formulas.gradient(spec, logits, target, weight, state, upstream / divisor)
        else:
            by_logits = method.backward(
                spec, logits, target, weight, state, support, upstream, divisor
            )
        by_target = None
        if ctx.needs_input_grad[1]:
            by_target = _formulas.by_target(spec, logits, target, weight, state, upstream / divisor)
        return by_logits, by_target, None, None, None


_eager = _private.untraced_apply(_Eager)


def _forward(
    spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, ...]:
    _checks.check_operands(spec, logits, target, weight)
    outputs = _backends.select(logits).forward(spec, logits, target, weight)[:3]
    return tuple(output.contiguous() for output in outputs)


def fake_forward(spec: Spec, logits: Tensor, *_: Any) -> tuple[Tensor, ...]:
    rows = row_shape(logits)
    return (
        logits.new_empty(rows, dtype=spec.dtype),
        logits.new_empty((FIELDS, *rows), dtype=spec.dtype),
        _backends.select(logits).empty_support(logits),
    )


def _backward(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor,
    upstream: Tensor,
) -> Tensor:
    _checks.check_as_traced("a gradient", upstream, row_shape(logits), spec.dtype)
    backend = _backends.select(logits)
    return backend.backward(spec, logits, target, weight, state, support, upstream, 1.0)


def _backward_formula(spec: Spec, *tensors: Tensor) -> Tensor:
    logits, target, weight, state, _support, upstream = tensors
    return _formulas.gradient(spec, logits, target, weight, state, upstream)


def fake_gradient(spec: Spec, logits: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(logits)


def _pull_back(
    spec: Spec, saved: Sequence[Tensor], upstream: Tensor, needs: Sequence[bool]
) -> Gradients:
    logits, target, weight, state, _support = saved
    if needs[2]:
        raise ValueError(_checks.CONSTANT_WEIGHT)
    return (
        backward(spec, *saved, upstream) if needs[0] else None,
        _formulas.by_target(spec, logits, target, weight, state, upstream) if needs[1] else None,
        None,
    )


def _push_forward(spec: Spec, saved: Sequence[Tensor], tangents: Sequence[Tensor | None]) -> Tensor:
    logits, target, weight, state, _support = saved
    if tangents[2] is not None:
        raise ValueError(_checks.CONSTANT_WEIGHT)
    change, one = torch.zeros_like(state[0]), state.new_ones(())
    for formula, tangent in zip((_formulas.gradient, _formulas.by_target), tangents, strict=False):
        if tangent is not None:
            slope = formula(spec, logits, target, weight, state, one)
            change = change + (slope * tangent).sum(1, dtype=state.dtype)
    return change


_OPERANDS = "Tensor logits, Tensor? target, Tensor? weight"
SAVED = "Tensor state, Tensor support, Tensor upstream"

# Each row's loss, the state and the record of the support. The reduction must be "none".
forward = Operator("forward", Spec, _OPERANDS, "(Tensor, Tensor, Tensor)", _forward, fake_forward)
forward.differentiate(_pull_back, _push_forward)
forward.map_over_rows((0, 0, None), (0, 1, 0))

backward = Operator("backward", Spec, f"{_OPERANDS}, {SAVED}", "Tensor", _backward, fake_gradient)
backward.differentiate_as(_backward_formula)
backward.map_over_rows((0, 0, None, 1, 0, 0), (0,))
