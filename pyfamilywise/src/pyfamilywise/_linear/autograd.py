"""The fused layer as torch operators, and their autograd."""

from typing import Any

import torch
from torch import Tensor

from .. import _ops, _private
from .._spec import Spec
from . import backward, forward

_OPERANDS = "Tensor input, Tensor linear_weight, Tensor? bias, Tensor labels, Tensor? weight"


def _forward(*arguments: Any) -> forward.Outputs:
    input, linear_weight, bias, labels, weight, static, *options = arguments
    with torch.autocast(input.device.type, enabled=False):
        return forward.forward(input, linear_weight, bias, labels, weight, static, Spec(*options))


def _fake_forward(input: Tensor, linear_weight: Tensor, *rest: Any) -> forward.Outputs:
    return forward.empty_outputs(input, linear_weight.shape[0], Spec(*rest[4:]).dtype, True)


def _backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    input, linear_weight, bias, labels, weight, saved, upstream, needs, sparse, *options = arguments
    with torch.autocast(input.device.type, enabled=False):
        return backward.backward(
            input,
            linear_weight,
            bias,
            labels,
            weight,
            saved,
            upstream,
            Spec(*options),
            needs,
            sparse,
        )


def _fake_backward(
    input: Tensor, linear_weight: Tensor, bias: Any, *rest: Any
) -> tuple[Tensor, ...]:
    upstream, needs = rest[3:5]
    return (
        input.new_empty(input.shape if needs[0] else 0),
        torch.empty_like(linear_weight) if needs[1] else upstream.new_empty(0),
        bias.new_empty(bias.shape) if needs[2] else upstream.new_empty(0),
    )


_forward_op = _ops.define(
    "linear_forward",
    f"({_OPERANDS}, bool static, {_ops.schema_of(Spec)}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _fake_forward,
    waits=True,
)
_backward_op = _ops.define(
    "linear_backward",
    f"({_OPERANDS}, Tensor[] saved, Tensor upstream, bool[] needs, bool sparse_grad, {_ops.schema_of(Spec)})"
    " -> (Tensor, Tensor, Tensor)",
    _backward,
    _fake_backward,
    waits=True,
)


class RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        weight: Tensor | None,
        sparse_grad: bool,
        options: tuple[Any, ...],
    ) -> Tensor:
        static = torch.compiler.is_compiling()
        losses, *saved = _forward_op(input, linear_weight, bias, labels, weight, static, *options)
        ctx.save_for_backward(input, linear_weight, bias, labels, weight, *saved)
        ctx.sparse_grad, ctx.options = sparse_grad, options
        return losses

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        eager = not torch.compiler.is_compiling()
        if eager and (torch.is_grad_enabled() or not _private.has_storage(upstream)):
            raise RuntimeError(
                "linear_familywise_loss has no second derivative and no batched gradients: "
                "for create_graph=True or vectorize=True, "
                "use familywise_loss(F.linear(...))"
            )
        tensors, needs = ctx.saved_tensors, list(ctx.needs_input_grad[:3])
        gradients = _backward_op(
            *tensors[:5], list(tensors[5:]), upstream, needs, ctx.sparse_grad, *ctx.options
        )
        return *(gradients[i] if needs[i] else None for i in range(3)), None, None, None, None
