"""The Fitzpatrick logistic loss. csrc/positives.h explains the method."""

import torch
from torch import Tensor

from .. import _formulas, _private
from .._modules import LossModule
from .._spec import Loss, Spec, Summary
from .compute import compute

_NEWTON_STEPS = 5  # From logsumexp, which is within 1 of the root.


def fitzpatrick_logistic_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fitzpatrick logistic loss (Rakotomandimby, Chancelier, De Lara and Blondel, 2024).

    It is the maximum over distributions y* of `<y* - y, z - log y*>`, with gradient `y* - y`. It
    never exceeds `logistic_loss`, takes the same arguments and also predicts with softmax.

    Example:
        >>> fitzpatrick_logistic_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(0.6562)
    """
    return compute(
        FitzpatrickLogistic.name, input, target, ignore_index=ignore_index, reduction=reduction
    )


class FitzpatrickLogisticLoss(LossModule):
    """`fitzpatrick_logistic_loss` as a module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return fitzpatrick_logistic_loss(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )


class FitzpatrickLogistic(Loss):
    name = "fitzpatrick_logistic"
    exponential = True
    target_aware = True

    def value(
        self, spec: Spec, logits: Tensor, target: Tensor, row: Summary
    ) -> tuple[Tensor, Tensor]:
        x = logits - row.peak
        split = _Split(x, target)
        lam = split.newton(x.logsumexp(1, keepdim=True), _NEWTON_STEPS)
        omega = split.at(lam)[0]
        own = split.y * split.positive * (omega - 1) * ((omega - 1) / omega)  # y* may underflow.
        losses = split.rest * (-lam).exp() + own.sum(1, keepdim=True)
        # The split leaves out masked classes, on which any share makes the loss infinite.
        return torch.where(row.gap.isinf(), row.gap, losses), lam

    def prediction(
        self, spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
    ) -> Tensor:
        assert target is not None
        split, lam = _Split(_formulas.centred(logits, state), target), _formulas.saved_tau(state)
        if _private.is_differentiating():
            lam = split.newton(lam, 2)  # Two steps from the root give its first three derivatives.
        others, best = split.others * (-lam).exp(), split.at(lam)[1]
        return others + best if split.index is None else others.scatter_add(1, split.index, best)

    def slope(self, spec: Spec, logits: Tensor, target: Tensor, state: Tensor) -> Tensor:
        best = self.prediction(spec, logits, target, state)
        return best.clamp_min(torch.finfo(spec.dtype).tiny).log()


def _omega(x: Tensor) -> Tensor:
    """W(exp(x)), by Fritsch's fourth-order iteration."""
    small, large = x.clamp_max(1).exp(), x.clamp_min(1)
    w = torch.where(x > 1, large - large.log() * (large / (large + 1)), small / (1 + 0.7 * small))
    for _ in range(2):
        residual = x - w - w.log()
        e, a = residual / (1 + w), 1 + w + residual * (2 / 3)
        w = w + w * e * ((a - e / 2) / (a - e))
    return w


class _Split:
    """A row's classes, split into the positives (unmasked, with a share) and the rest.

    `x` is the logits relative to their peak.
    """

    def __init__(self, x: Tensor, target: Tensor) -> None:
        self.index = index = (
            None if target.is_floating_point() else _formulas.label_index(x, target)
        )
        own = x if index is None else x.gather(1, index)
        y = target.to(x.dtype) if index is None else torch.ones_like(own)
        self.positive = (y > 0) & own.isfinite()
        exp, own = x.exp(), torch.where(self.positive, own, 0)
        self.y = torch.where(self.positive, y, 1)
        if index is None:  # Keeps omega a normal number.
            self.y = self.y.clamp_min(exp.detach() * (torch.finfo(x.dtype).tiny * 100))
        self.base = self.y.log() - own
        self.others = exp * ~self.positive if index is None else exp.scatter(1, index, 0.0)
        self.rest = self.others.sum(1, keepdim=True)

    def at(self, lam: Tensor) -> tuple[Tensor, Tensor]:
        """Omega and y* of the positives."""
        omega = _omega(self.base + lam)
        return omega, self.y / omega * self.positive

    def newton(self, lam: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            omega, best = self.at(lam)
            others = self.rest * (-lam).exp()
            total = others + best.sum(1, keepdim=True)
            lam = lam + total.log() * total / (others + (best / (1 + omega)).sum(1, keepdim=True))
        return lam
