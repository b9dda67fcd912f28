"""The fused layer's backward pass.

The gradient G of the logits is a sum of three parts: a sparse one (labels and listed supports),
the dense rows' supports, which are recomputed a tile at a time, and label smoothing, of rank one.
With the sparse part alone, only the classes that it touches are visited.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._cpu import memory
from .._spec import COUNT, CUT, SHARE, Spec
from .forward import kept_rows, shares
from .layer import Layer


def _sparse(indices: Tensor, values: Tensor, *shape: int, coalesced: bool = True) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, check_invariants=False, is_coalesced=coalesced
    )


def _sparse_part(layer: Layer, support: Tensor, y: Tensor, level: Tensor, own: Tensor) -> Tensor:
    """That part of G, transposed, without the entries in which support and label cancel."""
    rows, slots = (support >= 0).nonzero().unbind(1)
    classes = torch.cat([support[rows, slots].long(), y])
    indices = torch.stack([classes, torch.cat([rows, torch.arange(len(y), device=y.device)])])
    part = _sparse(indices, torch.cat([level[rows], -own]), layer.classes, len(y), coalesced=False)
    part = part.coalesce()
    nonzero = part.values() != 0
    return _sparse(part.indices()[:, nonzero], part.values()[nonzero], *part.shape)


class _DenseRows:
    def __init__(self, layer: Layer, h: Tensor, rows: Tensor, cut: Tensor, level: Tensor) -> None:
        self._layer, self._h, self.rows = layer, h, rows
        self.input = (h if len(rows) == len(h) else h[rows]).to(layer.dtype)
        self._cut, self._level = cut[rows, None], level[rows, None]

    def gradient(self, tile: slice) -> Tensor:
        # Products of the forward pass's shapes and layout have its bits, and so its support.
        out = self.input.new_empty((len(self.rows), tile.stop - tile.start))
        for part, rows in zip(*(x.split(self._layer.chunk) for x in (out, self.rows)), strict=True):
            part.copy_(self._layer.logits(self._h[rows], tile))
        return out.gt_(self._cut).mul_(self._level)


def backward(
    input: Tensor,
    linear_weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    weight: Tensor | None,
    saved: Sequence[Tensor],
    upstream: Tensor,
    spec: Spec,
    needs: Sequence[bool],
    sparse_grad: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of input, weight and bias. One that is not in `needs` is empty."""
    kept, given = kept_rows(input, labels, spec.ignore_index)
    layer = Layer(linear_weight, bias, len(kept), spec.dtype)
    state, support, is_dense = saved[0][:, kept], saved[1][kept], saved[2][kept]
    h, y, scale = given.to(spec.dtype), labels[kept], upstream[kept]
    own, even = shares(layer, y, weight, spec.smoothing)
    level = scale * state[SHARE] / state[COUNT]
    sparse = _sparse_part(layer, support, y, level, scale * own)
    dense_rows = is_dense.nonzero()[:, 0]
    dense = _DenseRows(layer, given, dense_rows, state[CUT], level) if len(dense_rows) else None

    (classes, rows), values = sparse.indices(), sparse.values()
    every_class = dense is not None or even is not None
    if every_class:
        visited, slots = torch.arange(layer.classes, device=h.device), classes
    else:
        visited, slots = classes.unique_consecutive(return_inverse=True)
    starts = range(0, len(visited), layer.width)
    edges = torch.searchsorted(slots, slots.new_tensor([*starts, len(visited)])).tolist()

    by_input = h.new_zeros(h.shape if needs[0] else 0)
    by_dense = (
        by_input if dense is None or len(dense.rows) == len(h) else torch.zeros_like(dense.input)
    )
    by_weight = (
        _weight_memory(linear_weight, len(visited), sparse_grad) if needs[1] else h.new_empty(0)
    )
    by_bias = h.new_zeros(layer.classes).index_add_(0, classes, values)
    mean_input, mean_weight = scale @ h, h.new_zeros(h.shape[1])

    for start, begin, end in zip(starts, edges, edges[1:], strict=False):
        tile = slice(start, min(start + layer.width, len(visited)))
        indices = torch.stack([slots[begin:end] - start, rows[begin:end]])
        part = _sparse(indices, values[begin:end], tile.stop - start, len(h))
        recomputed = dense.gradient(tile) if dense else None
        if recomputed is not None:
            by_bias[tile] += recomputed.sum(0)
        if needs[0]:
            table = (
                linear_weight[tile] if every_class else linear_weight.index_select(0, visited[tile])
            )
            table = table.to(spec.dtype)
            by_input.addmm_(part.t(), table)
            if recomputed is not None:
                by_dense.addmm_(recomputed, table)
            if even is not None:
                mean_weight += even[tile] @ table
            del table
        if needs[1]:
            block = torch.mm(part, h)
            if dense and recomputed is not None:
                block.addmm_(recomputed.T, dense.input)
            if even is not None:
                block.addr_(even[tile], mean_input, alpha=-1)
            if every_class or sparse_grad:
                by_weight[tile] = block
            else:
                by_weight.index_copy_(0, visited[tile], block.to(by_weight.dtype))
            del block

    if even is not None:
        by_bias -= even * scale.sum()
    if needs[0]:
        if dense and by_dense is not by_input:
            by_input.index_add_(0, dense.rows, by_dense)
        if even is not None:
            by_input.addr_(scale, mean_weight, alpha=-1)
        by_input = by_input.to(input.dtype)
        if len(kept) < len(input):
            by_input = input.new_zeros(input.shape).index_copy_(0, kept, by_input)
    if needs[1] and sparse_grad:
        by_weight = _sparse(visited[None], by_weight, *linear_weight.shape)
    by_bias = by_bias.to(bias.dtype) if needs[2] and bias is not None else h.new_empty(0)
    return by_input.contiguous(), by_weight, by_bias


def _weight_memory(weight: Tensor, visited: int, sparse_grad: bool) -> Tensor:
    if sparse_grad:
        return weight.new_empty((visited, weight.shape[1]))
    if not (weight.is_cpu and memory.is_large(weight)):
        return torch.zeros_like(weight)
    gradient, zeroed = memory.large_like(weight, writes=visited * (1 + weight[0].nbytes / 4096))
    return gradient if zeroed else gradient.zero_()
