"""`linear_familywise_loss` against a linear layer with cross entropy: time, and working memory."""

import ctypes
import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from experiments.base import stopwatch
from pyfamilywise import linear_familywise_loss

from . import inputs
from .measure import Result, median_ms

Loss = Callable[[Tensor, Tensor, Tensor], Tensor]
_NAME = "linear_familywise_loss"


def _unfused(features: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(features, weight), labels)


@functools.lru_cache(1)
def _compiled(_shape: tuple[int, ...]) -> Loss:
    torch.compiler.reset()
    return torch.compile(_unfused, dynamic=False)


def _memory(device: torch.device) -> tuple[float, float]:
    """The bytes in use, and their peak since the last call."""
    if device.type == "cuda":
        used = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        return used
    peak = stopwatch.resident_bytes(peak=True)
    getattr(ctypes.CDLL(None), "malloc_trim", bool)(0)  # Or freed blocks would hide new ones.
    stopwatch.reset_peak_memory()
    return stopwatch.resident_bytes(), peak


def _working_megabytes(loss: Loss, leaves: list[Tensor], labels: Tensor) -> float:
    """The peak, less the inputs and the returned gradients."""
    before, _ = _memory(labels.device)
    value = loss(leaves[0], leaves[1], labels)
    _, forward_peak = _memory(labels.device)
    gradients = torch.autograd.grad(value, leaves)
    after, backward_peak = _memory(gradients[0].device)
    return max(forward_peak - before, backward_peak - after, 1e5) / 1e6


def _race(
    case: str,
    features: Tensor,
    weight: Tensor,
    labels: Tensor,
    speed: float,
    megabytes: float,
    every_peer: bool = False,
) -> Iterator[Result]:
    leaves = [features.detach().requires_grad_(), weight.detach().requires_grad_()]
    shape = (len(features), *weight.shape[::-1])
    case = f"{' x '.join(map(str, shape))}, {case}"
    losses: dict[str, Loss] = {"ours": linear_familywise_loss, "linear, cross entropy": _unfused}
    if every_peer:
        losses["compiled linear, cross entropy"] = _compiled(shape)
    if hasattr(functional, "linear_cross_entropy"):  # Without options, it is the unfused pair.
        options = torch.nn.LinearCrossEntropyOptions()
        losses["F.linear_cross_entropy"] = functools.partial(
            functional.linear_cross_entropy, options=options
        )

    def step(loss: Loss) -> Callable[[], object]:
        return lambda: torch.autograd.grad(loss(leaves[0], leaves[1], labels), leaves)

    ms = median_ms({name: step(loss) for name, loss in losses.items()}, 3)
    used = {name: _working_megabytes(loss, leaves, labels) for name, loss in losses.items()}
    for peer in list(losses)[1:]:
        yield Result(_NAME, case, peer, "ms", ms["ours"], ms[peer], speed)
        yield Result(_NAME, case, peer, "MB", used["ours"], used[peer])
    if not math.isnan(megabytes):
        yield Result(_NAME, case, "the limit", "MB", used["ours"], megabytes, 1)


def _gaussian(
    rows: int, features: int, classes: int, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, Tensor]:
    weight = torch.randn(classes, features, dtype=dtype).div_(features**0.5)
    return torch.randn(rows, features, dtype=dtype), weight, torch.randint(classes, (rows,))


_TENTH_OF_LOGITS = 1024 * 50_257 * 4 / 10 / 1e6


def targets() -> Iterator[Result]:
    features, weight, labels = _gaussian(1024, 768, 50_257)
    yield from _race("std 1", features, weight, labels, 4, _TENTH_OF_LOGITS, every_peer=True)
    # At std 0.02 supports are about as long as a list can be. From 0.001 down, every row is dense.
    for case, std in {"std 0.02": 0.02, "std 0.001": 0.001, "zero weight": 0}.items():
        flatter = features, weight * std, labels
        yield from _race(case, *flatter, 1 / 1.4, _TENTH_OF_LOGITS, every_peer=True)
    for case, std in {"std 1": 1, "zero weight": 0}.items():
        halved = features.bfloat16(), (weight * std).bfloat16(), labels
        yield from _race(f"{case}, bfloat16", *halved, math.nan, math.nan)
    for classes in (1000, 10_000, 100_000, 1_000_000):
        yield from _race("std 1", *_gaussian(256, 256, classes), math.nan, math.nan)


def real_model() -> Iterator[Result]:
    yield from _race("distilgpt2", *inputs.real_layer(), 4, _TENTH_OF_LOGITS, every_peer=True)


def on_gpu() -> Iterator[Result]:
    layer = _gaussian(8192, 2304, 256_000, torch.bfloat16)
    yield from _race("std 1, bfloat16", *layer, 2.5, 1000, every_peer=True)
