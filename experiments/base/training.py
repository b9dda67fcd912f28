"""Small pieces of every training loop."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from .errors import DivergedError


def begin(seed: int, device: str) -> None:
    """What comes before every run."""
    torch.manual_seed(seed)
    if (own := torch.device(device)).type == "cuda":
        torch.cuda.set_device(own.index or 0)  # The clocks wait for the current device.


def precision(asked: str, device: torch.device) -> str:
    """`auto` is bfloat16 where the hardware has it."""
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return (
        "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"
    )


def generator(*keys: int) -> torch.Generator:
    """Random numbers that depend on `keys` alone: the same for every loss, and after a resume."""
    return torch.Generator().manual_seed(hash(keys) % 2**32)


@torch.no_grad()
def correct(model: Callable[[Tensor], Tensor], batches: Iterable[tuple[Tensor, Tensor]]) -> int:
    """The number of samples whose largest logit is their label's."""
    return int(sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in batches))


def require_finite(loss: Tensor, when: str) -> None:
    if not loss.isfinite():
        raise DivergedError(f"the run diverged in {when}: the loss is {loss.item()}")
