"""What the losses' modules share."""

import importlib
from typing import Any

from torch import Tensor, nn

from . import _checks


def __getattr__(name: str) -> Any:
    """Modules that release 0.1.0 pickled name this file as the home of their class."""
    losses = importlib.import_module("._losses", __package__)
    if name not in getattr(losses, "__all__", ()):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(losses, name)


class LossModule(nn.Module):
    def __init__(self, *, ignore_index: int = -100, reduction: str = "mean") -> None:
        super().__init__()
        _checks.check_options(ignore_index, reduction, 0.0)
        self.ignore_index = ignore_index
        self.reduction = reduction


class WeightedLoss(LossModule):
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
