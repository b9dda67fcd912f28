"""The pure-PyTorch backend, for devices with no kernel. It needs no sort and no float64."""

import torch
from torch import Tensor

from ... import _checks, _fitzpatrick, _formulas
from ..._spec import (
    FAMILYWISE,
    FITZPATRICK_LOGISTIC,
    FITZPATRICK_SPARSEMAX,
    LOGISTIC,
    SPARSEMAX,
    Forward,
    Spec,
    row_shape,
    threshold_mass,
)

_GROUP = 64
_LEAST_GROUPS = 16


def _newton(x: Tensor, tau: Tensor, mass: int, work: Tensor) -> tuple[Tensor, Tensor]:
    """Raise a lower bound to the threshold of x, and count the support. `work` is scratch space."""
    size = None
    while True:
        excess = torch.sub(x, tau, out=work).clamp_min_(0).sum(1, keepdim=True)
        count = work.gt_(0).sum(1, keepdim=True)
        if size is not None and torch.equal(count, size):
            return tau, count
        # Rounding must not lower the bound, or the support could grow back and the loop not end.
        tau, size = tau + (excess - mass).clamp_min_(0) / count, count


def _shortlist(z: Tensor, dtype: torch.dtype, mass: int) -> tuple[Tensor, Tensor, Tensor]:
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


def threshold(z: Tensor, dtype: torch.dtype, mass: int) -> tuple[Tensor, ...]:
    """Peak, tau, cut and count of each row, and the sum of squares of `z - tau` on its support."""
    kept, peak, bound = _shortlist(z, dtype, mass)
    x, work = kept - peak, torch.empty_like(kept)
    tau, count = _newton(x, bound, mass, work)
    cut = work.copy_(kept).masked_fill_(x > tau, -torch.inf).amax(1, keepdim=True)
    squares = x.sub_(tau).clamp_min_(0).square_().sum(1, keepdim=True)
    bad = peak - peak
    return peak + bad, tau + bad, cut + bad, count + bad, squares


def _target_sums(
    spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None, peak: Tensor
) -> tuple[Tensor, Tensor]:
    """The sum of the target's shares s, and of `s * (peak - z)`."""
    share = gap = torch.zeros_like(peak)
    if (spread := _formulas.spread_shares(spec, logits, target, weight)) is not None:
        share = share + spread.sum(1, keepdim=True)
        gap = torch.where(spread != 0, spread * (peak - logits), 0).sum(1, keepdim=True)
    if not target.is_floating_point():
        index = _formulas.label_index(logits, target)
        own = torch.zeros_like(peak) + _formulas.label_share(spec, index, weight)
        share, gap = (
            share + own,
            gap + torch.where(own != 0, own * (peak - logits.gather(1, index)), 0),
        )
    return share, gap


def forward(spec: Spec, logits: Tensor, target: Tensor | None, weight: Tensor | None) -> Forward:
    kind, classes = spec.kind, logits.shape[1]
    if kind in (FAMILYWISE, SPARSEMAX):
        peak, tau, cut, count, squares = threshold(logits, spec.dtype, 1)
    else:
        peak = logits.amax(1, keepdim=True).to(spec.dtype)
        peak = tau = cut = count = squares = peak + (peak - peak)
    if target is None:
        state = torch.stack([peak, tau, cut, count, torch.zeros_like(peak)]).squeeze(2)
        return torch.zeros_like(state[0]), state, empty_support(logits), 1.0

    share, gap = _target_sums(spec, logits, target, weight, peak)
    y = target.to(spec.dtype) if target.is_floating_point() else None
    if y is None:
        _checks.require_labels_in_range(target, classes, spec.ignore_index)
    elif kind != FAMILYWISE:
        near_one = (share.squeeze(1) - 1).abs() <= _checks.sum_tolerance(spec, target)
        _checks.require_valid(near_one & (y.amin(1) >= 0), target, classes)

    if kind == FAMILYWISE:
        losses = share * (1 + tau) + gap
    elif kind == SPARSEMAX:
        own_squares = 1 if y is None else y.square().sum(1, keepdim=True)
        losses = ((own_squares + squares) / 2 + share * tau + gap).clamp_min(0)
    elif kind == FITZPATRICK_SPARSEMAX:
        moved = logits - peak + _formulas.proportions(spec, logits, target)
        top, tau, _, _, squares = threshold(moved, spec.dtype, threshold_mass(kind))
        tau = top + tau
        losses = (squares / 4 + share * tau + gap).clamp_min(0)
    elif kind == LOGISTIC:
        tau = (logits - peak).exp_().sum(1, keepdim=True).log()
        entropy = 0 if y is None else torch.xlogy(y, y).sum(1, keepdim=True)
        losses = (share * tau + gap + entropy).clamp_min(0)
    else:
        assert kind == FITZPATRICK_LOGISTIC
        index = _formulas.label_index(logits, target) if y is None else None
        tau, losses = _fitzpatrick.solve(logits - peak, y, index)
        losses = torch.where(gap.isinf(), gap, losses)

    losses = losses.squeeze(1) + (peak - peak).squeeze(1)
    if y is None:
        losses = losses.masked_fill(target == spec.ignore_index, 0)
    loss, divisor = _formulas.reduce(spec, losses, target, weight)
    state = torch.stack([peak, tau, cut, count, share]).squeeze(2)
    return loss, state, empty_support(logits), divisor


def empty_support(logits: Tensor) -> Tensor:
    return logits.new_empty((*row_shape(logits), 0))


def _laid_out_like(logits: Tensor, gradient: Tensor) -> Tensor:
    like = torch.empty_like(logits)
    return gradient if gradient.stride() == like.stride() else like.copy_(gradient)


def backward(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    support: Tensor,
    upstream: Tensor,
    divisor: Tensor | float,
) -> Tensor:
    gradient = _formulas.gradient(
        spec, logits, target, weight, state, upstream / divisor, in_place=True
    )
    return _laid_out_like(logits, gradient)


def sparsemax_backward(logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor) -> Tensor:
    return _laid_out_like(logits, _formulas.sparsemax_backward(logits, state, upstream))


def list_support(logits: Tensor, capacity: int) -> tuple[Tensor, Tensor]:
    count = threshold(logits, logits.dtype, 1)[3][:, 0]
    count = count.masked_fill(logits.amax(1) == -torch.inf, 0)
    sizes = torch.where(count <= capacity, count, -1).int()
    return logits.topk(max(1, int(sizes.max())), 1).indices.int(), sizes
