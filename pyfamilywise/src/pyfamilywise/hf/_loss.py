"""A fused loss in the form of transformers' `ForCausalLMLoss`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from .._linear.cross_entropy import LinearRetrievalCrossEntropy, linear_retrieval_cross_entropy
from .._linear.familywise import LinearFamilywiseLoss, linear_familywise_loss
from .._linear.loss import FusedLoss
from ._deferred import DeferredLogits

_LOSSES: dict[Any, tuple[Any, list[str]]] = {
    linear_retrieval_cross_entropy: (LinearRetrievalCrossEntropy, ["samples", "generator"]),
    linear_familywise_loss: (LinearFamilywiseLoss, ["temperature"]),
}
_REFUSED = {
    "linear_bias": "the bias is that of the model's output layer",
    "softcap": "the cap is the model's own",
    "reduction": "the loss is a mean over tokens, as the model's own is",
    "ignore_index": "evaluation and Trainer would not know of it, so set those labels to -100",
    "sparse_grad": "Trainer's optimizers and clipping need dense gradients",
}


class CausalLoss(NamedTuple):
    summed: FusedLoss

    @classmethod
    def of(cls, loss: Callable[..., Tensor], options: dict[str, Any]) -> "CausalLoss":
        if loss not in _LOSSES:
            raise ValueError(
                "loss must be the function linear_retrieval_cross_entropy or "
                f"linear_familywise_loss, not {loss!r}"
            )
        module, own = _LOSSES[loss]
        taken = [*own, "label_smoothing", "weight"]
        for name in options:
            if name not in taken:
                reason = _REFUSED.get(name, f"with {loss.__name__} it takes {', '.join(taken)}")
                raise TypeError(f"fuse does not take {name}: {reason}")
        with torch.random.fork_rng(devices=[]):  # The module draws a layer, which is not used.
            return cls(module(1, 1, device="cpu", reduction="sum", **options)._loss())

    def __call__(
        self,
        logits: Tensor | DeferredLogits,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_model_inputs: Any,
    ) -> Tensor:
        if shift_labels is None:
            shift_labels = functional.pad(labels, (0, 1), value=ignore_index)[..., 1:]
        target = shift_labels.reshape(-1).to(logits.device)
        total = self._total(logits, target, ignore_index)
        count = (target != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def _total(self, logits: Tensor | DeferredLogits, target: Tensor, ignore_index: int) -> Tensor:
        loss = self.summed
        softcap = logits.softcap if isinstance(logits, DeferredLogits) else None
        loss = loss._replace(
            options=loss.options._replace(ignore_index=ignore_index, softcap=softcap or 0.0),
            weight=None if loss.weight is None else loss.weight.to(logits.device),
        )
        if not isinstance(logits, DeferredLogits):
            return loss.through(lambda z: z, logits.flatten(0, -2).float(), target)
        features, weight, bias = logits.head
        features = features.flatten(0, -2)
        if logits.scale != 1:
            features, bias = features * logits.scale, None if bias is None else bias * logits.scale
        if weight.dtype not in (torch.float16, torch.bfloat16):
            return loss(features, weight, bias, target)
        with torch.autocast(weight.device.type, weight.dtype):  # Or the sum would be rounded.
            return loss(features, weight, bias, target)
