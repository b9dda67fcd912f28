"""The fused layer's backward pass.

The gradient G of the logits is a sum of three parts: a sparse one (labels and listed supports),
the dense rows' supports, which are unpacked a tile at a time, and label smoothing, of rank one.
Only the classes that G touches are visited.
"""

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from .._backends.cpu import memory
from .._spec import COUNT, SHARE, Spec
from . import dense
from .forward import kept_rows, shares
from .layer import Layer, slices
from .listed import Listed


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
    kept, h = kept_rows(input, labels, spec.ignore_index)
    layer = Layer(linear_weight, bias, len(kept), spec.dtype)
    state, support, is_dense, bits = saved
    h, y, scale = h.to(spec.dtype), labels[kept], upstream[kept]
    own, even = shares(layer, y, weight, spec.smoothing)
    level = scale * state[SHARE, kept] / state[COUNT, kept]
    listed = Listed(support[kept], y, level, scale * own)
    dense_rows = is_dense[kept].nonzero()[:, 0]
    some_dense, all_dense = len(dense_rows) > 0, len(dense_rows) == len(h)
    dense_input, dense_level = h if all_dense else h[dense_rows], level[dense_rows]
    bits = bits[: dense.byte_rows(len(dense_rows))]  # There may be room for the worst case.

    if even is None:
        touched = listed.touched(layer.classes)
        if some_dense:
            touched |= dense.touched(layer, bits, dense_level)
        visited = touched.nonzero()[:, 0]
    else:
        visited = torch.arange(layer.classes, device=h.device)
        mean_input, mean_weight, total_scale = scale @ h, h.new_zeros(h.shape[1]), scale.sum()
    every_class = len(visited) == layer.classes

    by_input = h.new_zeros(h.shape if needs[0] else 0)
    by_dense = by_input if all_dense or not needs[0] else torch.zeros_like(dense_input)
    by_weight = (
        _weight_memory(linear_weight, len(visited), sparse_grad) if needs[1] else h.new_empty(0)
    )
    by_bias = h.new_zeros(layer.classes if needs[2] else 0)

    # `table` and `block` take turns in one scratch. Sparse `addmm_` has no kernel on MPS.
    for tile in slices(len(visited), layer.width // 2):
        classes, part = tile if every_class else visited[tile], listed.gradient(visited[tile])
        unpacked = dense.gradient(layer, bits, dense_level, classes) if some_dense else None
        if needs[0]:
            table = layer.table(classes)
            torch.addmm(by_input, part.t(), table, out=by_input)
            if unpacked is not None:
                by_dense.addmm_(unpacked, table)
            if even is not None:
                mean_weight += even[tile] @ table
        if needs[1]:
            block = layer.wide.empty(spec.dtype, len(part), h.shape[1]).zero_()
            torch.addmm(block, part, h, out=block)
            if unpacked is not None:
                block.addmm_(unpacked.T, dense_input)
            if even is not None:
                block.addr_(even[tile], mean_input, alpha=-1)
            if every_class or sparse_grad:
                by_weight[tile] = block
            else:
                by_weight.index_copy_(0, visited[tile], layer.narrow.cast(block, by_weight.dtype))
        if needs[2]:
            by_bias.index_add_(0, visited[tile][part._indices()[0]], part._values())
            if unpacked is not None:
                by_bias[classes] += unpacked.sum(0)
            if even is not None:
                by_bias[tile] -= even[tile] * total_scale

    if needs[0]:
        if not all_dense:
            by_input.index_add_(0, dense_rows, by_dense)
        if even is not None:
            by_input.addr_(scale, mean_weight, alpha=-1)
        by_input = by_input.to(input.dtype)
        if len(kept) < len(input):
            by_input = input.new_zeros(input.shape).index_copy_(0, kept, by_input)
    if needs[1] and sparse_grad:
        by_weight = torch.sparse_coo_tensor(
            visited[None], by_weight, linear_weight.shape, check_invariants=False, is_coalesced=True
        )
    if needs[2] and bias is not None:
        by_bias = by_bias.to(bias.dtype)
    return by_input.contiguous(), by_weight, by_bias


def _weight_memory(weight: Tensor, visited: int, sparse_grad: bool) -> Tensor:
    """Room for the visited classes' rows, among zeros unless the gradient is sparse."""
    if sparse_grad:
        return weight.new_empty((visited, weight.shape[1]))
    if weight.is_cpu and memory.is_large(weight):
        gradient, zeroed = memory.large_like(
            weight, visited * (1 + weight[0].nbytes / mmap.PAGESIZE)
        )
    else:
        gradient, zeroed = torch.empty_like(weight), False
    return gradient if zeroed or visited == len(weight) else gradient.zero_()
