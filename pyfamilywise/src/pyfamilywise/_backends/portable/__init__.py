"""The pure-PyTorch backend, for devices with no kernel. It needs no sort and no float64."""

import torch
from torch import Tensor

from ... import _checks, _formulas
from ..._spec import Forward, Spec, Summary, row_shape
from . import linear as linear
from .search import threshold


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
    loss, classes = spec.loss, logits.shape[1]
    if not (loss.exponential or loss.target_aware):
        peak, tau, cut, count, squares = threshold(logits, spec.dtype, spec.mass)
    else:
        peak = logits.amax(1, keepdim=True).to(spec.dtype)
        peak = tau = cut = count = squares = peak + (peak - peak)
    if target is None:
        state = torch.stack([peak, tau, cut, count, torch.zeros_like(peak)]).squeeze(2)
        return torch.zeros_like(state[0]), state, empty_support(logits), 1.0

    share, gap = _target_sums(spec, logits, target, weight, peak)
    labels = not target.is_floating_point()
    if labels:
        _checks.require_labels_in_range(target, classes, spec.ignore_index)
    elif not loss.uniform:
        near_one = (share.squeeze(1) - 1).abs() <= _checks.sum_tolerance(spec, target)
        _checks.require_valid(near_one & (target.amin(1) >= 0), target, classes)

    if loss.target_aware and not loss.exponential:
        moved = logits - peak + _formulas.proportions(spec, logits, target)
        top, tau, _, _, squares = threshold(moved, spec.dtype, spec.mass)
        tau = top + tau
    losses, tau = loss.value(spec, logits, target, Summary(peak, tau, squares, share, gap))

    losses = losses.squeeze(1) + (peak - peak).squeeze(1)
    if labels:
        losses = losses.masked_fill(target == spec.ignore_index, 0)
    reduced, divisor = _formulas.reduce(spec, losses, target, weight)
    state = torch.stack([peak, tau, cut, count, share]).squeeze(2)
    return reduced, state, empty_support(logits), divisor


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


def sparsemax_backward(
    spec: Spec, logits: Tensor, state: Tensor, support: Tensor, upstream: Tensor
) -> Tensor:
    return _laid_out_like(logits, _formulas.sparsemax_backward(spec, logits, state, upstream))
