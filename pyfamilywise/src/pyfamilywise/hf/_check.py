"""Whether a model's loss survives the patch, tried on a few tokens."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._linear.cross_entropy import linear_retrieval_cross_entropy
from .._linear.logits import logits_of
from .._linear.module import is_plain_linear
from .._linear.records import Layer
from ._deferred import DeferredLogits, Head
from ._loss import CausalLoss

_TOKENS = 8
_TOLERANCE = 2e-3


def check(model: Any) -> None:
    """Raise a ValueError unless the model can be patched. Either way it is left as it was."""
    refusal = f"{type(model).__name__} cannot be fused"
    if reason := _obstacle(model):
        raise ValueError(f"{refusal}: {reason}")
    try:
        own, patched = _loss(model, patched=False), _loss(model, patched=True)
    except Exception as error:
        raise ValueError(
            f"{refusal}: it must pass its output layer's logits, at most scaled and capped, to its "
            f"loss_function, but a trial on {_TOKENS} tokens ended in {error!r}"
        ) from error
    if not math.isclose(own, patched, rel_tol=_TOLERANCE):
        raise ValueError(
            f"{refusal}: on {_TOKENS} tokens its own loss is {own:.5g}, but would be {patched:.5g}"
        )


def _obstacle(model: Any) -> str | None:
    from transformers.loss.loss_utils import ForCausalLMLoss

    if (
        "labels" not in inspect.signature(type(model).forward).parameters
        or model.get_output_embeddings() is None
    ):
        return "it is not a causal language model with an output layer"
    if model.loss_function is not ForCausalLMLoss:
        return "its loss_function is not transformers' loss for causal language models"
    if "forward" in vars(model):
        return (
            "its forward was replaced, as mixed precision and a device_map over several devices "
            "do. Call fuse before that happens"
        )
    return None


def _loss(model: Any, patched: bool) -> float:
    """The model's loss, or the patch's, when a probe stands in for the output layer."""
    head, device = model.get_output_embeddings(), model.get_input_embeddings().weight.device
    head_forward, defers = head.forward, patched and is_plain_linear(head)
    causal_loss, called = CausalLoss.of(linear_retrieval_cross_entropy, {}), set()

    def probe(*args: Any, **kwargs: Any) -> Tensor | DeferredLogits:
        called.add("output layer")
        layer = _probe(head_forward(*args, **kwargs))
        return DeferredLogits(layer) if defers else logits_of(Layer(*layer))

    def loss_function(*args: Any, **kwargs: Any) -> Tensor:
        called.add("loss_function")
        return causal_loss(*args, **kwargs)

    tokens = torch.arange(_TOKENS, device=device)[None] % model.config.get_text_config().vocab_size
    inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    with _restored(model, device), torch.no_grad():
        model.eval()
        model.training = True  # Its own code is that of training, but no layer learns or drops.
        head.forward = probe
        if patched:
            model.loss_function = loss_function
        loss = model.forward(**inputs, return_dict=True).loss
    if patched and (missed := {"output layer", "loss_function"} - called):
        raise RuntimeError(f"its {min(missed)} was not called")
    return float(loss)


def _probe(logits: Tensor) -> Head:
    """A float32 layer whose logits have this shape, and are spread widely enough to feel a cap.

    The model's own could hide a fault: they are nearly flat when it is new, and noisy in bfloat16.
    """
    *rows, classes = logits.shape
    draws = torch.Generator().manual_seed(0)
    features, weight, bias = (
        torch.randn(shape, generator=draws, dtype=torch.float32, device="cpu").to(logits.device)
        for shape in ((*rows, 16), (classes, 16), (classes,))
    )
    return Head(5 * features, weight, 10 * bias)


@contextlib.contextmanager
def _restored(model: Any, device: torch.device) -> Iterator[None]:
    """Put back every module's attributes, its mode among them, and torch's random state."""
    saved = [(vars(module), vars(module).copy()) for module in model.modules()]
    on_cpu = device.type == "cpu"
    try:
        with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
            yield
    finally:
        for attributes, before in saved:
            attributes.clear()
            attributes.update(before)
