"""Each row's candidates for the support, found without holding its logits.

A shortlist is (values, classes, sizes). A row's first `size` entries are logits and their classes,
and include its support. `size` is -1 where the list overflowed, or a logit is NaN or +inf.
"""

from typing import cast

import torch
from torch import Tensor

from .. import _backends
from .._backends.cpu.operands import kernels, view
from . import screening
from .layer import Layer

Shortlist = tuple[Tensor, Tensor, Tensor]


def shortlist(layer: Layer, input: Tensor) -> Shortlist:
    backend = _backends.select(input)
    if backend is _backends.cpu:
        return _by_sifting(layer, input)
    return _by_merging(layer, input, cast(_backends.ListingBackend, backend))


def _blank_unused(values: Tensor, sizes: Tensor) -> Tensor:
    unused = torch.arange(values.shape[1], device=values.device) >= sizes[:, None]
    return values.masked_fill_(unused, -torch.inf)


def _by_merging(layer: Layer, input: Tensor, backend: _backends.ListingBackend) -> Shortlist:
    """A row's support lies within that of each part of it, so parts' supports can be merged."""

    def support(logits: Tensor) -> Shortlist:
        places, sizes = backend.list_support(logits, layer.capacity)
        return _blank_unused(logits.gather(1, places.long()), sizes), places, sizes

    values = input.new_empty((len(input), 0), dtype=layer.dtype)
    classes = torch.empty_like(values, dtype=torch.int32)
    failed = input.new_zeros(len(input), dtype=torch.bool)
    for tile in layer.tiles():
        new_values, new_classes, new_sizes = support(layer.logits(input, tile))
        values, places, sizes = support(torch.cat([values, new_values], 1))
        classes = torch.cat([classes, new_classes + tile.start], 1).gather(1, places.long())
        failed |= (new_sizes < 0) | (sizes < 0)
    return values, classes, sizes.masked_fill(failed, -1)


def _by_sifting(layer: Layer, input: Tensor) -> Shortlist:
    """The C++ search keeps its bound and its candidates from one tile to the next."""
    rows = len(input)
    values = input.new_empty((rows, layer.capacity), dtype=layer.dtype)
    classes = torch.zeros_like(values, dtype=torch.int32)
    sizes = classes.new_zeros(rows)
    bounds = values.new_tensor([-torch.inf, 0]).repeat(rows, 1)
    addresses = (tensor.data_ptr() for tensor in (values, classes, sizes, bounds))
    lists = (
        rows,
        layer.capacity,
        layer.dtype is torch.float64,
        *addresses,
        torch.get_num_threads(),
    )

    screen = screening.Screen(layer, input) if screening.pays(layer, rows) else None
    input = input if screen else input.to(layer.dtype)
    for tile in layer.tiles():
        if screen:
            products, bias, error = screen.estimate(tile)
            inexact = error.data_ptr(), screening.ROUNDING
        else:
            products, inexact = layer.products(input, tile), (0, 0.0)
            bias = values.new_empty(0) if layer.bias is None else layer.bias[tile]
        kernels().sift(lists, view(products), tile.start, bias.data_ptr(), *inexact)
        if sizes.max() < 0:
            break

    if screen:
        kernels().rescore(lists, view(input), view(layer.weight))
    used = max(1, int(sizes.max()))
    values, classes = values[:, :used], classes[:, :used]
    if screen and layer.bias is not None:
        values += layer.bias[classes]
    return _blank_unused(values, sizes), classes, sizes
