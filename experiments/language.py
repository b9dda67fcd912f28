"""Fine-tuning a language model, with the output layer fused where the loss allows it."""

import math
from pathlib import Path

import torch
from hydra.utils import get_method, instantiate
from omegaconf import DictConfig
from scipy import optimize
from torch import Tensor

import pyfamilywise
import trackexp

from .base import app, stopwatch, training
from .base.errors import ExperimentError
from .data import text
from .models import language
from .models.language import LanguageModel

_ROWS_AT_ONCE = 256  # Bounds the logits that evaluation holds.


def files(config: DictConfig) -> list[Path]:
    return [text.source(config.text)]


def _windows(tokens: list[int], length: int, least: int) -> Tensor:
    """Rows of `length` inputs and one token more, so that each token is a target once."""
    if len(tokens) <= least * length:
        raise ExperimentError(
            f"the text is too short: one of its parts has {len(tokens)} tokens, and needs {least * length + 1}"
        )
    return torch.tensor(tokens).unfold(0, length + 1, length)


@torch.no_grad()
def _features(model: LanguageModel, windows: Tensor) -> list[tuple[Tensor, Tensor]]:
    model.module.eval()
    features = torch.cat([model.features(part[:, :-1]) for part in windows.split(8)]).flatten(0, 1)
    return list(
        zip(
            features.split(_ROWS_AT_ONCE),
            windows[:, 1:].flatten().split(_ROWS_AT_ONCE),
            strict=True,
        )
    )


@torch.no_grad()
def _evaluate(model: LanguageModel, test: Tensor) -> dict[str, float]:
    correct = support = 0
    for features, targets in _features(model, test):
        logits = model.head(features)
        correct += int((logits.argmax(1) == targets).sum())
        support += int(pyfamilywise.support_size(logits).sum())
    return {
        "test_accuracy": correct / test[:, 1:].numel(),
        "support_size": support / test[:, 1:].numel(),
    }


@torch.no_grad()
def _calibrated(model: LanguageModel, calibration: Tensor, test: Tensor) -> dict[str, float]:
    """The temperature that is best on one held-out text, and the perplexity that it gives on another."""

    def logits_of(windows: Tensor) -> list[tuple[Tensor, Tensor]]:
        return [(model.head(features), targets) for features, targets in _features(model, windows)]

    def surprise(log_temperature: float, batches: list[tuple[Tensor, Tensor]]) -> float:
        scale = math.exp(-log_temperature)
        losses = [pyfamilywise.logistic_loss(z * scale, y, reduction="none") for z, y in batches]
        return float(torch.cat(losses).mean())

    best = optimize.minimize_scalar(
        surprise, bounds=(-7, 3), args=(logits_of(calibration),), options={"xatol": 0.005}
    ).x
    return {"temperature": math.exp(best), "perplexity": math.exp(surprise(best, logits_of(test)))}


def run(config: DictConfig, run: trackexp.Run) -> None:
    model = language.tiny() if config.stand_in else language.pretrained(config.model)
    parts = text.split(text.read(config.text), config.held_out_share)
    train = _windows(model.encode(parts[0]), config.context, config.batch_size)
    calibration, test = (
        _windows(model.encode(part), config.context, 1)[: config.held_out_windows]
        for part in parts[1:]
    )
    run.note(train_tokens=train[:, 1:].numel(), test_tokens=test[:, 1:].numel())
    criterion, head = instantiate(config.criterion), model.head
    fused = get_method(config.fused_criterion) if config.fused_criterion else None
    optimizer = instantiate(config.optimizer, list(model.module.parameters()))
    epochs = math.ceil(config.steps * config.batch_size / len(train))
    order = torch.cat(
        [
            torch.randperm(len(train), generator=training.generator(config.seed, e))
            for e in range(epochs)
        ]
    )

    run.log(_evaluate(model, test) | {"train_seconds": 0.0}, step=0)
    for step in training.progress(range(1, config.steps + 1), f"{config.loss}, seed {config.seed}"):
        model.module.train()
        stopwatch.reset_peak_memory()
        with run.timer("train"):
            batch = train[order[(step - 1) * config.batch_size : step * config.batch_size]]
            features, targets = model.features(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
            if fused:
                loss = fused(features, head.weight, targets, linear_bias=head.bias)
            else:
                loss = criterion(head(features), targets)
            loss.backward()
            with run.timer("optimizer"):
                optimizer.step()
                optimizer.zero_grad()
        training.require_finite(loss, f"step {step}")
        if step % config.test_every == 0 or step == config.steps:
            run.log(
                {"peak_bytes": stopwatch.resident_bytes(peak=True), **_evaluate(model, test)}, step
            )
    run.log(_calibrated(model, calibration, test), config.steps)


if __name__ == "__main__":
    app.main("language")
