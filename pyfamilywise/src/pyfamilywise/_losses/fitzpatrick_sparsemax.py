"""The Fitzpatrick sparsemax loss."""

from torch import Tensor

from .. import _formulas
from .._modules import LossModule
from .._spec import Loss, Spec, Summary
from .compute import compute


def fitzpatrick_sparsemax_loss(
    input: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: str = "mean"
) -> Tensor:
    """The Fitzpatrick sparsemax loss (Rakotomandimby, Chancelier, De Lara and Blondel, 2024).

    With `m = (y + z) / 2` it is `|y - m|^2 - |P(m) - m|^2`, with gradient `P(m) - y`. It never
    exceeds `sparsemax_loss`, takes the same arguments and also predicts with P, `sparsemax`.

    Example:
        >>> import torch
        >>> fitzpatrick_sparsemax_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(0.5000)
    """
    return compute(
        FitzpatrickSparsemax.name, input, target, ignore_index=ignore_index, reduction=reduction
    )


class FitzpatrickSparsemaxLoss(LossModule):
    """`fitzpatrick_sparsemax_loss` as a module."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return fitzpatrick_sparsemax_loss(
            input, target, ignore_index=self.ignore_index, reduction=self.reduction
        )


class FitzpatrickSparsemax(Loss):
    name = "fitzpatrick_sparsemax"
    target_aware = True
    mass = 2.0  # It projects (z + y) / 2, which is z + y at twice the mass.

    def value(
        self, spec: Spec, logits: Tensor, target: Tensor, row: Summary
    ) -> tuple[Tensor, Tensor]:
        return (row.squares + row.share * row.tau + row.gap).clamp_min(0), row.tau

    def prediction(
        self, spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
    ) -> Tensor:
        assert target is not None
        moved = _formulas.centred(logits, state) + _formulas.proportions(spec, logits, target)
        return _formulas.projection(moved, state, spec.mass)

    def slope(self, spec: Spec, logits: Tensor, target: Tensor, state: Tensor) -> Tensor:
        return self.prediction(spec, logits, target, state)
