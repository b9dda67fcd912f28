"""The fused layer's working memory: the peak, less the inputs and the returned gradients."""

import ctypes
from collections.abc import Iterator

import torch

import pyfamilywise as fw
from experiments.base import stopwatch

from .layers import LANGUAGE, Case, Loss, gaussian, unfused
from .measure import Result

_LOSSES: list[Loss] = [fw.linear_familywise_loss, fw.linear_retrieval_cross_entropy]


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


def _megabytes(loss: Loss, case: Case) -> float:
    case.step(loss)()
    leaves, device = case.leaves(), case.weight.device
    before, _ = _memory(device)
    value = loss(leaves[0], leaves[1], case.labels)
    _, forward_peak = _memory(device)
    gradients = torch.autograd.grad(value, leaves) if value.requires_grad else None
    after, backward_peak = _memory(device)
    del gradients
    return max(forward_peak - before, backward_peak - after, 1e5) / 1e6


def _top(features: torch.Tensor, weight: torch.Tensor, _labels: torch.Tensor) -> torch.Tensor:
    return fw.linear_topk(features, weight, 10).values.sum()


def targets() -> Iterator[Result]:
    case, (rows, _, classes) = gaussian(*LANGUAGE), LANGUAGE
    tenth = rows * classes * 4 / 10 / 1e6

    def within(name: str, label: str, used: float, limit: float) -> Result:
        return Result(name, f"{case.name}, {label}", "the limit", "MB", used, limit, 1)

    for size in (20, classes // 100, classes // 40, classes // 10, classes):
        used = _megabytes(fw.linear_familywise_loss, case.with_support(size))
        limit = max(tenth, 16 * rows * size / 1e6)
        yield within("linear_familywise_loss", f"support {size}", used, limit)
    used = _megabytes(fw.linear_retrieval_cross_entropy, case)
    yield within("linear_retrieval_cross_entropy", "std 1", used, tenth)
    peer = _megabytes(unfused, case)
    yield Result("linear_retrieval_cross_entropy", case.name, "float32: eager", "MB", used, peer)
    yield within("linear_topk", "std 1", _megabytes(_top, case), tenth)
    for loss in _LOSSES:
        yield _growth(loss)


def _growth(loss: Loss, steps: int = 2000) -> Result:
    """The resident size after many steps, each with other padding, against that after a few."""
    case, sizes = gaussian(512, 64, 10_000), []
    for step in range(steps + 1):
        padded = case.labels.masked_fill(torch.rand(512) < torch.rand(()), -100)
        case._replace(labels=padded).step(loss)()
        if step in (50, steps):
            sizes.append(stopwatch.resident_bytes() / 1e6)
    name = f"{case.name}, growth over {steps} padded steps"
    return Result(loss.__name__, name, "the limit", "MB", max(sizes[1] - sizes[0], 0.1), 10, 1)


def on_gpu() -> Iterator[Result]:
    case = gaussian(8192, 2304, 256_000, dtype=torch.bfloat16, device="cuda")
    for loss in _LOSSES:
        yield Result(loss.__name__, case.name, "the limit", "MB", _megabytes(loss, case), 1000, 1)
