"""The familywise loss and cross entropy, where each rank holds its shard's logits."""

from typing import Any

import torch
from torch import Tensor

from .._linear import targets
from .._linear.records import Options
from . import normalisers
from .shard import Shard


def row_losses(
    shard: Shard, options: Options, logits: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor:
    """`target` is a table of labels, or the shard's proportions. `weight` covers all classes."""
    if target.is_floating_point():
        kept, shares = logits.new_ones(len(logits), dtype=torch.bool), target.to(logits.dtype)
    else:
        kept, shares = (target != options.ignore_index).any(1), torch.zeros_like(logits)
        places, here = shard.places(target)
        if shard.size:
            each = targets.label_shares(target, None, options.ignore_index, logits.dtype)
            shares.scatter_add_(1, places, each * here)
    if options.smoothing:
        shares = shares * (1 - options.smoothing) + options.smoothing / shard.classes
    if weight is not None:
        shares = shares * shard.own(weight)
    return _RowLosses.apply(logits, shares, kept, shard, options)


def refuse_higher_derivatives() -> None:
    if torch.is_grad_enabled():
        raise RuntimeError("create_graph=True cannot be used where the classes are sharded")


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, shares: Tensor, kept: Tensor, shard: Shard, options: Options
    ) -> Tensor:
        if options.sampled:
            peak = normalisers.common_peak(shard, normalisers.peak_of(logits))
            rest = shard.sum((logits - peak[:, None]).exp_().sum(1)).log()
            count = least = None
        else:
            candidates = normalisers.shortlist(logits, options.temperature)
            peak, rest, count, least = normalisers.support(shard, candidates, options.temperature)
        gaps = (peak[:, None] - logits).add_(rest[:, None]).masked_fill_(shares == 0, 0)
        losses, total = shard.sum(torch.stack([gaps.mul_(shares).sum(1), shares.sum(1)]))
        ctx.save_for_backward(logits, shares, kept, total, peak, rest, count, least)
        return torch.where(kept, losses + (peak - peak), 0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_higher_derivatives()
        logits, shares, kept, total, peak, rest, count, least = ctx.saved_tensors
        scale = (upstream + (peak - peak))[:, None]
        if count is None:
            by_logits = (logits - peak[:, None]).sub_(rest[:, None]).exp_().mul_(total[:, None])
        else:
            by_logits = (logits >= least[:, None]) * (total / count)[:, None]
        by_logits.sub_(shares).mul_(scale).masked_fill_(~kept[:, None], 0)
        by_shares = None
        if ctx.needs_input_grad[1]:
            gaps = (peak[:, None] - logits).add_(rest[:, None])
            by_shares = gaps.masked_fill_(logits == -torch.inf, 0).mul_(scale)
        return by_logits, by_shares, None, None, None
