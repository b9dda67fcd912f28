"""The fused layer's forward pass."""

import torch
from torch import Tensor

from .. import _backends, _checks
from .._spec import COUNT, CUT, FIELDS, PEAK, SHARE, TAU, Spec
from . import dense
from .layer import Layer, capacity
from .shortlist import shortlist

Outputs = tuple[Tensor, Tensor, Tensor, Tensor, Tensor]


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
    even = smoothing / layer.classes * weight if smoothing else None
    return (1 - smoothing) * weight[labels], even


def empty_outputs(input: Tensor, classes: int, dtype: torch.dtype, static: bool) -> Outputs:
    """Each row's loss, state, listed support (padded with -1) and whether it is dense, then the
    dense rows' bits. The two records of the support have room for the worst case if `static`."""
    rows = input.shape[0]
    return (
        input.new_zeros(rows, dtype=dtype),
        input.new_zeros((FIELDS, rows), dtype=dtype),
        input.new_full((rows, capacity(classes) if static else 0), -1, dtype=torch.int32),
        input.new_zeros(rows, dtype=torch.bool),
        dense.empty_bits(input, rows if static else 0, classes),
    )


def forward(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    static: bool,
    spec: Spec,
) -> Outputs:
    """`static` makes the outputs' shapes depend on the inputs' shapes alone, for the compiler."""
    _checks.require_labels_in_range(labels, len(linear_weight), spec.ignore_index)
    kept, h = kept_rows(input, labels, spec.ignore_index)
    layer = Layer(linear_weight, bias, len(kept), spec.dtype)
    losses, state, support, is_dense, bits = empty_outputs(input, layer.classes, spec.dtype, static)
    if not len(kept):
        return losses, state, support, is_dense, bits
    y = labels[kept].clamp(0, layer.classes - 1)

    found, at_label, listed = _listed_rows(layer, h, y)
    unlisted = found[COUNT].isnan().nonzero()[:, 0]
    layer.clear_scratch()
    if not static:
        support = support.new_full((len(input), listed.shape[1]), -1)
        bits = dense.empty_bits(input, len(unlisted), layer.classes)
    support[kept, : listed.shape[1]] = listed
    if len(unlisted):
        is_dense[kept[unlisted]] = True
        found[:, unlisted], at_label[unlisted] = dense.solve(layer, h, y, unlisted, bits)

    own, even = shares(layer, y, weight, spec.smoothing)
    share, gap = own, torch.where(own != 0, own * (found[PEAK] - at_label), 0)
    if even is not None:
        share, gap = own + even.sum(), gap + _smoothing_gap(layer, h, even, found[PEAK])
    found[SHARE] = share
    losses[kept], state[:, kept] = share * (1 + found[TAU]) + gap, found
    return losses, state, support, is_dense, bits


def _listed_rows(layer: Layer, h: Tensor, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The state (NaN for rows with no shortlist), the label's logit, and the support."""
    values, classes, sizes = shortlist(layer, h)
    state = _backends.threshold_state(values).masked_fill_(sizes < 0, torch.nan)
    inside = values > state[CUT, :, None]
    parts = zip(h.split(layer.width // 4), y.split(layer.width // 4), strict=True)
    at_label = torch.cat([layer.table(labels).mul_(rows).sum(1) for rows, labels in parts])
    if layer.bias is not None:
        at_label += layer.bias[y]
    # In the support, the label's logit must be the very number that the threshold was found from.
    own = inside & (classes == y[:, None])
    at_label = torch.where(own.any(1), torch.where(own, values, 0).sum(1), at_label)
    return state, at_label, torch.where(inside, classes, -1)


def _smoothing_gap(layer: Layer, h: Tensor, even: Tensor, peak: Tensor) -> Tensor:
    """Each row's `sum(even * (peak - logits))`, which is linear in the layer and needs no logits.

    It is taken relative to one class, so that a common offset costs no accuracy.
    """
    anchor = even.argmax()[None]
    base = layer.weight[anchor].to(layer.dtype)
    parts = []
    for tile in layer.tiles():
        rows = layer.weight[tile]
        relative = layer.wide.empty(layer.dtype, *rows.shape).copy_(rows).sub_(base)
        parts.append(even[tile] @ relative)
    at_anchor, beyond = (h.to(layer.dtype) @ torch.stack([base[0], torch.stack(parts).sum(0)], 1)).T
    if layer.bias is not None:
        offset = layer.bias[anchor].nan_to_num(0.0, 0.0, 0.0)
        at_anchor = at_anchor + offset
        beyond = beyond + torch.where(even != 0, even * (layer.bias - offset), 0).sum()
    return even.sum() * (peak - at_anchor) - beyond
