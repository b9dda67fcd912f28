"""`familywise_loss` against the faster of eager and compiled cross entropy."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from experiments.base.stopwatch import loss_and_backward
from pyfamilywise import familywise_loss

from . import inputs
from .measure import Result, median_ms

# Rows, classes, and the least ratio at std 0.1 to 100 and at std 0.001.
_TARGETS = [
    (128, 10, 0.7, 0.7),
    (128, 100, 0.7, 0.7),
    (256, 1000, 2, 1),
    (128, 10_000, 3, 2),
    (64, 100_000, 3, 2),
    (256, 50_257, 3, 2),
    (32, 1_000_000, 8, 4),
]
_OTHER_SHAPES = [
    (1, 2_000_003),
    (7, 300_007),
    (333, 4099),
    (2001, 777),
    (20_001, 61),
    (100_003, 17),
]
_ON_GPU: list[tuple[tuple[int, ...], float]] = [  # Shapes and standard deviations.
    ((128, 100), 1),
    ((256, 1000), 1),
    ((4096, 50_257), 1),  # An odd length, beside an even one.
    ((4096, 50_304), 1),
    ((1024, 256_000), 1),
    ((8, 16_000_000), 1),
    ((8, 16_000_000), 1e-6),  # Few long rows, so flat that every part of them is read again.
    ((16, 21, 512, 512), 1),  # Segmentation.
    ((8, 150, 256, 256), 1),
]
_NAME = "familywise_loss"


class Race:
    """The contenders on one input. Compiled cross entropy serves later races of the same shape."""

    def __init__(
        self, case: str, logits: Tensor, target: Tensor | None = None, **options: Any
    ) -> None:
        self.logits, self.case = logits, f"{' x '.join(map(str, logits.shape))}, {case}"
        target = inputs.labels_for(logits) if target is None else target
        losses: dict[str, Callable[..., Tensor]] = {
            "ours": familywise_loss,
            "eager cross entropy": cross_entropy,
            "compiled cross entropy": _compiled(logits.shape),
        }
        self.calls = {
            name: loss_and_backward(functools.partial(loss, **options), logits, target)
            for name, loss in losses.items()
        }

    def against_fastest(self, target: float, read_gradient: bool = False) -> Result:
        def then_read(call: Callable[[], Tensor]) -> Callable[[], Tensor]:
            return (lambda: call().sum()) if read_gradient else call

        ms = median_ms(
            {name: then_read(call) for name, call in self.calls.items()}, self._repeats()
        )
        ours, peer = ms.pop("ours"), min(ms, key=ms.__getitem__)
        case = f"{self.case}, gradient read" if read_gradient else self.case
        return Result(_NAME, case, peer, "ms", ours, ms[peer], target)

    def against(self, peer: str, call: Callable[[], object], target: float) -> Result:
        ms = median_ms({"ours": self.calls["ours"], peer: call}, self._repeats())
        return Result(_NAME, self.case, peer, "ms", ms["ours"], ms[peer], target)

    def against_floor(self, target: float) -> Result:
        buffer = torch.zeros_like(self.logits)
        return self.against(
            "one read and one zero-fill", lambda: (self.logits.sum(), buffer.zero_()), target
        )

    def _repeats(self) -> int:
        return 41 if self.logits.numel() < 2e6 else 11


@functools.lru_cache(1)
def _compiled(_shape: torch.Size) -> Callable[..., Tensor]:
    torch.compiler.reset()  # Or it would reach its limit of shapes, and silently run eagerly.
    return torch.compile(cross_entropy, dynamic=False)


def targets() -> Iterator[Result]:
    for rows, classes, peaked, flat in _TARGETS:
        normal = torch.randn(rows, classes)
        for std in (0.001, 0.01, 0.1, 1, 10, 100):
            race = Race(f"std {std}", normal * std)
            yield race.against_fastest({0.001: flat, 0.01: math.nan}.get(std, peaked))
            if std != 1:
                continue
            if rows * classes >= 1e6:
                yield race.against_fastest(2, read_gradient=True)
            if classes in (100_000, 50_257):
                yield race.against_floor(1 / 1.25)
            if classes == 1_000_000:
                yield race.against("eager cross entropy", race.calls["eager cross entropy"], 20)
                yield race.against("one read", race.logits.sum, math.nan)


def shapes() -> Iterator[Result]:
    """No row, however shaped, may make a large input slower than cross entropy."""
    for shape in _OTHER_SHAPES:
        normal = torch.randn(shape)
        for std in (0.001, 0.1, 1):
            yield Race(f"std {std}", normal * std).against_fastest(1)
        if shape[1] > 1000:
            for name, shaped in inputs.SHAPED.items():
                yield Race(name, shaped(normal)).against_fastest(1)
    logits = torch.randn(199, 32_003)
    for dtype in (torch.bfloat16, torch.float16, torch.float64):
        yield Race(str(dtype).removeprefix("torch."), logits.to(dtype)).against_fastest(1)
    yield Race(
        "smoothing and weights", logits, weight=torch.rand(32_003), label_smoothing=0.1
    ).against_fastest(1)
    yield Race("probabilities", logits, logits.flip(0).softmax(1)).against_fastest(1)
    yield Race("segmentation", torch.randn(4, 21, 128, 128)).against_fastest(1)
    yield Race("classes strided", torch.randn(4, 8191, 64)).against_fastest(1)
    yield Race("transposed sequence", torch.randn(4, 64, 8191).transpose(1, 2)).against_fastest(1)


def real_model() -> Iterator[Result]:
    features, weight, labels = inputs.real_layer()
    yield Race("distilgpt2", features[:256] @ weight.T, labels[:256]).against_fastest(3)


def on_gpu() -> Iterator[Result]:
    for shape, std in _ON_GPU:
        for dtype in (torch.float32, torch.bfloat16):
            logits = torch.randn(shape, dtype=dtype, device="cuda") * std
            race = Race(f"std {std}, {str(dtype).removeprefix('torch.')}", logits)
            yield race.against_fastest(1)
            if logits.numel() >= 1e8 and std == 1:
                yield race.against("eager cross entropy", race.calls["eager cross entropy"], 2)
                yield race.against_floor(0.8)
