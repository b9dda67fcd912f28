"""The Fenchel-Young sparsemax loss."""

from torch import Tensor

from .. import _checks, _formulas
from .._modules import LossModule
from .._spec import Loss, Spec, Summary
from .compute import compute


def sparsemax_loss(
    input: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    temperature: float = 1.0,
) -> Tensor:
    """The Fenchel-Young sparsemax loss (Martins and Astudillo, 2016).

    It is `|y - z|^2 / 2 - |P(z) - z|^2 / 2`, with gradient `P(z) - y`, where P is `sparsemax`,
    which also makes the predictions. `target` holds class indices, or proportions that are
    non-negative and sum to 1. Shapes and options are those of `familywise_loss`: at a temperature
    T, the loss is `T * sparsemax_loss(input / T)`.

    Example:
        >>> import torch
        >>> sparsemax_loss(torch.tensor([1.0, 2.0, -0.5, 0.3]), torch.tensor(0))
        tensor(1.)
    """
    return compute(
        Sparsemax.name,
        input,
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        temperature=temperature,
    )


class SparsemaxLoss(LossModule):
    """`sparsemax_loss` as a module."""

    temperature = 1.0  # For modules that were pickled without one.

    def __init__(
        self, *, ignore_index: int = -100, reduction: str = "mean", temperature: float = 1.0
    ) -> None:
        super().__init__(ignore_index=ignore_index, reduction=reduction)
        self.temperature = _checks.check_temperature(temperature)

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return sparsemax_loss(
            input,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            temperature=self.temperature,
        )


class Sparsemax(Loss):
    name = "sparsemax"

    def value(
        self, spec: Spec, logits: Tensor, target: Tensor, row: Summary
    ) -> tuple[Tensor, Tensor]:
        own = (
            target.to(spec.dtype).square().sum(1, keepdim=True) if target.is_floating_point() else 1
        )
        losses = (own + row.squares) * (spec.temperature / 2) + row.share * row.tau + row.gap
        return losses.clamp_min(0), row.tau

    def prediction(
        self, spec: Spec, logits: Tensor, target: Tensor | None, state: Tensor
    ) -> Tensor:
        return _formulas.projection(_formulas.centred(logits, state), state, spec.mass)

    def slope(self, spec: Spec, logits: Tensor, target: Tensor, state: Tensor) -> Tensor:
        return target.to(spec.dtype) * spec.temperature
