"""Logits of many shapes."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from experiments.data import text
from experiments.models import language

SHAPED: dict[str, Callable[[Tensor], Tensor]] = {
    "Laplace": lambda z: torch.empty_like(z).exponential_() * z.sign(),
    "sorted up": lambda z: z.sort().values,
    "sorted up, std 0.001": lambda z: z.sort().values * 1e-3,
    "sorted down": lambda z: z.sort(descending=True).values,
    "constant": torch.zeros_like,
    "std 1e-6": lambda z: z * 1e-6,
    "first half -inf": lambda z: z.masked_fill(_first_half(z), -torch.inf),
    "first half -1e9": lambda z: z.masked_fill(_first_half(z), -1e9),
}


def _first_half(z: Tensor) -> Tensor:
    return torch.arange(z.shape[1]) < z.shape[1] // 2


def labels_for(logits: Tensor) -> Tensor:
    """From the second half of the classes, which no case masks."""
    classes = logits.shape[1]
    return torch.randint(classes // 2, classes, logits[:, 0].shape, device=logits.device)


def proportions_for(logits: Tensor, labels: int) -> Tensor:
    chosen = torch.rand_like(logits).topk(labels).indices
    return torch.zeros_like(logits).scatter_(1, chosen, torch.rand(chosen.shape).softmax(1))


@functools.cache
@torch.no_grad()
def real_layer() -> tuple[Tensor, Tensor, Tensor]:
    """distilgpt2's last activations on 1,024 tokens, its output weight, and the next tokens."""
    model = language.pretrained("distilbert/distilgpt2")
    model.module.eval()
    tokens = torch.tensor(model.encode("\n\n".join(text.read(None)[:200]))[:1025]).unfold(
        0, 129, 128
    )
    return (
        model.features(tokens[:, :-1]).flatten(0, 1),
        model.head.weight.detach(),
        tokens[:, 1:].flatten(),
    )
