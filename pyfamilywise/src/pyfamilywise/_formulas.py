"""What the losses' formulas share, and their derivatives, as differentiable torch expressions.

Given a forward pass's state, they serve derivatives of higher order on every device, and the
pure-PyTorch backend.
"""

import torch
from torch import Tensor

from . import _private
from ._spec import COUNT, CUT, PEAK, TAU, Spec


def reduce(
    spec: Spec, losses: Tensor, target: Tensor | None, weight: Tensor | None
) -> tuple[Tensor, Tensor | float]:
    """The reduced loss, and what the sum was divided by."""
    if spec.reduction != "mean":
        return losses if spec.reduction == "none" else losses.sum(), 1.0
    if target is None or target.is_floating_point():
        return losses.mean(), losses.numel()
    kept = target != spec.ignore_index
    if weight is not None:
        kept = weight[target.clamp(0, weight.shape[0] - 1)] * kept
    divisor = kept.sum()
    return losses.sum() / divisor, divisor


def per_class(values: Tensor, logits: Tensor) -> Tensor:
    return values if logits.ndim == 2 else values[:, None]


def label_index(logits: Tensor, labels: Tensor) -> Tensor:
    """Labels as an index along the classes, which is safe for ignored rows too."""
    return labels.clamp(0, logits.shape[1] - 1).unsqueeze(1)


def label_share(spec: Spec, index: Tensor, weight: Tensor | None) -> Tensor | float:
    return 1 - spec.smoothing if weight is None else (1 - spec.smoothing) * weight[index]


def spread_shares(
    spec: Spec, logits: Tensor, target: Tensor, weight: Tensor | None
) -> Tensor | None:
    """Each class's share of the target, after smoothing and weights, but for a label's own."""
    even = spec.smoothing / logits.shape[1]
    if target.is_floating_point():
        shares = target.to(spec.dtype)
        shares = shares * (1 - spec.smoothing) + even if spec.smoothing else shares
    elif spec.smoothing:
        shares = per_class(logits.new_full(logits.shape[1:2], even, dtype=spec.dtype), logits)[None]
    else:
        return None
    return shares if weight is None else shares * per_class(weight, logits)


def proportions(spec: Spec, logits: Tensor, target: Tensor) -> Tensor:
    if target.is_floating_point():
        return target.to(spec.dtype)
    classes = per_class(torch.arange(logits.shape[1], device=logits.device), logits)
    return (classes == label_index(logits, target)).to(spec.dtype)


def centred(logits: Tensor, state: Tensor) -> Tensor:
    """Logits relative to their row's peak. Rows that are not finite become zeros."""
    peak = state[PEAK].unsqueeze(1)
    return torch.where(peak.isnan(), 0, logits - peak)


def saved_tau(state: Tensor) -> Tensor:
    """TAU, with a value that suits `centred` in the rows that are not finite."""
    return state[TAU].unsqueeze(1).nan_to_num(-1.0)


def in_support(logits: Tensor, state: Tensor) -> Tensor:
    return logits > state[CUT].unsqueeze(1)


def _scale(spec: Spec, target: Tensor | None, state: Tensor, upstream: Tensor) -> Tensor:
    """The factor of each row's gradient: 0 where it is ignored, NaN where it is not finite."""
    scale = torch.where(state[PEAK].isnan(), torch.nan, upstream)
    if target is not None and not target.is_floating_point():
        scale = torch.where(target == spec.ignore_index, 0, scale)
    return scale.unsqueeze(1)


def threshold(x: Tensor, inside: Tensor, mass: float) -> Tensor:
    """The threshold as a function of the logits, which is linear while the support stays."""
    return (torch.where(inside, x, 0).sum(1, keepdim=True) - mass) / inside.sum(1, keepdim=True)


def projection(x: Tensor, state: Tensor, mass: float) -> Tensor:
    """The excess of x over its threshold, as a distribution. x is relative to the peak."""
    tau = saved_tau(state)
    inside = x > tau
    if _private.is_differentiating():
        tau = threshold(x, inside, mass)
    return torch.where(inside, x - tau, 0) / mass


def gradient(
    spec: Spec,
    logits: Tensor,
    target: Tensor | None,
    weight: Tensor | None,
    state: Tensor,
    upstream: Tensor,
    in_place: bool = False,
) -> Tensor:
    """The gradient with respect to the logits. With no target it is the prediction alone.

    `in_place` saves memory where nothing is differentiated or batched.
    """
    scale = _scale(spec, target, state, upstream)
    if target is None:
        return (spec.loss.prediction(spec, logits, target, state) * scale).to(logits.dtype)
    spread = spread_shares(spec, logits, target, weight)
    index = None if target.is_floating_point() else label_index(logits, target)
    own = 0.0 if index is None else label_share(spec, index, weight)
    total = scale
    if spec.loss.uniform:
        total = scale * (own if spread is None else own + spread.sum(1, keepdim=True))
    if spec.loss.uniform and in_place:
        result = torch.empty_like(logits, dtype=spec.dtype)
        torch.gt(logits, state[CUT].unsqueeze(1), out=result)
        result.mul_(total / state[COUNT].unsqueeze(1).nan_to_num(1.0))
    else:
        result = spec.loss.prediction(spec, logits, target, state) * total
    if spread is not None:
        result = result - scale * spread
    if index is not None:
        result.scatter_add_(1, index, -scale * own)
    return result.to(logits.dtype)


def by_target(
    spec: Spec,
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    state: Tensor,
    upstream: Tensor,
) -> Tensor:
    """The gradient with respect to proportions. A masked class gets 0.

    For the losses whose proportions must sum to 1, it is defined up to a constant in each row.
    """
    # The peak stays a constant: it cancels for familywise, and is such a constant for the others.
    x = centred(logits, state)
    masked = x.isinf()
    slope = spec.loss.slope(spec, logits, target, state) - torch.where(masked, 0, x)
    slope = slope * (1 - spec.smoothing) if spec.smoothing else slope
    slope = slope if weight is None else slope * per_class(weight, logits)
    return (torch.where(masked, 0, slope) * _scale(spec, target, state, upstream)).to(target.dtype)


def sparsemax_backward(spec: Spec, logits: Tensor, state: Tensor, upstream: Tensor) -> Tensor:
    """Sparsemax's Jacobian, which is symmetric, centres a vector on the support."""
    inside = in_support(logits, state)
    kept = torch.where(inside, upstream, 0).to(state.dtype)
    mean = kept.sum(1, keepdim=True) / state[COUNT].unsqueeze(1)
    return (kept - inside * mean).div_(spec.temperature).to(logits.dtype)
