"""Linear classifiers on the UCI collection with Prodigy: the paper's section 5.1."""

from pathlib import Path

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from prodigyopt import Prodigy
from torch import Tensor

import trackexp

from .base import app, training
from .data import uci


def files(config: DictConfig) -> list[Path]:
    return [] if config.stand_in else uci.files(config)


def _with_ones(samples: uci.Samples) -> tuple[Tensor, Tensor]:
    features = torch.from_numpy(samples.features).float()
    return torch.nn.functional.pad(features, (0, 1), value=1), torch.from_numpy(samples.labels)


def run(config: DictConfig, run: trackexp.Run) -> None:
    table = uci.stand_in(config.dataset) if config.stand_in else uci.read(*files(config))
    (features, labels), test = _with_ones(table.train), _with_ones(table.test)
    order = torch.randperm(len(labels), generator=training.generator(config.seed))
    held = max(1, round(config.validation_share * len(order)))
    validation, train = ((features[part], labels[part]) for part in (order[:held], order[held:]))
    run.note(
        rows=table.rows,
        features=features.shape[1] - 1,
        classes=table.classes,
        has_test_file=table.has_test_file,
        train_rows=len(train[1]),
        validation_rows=held,
        test_rows=len(test[1]),
    )

    # The bias is the weight of a feature of ones, since Prodigy's cost is per tensor.
    layer = torch.nn.Linear(features.shape[1] - 1, table.classes)
    weight = torch.cat([layer.weight.T, layer.bias[None]]).detach().requires_grad_()
    criterion, optimizer = instantiate(config.criterion), Prodigy([weight])

    def correct(weight: Tensor, samples: tuple[Tensor, Tensor]) -> int:
        return training.correct(lambda inputs: inputs @ weight, [samples])

    best, lengths = (-1, 0, weight), set(config.iterations)
    for iteration in range(1, max(lengths) + 1):
        weight.grad = None
        loss = criterion(train[0] @ weight, train[1])
        loss.backward()
        optimizer.step()
        if (score := correct(weight, validation)) >= best[0]:
            best = score, iteration, weight.detach().clone()
        if iteration in lengths:
            training.require_finite(loss, f"iteration {iteration}")
            test_correct = correct(best[2], test)
            metrics = {
                "test_accuracy": test_correct / len(test[1]),
                "test_correct": test_correct,
                "validation_accuracy": best[0] / held,
                "best_iteration": best[1],
            }
            run.log(metrics, iteration)


if __name__ == "__main__":
    app.main("uci")
