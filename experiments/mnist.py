"""MNIST with GDTUO: the paper's section 5.2."""

import math
from pathlib import Path
from typing import Self

import torch
from pydantic import PositiveInt, model_validator
from torch import nn

import trackexp

from .base import app, criterion, progress, schema, training
from .base.errors import ExperimentError
from .base.optimizer import Optimizer
from .data import images


class Config(schema.Trained):
    hidden: PositiveInt
    last_tanh: bool
    batch_size: PositiveInt
    epochs: PositiveInt
    tests_per_epoch: PositiveInt

    @model_validator(mode="after")
    def _can_fuse(self) -> Self:
        if self.fuses and self.last_tanh:
            raise ExperimentError(
                f"loss={self.loss} needs a model that ends in a linear layer: add last_tanh=false"
            )
        return self


def files(config: Config) -> list[Path]:
    return [] if config.stand_in else images.mnist_files(config)


def run(config: Config, run: trackexp.Run) -> None:
    device = torch.device(config.device)
    parts = images.digits(enlarged=False) if config.stand_in else images.read_mnist(*files(config))
    (pixels, labels), test = ((x.flatten(1).to(device), y.to(device)) for x, y in parts)
    test_batches = [(test[0] / 255, test[1])]
    body = nn.Sequential(nn.Linear(pixels.shape[1], config.hidden), nn.Tanh())
    last = nn.Linear(config.hidden, 10)
    head = nn.Sequential(last, nn.Tanh()) if config.last_tanh else last
    model = nn.Sequential(body, head).to(device)
    loss_of = criterion.on_features(config)
    optimizer = Optimizer(config, model, config.epochs * math.ceil(len(pixels) / config.batch_size))

    step = 0
    for epoch in (bar := progress.bar(range(config.epochs), f"{config.loss}, seed {config.seed}")):
        order = torch.randperm(len(pixels), generator=training.generator(config.seed, epoch))
        batches = order.to(device).split(config.batch_size)
        tests = min(config.tests_per_epoch, len(batches))
        for stretch in torch.arange(len(batches)).tensor_split(tests):
            with run.timer("train"):
                for batch in (batches[i] for i in stretch.tolist()):
                    loss = loss_of(body(pixels.index_select(0, batch) / 255), head, labels[batch])
                    # GDTUO's recipe has create_graph=True, which changes nothing and leaks memory.
                    loss.backward()
                    optimizer.step()
            step += len(stretch)
            training.require_finite(loss, f"step {step}")
            accuracy = training.correct(model, test_batches) / len(test[1])
            metrics = {"test_accuracy": accuracy, "step_size": optimizer.step_size}
            run.log({"epoch": step / len(batches), **metrics}, step)
            bar.set_postfix(loss=loss.item(), accuracy=accuracy)


if __name__ == "__main__":
    app.main("mnist")
