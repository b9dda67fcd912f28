"""The sparsemax family against entmax, the Fitzpatrick losses, and the pure-PyTorch path."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import pyfamilywise as fw
from experiments.base.stopwatch import loss_and_backward
from pyfamilywise._backends import portable
from pyfamilywise._losses.compute import compute

from . import inputs
from .measure import Result, median_ms

Loss = Callable[..., Tensor]


def _race(
    name: str, ours: Loss, peer: str, theirs: Loss, case: str, target: float, *arguments: Any
) -> Result:
    calls = {
        "ours": loss_and_backward(ours, *arguments),
        peer: loss_and_backward(theirs, *arguments),
    }
    ms, (rows, classes) = median_ms(calls, 9), arguments[0].shape
    return Result(name, f"{rows} x {classes}, {case}", peer, "ms", ms["ours"], ms[peer], target)


class _PullBack(torch.autograd.Function):
    """Hands `upstream` to a function's backward pass, at no cost of its own."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, upstream: Tensor) -> Tensor:
        ctx.upstream = upstream
        return output.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.upstream, None


def _pulled_back(function: Loss) -> Loss:
    return lambda logits, upstream: _PullBack.apply(function(logits), upstream)


def sparsemax_and_fitzpatrick() -> Iterator[Result]:
    import entmax

    def entmax_loss(logits: Tensor, labels: Tensor) -> Tensor:
        return entmax.sparsemax_loss(logits, labels).mean()

    for shape in ((256, 1000), (77, 12_345), (16, 200_003)):
        for std in (0.01, 1):
            z, case = torch.randn(shape) * std, f"std {std}"
            labels, shares = inputs.labels_for(z), inputs.proportions_for(z, 20)
            ours, theirs = _pulled_back(fw.sparsemax), _pulled_back(entmax.sparsemax)
            yield _race("sparsemax", ours, "entmax", theirs, case, 20, z, torch.randn_like(z))
            yield _race(
                "sparsemax_loss", fw.sparsemax_loss, "entmax", entmax_loss, case, 20, z, labels
            )
            for kind, target, slowdown in (
                ("labels", labels, 1.5),
                ("20 shares", shares, 3),
                ("a share on every class", torch.randn(shape).softmax(1), math.nan),
            ):
                for loss, peer, theirs, least in (
                    (fw.fitzpatrick_sparsemax_loss, "sparsemax_loss", fw.sparsemax_loss, 1 / 1.5),
                    (
                        fw.fitzpatrick_logistic_loss,
                        "eager cross entropy",
                        cross_entropy,
                        1 / slowdown,
                    ),
                    (fw.logistic_loss, "eager cross entropy", cross_entropy, math.nan),
                ):
                    yield _race(
                        loss.__name__, loss, peer, theirs, f"{case}, {kind}", least, z, target
                    )


def pure_pytorch(device: str = "cpu") -> Iterator[Result]:
    def ours(logits: Tensor, labels: Tensor) -> Tensor:
        return compute("familywise", logits, labels, method=portable, reduction="mean")

    for shape in ((256, 1000), (128, 10_000), (256, 50_257), (32, 1_000_000)):
        for std in (0.001, 1):
            z = torch.randn(shape, device=device) * std
            peer = "baselines.topk", fw.baselines.topk
            yield _race("pure-PyTorch path", ours, *peer, f"std {std}", 1, z, inputs.labels_for(z))
