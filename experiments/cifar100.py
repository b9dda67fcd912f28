"""CIFAR-100 with ResNet18 and DoG: the paper's section 5.3."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import pyfamilywise
import trackexp

from .base import app, checkpoints, criterion, progress, schema, training
from .base.optimizer import Optimizer
from .data import images
from .data.augment import Batches
from .models.resnet import resnet18

RESUMES = True


class Config(schema.Trained):
    epochs: PositiveInt
    batch_size: PositiveInt
    width: PositiveInt
    stem_stride: PositiveInt
    padding: NonNegativeInt
    precision: schema.Precision
    max_steps: PositiveInt | None

    def unread(self) -> dict[str, str]:
        return {key: reason for key, reason in super().unread().items() if key != "averager"}


def files(config: Config) -> list[Path]:
    return [] if config.stand_in else images.cifar100_files(config)


def run(config: Config, run: trackexp.Run) -> None:
    device = torch.device(config.device)
    train, test = (
        images.digits(enlarged=True) if config.stand_in else images.read_cifar100(*files(config))
    )
    batches = Batches(train, test, config.padding, device)
    steps = math.ceil(len(train.labels) / config.batch_size)
    steps = min(steps, config.max_steps or steps)
    precision = training.precision(config.precision, device)
    run.note(precision=precision)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")
    torch.backends.cudnn.benchmark = True

    model = resnet18(int(train.labels.max()) + 1, config.width, config.stem_stride)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    body, head = model[:-1], model[-1]
    loss_of = criterion.on_features(config)
    optimizer = Optimizer(config, model, steps * config.epochs)

    def train_step(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with autocast:
            features = body(inputs)
        features = features.float()  # Rounded logits would tie, and move the support.
        loss = loss_of(features, head, labels)
        loss.backward()
        with torch.no_grad():
            logits = head(features)
        optimizer.step()
        return loss.detach(), logits

    def accuracy(network: torch.nn.Module) -> float:
        network.eval()
        with autocast:
            return training.correct(network, batches.test()) / len(test.labels)

    checkpoint, done = run.path / "checkpoint.pt", 0
    run.timers.clear()
    if checkpoint.exists():
        state = checkpoints.load(checkpoint)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state)
        done = state["epoch"]
        run.timers.update(state["timers"])

    bar = progress.bar(range(done + 1, config.epochs + 1), f"{config.loss}, seed {config.seed}")
    for epoch in bar:
        model.train()
        # So that a loss that samples draws the same after a resume.
        torch.manual_seed(training.generator(config.seed, epoch, 1).initial_seed())
        shuffled = batches.train(config.batch_size, training.generator(config.seed, epoch))
        with run.timer("train"):
            losses, logits = zip(
                *itertools.starmap(train_step, itertools.islice(shuffled, steps)), strict=True
            )
        loss = torch.stack(losses).mean()
        training.require_finite(loss, f"epoch {epoch}")
        metrics = {
            "train_loss": loss,
            "test_accuracy": accuracy(model),
            "step_size": optimizer.step_size,
            **_support_sizes(logits),
        }
        if optimizer.averager:
            metrics["averaged_test_accuracy"] = accuracy(optimizer.averager.averaged_model)
        # Logged before it is saved: an epoch that a kill makes us repeat replaces its row.
        run.log(metrics, step=epoch)
        bar.set_postfix(loss=loss.item(), accuracy=metrics["test_accuracy"])
        if optimizer.can_be_saved:
            state = {"model": model.state_dict(), "epoch": epoch, "timers": dict(run.timers)}
            checkpoints.save(checkpoint, state | optimizer.state_dict())


def _support_sizes(batches: Iterable[Tensor]) -> dict[str, Tensor]:
    logits = torch.cat(list(batches))
    return {
        "support_size": pyfamilywise.support_size(logits).float().mean(),
        "support_theorem5": pyfamilywise.estimate_support_size(logits, method="theorem5").mean(),
        "support_root": pyfamilywise.estimate_support_size(logits, method="root").mean(),
    }


if __name__ == "__main__":
    app.main("cifar100")
