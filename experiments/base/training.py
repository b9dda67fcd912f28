"""Small pieces of every training loop."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import Tensor
from tqdm import tqdm

from .errors import ExperimentError

Item = TypeVar("Item")


def progress(items: Iterable[Item], label: str) -> Iterable[Item]:
    """A progress bar, on terminals only."""
    return tqdm(items, label, leave=False, disable=None)


def generator(*keys: int) -> torch.Generator:
    """Random numbers that depend on `keys` alone: the same for every loss, and after a resume."""
    return torch.Generator().manual_seed(hash(keys) % 2**32)


@torch.no_grad()
def correct(model: Callable[[Tensor], Tensor], batches: Iterable[tuple[Tensor, Tensor]]) -> int:
    """The number of samples whose largest logit is their label's."""
    return int(sum((model(inputs).argmax(1) == labels).sum() for inputs, labels in batches))


def require_finite(loss: Tensor, when: str) -> None:
    if not loss.isfinite():
        raise ExperimentError(f"the run diverged in {when}: the loss is {loss.item()}")


def require_device(name: str, advice: str = "") -> torch.device:
    device = torch.device(name)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ExperimentError(
            f"device={name} needs a CUDA GPU, and torch finds none. {advice}".strip()
        )
    return device
