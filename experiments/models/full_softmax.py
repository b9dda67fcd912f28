"""Full cross entropy with its output layer, in the fastest form that we found for a CPU.

A few rows at a time go through both passes, while their logits are still in the cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_LEAST_ROWS = 128
_ROUNDED_TO = 16  # oneDNN compiles a kernel for each shape, so the last rows are padded.


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`F.cross_entropy(F.linear(input, linear_weight, linear_bias), target)`, which follows autocast."""
    plain = linear_bias is None and weight is None and reduction == "mean" and not label_smoothing
    if plain and input.is_cpu and not (target == ignore_index).any():
        autocast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if autocast else input.dtype
        with torch.autocast("cpu", enabled=False):
            return _InChunks.apply(input, linear_weight, target, dtype)
    return functional.cross_entropy(
        functional.linear(input, linear_weight, linear_bias),
        target,
        weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )


class _InChunks(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor, target: Tensor, dtype: torch.dtype
    ) -> Tensor:
        # Softmax ignores what all classes share. Left in, it puts GPT-2's logits near -100, where
        # bfloat16 has steps of 0.5.
        centre = weight[::64].mean(0)
        table = weight.new_empty(weight.shape, dtype=dtype)
        for rounded, part in zip(table.split(1024), weight.split(1024), strict=True):
            rounded.copy_(part - centre)
        padded = functional.pad(input.to(dtype), (0, 0, 0, -len(input) % _ROUNDED_TO))
        rows = max(_LEAST_ROWS, weight.shape[1] // _ROUNDED_TO * _ROUNDED_TO)
        scratch = table.new_empty(min(rows, len(padded)), len(table))
        by_input: list[Tensor] = []
        by_weight, chances = torch.empty_like(table), []
        for features, labels in zip(padded.split(rows), target.split(rows), strict=True):
            logits = torch.mm(features, table.T, out=scratch[: len(features)])
            errors, own = torch.softmax(logits, 1, out=logits), (torch.arange(len(labels)), labels)
            chances.append(errors[own])
            errors[own] -= 1
            by_weight.addmm_(errors.T, features, beta=1 if by_input else 0)
            by_input.append(errors @ table)
        ctx.save_for_backward(torch.cat(by_input)[: len(input)].to(input.dtype), by_weight)
        ctx.weight_dtype = weight.dtype
        return -torch.cat(chances).to(weight.dtype).clamp(torch.finfo(dtype).tiny).log().mean()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        by_input, by_weight = ctx.saved_tensors
        scale = upstream / len(by_input)
        return by_input * scale, by_weight.to(ctx.weight_dtype, copy=True).mul_(scale), None, None
