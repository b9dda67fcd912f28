"""The threshold search in torch. csrc/search.h explains the iteration."""

import torch
from torch import Tensor

_GROUP = 64
_LEAST_GROUPS = 16


def _newton(x: Tensor, tau: Tensor, mass: float, work: Tensor) -> tuple[Tensor, Tensor]:
    """Raise a lower bound to the threshold of x, and count the support. `work` is scratch space."""
    size = None
    while True:
        excess = torch.sub(x, tau, out=work).clamp_min_(0).sum(1, keepdim=True)
        count = work.gt_(0).sum(1, keepdim=True)
        if size is not None and torch.equal(count, size):
            return tau, count
        # Rounding must not lower the bound, or the support could grow back and the loop not end.
        tau, size = tau + (excess - mass).clamp_min_(0) / count, count


def _shortlist(z: Tensor, dtype: torch.dtype, mass: float) -> tuple[Tensor, Tensor, Tensor]:
    """Read z once. Returns logits that include its support, its peak, and a bound relative to that.

    The threshold of the maxima of groups is a lower bound, and only groups above it can matter.
    """
    groups = z.shape[1] // _GROUP
    if groups < _LEAST_GROUPS or z.numel() == 0:
        peak = z.amax(1, keepdim=True).to(dtype)
        return z.to(dtype), peak, torch.full_like(peak, -mass)
    grouped, left_over = (
        z[:, : groups * _GROUP].unflatten(1, (groups, _GROUP)),
        z[:, groups * _GROUP :],
    )
    maxima = torch.cat([grouped.amax(2), left_over], 1).to(dtype)
    peak = maxima.amax(1, keepdim=True)
    bound, count = _newton(
        maxima - peak, torch.full_like(peak, -mass), mass, torch.empty_like(maxima)
    )
    bound = bound * (1 + 1e-5)  # Rounding may have raised it.
    # One group more, so that the largest logit outside the support is on the list.
    wanted = int(count.max()) + 1
    if 2 * wanted > groups:
        return z.to(dtype), peak, bound
    chosen = maxima[:, :groups].topk(wanted, 1, sorted=False).indices.unsqueeze(2)
    kept = grouped.gather(1, chosen.expand(-1, -1, *grouped.shape[2:])).flatten(1, 2)
    return torch.cat([left_over, kept], 1).to(dtype), peak, bound


def threshold(z: Tensor, dtype: torch.dtype, mass: float) -> tuple[Tensor, ...]:
    """Peak, tau, cut and count of each row, and the squared norm of its projection."""
    kept, peak, bound = _shortlist(z, dtype, mass)
    x, work = kept - peak, torch.empty_like(kept)
    tau, count = _newton(x, bound, mass, work)
    cut = work.copy_(kept).masked_fill_(x > tau, -torch.inf).amax(1, keepdim=True)
    squares = x.sub_(tau).clamp_min_(0).div_(mass).square_().sum(1, keepdim=True)
    bad = peak - peak
    return peak + bad, tau + bad, cut + bad, count + bad, squares
