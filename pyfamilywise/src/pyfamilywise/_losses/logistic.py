"""The Fenchel-Young logistic loss."""

import torch
from torch import Tensor

from .. import _formulas
from .._modules import LossModule
from .._spec import Loss, Spec, Summary
from .compute import compute


def logistic_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fenchel-Young logistic loss (Blondel, Martins and Niculae, 2020).

    It is `logsumexp(z) + <y, log y> - <y, z>`, with gradient `softmax(z) - y`: cross entropy less
    the target's entropy. Predict with softmax. The arguments are those of `sparsemax_loss`.

    Example:
        >>> logistic_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(1.4902)
    """
    return compute(Logistic.name, input, target, ignore_index=ignore_index, reduction=reduction)


class LogisticLoss(LossModule):
    """`logistic_loss` as a module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return logistic_loss(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )


class Logistic(Loss):
    name = "logistic"
    exponential = True

    def value(
        self, spec: Spec, logits: Tensor, target: Tensor, row: Summary
    ) -> tuple[Tensor, Tensor]:
        lam = (logits - row.peak).exp_().sum(1, keepdim=True).log()
        losses = row.share * lam + row.gap
        if target.is_floating_point():
            y = target.to(spec.dtype)
            losses = losses + torch.xlogy(y, y).sum(1, keepdim=True)
        return losses.clamp_min(0), lam

    def prediction(
        self, spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
    ) -> Tensor:
        return _formulas.centred(logits, state).softmax(1)

    def slope(self, spec: Spec, logits: Tensor, target: Tensor, state: Tensor) -> Tensor:
        return target.to(spec.dtype).clamp_min(torch.finfo(spec.dtype).tiny).log()
