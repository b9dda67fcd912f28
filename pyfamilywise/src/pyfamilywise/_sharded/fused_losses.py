"""The fused losses of a layer whose classes are sharded.

Given the whole row's normaliser, a loss and the input's gradient are sums over the shards.
"""

from typing import Any

import torch
from torch import Tensor

from .. import _checks, _private
from .._linear import arguments, autograd, smoothing, targets
from .._linear.logits import capped, logits_of
from .._linear.loss import FusedLoss
from .._linear.records import Layer, Lists, LogitGradient, Needs, Options
from .._spec import compute_dtype
from . import on_logits, retrieval
from .dtensors import like, local_part, whole
from .layer import BY_CLASS, Part, part_of
from .shard import Shard


@torch.compiler.disable
def loss(
    fused: FusedLoss, input: Tensor, linear_weight: Any, bias: Tensor | None, target: Tensor
) -> Tensor:
    options, rows, dtype = fused.options, whole(input), input.dtype
    if options.sparse_grad:
        raise ValueError("sparse_grad=True cannot be used with DTensors, whose gradients are dense")
    labels = None
    if not target.is_floating_point():
        labels = arguments.label_table("target", whole(target), rows, single=True)
    part = part_of(rows, linear_weight, bias, labels)
    shard, layer, weight = *part, whole(fused.weight)
    if weight is not None:
        weight = _checks.checked_weight(weight, shard.classes, rows, layer.dtype)

    if labels is None:
        all_logits = torch.empty((*rows.shape[:-1], shard.classes), device="meta")
        _checks.check_proportions(target, all_logits, options.ignore_index)
        dtype = torch.promote_types(dtype, target.dtype)
        own = local_part(target.movedim(-1, 0), linear_weight.device_mesh, BY_CLASS)
        own = own.reshape(shard.size, len(layer.input)).T
        logits = _logits(part, options).to(compute_dtype(dtype))
        losses = on_logits.row_losses(shard, options, logits, own, weight)
        labels, weight = own.new_zeros((len(own), 1), dtype=torch.int64), None  # Every row counts.
    else:
        arguments.require_in_range(labels, shard.classes, options.ignore_index)
        if options.softcap and options.smoothing:  # Smoothing is then not linear in the layer.
            blanked = layer.input.masked_fill((labels == options.ignore_index).all(1)[:, None], 0)
            logits = _logits(Part(shard, layer._replace(input=blanked)), options)
            losses = on_logits.row_losses(shard, options, logits, labels, weight)
        else:
            seed = None
            if options.sampled and _private.needs_derivative(layer):
                seed = autograd.new_seed(rows.device, fused.generator)
            losses = _RowLosses.apply(*layer, labels, weight, seed, shard, options)
    result = targets.reduced(losses, labels, weight, options.ignore_index, fused.reduction)
    return like(input, fused._result(result, rows, dtype))


def _logits(part: Part, options: Options) -> Tensor:
    shard, layer = part
    input = _SummedGradient.apply(layer.input.to(layer.dtype), shard)
    return capped(logits_of(layer._replace(input=input)), options.softcap)


class _SummedGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, shard: Shard) -> Tensor:
        ctx.shard = shard
        return input.view_as(input)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.shard.sum(upstream), None


def _even_shares(part: Part, weight: Tensor | None, options: Options) -> Tensor:
    own = None if weight is None else part.shard.own(weight)
    share = options.smoothing * part.shard.size / part.shard.classes
    return smoothing.even_shares(part.layer, own, share)


class _RowLosses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *operands: Any) -> Tensor:
        layer, (labels, weight, seed, shard, options) = Layer(*operands[:3]), operands[3:]
        part, padding = Part(shard, layer), options.ignore_index
        own, here = part.labels(labels, padding)
        options = options._replace(ignore_index=-1)
        with arguments.full_precision(layer.input):
            if options.sampled:
                (losses, normaliser, lists), share = retrieval.sample(part, own, options, seed)
            else:
                (losses, normaliser, lists), share = retrieval.support(part, own, options)
            shares = targets.label_shares(labels, weight, padding, layer.dtype)
            shares *= 1 - options.smoothing
            losses = torch.where(here & (shares != 0), shares * losses, 0).sum(1)
            even = weight_sum = None
            if options.smoothing and shard.size:
                even = _even_shares(part, weight, options)
                weight_sum = smoothing.weight_sum(layer, even)
                losses += smoothing.row_losses(layer, even, weight_sum, normaliser)
        mean_weight = 1.0 if weight is None else weight.mean()
        total = shares.sum(1) + options.smoothing * mean_weight
        ctx.save_for_backward(*layer, own, shares * here, total * share, even, weight_sum, *lists)
        ctx.shard, ctx.options = shard, options
        return torch.where((own >= 0).any(1), shard.sum(losses), 0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        on_logits.refuse_higher_derivatives()
        saved, needs = ctx.saved_tensors, Needs(*ctx.needs_input_grad[:3])
        layer, (own, shares, share, even, weight_sum) = Layer(*saved[:3]), saved[3:8]
        kept = (own >= 0).any(1)
        upstream = torch.where(kept, upstream, 0)
        scale = torch.where(kept, share * upstream, 0)
        label_scale = torch.where(shares != 0, shares * upstream[:, None], 0)
        g = LogitGradient(Lists(*saved[8:]), scale, label_scale)
        with arguments.full_precision(layer.input):
            if even is not None:
                input_sum = upstream @ torch.where(kept[:, None], layer.input, 0).to(layer.dtype)
                g = g._replace(per_class=even, per_feature=-input_sum)
            part = Part(ctx.shard, layer)
            by_input, by_weight, by_bias = part.gradients(own, ctx.options, g, needs)
            if by_input is not None:
                if even is not None:
                    by_input.addr_(upstream, weight_sum, alpha=-1)
                by_input = ctx.shard.sum(by_input)
        if by_bias is not None and even is not None:
            by_bias -= even * upstream.sum()
        return by_input, by_weight, by_bias, None, None, None, None, None
