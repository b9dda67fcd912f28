"""Autograd for the losses: a lean path for plain calls, and one that transforms can see through."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import _backends, _formulas, _ops, _private
from ._spec import Method, Spec

Gradients = tuple[Tensor | None, ...]


def loss(
    spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None, method: Method | None
) -> Tensor:
    if method is None:
        if torch.compiler.is_compiling():
            return _traced(_Traced, spec, logits, target, weight)
        if _private.is_traced(logits, target, weight):
            return _traced(_Transformed, spec, logits, target, weight)
        method = _backends.select(logits)
    return _eager(logits, target, weight, spec, method)


def _traced(
    function: type[Function], spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    losses = function.apply(logits, target, weight, *spec[:4])[0]
    return _formulas.reduce(spec, losses, target, weight)[0]


class _Eager(Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, spec: Spec, method: Method
    ) -> Tensor:
        loss, state, support, divisor = method.forward(spec, logits, target, weight)
        ctx.save_for_backward(logits, target, weight)
        ctx.call = spec, method, state, support, divisor
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Gradients:
        spec, method, state, support, divisor = ctx.call
        logits, target, weight = ctx.saved_tensors
        # A kernel's output cannot be differentiated again, and an upstream gradient has
        # no storage under `is_grads_batched`.
        if torch.is_grad_enabled() or not _private.has_storage(upstream):
            by_logits = _formulas.gradient(spec, logits, target, weight, state, upstream / divisor)
        else:
            by_logits = method.backward(
                spec, logits, target, weight, state, support, upstream, divisor
            )
        by_target = None
        if ctx.needs_input_grad[1]:
            by_target = _formulas.by_target(spec, logits, target, weight, state, upstream / divisor)
        return by_logits, by_target, None, None, None


# `Function.apply` spends microseconds looking for the transforms that `loss` has ruled out.
_eager = super(Function, _Eager).apply  # type: ignore[misc]


class _Traced(Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        kind: int,
        dtype: torch.dtype,
        ignore_index: int,
        smoothing: float,
    ) -> Any:
        return _ops.forward(logits, target, weight, kind, dtype, ignore_index, smoothing)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.save_for_backward(*inputs[:3], *output[1:])
        ctx.options = inputs[3:]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _state: Tensor, _support: Tensor) -> Gradients:
        logits, target, weight, state, support = ctx.saved_tensors
        spec = Spec(*ctx.options)
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            by_logits = _ops.backward(
                logits, target, weight, state, support, upstream, *ctx.options
            )
        else:
            by_logits = _formulas.gradient(spec, logits, target, weight, state, upstream)
        by_target = None
        if ctx.needs_input_grad[1]:
            by_target = _formulas.by_target(spec, logits, target, weight, state, upstream)
        return by_logits, by_target, None, None, None, None, None


class _Transformed(_Traced):
    """Adds forward-mode derivatives, which the compiler refuses to trace."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        _Traced.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs[:3], *output[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> Gradients:
        logits, target, weight, state, _ = ctx.saved_tensors
        saved = Spec(*ctx.options), logits, target, weight, state, state.new_ones(())
        change = _formulas.gradient(*saved) * tangents[0]
        if target.is_floating_point():
            change = change + _formulas.by_target(*saved) * tangents[1]
        return change.sum(1, dtype=state.dtype), None, None
