"""The Fitzpatrick logistic loss in torch. csrc/positives.h explains the method.

`x` is logits relative to their peak. The target is proportions `y`, or the labels' `index`.
"""

import torch
from torch import Tensor

_NEWTON_STEPS = 5  # From logsumexp, which is within 1 of the root.


def _omega(x: Tensor) -> Tensor:
    """W(exp(x)), by Fritsch's fourth-order iteration."""
    small, large = x.clamp_max(1).exp(), x.clamp_min(1)
    w = torch.where(x > 1, large - large.log() * (large / (large + 1)), small / (1 + 0.7 * small))
    for _ in range(2):
        residual = x - w - w.log()
        e, a = residual / (1 + w), 1 + w + residual * (2 / 3)
        w = w + w * e * ((a - e / 2) / (a - e))
    return w


class _Row:
    """A row's classes, split into the positives (unmasked, with a share) and the rest."""

    def __init__(self, x: Tensor, y: Tensor | None, index: Tensor | None) -> None:
        own = x if index is None else x.gather(1, index)
        y = torch.ones_like(own) if y is None else y
        self.positive = (y > 0) & own.isfinite()
        least = torch.finfo(x.dtype).tiny * 100  # Keeps omega a normal number.
        self.y = torch.where(self.positive, y, 1).clamp_min(least)
        self.base = self.y.log() - torch.where(self.positive, own, 0)
        exp = x.exp()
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


def solve(x: Tensor, y: Tensor | None, index: Tensor | None) -> tuple[Tensor, Tensor]:
    """Lambda and the loss, leaving out masked classes."""
    row = _Row(x, y, index)
    lam = row.newton(x.logsumexp(1, keepdim=True), _NEWTON_STEPS)
    omega, best = row.at(lam)
    return lam, row.rest * (-lam).exp() + (best * (omega - 1) * (omega - 1)).sum(1, keepdim=True)


def maximiser(x: Tensor, y: Tensor | None, index: Tensor | None, lam: Tensor) -> Tensor:
    row = _Row(x, y, index)
    if torch.is_grad_enabled():
        lam = row.newton(lam, 2)  # Two steps from the root give its first three derivatives.
    others, best = row.others * (-lam).exp(), row.at(lam)[1]
    return others + best if index is None else others.scatter_add(1, index, best)
