"""The time of loss and gradient: the paper's Figures 2 and 4, and the slides' claims about cost."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

import trackexp

from .base import app, progress, schema, stopwatch, targets

# What a row's `panel` says is being varied.
CLASSES, SIGMA, LOSSES = range(3)


class Costs(schema.Strict):
    rows: PositiveInt
    classes: PositiveInt
    labels: PositiveInt
    losses: list[str]


class Config(schema.Config):
    """It trains nothing, and times the functions under `methods`."""

    device: schema.Device
    rows: PositiveInt
    repeats: PositiveInt
    decades: PositiveInt
    sigma_classes: PositiveInt
    compile: bool
    methods: dict[str, str]
    costs: Costs


def files(config: Config) -> list[Path]:
    return []


def run(config: Config, run: trackexp.Run) -> None:
    device = torch.device(config.device)
    methods = {name: targets.locate(path) for name, path in config.methods.items()}

    def measure(
        panel: int,
        losses: dict[str, Callable[..., Any]],
        logits: torch.Tensor,
        target: torch.Tensor,
        sigma: float,
    ) -> None:
        calls = {
            name: stopwatch.loss_and_backward(loss, logits, target) for name, loss in losses.items()
        }
        seconds = stopwatch.interleaved(calls, config.repeats)
        for repeat in range(config.repeats):
            point = {"panel": panel, "classes": logits.shape[1], "sigma": sigma, "repeat": repeat}
            run.log(point | {name: own[repeat] for name, own in seconds.items()})

    sizes = [round(10 ** (half / 2)) for half in range(2, 2 * config.decades + 1)]
    sigmas = [10 ** (half / 2) for half in range(2 * config.decades + 1)]
    points = [(CLASSES, k, k) for k in sizes] + [(SIGMA, config.sigma_classes, s) for s in sigmas]
    for panel, classes, sigma in progress.bar(points, "timing"):
        if config.compile and (panel == CLASSES or sigma == sigmas[0]):
            torch.compiler.reset()
            methods["compiled_cross_entropy"] = torch.compile(
                methods["cross_entropy"], dynamic=False
            )
        logits = torch.randn(config.rows, classes, device=device) * (sigma / classes)
        measure(
            panel, methods, logits, torch.randint(classes, (config.rows,), device=device), sigma
        )

    costs = config.costs
    logits = torch.randn(costs.rows, costs.classes, device=device)
    labels = torch.rand_like(logits).topk(costs.labels).indices
    proportions = torch.zeros_like(logits).scatter_(1, labels, 1 / costs.labels)
    losses = {name: targets.locate(f"pyfamilywise.{name}_loss") for name in costs.losses}
    measure(LOSSES, losses, logits, proportions, costs.classes)


if __name__ == "__main__":
    app.main("timing")
