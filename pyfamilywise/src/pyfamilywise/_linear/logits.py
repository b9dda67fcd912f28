"""What the fused layer does to logits wherever it does hold some."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from .. import _private
from .arguments import full_precision
from .records import Layer

# Below these costs, in multiplications, retrieval's bookkeeping outweighs the work that it saves.
# So it does with few classes, on any number of rows.
_TINY_ON_CPU, _TINY_ELSEWHERE, _FEW_CLASSES = 2**21, 2**30, 128
_LOGIT_COST = 32


def is_tiny(layer: Layer) -> bool:
    """A traced layer never is, since its graph may be run on any number of rows."""
    if _private.is_traced(*layer):
        return False
    classes, features = layer.weight.shape
    cost = layer.input.shape[0] * classes * (features + _LOGIT_COST)
    return (
        cost < (_TINY_ON_CPU if layer.input.is_cpu else _TINY_ELSEWHERE) or classes <= _FEW_CLASSES
    )


def tiny_logits(
    input: Tensor, weight: Tensor, bias: Tensor | None, most_classes: float = math.inf
) -> Tensor | None:
    """The logits of the commonest tiny layers, on which every microsecond counts, or else None.

    The arguments are unchecked. Whatever is not plainly right is left to the full route.
    """
    plain = (
        not _private.is_traced(input, weight, bias)
        and input is not None
        and weight is not None
        and input.is_cpu
        and input.dtype is weight.dtype is torch.float32
        and input.layout is weight.layout is torch.strided
        and len(shape := input.shape) == len(sizes := weight.shape) == 2
        and shape[1] == sizes[1] > 0
        and sizes[0] <= most_classes
        and 0 < shape[0] * sizes[0] * (shape[1] + _LOGIT_COST) < _TINY_ON_CPU
        and weight.is_cpu
        and (
            bias is None
            or (bias.shape == sizes[:1] and bias.dtype is torch.float32 and bias.is_cpu)
        )
        and not torch.is_autocast_enabled("cpu")
    )
    return functional.linear(input, weight, bias) if plain else None


def logits_of(layer: Layer) -> Tensor:
    """All the logits, as exact as the fused route's."""
    (input, weight, bias), dtype = layer, layer.dtype
    with full_precision(input):
        bias = None if bias is None else bias.to(dtype)
        return functional.linear(input.to(dtype), weight.to(dtype), bias)


def slices(length: int, width: int) -> Iterator[slice]:
    return (slice(first, min(first + width, length)) for first in range(0, length, width))


def capped(logits: Tensor, softcap: float | None) -> Tensor:
    """`softcap * tanh(logits / softcap)`. Logits that are not finite stay as they are."""
    if not softcap:
        return logits
    return torch.where(logits.isfinite(), softcap * (logits / softcap).tanh(), logits)


def top_of(logits: Tensor, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`logits.topk(k)` among the classes that are not `excluded` (N, L), which is padded with -1."""
    if not excluded.shape[1]:
        return logits.topk(k)
    # Excluded classes are not set to -inf, where they would tie with the masked ones.
    values, indices = logits.topk(torch.sym_min(k + excluded.shape[1], logits.shape[1]))
    return without(values, indices, excluded, k)


def without(values: Tensor, indices: Tensor, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The first k of each row's values and indices that are not `excluded`."""
    if not excluded.shape[1]:
        return values, indices
    places = torch.searchsorted(excluded, indices).clamp_max(excluded.shape[1] - 1)
    order = (excluded.gather(1, places) == indices).byte().argsort(dim=1, stable=True)[:, :k]
    return values.gather(1, order), indices.gather(1, order)
