"""The losses' derivatives as differentiable torch expressions, given a forward pass's state.

They serve derivatives of higher order on every device, and the pure-PyTorch backend.
"""

import torch
from torch import Tensor

from . import _fitzpatrick
from ._spec import (
    COUNT,
    CUT,
    FAMILYWISE,
    FITZPATRICK_LOGISTIC,
    FITZPATRICK_SPARSEMAX,
    LOGISTIC,
    PEAK,
    SPARSEMAX,
    TAU,
    Spec,
    threshold_mass,
)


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
        kept = weight[target.clamp(0, len(weight) - 1)] * kept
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


def centred(logits: Tensor, peak: Tensor) -> Tensor:
    """Logits relative to their row's peak. Rows that are not finite become zeros."""
    return torch.where(peak.isnan(), 0, logits - peak)


def _scale(spec: Spec, target: Tensor | None, state: Tensor, upstream: Tensor) -> Tensor:
    """The factor of each row's gradient: 0 where it is ignored, NaN where it is not finite."""
    scale = torch.where(state[PEAK].isnan(), torch.nan, upstream)
    if target is not None and not target.is_floating_point():
        scale = torch.where(target == spec.ignore_index, 0, scale)
    return scale.unsqueeze(1)


def _threshold(x: Tensor, inside: Tensor, mass: int) -> Tensor:
    """The threshold as a function of the logits, which is linear while the support stays."""
    return (torch.where(inside, x, 0).sum(1, keepdim=True) - mass) / inside.sum(1, keepdim=True)


def prediction(spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor) -> Tensor:
    """The distribution y* whose difference from the target is the gradient. Not for familywise."""
    x = centred(logits, state[PEAK].unsqueeze(1))
    tau = state[TAU].unsqueeze(1).nan_to_num(-1.0)
    if spec.kind == LOGISTIC:
        return x.softmax(1)
    if target is not None and spec.kind == FITZPATRICK_LOGISTIC:
        if target.is_floating_point():
            return _fitzpatrick.maximiser(x, target.to(spec.dtype), None, tau)
        return _fitzpatrick.maximiser(x, None, label_index(logits, target), tau)
    if target is not None and spec.kind == FITZPATRICK_SPARSEMAX:
        x = x + proportions(spec, logits, target)
    inside, mass = x > tau, threshold_mass(spec.kind)
    if torch.is_grad_enabled():
        tau = _threshold(x, inside, mass)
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
        return (prediction(spec, logits, target, state) * scale).to(logits.dtype)
    spread = spread_shares(spec, logits, target, weight)
    index = None if target.is_floating_point() else label_index(logits, target)
    own = 0.0 if index is None else label_share(spec, index, weight)
    if spec.kind == FAMILYWISE:
        share = own if spread is None else own + spread.sum(1, keepdim=True)
        level = scale * share / state[COUNT].unsqueeze(1).nan_to_num(1.0)
        cut = state[CUT].unsqueeze(1)
        if in_place:
            result = torch.gt(logits, cut, out=torch.empty_like(logits, dtype=spec.dtype)).mul_(
                level
            )
        else:
            result = torch.where(logits > cut, level, 0 * level)
        if torch.is_grad_enabled():
            # The second derivative is 0, but autograd must find a path to the logits to say so.
            result = torch.where(logits.new_ones((), dtype=torch.bool), result, logits)
    else:
        result = prediction(spec, logits, target, state) * scale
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
    x = centred(logits, state[PEAK].unsqueeze(1))
    masked = x.isinf()
    x = torch.where(masked, 0, x)
    if spec.kind == FAMILYWISE:
        slope = (1 - spec.smoothing) * (1 + _threshold(x, logits > state[CUT].unsqueeze(1), 1) - x)
        slope = slope if weight is None else slope * per_class(weight, logits)
    else:
        fenchel_young = spec.kind in (SPARSEMAX, LOGISTIC)
        point = target.to(spec.dtype) if fenchel_young else prediction(spec, logits, target, state)
        logistic = spec.kind >= LOGISTIC
        slope = (point.clamp_min(torch.finfo(spec.dtype).tiny).log() if logistic else point) - x
    return (torch.where(masked, 0, slope) * _scale(spec, target, state, upstream)).to(target.dtype)


def sparsemax_backward(logits: Tensor, state: Tensor, upstream: Tensor) -> Tensor:
    """Sparsemax's Jacobian, which is symmetric, centres a vector on the support."""
    inside = logits > state[CUT].unsqueeze(1)
    kept = torch.where(inside, upstream, 0).to(state.dtype)
    mean = kept.sum(1, keepdim=True) / state[COUNT].unsqueeze(1)
    return (kept - inside * mean).to(logits.dtype)
