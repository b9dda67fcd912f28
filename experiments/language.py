"""Fine-tuning a language model, with the output layer fused where the loss allows it."""

import math
from pathlib import Path

import torch
from hydra.utils import to_absolute_path
from pydantic import PositiveInt
from scipy import optimize
from torch import Tensor

import pyfamilywise
import trackexp

from .base import app, criterion, progress, schema, stopwatch, training
from .base.errors import ExperimentError
from .base.optimizer import Optimizer
from .data import text
from .models import language
from .models.language import LanguageModel

_ROWS_AT_ONCE = 256  # Bounds the logits that evaluation holds.


class Config(schema.Trained):
    model: str
    text: schema.Name | None
    context: PositiveInt
    batch_size: PositiveInt
    steps: PositiveInt
    test_every: PositiveInt
    held_out_share: schema.Share
    held_out_windows: PositiveInt

    @property
    def fuses(self) -> bool:
        return self.fused_criterion is not None or super().fuses


def files(config: Config) -> list[Path]:
    return [text.source(config.text and to_absolute_path(config.text))]


def _model(name: str) -> LanguageModel:
    if name == "tiny":
        return language.tiny()
    folder = to_absolute_path(name)
    return language.pretrained(folder if Path(folder).is_dir() else name)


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


def run(config: Config, run: trackexp.Run) -> None:
    model = _model(config.model)
    model.module.to(config.device)
    parts = text.split(
        text.read(config.text and to_absolute_path(config.text)), config.held_out_share
    )
    train = _windows(model.encode(parts[0]), config.context, config.batch_size).to(config.device)
    calibration, test = (
        _windows(model.encode(part), config.context, 1)[: config.held_out_windows].to(config.device)
        for part in parts[1:]
    )
    run.note(train_tokens=train[:, 1:].numel(), test_tokens=test[:, 1:].numel())
    loss_of, optimizer = (
        criterion.on_features(config),
        Optimizer(config, model.module, config.steps),
    )
    epochs = math.ceil(config.steps * config.batch_size / len(train))
    order = torch.cat(
        [
            torch.randperm(len(train), generator=training.generator(config.seed, e))
            for e in range(epochs)
        ]
    )

    run.log(_evaluate(model, test) | {"train_seconds": 0.0}, step=0)
    bar = progress.bar(range(1, config.steps + 1), f"{config.loss}, seed {config.seed}")
    for step in bar:
        model.module.train()
        stopwatch.reset_peak_memory()
        with run.timer("train"):
            batch = train[order[(step - 1) * config.batch_size : step * config.batch_size]]
            features, targets = model.features(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
            loss = loss_of(features, model.head, targets)
            loss.backward()
            with run.timer("optimizer"):
                optimizer.step()
        training.require_finite(loss, f"step {step}")
        if step % config.test_every == 0 or step == config.steps:
            metrics = {"peak_bytes": stopwatch.resident_bytes(peak=True), **_evaluate(model, test)}
            run.log(metrics, step)
            bar.set_postfix(loss=loss.item(), accuracy=metrics["test_accuracy"])
    run.log(_calibrated(model, calibration, test), config.steps)


if __name__ == "__main__":
    app.main("language")
