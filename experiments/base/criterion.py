"""An entry of configs/loss/ as a function: plain, on logits, or fused with the last linear layer.

Both forms get the options under `criterion`.
"""

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from . import targets
from .errors import ExperimentError

if TYPE_CHECKING:
    from .schema import WithLoss


def check(config: "WithLoss") -> None:
    options = targets.options(config.criterion)
    if not config.fuses:
        targets.check_options("criterion", config.criterion["_target_"], options)
    elif config.fused_criterion:
        targets.check_options("criterion", config.fused_criterion, options, supplied=3)
    else:
        raise ExperimentError(f"loss={config.loss} needs criterion._target_ or fused_criterion")
    if options.get("reduction") == "none":
        raise ExperimentError("criterion.reduction=none gives no single loss to minimise")


def _tensors(config: "WithLoss") -> dict[str, Tensor]:
    """Class weights are a list in a config, and a tensor to a loss."""
    if not isinstance(weight := config.criterion.get("weight"), list):
        return {}
    return {"weight": torch.tensor(weight, device=getattr(config, "device", "cpu")).float()}


def on_logits(config: "WithLoss") -> Callable[[Tensor, Tensor], Tensor]:
    """`criterion(logits, target)`"""
    criterion = targets.partial("criterion", config.criterion)(**_tensors(config))
    if isinstance(criterion, torch.nn.Module):
        criterion.to(getattr(config, "device", "cpu"))
    return criterion


def on_features(config: "WithLoss", **known: Tensor) -> Callable[[Tensor, Any, Tensor], Tensor]:
    """`criterion(features, head, target)`, where `head` is the model's last linear layer.

    A fused form also gets those of the `known` facts about the data that it has an argument for.
    """
    if not config.fuses:
        plain = on_logits(config)
        return lambda features, head, target: plain(head(features), target)
    node = config.criterion | {"_target_": config.fused_criterion}
    fused, tensors = targets.partial("criterion", node), _tensors(config)
    taken = inspect.signature(targets.locate(str(config.fused_criterion))).parameters
    tensors |= {name: fact for name, fact in known.items() if name in taken}
    return lambda features, head, target: fused(
        features, head.weight, target, linear_bias=head.bias, **tensors
    )
