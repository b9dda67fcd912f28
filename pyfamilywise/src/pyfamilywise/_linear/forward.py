"""The fused layer's forward pass."""

import torch
from torch import Tensor

from .. import _backends, _checks
from .._spec import COUNT, CUT, FAMILYWISE, FIELDS, PEAK, SHARE, TAU, Spec
from .layer import Layer
from .shortlist import shortlist

Outputs = tuple[Tensor, Tensor, Tensor, Tensor]


def kept_rows(input: Tensor, labels: Tensor, ignore_index: int) -> tuple[Tensor, Tensor]:
    """The numbers of the rows that are not ignored, and those rows."""
    kept = (labels != ignore_index).nonzero()[:, 0]
    return kept, input if len(kept) == len(input) else input[kept]


def shares(
    layer: Layer, labels: Tensor, weight: Tensor | None, smoothing: float
) -> tuple[Tensor, Tensor | None]:
    """Each row's share on its label, and the share that smoothing puts on each class."""
    if weight is None:
        weight = layer.weight.new_ones((), dtype=layer.dtype).expand(layer.classes)
    return (1 - smoothing) * weight[
        labels
    ], smoothing / layer.classes * weight if smoothing else None


def empty_outputs(input: Tensor, capacity: int, dtype: torch.dtype) -> Outputs:
    """Each row's loss, state, support (padded with -1), and whether it is dense."""
    rows = input.shape[0]
    return (
        input.new_zeros(rows, dtype=dtype),
        input.new_zeros((FIELDS, rows), dtype=dtype),
        input.new_full((rows, capacity), -1, dtype=torch.int32),
        input.new_zeros(rows, dtype=torch.bool),
    )


def forward(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    spec: Spec,
) -> Outputs:
    _checks.require_labels_in_range(labels, len(linear_weight), spec.ignore_index)
    kept, h = kept_rows(input, labels, spec.ignore_index)
    layer = Layer(linear_weight, bias, len(kept), spec.dtype)
    losses, state, support, dense = empty_outputs(input, layer.capacity, spec.dtype)
    if not len(kept):
        return losses, state, support, dense
    y = labels[kept].clamp(0, layer.classes - 1)

    found, at_label, listed = _listed_rows(layer, h, y)
    support[kept, : listed.shape[1]] = listed
    dense[kept] = unlisted = found[COUNT].isnan()
    if unlisted.any():
        for rows in unlisted.nonzero()[:, 0].split(layer.chunk):
            found[:, rows], at_label[rows] = _dense_rows(layer, h[rows], y[rows])

    own, even = shares(layer, y, weight, spec.smoothing)
    share, gap = own, torch.where(own != 0, own * (found[PEAK] - at_label), 0)
    if even is not None:
        share, gap = (
            own + even.sum(),
            gap + even.sum() * found[PEAK] - _weighted_sum(layer, h, even),
        )
    found[SHARE] = share
    losses[kept], state[:, kept] = share * (1 + found[TAU]) + gap, found
    return losses, state, support, dense


def _state(logits: Tensor) -> Tensor:
    return _backends.select(logits).forward(Spec(FAMILYWISE, logits.dtype), logits, None, None)[1]


def _listed_rows(layer: Layer, h: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The state (NaN for rows with no shortlist), the label's logit, and the support."""
    values, classes, sizes = shortlist(layer, h)
    state = _state(values).masked_fill_(sizes < 0, torch.nan)
    inside = values > state[CUT, :, None]
    at_label = layer.weight[y].to(layer.dtype).mul_(h).sum(1)
    if layer.bias is not None:
        at_label += layer.bias[y]
    # In the support, the label's logit must be the very number that the threshold was found from.
    own = inside & (classes == y[:, None])
    at_label = torch.where(own.any(1), torch.where(own, values, 0).sum(1), at_label)
    return state, at_label, torch.where(inside, classes, -1)


def _dense_rows(layer: Layer, h: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    logits = h.new_empty((len(h), layer.classes), dtype=layer.dtype)
    for tile in layer.tiles():
        logits[:, tile] = layer.logits(h, tile)
    return _state(logits), logits.gather(1, y[:, None])[:, 0]


def _weighted_sum(layer: Layer, h: Tensor, even: Tensor) -> Tensor:
    """Each row's `sum(even * logits)`, which is linear in the layer and so needs no logits."""
    parts = [even[tile] @ layer.weight[tile].to(layer.dtype) for tile in layer.tiles()]
    total = h.to(layer.dtype) @ torch.stack(parts).sum(0)
    return (
        total if layer.bias is None else total + torch.where(even != 0, even * layer.bias, 0).sum()
    )
