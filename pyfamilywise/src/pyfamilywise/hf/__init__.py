"""The fused losses for the causal language models of Hugging Face's transformers."""

from collections.abc import Callable
from typing import Any, TypeVar

from torch import Tensor, nn

from .._linear.cross_entropy import linear_retrieval_cross_entropy
from ._check import check
from ._loss import CausalLoss
from ._patch import is_patched, patch

__all__ = ["fuse"]

Model = TypeVar("Model", bound=nn.Module)


def fuse(
    model: Model, loss: Callable[..., Tensor] = linear_retrieval_cross_entropy, **options: Any
) -> Model:
    """Make a causal language model train with a fused loss. It is patched in place and returned.

    In training mode, a call with `labels` then builds no logits, and gives None for them. All other
    calls are the model's own, and so is what `save_pretrained` writes. Calling `fuse` again replaces
    the loss and its options.

    The default loss is not from the paper "Gradient-as-retrieval". It has cross entropy's value, and
    **a random gradient** whose mean is cross entropy's.

    Args:
        model: A model of transformers, or a wrapper around one, such as peft's.
        loss: `linear_retrieval_cross_entropy` or `linear_familywise_loss`.
        options: The loss's `label_smoothing` and `weight`, with `samples` and `generator` for the
            first loss or `temperature` for the second. The model decides the rest.

    Raises:
        ValueError: If the patch does not give this model's own loss on a few tokens. The model is
            then left as it was.
    """
    from transformers import PreTrainedModel

    parts = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((part for part in parts if isinstance(part, PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"fuse needs a model of transformers, not a {type(model).__name__}")
    causal_loss = CausalLoss.of(loss, options)
    if not is_patched(inner):
        check(inner)
    patch(inner, causal_loss)
    return model
