"""The losses as `nn.Module`s."""

from collections.abc import Callable
from typing import ClassVar

from torch import Tensor, nn

from . import _checks, _losses


class _Loss(nn.Module):
    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__()
        _checks.check_options(ignore_index, reduction, 0.0)
        self.ignore_index = ignore_index
        self.reduction = reduction


class WeightedLoss(_Loss):
    weight: Tensor | None

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__(ignore_index=ignore_index, reduction=reduction)
        _checks.check_options(ignore_index, reduction, label_smoothing)
        self.register_buffer("weight", weight)
        self.label_smoothing = label_smoothing


class FamilywiseLoss(WeightedLoss):
    """`familywise_loss` as a module: a drop-in for `nn.CrossEntropyLoss`."""

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return _losses.familywise_loss(
            input,
            target,
            self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class _ProportionLoss(_Loss):
    _function: ClassVar[Callable[..., Tensor]]

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        function = type(self)._function
        return function(input, target, ignore_index=self.ignore_index, reduction=self.reduction)


class SparsemaxLoss(_ProportionLoss):
    """`sparsemax_loss` as a module."""

    _function = _losses.sparsemax_loss


class FitzpatrickSparsemaxLoss(_ProportionLoss):
    """`fitzpatrick_sparsemax_loss` as a module."""

    _function = _losses.fitzpatrick_sparsemax_loss


class LogisticLoss(_ProportionLoss):
    """`logistic_loss` as a module."""

    _function = _losses.logistic_loss


class FitzpatrickLogisticLoss(_ProportionLoss):
    """`fitzpatrick_logistic_loss` as a module."""

    _function = _losses.fitzpatrick_logistic_loss
