"""Label smoothing puts the share `even[k]` on every class. That is linear in the logits, so its
loss and gradients follow from the weight's `even`-weighted sum, and need no logits."""

import torch
from torch import Tensor

from .logits import slices
from .records import Layer

_TILE = 2**20  # Weights.


def even_shares(layer: Layer, weight: Tensor | None, smoothing: float) -> Tensor:
    classes = len(layer.weight)
    if weight is None:
        return layer.weight.new_full((classes,), smoothing / classes, dtype=layer.dtype)
    return weight * (smoothing / classes)


def weight_sum(layer: Layer, even: Tensor) -> Tensor:
    classes, features = layer.weight.shape
    tiles = slices(classes, max(64, min(_TILE // features, 4096)))
    return torch.stack([even[tile] @ layer.weight[tile].to(even.dtype) for tile in tiles]).sum(0)


def row_losses(layer: Layer, even: Tensor, weight_sum: Tensor, normaliser: Tensor) -> Tensor:
    """Each row's `sum(even * (normaliser - logits))`."""
    (peak, rest), total = normaliser.unbind(1), even.sum()
    losses = total * rest - layer.input.to(even.dtype) @ weight_sum
    if layer.bias is None:
        return losses + total * peak
    # Relative to the largest bias, neither a common offset nor a masked class costs accuracy.
    bias = layer.bias.to(even.dtype)
    top = bias.max().nan_to_num(0.0, 0.0, 0.0)  # A shard may have only masked classes.
    return losses + total * (peak - top) + torch.where(even != 0, even * (top - bias), 0).sum()
