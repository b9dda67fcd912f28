"""MNIST with GDTUO: the paper's section 5.2."""

from pathlib import Path

import torch
from gradient_descent_the_ultimate_optimizer import gdtuo
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import nn

import trackexp

from .base import app, training
from .data import images


def files(config: DictConfig) -> list[Path]:
    return [] if config.stand_in else images.mnist_files(config)


def run(config: DictConfig, run: trackexp.Run) -> None:
    train, test = (
        images.digits(enlarged=False) if config.stand_in else images.read_mnist(*files(config))
    )
    pixels, test_batches = train.pixels.flatten(1), [(test.pixels.flatten(1) / 255, test.labels)]
    model = nn.Sequential(
        nn.Linear(pixels.shape[1], config.hidden),
        nn.Tanh(),
        nn.Linear(config.hidden, 10),
        nn.Tanh() if config.last_tanh else nn.Identity(),
    )
    criterion = instantiate(config.criterion)
    adam = gdtuo.Adam(config.lr, optimizer=gdtuo.SGD(config.hyper_lr))
    optimizer = gdtuo.ModuleWrapper(model, optimizer=adam)
    optimizer.initialize()

    step = 0
    for epoch in training.progress(range(config.epochs), f"{config.loss}, seed {config.seed}"):
        order = torch.randperm(len(pixels), generator=training.generator(config.seed, epoch))
        batches = order.split(config.batch_size)
        for stretch in torch.arange(len(batches)).chunk(config.tests_per_epoch):
            with run.timer("train"):
                for batch in (batches[i] for i in stretch.tolist()):
                    optimizer.begin()
                    loss = criterion(
                        model(pixels.index_select(0, batch) / 255), train.labels[batch]
                    )
                    optimizer.zero_grad()
                    # The recipe's create_graph=True changes nothing here, and leaks memory.
                    loss.backward()
                    optimizer.step()
            step += len(stretch)
            training.require_finite(loss, f"step {step}")
            metrics = {
                "epoch": step / len(batches),
                "test_accuracy": training.correct(model, test_batches) / len(test.labels),
                "step_size": adam.parameters["alpha"],
            }
            run.log(metrics, step)


if __name__ == "__main__":
    app.main("mnist")
