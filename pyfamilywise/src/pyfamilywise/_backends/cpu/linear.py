"""The fused layer on the CPU: csrc/linear/."""

import functools
import mmap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._linear.records import (
    Gradients,
    Layer,
    Lists,
    LogitGradient,
    Needs,
    Options,
    Retrieved,
    empty_retrieved,
)
from . import memory
from .operands import kernels, view


@functools.cache
def has_amx() -> bool:
    """Whether there are matrix registers. Linux lets a process use them once it has asked."""
    return bool(torch.cpu._init_amx())


class _Call:
    """What every kernel reads. It keeps alive the contiguous tensors whose addresses they get."""

    def __init__(self, layer: Layer, labels: Tensor, options: Options) -> None:
        input, weight, bias = layer
        self._weight = weight if weight.stride(1) == 1 else weight.contiguous()
        self.weight = view(self._weight)
        self.input = input.to(layer.dtype).contiguous()
        self.bias = None if bias is None else bias.to(layer.dtype).contiguous()
        self.rows, self.labels, self.options = input.shape[0], labels.contiguous(), options
        self.threads, self.amx = torch.get_num_threads(), has_amx()


class _Outputs(NamedTuple):
    input: Tensor | None
    weight: tuple[Any, ...] | None
    places: Tensor | None
    zeroed: bool
    bias: Tensor | None


def support(layer: Layer, labels: Tensor, options: Options) -> Retrieved:
    out = empty_retrieved(layer, labels, options, draws=False)
    kernels().retrieve_support(_Call(layer, labels, options), out)
    return out


def sample(layer: Layer, labels: Tensor, options: Options, seed: Tensor | None) -> Retrieved:
    out = empty_retrieved(layer, labels, options, draws=seed is not None)
    call = _Call(layer, labels, options)
    kernels().retrieve_sample(call, out, 0 if seed is None else int(seed))
    return out


def top(layer: Layer, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    indices = excluded.new_empty((len(excluded), k))
    values = torch.empty_like(indices, dtype=layer.dtype)
    kernels().retrieve_top(_Call(layer, excluded, Options(-1)), values, indices)
    return values, indices


def _packed(tensor: Any) -> Any:
    return tensor if tensor is None else tensor.contiguous()


def gradients(
    layer: Layer, labels: Tensor, options: Options, g: LogitGradient, needs: Needs
) -> Gradients:
    call, (classes, features) = _Call(layer, labels, options), layer.weight.shape
    g = LogitGradient(g.lists and Lists(*map(_packed, g.lists)), *map(_packed, g[1:]))
    by_input = torch.empty_like(call.input) if needs.input else None
    by_bias = call.input.new_empty(classes) if needs.bias else None
    by_weight, touched, places, zeroed = None, None, None, False
    if needs.weight and options.sparse_grad:
        marks = labels.new_zeros(classes, dtype=torch.bool)
        kernels().mark_touched(call, g, marks)
        touched, places = marks.nonzero().T, marks.cumsum(0).mul_(marks).sub_(1)
        by_weight = layer.weight.new_empty((touched.shape[1], features))
    elif needs.weight:
        by_weight, zeroed = _weight_memory(call._weight, labels, g)

    rows = None if by_weight is None else view(by_weight)
    kernels().layer_gradients(call, g, _Outputs(by_input, rows, places, zeroed, by_bias))
    if touched is not None and by_weight is not None:
        by_weight = torch.sparse_coo_tensor(
            touched, by_weight, layer.weight.shape, check_invariants=False, is_coalesced=True
        )
    return by_input, by_weight, by_bias


def _weight_memory(weight: Tensor, labels: Tensor, g: LogitGradient) -> tuple[Tensor, bool]:
    """Room for the weight's gradient, and whether it holds zeros."""
    if not memory.is_large(weight) or not weight.is_contiguous():
        return weight.new_empty(weight.shape), False
    entries = labels.numel() + (0 if g.lists is None else int(g.lists.sizes.sum()))
    written = entries if g.per_class is None else len(weight)
    return memory.large_like(weight, written * (1 + weight[0].nbytes / mmap.PAGESIZE))
