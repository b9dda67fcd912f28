"""Sparsemax, on the threshold kernels."""

from typing import Any

import torch
from torch import Tensor

from . import _checks, _formulas, _ops
from ._spec import SPARSEMAX, compute_dtype


def sparsemax(input: Tensor, dim: int = -1) -> Tensor:
    """The Euclidean projection onto the simplex (Martins and Astudillo, 2016).

    It is `max(z - tau, 0)` along `dim`, with the threshold tau at which that sums to 1. The result
    has the shape and dtype of `input`.

    Example:
        >>> sparsemax(torch.tensor([1.0, 0.8, 0.1, -1.0]))
        tensor([0.6000, 0.4000, 0.0000, 0.0000])
    """
    function = _Sparsemax if torch.compiler.is_compiling() else _Transformed
    return function.apply(_checks.as_rows(input, dim))[0].reshape(input.shape)


class _Sparsemax(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(logits: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        options = SPARSEMAX, compute_dtype(logits.dtype), -100, 0.0
        rows, state, support = _ops.forward(logits, None, None, *options)
        # With no target, the gradient of the sparsemax loss is sparsemax itself.
        shares = _ops.backward(logits, None, None, state, support, torch.ones_like(rows), *options)
        return shares, state, support

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, ...]) -> None:
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *output[1:])

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _state: Any, _support: Any) -> Tensor | None:
        logits, state, support = ctx.saved_tensors
        if upstream is None:
            return None
        if torch.compiler.is_compiling() or not torch.is_grad_enabled():
            return _ops.sparsemax_backward(logits, state, support, upstream)
        return _formulas.sparsemax_backward(logits, state, upstream)


class _Transformed(_Sparsemax):
    """Adds forward-mode derivatives, which the compiler refuses to trace."""

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor], output: tuple[Tensor, ...]) -> None:
        _Sparsemax.setup_context(ctx, inputs, output)
        ctx.save_for_forward(*inputs, *output[1:])

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor) -> tuple[Tensor, None, None]:
        logits, state, _ = ctx.saved_tensors
        return _formulas.sparsemax_backward(logits, state, tangents[0]), None, None
