"""Label proportion estimation with L-BFGS: the table in "Learning with Fitzpatrick Losses"."""

from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt, model_validator
from torch import Tensor

import trackexp

from .base import app, criterion, progress, schema, targets, training
from .base.errors import ExperimentError
from .data import multilabel
from .data.multilabel import Samples
from .data.scaling import standardised
from .models.ridge import Ridge, as_tensor


class Config(schema.WithLoss):
    """It is fitted on the CPU by L-BFGS, and takes no gradient steps."""

    dataset: schema.Name
    encoding: Literal["one_hot", "codes"]
    strengths: Annotated[list[PositiveFloat], Field(min_length=1)]
    validation_share: schema.Share
    test_share: schema.Share
    search_iterations: PositiveInt
    final_iterations: PositiveInt
    tolerance: PositiveFloat

    def unread(self) -> dict[str, str]:
        unread = {key: reason for key, reason in super().unread().items() if key != "link"}
        entry = self.sources.datasets.get(self.dataset)
        if entry and len(entry.files) == 2:
            unread["test_share"] = f"{self.dataset} has a test file"
        return unread

    @model_validator(mode="after")
    def _predicts_proportions(self) -> Self:
        if self.link is None:
            raise ExperimentError(f"loss={self.loss} has no link, so it cannot predict proportions")
        if self.fuses:
            raise ExperimentError(
                f"loss={self.loss} has only a fused form, which takes classes. Here the targets are"
                " proportions, and the line search of L-BFGS needs a gradient that is not sampled"
            )
        if self.criterion.get("reduction", "mean") != "mean":
            raise ExperimentError(
                "criterion.reduction must be mean, to which the penalty is scaled"
            )
        return self


def files(config: Config) -> list[Path]:
    return multilabel.files(config.dataset, config)


def _split(samples: Samples, share: float, seed: int) -> list[Samples]:
    order = torch.randperm(len(samples.labels), generator=training.generator(seed)).numpy()
    held = round(share * len(order))
    return [samples.subset(order[held:]), samples.subset(order[:held])]


def _proportions(samples: Samples) -> Tensor:
    shares = torch.from_numpy(samples.labels / samples.labels.sum(1, keepdims=True))
    return shares if isinstance(samples.features, np.ndarray) else shares.float()  # The large sets.


def run(config: Config, run: trackexp.Run) -> None:
    loss_of, link = criterion.on_logits(config), targets.locate(str(config.link))
    parts = [
        part.subset(np.flatnonzero(part.labels.any(1)))
        for part in multilabel.read(config.dataset, config, config.encoding == "one_hot")
    ]
    train, test = parts if len(parts) == 2 else _split(parts[0], config.test_share, config.seed)
    if isinstance(train.features, np.ndarray):
        train, test = [Samples(standardised(x, train.features), y) for x, y in (train, test)]
    fitting, validation = _split(train, config.validation_share, config.seed)

    def squared_error(weight: Tensor, samples: Samples) -> float:
        prediction = link(as_tensor(samples.features, weight.dtype) @ weight, 1)
        return float((prediction - _proportions(samples)).square().sum(1).mean())

    # From the strongest penalty down, each fit starting from the one before.
    model = Ridge(fitting.features, shares := _proportions(fitting), loss_of)
    weight = shares.new_zeros(train.features.shape[1], shares.shape[1])
    best = (np.inf, 0.0, weight)
    for strength in progress.bar(
        sorted(config.strengths, reverse=True), f"{config.dataset}, {config.loss}"
    ):
        with run.timer("train"):
            weight, iterations = model.fit(
                strength, weight, config.search_iterations, config.tolerance
            )
        error = squared_error(weight, validation)
        training.require_finite(torch.tensor(error), f"the fit with lambda {strength}")
        run.log({"strength": strength, "iterations": iterations, "validation_error": error})
        if error < best[0]:
            best = error, strength, weight

    with run.timer("train"):
        model = Ridge(train.features, _proportions(train), loss_of)
        weight, iterations = model.fit(best[1], best[2], config.final_iterations, config.tolerance)
    run.log(
        {"strength": best[1], "iterations": iterations, "test_error": squared_error(weight, test)}
    )


if __name__ == "__main__":
    app.main("proportions")
