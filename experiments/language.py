"""Our race on text: fine-tuning distilgpt2."""

import math
from pathlib import Path

import torch
from hydra.utils import to_absolute_path
from pydantic import PositiveInt
from scipy import optimize
from torch import Tensor

import pyfamilywise
import trackexp

from .base import app, criterion, race, schema
from .base.errors import ExperimentError
from .data import text
from .models import language
from .models.language import LanguageModel

OWN_PROCESS = True
_WINDOWS_AT_ONCE = 4  # Bounds the logits that evaluation holds.
_CALIBRATION_WINDOWS = 8  # Enough to fit one number.


class Config(race.Config):
    model: str
    text: schema.Name | None
    context: PositiveInt
    batch_size: PositiveInt
    steps: PositiveInt
    test_every: PositiveInt
    held_out_share: schema.Share
    held_out_windows: PositiveInt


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


def _temperature(logits: Tensor, targets: Tensor) -> float:
    """The one under which the softmax fits the targets best."""

    def surprise(log_temperature: float) -> float:
        return float(pyfamilywise.logistic_loss(logits * math.exp(-log_temperature), targets))

    return math.exp(optimize.minimize_scalar(surprise, bounds=(-7, 3), options={"xatol": 0.005}).x)


def run(config: Config, run: trackexp.Run) -> None:
    model = _model(config.model)
    model.module.to(config.device)
    language.embed_sparsely(model)
    parts = text.split(
        text.read(config.text and to_absolute_path(config.text)), config.held_out_share
    )
    train = _windows(model.encode(parts[0]), config.context, config.batch_size).to(config.device)
    validation, test = (
        _windows(model.encode(part), config.context, 1)[: config.held_out_windows].to(config.device)
        for part in parts[1:]
    )
    run.note(train_tokens=train[:, 1:].numel(), test_tokens=test[:, 1:].numel())
    # One more of each token, or those that the text lacks could never be drawn.
    counts = train[:, 1:].flatten().bincount(minlength=len(model.head.weight)) + 1.0
    layer_loss = race.autocast(config)(criterion.on_features(config, class_counts=counts))

    def examples(windows: Tensor) -> tuple[Tensor, Tensor]:
        """The features at each token, and the token that follows it."""
        with race.autocast(config):
            features = model.features(windows[:, :-1])
        return features.flatten(0, 1).float(), windows[:, 1:].flatten()

    def loss_of(rows: Tensor) -> Tensor:
        features, targets = examples(train[rows])
        return layer_loss(features, model.head, targets)

    def validate() -> float:
        parts = zip(*map(examples, validation.split(_WINDOWS_AT_ONCE)), strict=True)
        features, targets = map(torch.cat, parts)
        return race.share(race.ranks(features, model.head, targets, 1), 1)

    batches = race.batches(len(train), config.batch_size, config.steps, config.seed)
    checks = range(0, config.steps, config.test_every)
    race.train(config, run, model.module, batches, loss_of, validate, checks)

    with torch.no_grad():
        features, targets = examples(validation[:_CALIBRATION_WINDOWS])
        temperature, surprises, hits = _temperature(model.head(features), targets), [], []
        for features, targets in map(examples, test.split(_WINDOWS_AT_ONCE)):
            logits = model.head(features).div_(temperature)
            surprises.append(pyfamilywise.logistic_loss(logits, targets, reduction="none"))
            hits.append(logits.topk(10).indices == targets[:, None])
    top1, top10 = torch.cat(hits).cumsum(1).float().mean(0)[[0, 9]].tolist()
    perplexity = math.exp(torch.cat(surprises).mean())
    scores = {"test_accuracy": top1, "test_top10": top10, "perplexity": perplexity}
    run.log(scores | {"temperature": temperature}, config.steps)


if __name__ == "__main__":
    app.main("language")
