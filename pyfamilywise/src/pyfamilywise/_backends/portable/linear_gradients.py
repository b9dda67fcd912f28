"""The fused layer's backward pass in pure PyTorch, a tile of classes at a time.

Labels and short lists are weighted sums of picked rows. Lists that are kept as bits, and rows that
are not finite, take dense products.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..._linear.logits import slices
from ..._linear.records import Gradients, Layer, LogitGradient, Needs, Options

TILE = 2**25  # The most numbers in a temporary.


def _sums_in_float32(half: Tensor) -> bool:
    """Whether `torch.mm` takes `out_dtype=torch.float32` for this tensor on CUDA."""
    if half.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(half.device) >= (8, 0)


def products(input: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    """`input @ weight.T` in `dtype`, with nothing rounded on the way."""
    if weight.dtype is dtype:
        return input.to(dtype) @ weight.T
    if input.is_cuda and input.dtype is weight.dtype and _sums_in_float32(input):
        return torch.mm(input, weight.T, out_dtype=dtype)
    input, out = input.to(dtype), input.new_empty((len(input), len(weight)), dtype=dtype)
    for tile in slices(len(weight), max(1, TILE // 16 // weight.shape[1])):
        out[:, tile] = input @ weight[tile].to(dtype).T
    return out


class _Entries(NamedTuple):
    rows: Tensor
    classes: Tensor
    values: Tensor


def _entries(labels: Tensor, options: Options, g: LogitGradient) -> _Entries:
    """The nonzero entries of the labels and the short lists, in the order of their classes."""
    rows, place = (labels != options.ignore_index).nonzero().unbind(1)
    keys, values = labels[rows, place] * len(labels) + rows, -g.label_scale[rows, place]
    if g.lists is not None and g.scale is not None:
        sizes, classes, shares = g.lists
        counts = sizes.clamp_min(0).masked_fill_(sizes > classes.shape[1], 0)
        rows = torch.repeat_interleave(counts.long())
        place = torch.arange(len(rows), device=rows.device) - (counts.cumsum(0) - counts)[rows]
        listed = (
            g.scale[rows] / sizes[rows] if shares is None else g.scale[rows] * shares[rows, place]
        )
        keys = torch.cat([keys, classes[rows, place].long() * len(labels) + rows])
        values = torch.cat([values, listed])
    keys, inverse = keys.unique(return_inverse=True)
    values = values.new_zeros(len(keys)).index_add_(0, inverse, values)
    keys, values = keys[values != 0], values[values != 0]
    return _Entries(keys % max(1, len(labels)), keys // max(1, len(labels)), values)


def _sums(table: Tensor, picks: Tensor, weights: Tensor, owners: Tensor, count: int) -> Tensor:
    """For each of `count` owners, the weighted sum of its picks from the table. Owners are sorted."""
    starts = torch.searchsorted(owners, torch.arange(count, device=owners.device))
    return functional.embedding_bag(picks, table, starts, mode="sum", per_sample_weights=weights)


def _slopes(products: Tensor, bias: Tensor | None, softcap: float) -> Tensor:
    logits = products if bias is None else products + bias
    return torch.where(logits.isfinite(), (logits / softcap).cosh().pow(-2), 1)


def gradients(
    layer: Layer, labels: Tensor, options: Options, g: LogitGradient, needs: Needs
) -> Gradients:
    (classes, features), dtype, bias = layer.weight.shape, layer.dtype, layer.bias
    h, entries = layer.input.to(dtype), _entries(labels, options, g)
    if options.softcap:
        for part in slices(len(entries.rows), max(1, TILE // 16 // features)):
            own = entries.classes[part]
            dots = (h[entries.rows[part]] * layer.weight[own]).sum(1)
            entries.values[part] *= _slopes(
                dots, bias if bias is None else bias[own], options.softcap
            )
    dense = _DenseRows(h, g)

    by_input, by_bias = h.new_zeros(h.shape), h.new_zeros(classes)
    whole = needs.weight and not options.sparse_grad
    by_weight = layer.weight.new_empty((classes if whole else 0, features))
    kept_classes, kept_rows = [], []
    width = min(max(1024, classes // 16), TILE // max(features, len(dense.rows)))
    tiles = list(slices(classes, max(32, width // 32 * 32)))
    edges = torch.tensor([0] + [tile.stop for tile in tiles], device=h.device)
    bounds = pairwise(torch.searchsorted(entries.classes, edges).tolist())
    for tile, (first, last) in zip(tiles, bounds, strict=True):
        rows, own, values = (x[first:last] for x in entries)
        own, table = own - tile.start, layer.weight[tile].to(dtype)
        block = dense.block(tile)
        if options.softcap:
            block *= _slopes(
                dense.h @ table.T, bias if bias is None else bias[tile], options.softcap
            )
        if needs.input:
            order = rows.argsort(stable=True)
            by_input += _sums(table, own[order], values[order], rows[order], len(h))
            by_input.index_add_(0, dense.rows, block @ table)
        if needs.bias:
            by_bias[tile] = block.sum(0).index_add_(0, own, values)
        if not needs.weight:
            continue
        result = _sums(h, rows, values, own, len(table)).addmm_(block.T, dense.h)
        if g.per_class is not None and g.per_feature is not None:
            result.addr_(g.per_class[tile], g.per_feature)
        if whole:
            by_weight[tile] = result
        else:
            touched = (block != 0).any(0).index_fill_(0, own, True).nonzero()[:, 0]
            kept_classes.append(touched + tile.start)
            kept_rows.append(result[touched].to(by_weight.dtype))

    if kept_rows:
        by_weight = torch.sparse_coo_tensor(
            torch.cat(kept_classes)[None],
            torch.cat(kept_rows),
            layer.weight.shape,
            check_invariants=False,
            is_coalesced=True,
        )
    return (
        by_input if needs.input else None,
        by_weight if needs.weight else None,
        by_bias if needs.bias else None,
    )


class _DenseRows:
    def __init__(self, h: Tensor, g: LogitGradient) -> None:
        self.rows, self._words = h.new_empty(0, dtype=torch.long), None
        if g.lists is not None and g.scale is not None:
            sizes, words, _ = g.lists
            self.rows = ((sizes < 0) | (sizes > words.shape[1])).nonzero()[:, 0]
            sizes = sizes[self.rows]
            self._level = torch.where(sizes < 0, torch.nan, g.scale[self.rows] / sizes)[:, None]
            self._words = words if g.lists.shares is None and len(self.rows) else None
        self.h = h[self.rows]

    def block(self, tile: slice) -> Tensor:
        """These rows' gradient on a tile that starts at a multiple of 32."""
        width = tile.stop - tile.start
        if self._words is None:
            return self.h.new_full((len(self.rows), width), torch.nan)
        words = self._words[self.rows, tile.start // 32 : (tile.stop + 31) // 32]
        shifts = torch.arange(8, dtype=torch.uint8, device=words.device)
        bits = (words.contiguous().view(torch.uint8)[:, :, None] >> shifts).bitwise_and_(1)
        return bits.flatten(1)[:, :width] * self._level
