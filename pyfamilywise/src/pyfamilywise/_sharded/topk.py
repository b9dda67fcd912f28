"""`linear_topk` of a layer whose classes are sharded: the k best of each shard's k best."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .._linear import arguments, topk
from .._linear.logits import logits_of
from .._linear.records import Layer, LogitGradient, Needs, Options
from .dtensors import like, whole
from .layer import Part, part_of
from .on_logits import refuse_higher_derivatives
from .shard import gathered


@torch.compiler.disable
def top(
    input: Tensor, linear_weight: Tensor, bias: Tensor | None, k: int, exclude: Tensor | None
) -> topk.TopK:
    rows = whole(input)
    excluded = topk._excluded(whole(exclude), rows)
    shard, layer = part_of(rows, linear_weight, bias, excluded)
    topk._require_enough(excluded, shard.classes, k)
    values, indices = topk._result(rows, *_Top.apply(*layer, excluded, shard, k))
    return topk.TopK(like(input, values), like(input, indices))


def _best(values: Tensor, classes: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k best entries. Those of class -1 come last, even behind a masked class."""
    values, order = values.sort(dim=1, descending=True, stable=True)
    classes = classes.gather(1, order)
    order = (classes < 0).byte().argsort(dim=1, stable=True)[:, :k]
    return values.gather(1, order), classes.gather(1, order)


def _of_shard(part: Part, excluded: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The shard's k best, padded with class -1 where it has fewer to give."""
    shard, layer = part
    places, here = shard.places(excluded)
    if shard.size >= k + excluded.shape[1]:
        values, places = part.backend.top(layer, places.masked_fill(~here, -1).sort(1).values, k)
        return values, places + shard.start
    # The shard is hardly longer than a list. Its padding takes the other shards' exclusions.
    values = functional.pad(logits_of(layer), (0, k))
    classes = functional.pad(torch.arange(shard.size, device=places.device), (0, k), value=-1)
    classes = classes.where(classes < 0, classes + shard.start).expand_as(values)
    return _best(values, classes.scatter(1, places.masked_fill(~here, shard.size), -1), k)


class _Top(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> tuple[Tensor, Tensor]:
        layer, (excluded, shard, k) = Layer(*operands[:3]), operands[3:]
        with arguments.full_precision(layer.input):
            own = _of_shard(Part(shard, layer), excluded, k)
        values, classes = (torch.cat(list(gathered(x, shard.group)), 1) for x in own)
        values, classes = _best(values, classes, k)
        ctx.shard = shard
        ctx.mark_non_differentiable(classes)
        ctx.save_for_backward(*layer, classes)
        return values, classes

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _: Any) -> tuple[Tensor | None, ...]:
        refuse_higher_derivatives()
        *layer, classes = ctx.saved_tensors
        part, needs = Part(ctx.shard, Layer(*layer)), Needs(*ctx.needs_input_grad[:3])
        places, here = ctx.shard.places(classes)
        g = LogitGradient(None, None, torch.where(here, -upstream, 0))
        with arguments.full_precision(upstream):
            by_input, by_weight, by_bias = part.gradients(places, Options(), g, needs)
        by_input = None if by_input is None else ctx.shard.sum(by_input)
        return by_input, by_weight, by_bias, None, None, None
