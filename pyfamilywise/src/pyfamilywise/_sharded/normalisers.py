"""A row's normaliser from its shards, by exchanging sums.

It comes in two parts, as in `Retrieved`: the row's peak, which is NaN unless the row is finite, and
the rest. The sums are kept in float64, in which counts are exact.
"""

import torch
from torch import Tensor

from .. import _backends
from .._spec import COUNT
from .shard import Shard


def peak_of(logits: Tensor) -> Tensor:
    """This shard's, which is -inf if it has no class."""
    return logits.amax(1) if logits.shape[1] else logits.new_full((len(logits),), -torch.inf)


def common_peak(shard: Shard, peak: Tensor) -> Tensor:
    peak = shard.max(peak)
    return peak + (peak - peak)


def softmax_shares(shard: Shard, own_peak: Tensor, own_rest: Tensor) -> tuple[Tensor, ...]:
    """From each shard's normaliser: the row's, and the logarithm of this shard's share."""
    peak = common_peak(shard, own_peak)
    own = own_peak.double() - peak + own_rest
    rest = shard.sum(own.exp()).log()
    return peak, rest.to(peak.dtype), (own - rest).to(peak.dtype)


def shortlist(logits: Tensor, mass: float) -> Tensor:
    """Each row's largest logits, which include the support that its shard would have alone."""
    if not logits.numel():
        return logits
    count = int(_backends.threshold_state(logits, mass)[COUNT].nan_to_num(0.0).max())
    return logits if 4 * count > logits.shape[1] else logits.topk(count + 1, sorted=False).values


def support(shard: Shard, candidates: Tensor, mass: float) -> tuple[Tensor, ...]:
    """The normaliser, the support's size, and the least logit of the support in this shard.

    A shard's threshold is at most the row's, so the support that it would have alone holds its
    part of the row's. `candidates` (N, W) include that, and are padded with -inf. Each round is a
    step of the iteration in csrc/search.h, and exchanges a sum and a count.
    """
    peak = common_peak(shard, peak_of(candidates))
    x = candidates.double() - peak[:, None]
    tau, before = x.new_full((len(x),), -mass), None
    while True:
        inside = x > tau[:, None]
        total, count = shard.sum(torch.stack([x.where(inside, 0).sum(1), inside.sum(1).double()]))
        # Rounding must not lower the bound, or the support could grow back and the loop not end.
        tau = torch.maximum(tau, (total - mass) / count)
        if before is not None and torch.equal(count, before):
            least = -peak_of(-candidates.where(inside, torch.inf))
            return peak, (mass + tau).to(peak.dtype), count.to(peak.dtype), least
        before = count
