"""Linear classifiers on the UCI collection with Prodigy: the paper's section 5.1."""

from pathlib import Path
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

import trackexp

from .base import app, criterion, progress, schema, training
from .base.optimizer import Optimizer
from .data import own_table, uci


class Config(schema.Trained):
    dataset: schema.Name
    label: schema.Name | None
    validation_share: schema.Share
    iterations: Annotated[list[PositiveInt], Field(min_length=1)]

    def unread(self) -> dict[str, str]:
        reason = {"label": "it names a column of your own table, as in dataset=my.csv"}
        return super().unread() | ({} if own_table.is_named(self.dataset) else reason)


def files(config: Config) -> list[Path]:
    if own_table.is_named(config.dataset):
        return own_table.files(config.dataset, config.label)
    return [] if config.stand_in else uci.files(config.dataset, config)


def _table(config: Config) -> uci.Table:
    if own_table.is_named(config.dataset):
        return own_table.read(config.dataset, config.label)
    return uci.stand_in(config.dataset) if config.stand_in else uci.read(*files(config))


class _Linear(nn.Module):
    """The bias is the weight of a feature of ones, since Prodigy's cost is per tensor."""

    bias = None

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()
        layer = nn.Linear(features, classes)
        self.matrix = nn.Parameter(torch.cat([layer.weight.T, layer.bias[None]]).detach())

    @property
    def weight(self) -> Tensor:
        return self.matrix.T

    def forward(self, inputs: Tensor) -> Tensor:
        return inputs @ self.matrix


def _with_ones(samples: uci.Samples, device: str) -> tuple[Tensor, Tensor]:
    features = nn.functional.pad(torch.from_numpy(samples.features).float(), (0, 1), value=1)
    return features.to(device), torch.from_numpy(samples.labels).to(device)


def run(config: Config, run: trackexp.Run) -> None:
    table = _table(config)
    (features, labels), test = (_with_ones(x, config.device) for x in (table.train, table.test))
    order = torch.randperm(len(labels), generator=training.generator(config.seed))
    held = min(max(1, round(config.validation_share * len(order))), len(order) - 1)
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

    model, lengths = _Linear(features.shape[1] - 1, table.classes), set(config.iterations)
    model.to(config.device)
    loss_of, optimizer = criterion.on_features(config), Optimizer(config, model, max(lengths))

    def correct(matrix: Tensor, samples: tuple[Tensor, Tensor]) -> int:
        return training.correct(lambda inputs: inputs @ matrix, [samples])

    best: tuple[int, int, Tensor] = (-1, 0, model.matrix)
    bar = progress.bar(range(1, max(lengths) + 1), f"{config.loss}, seed {config.seed}")
    for iteration in bar:
        loss = loss_of(train[0], model, train[1])
        loss.backward()
        optimizer.step()
        if (score := correct(model.matrix, validation)) >= best[0]:
            best = score, iteration, model.matrix.detach().clone()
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
            bar.set_postfix(loss=loss.item(), accuracy=metrics["test_accuracy"])


if __name__ == "__main__":
    app.main("uci")
