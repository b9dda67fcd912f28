"""Label proportion estimation with L-BFGS: the table in "Learning with Fitzpatrick Losses"."""

from pathlib import Path

import numpy as np
import torch
from hydra.utils import get_method, instantiate
from omegaconf import DictConfig
from torch import Tensor

import trackexp

from .base import app, training
from .base.errors import ExperimentError
from .data import multilabel
from .data.multilabel import Samples
from .data.scaling import standardised
from .models.ridge import Ridge, as_tensor


def files(config: DictConfig) -> list[Path]:
    return [] if config.stand_in else multilabel.files(config)


def _split(samples: Samples, share: float, seed: int) -> list[Samples]:
    order = torch.randperm(len(samples.labels), generator=training.generator(seed)).numpy()
    held = round(share * len(order))
    return [samples.subset(order[held:]), samples.subset(order[:held])]


def _proportions(samples: Samples) -> Tensor:
    shares = torch.from_numpy(samples.labels / samples.labels.sum(1, keepdims=True))
    return shares if isinstance(samples.features, np.ndarray) else shares.float()  # The large sets.


def run(config: DictConfig, run: trackexp.Run) -> None:
    if config.link is None:
        raise ExperimentError(f"loss={config.loss} has no link, so it cannot predict proportions")
    criterion, link = instantiate(config.criterion), get_method(config.link)
    parts = [part.subset(np.flatnonzero(part.labels.any(1))) for part in multilabel.read(config)]
    train, test = parts if len(parts) == 2 else _split(parts[0], config.test_share, config.seed)
    if isinstance(train.features, np.ndarray):
        train, test = [Samples(standardised(x, train.features), y) for x, y in (train, test)]
    fitting, validation = _split(train, config.validation_share, config.seed)

    def squared_error(weight: Tensor, samples: Samples) -> float:
        prediction = link(as_tensor(samples.features, weight.dtype) @ weight, 1)
        return float((prediction - _proportions(samples)).square().sum(1).mean())

    # From the strongest penalty down, each fit starting from the one before.
    model = Ridge(fitting.features, targets := _proportions(fitting), criterion)
    weight = targets.new_zeros(train.features.shape[1], targets.shape[1])
    best = (np.inf, 0.0, weight)
    for strength in training.progress(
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
        model = Ridge(train.features, _proportions(train), criterion)
        weight, iterations = model.fit(best[1], best[2], config.final_iterations, config.tolerance)
    run.log(
        {"strength": best[1], "iterations": iterations, "test_error": squared_error(weight, test)}
    )


if __name__ == "__main__":
    app.main("proportions")
