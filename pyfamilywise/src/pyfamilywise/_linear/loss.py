"""From a fused loss's arguments to its result, by the fused route or on the logits."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .. import _checks, _private
from .._sharded import is_dtensor
from .._spec import compute_dtype
from . import arguments, autograd, targets
from .logits import capped, is_tiny, logits_of, tiny_logits
from .records import Options

_MANY_SAMPLES = 64

# It is called as (options, logits, target, weight, reduction), with logits of shape (N, K).
OnLogits = Callable[[Options, Tensor, Tensor, Tensor | None, str], Tensor]


class FusedLoss(NamedTuple):
    """A loss with its options, ready for a layer and a target."""

    on_logits: OnLogits
    options: Options
    reduction: str
    weight: Tensor | None
    generator: torch.Generator | None = None

    def __call__(
        self, input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor
    ) -> Tensor:
        options = self.options
        if not (options.sparse_grad or options.softcap) and self.weight is None:
            logits = tiny_logits(input, linear_weight, bias, _most_unsampled(options))
            if logits is not None and _labels_every_row(target, logits, options.ignore_index):
                return self.on_logits(options, logits, target, None, self.reduction)
        return self._checked(input, linear_weight, bias, target)

    def _checked(
        self, input: Tensor, linear_weight: Tensor, bias: Tensor | None, target: Tensor
    ) -> Tensor:
        arguments.check_layer(input, linear_weight, bias)
        _checks.check_target(target, input)
        if is_dtensor(linear_weight) or is_dtensor(input):
            from .._sharded import fused_losses

            return fused_losses.loss(self, input, linear_weight, bias, target)
        if target.is_floating_point():
            _checks.check_sparse_grad(self.options.sparse_grad, 0.0, proportions=True)
            return self.through(lambda h: functional.linear(h, linear_weight, bias), input, target)
        options, labels = self.options, arguments.label_table("target", target, input, single=True)
        layer = arguments.flat_layer(input, linear_weight, bias, may_round=not options.sparse_grad)
        weight = self._class_weights(linear_weight.shape[0], input, layer.dtype)

        # Under a cap, smoothing is no longer linear in the layer.
        needs_logits = bool(options.softcap and options.smoothing) or _private.is_transformed()
        if needs_logits and options.sparse_grad:
            raise RuntimeError("sparse_grad=True cannot be used under torch.func")
        sparse = options.sparse_grad or linear_weight.shape[0] > _most_unsampled(options)
        if needs_logits or (not sparse and is_tiny(layer)):
            rows = _blanked(layer.input, labels, options.ignore_index)
            loss = self._of_labels(logits_of(layer._replace(input=rows)), labels, weight)
        else:
            seed = None
            if options.sampled and _private.needs_derivative(layer):
                seed = autograd.new_seed(input.device, self.generator)
            row_losses = autograd.row_losses
            if options.sparse_grad and torch.compiler.is_dynamo_compiling():
                row_losses = torch.compiler.disable(row_losses)  # It has no sparse tensors.
            losses = row_losses(options, layer, labels, weight, seed)
            loss = targets.reduced(losses, labels, weight, options.ignore_index, self.reduction)
        return self._result(loss, input, input.dtype)

    def through(self, linear: Callable[[Tensor], Tensor], input: Tensor, target: Tensor) -> Tensor:
        """The same loss, unfused, on the logits of any layer."""
        _checks.check_floats("input", input)
        _checks.check_target(target, input)
        labels, features = None, input
        if not target.is_floating_point():
            labels = arguments.label_table("target", target, input, single=True)
            rows = input.reshape(-1, input.shape[-1])
            features = _blanked(rows, labels, self.options.ignore_index).reshape(input.shape)
        logits = linear(features)
        classes, dtype = logits.shape[-1], torch.promote_types(logits.dtype, target.dtype)
        weight = self._class_weights(classes, input, compute_dtype(dtype))
        flat = logits.reshape(-1, classes).to(compute_dtype(dtype))
        if labels is not None:
            return self._result(self._of_labels(flat, labels, weight), input, dtype)
        _checks.check_proportions(target, logits, self.options.ignore_index)
        flat, shares = capped(flat, self.options.softcap), target.reshape(-1, classes)
        loss = self.on_logits(self.options, flat, shares.to(flat.dtype), weight, self.reduction)
        return self._result(loss, input, dtype)

    def _class_weights(self, classes: int, input: Tensor, dtype: torch.dtype) -> Tensor | None:
        weight = self.weight
        return None if weight is None else _checks.checked_weight(weight, classes, input, dtype)

    def _of_labels(self, logits: Tensor, labels: Tensor, weight: Tensor | None) -> Tensor:
        options, classes = self.options, logits.shape[1]
        logits = capped(_blanked(logits, labels, options.ignore_index), options.softcap)
        if labels.shape[1] == 1:
            return self.on_logits(options, logits, labels[:, 0], weight, self.reduction)
        if not _private.is_traced(labels):  # Or else `scatter_add` checks them.
            arguments.require_in_range(labels, classes, options.ignore_index)
        padding = labels == options.ignore_index
        shares = targets.label_shares(labels, None, options.ignore_index, logits.dtype)
        spread = torch.zeros_like(logits).scatter_add(1, labels.masked_fill(padding, 0), shares)
        ignored = padding.all(1)
        losses = self.on_logits(options._replace(ignore_index=-100), logits, spread, weight, "none")
        losses = losses.masked_fill(ignored, 0)
        return targets.reduced(losses, labels, weight, options.ignore_index, self.reduction)

    def _result(self, loss: Tensor, input: Tensor, dtype: torch.dtype) -> Tensor:
        if self.reduction == "none" and input.ndim != 2:
            loss = loss.reshape(input.shape[:-1])
        return loss if loss.dtype is dtype or _checks.autocasting(input) else loss.to(dtype)


def checked_options(reduction: str, options: Options) -> Options:
    _checks.check_options(options.ignore_index, reduction, options.smoothing)
    _checks.check_sparse_grad(options.sparse_grad, options.smoothing)
    return options


def _most_unsampled(options: Options) -> float:
    """With more classes, even a tiny layer is sampled. Many samples of few would only cost time."""
    if not options.sampled:
        return math.inf
    return 16 * options.samples if options.samples >= _MANY_SAMPLES else options.samples


def _labels_every_row(target: Tensor, logits: Tensor, ignore_index: int) -> bool:
    return (
        type(target) is Tensor
        and target.dtype is torch.int64
        and target.is_cpu
        and target.shape == (logits.shape[0],)
        and ignore_index not in target.tolist()
    )


def _blanked(rows: Tensor, labels: Tensor, ignore_index: int) -> Tensor:
    """Zeros in the ignored rows, where a NaN would otherwise reach the gradients."""
    if (
        labels.is_cpu
        and not _private.is_traced(labels, rows)
        and math.isfinite(rows.detach().sum())
    ):
        return rows
    return rows.masked_fill((labels == ignore_index).all(1, keepdim=True), 0)
