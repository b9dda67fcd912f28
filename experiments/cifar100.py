"""CIFAR-100 with ResNet18 and DoG: the paper's section 5.3."""

import base64
import itertools
import math
import time
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

import pyfamilywise
import trackexp

from .base import app, checkpoints, criterion, progress, schema, stopwatch, training
from .base.errors import DivergedError
from .base.optimizer import Optimizer
from .data import images
from .data.augment import Batches
from .models import graphed, resnet, stock_resnet

RESUMES = True


class Config(schema.Trained):
    model: Literal["cifar", "torchvision"]
    epochs: PositiveInt
    batch_size: PositiveInt
    width: PositiveInt
    stem_stride: PositiveInt
    padding: NonNegativeInt
    precision: schema.Precision
    clock: Literal["wall", "processor"]
    max_steps: PositiveInt | None
    note_answers: bool
    may_diverge: bool

    def unread(self) -> dict[str, str]:
        reasons = {key: reason for key, reason in super().unread().items() if key != "averager"}
        fixed = ("width", "stem_stride") if self.model == "torchvision" else ()
        return reasons | dict.fromkeys(fixed, "torchvision's network has one shape")


def judged_epochs(epochs: int) -> dict[str, int]:
    """Where the report compares the losses."""
    return {"early": max(1, round(epochs / 10)), "last": epochs}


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
    run.note(precision=precision, clock=config.clock)
    # A CUDA graph would keep the cached, and so stale, casts of the weights.
    autocast = torch.autocast(
        device.type, torch.bfloat16, enabled=precision == "bfloat16", cache_enabled=False
    )
    torch.backends.cudnn.benchmark = True
    stopwatch.keep_freed_memory()

    classes = int(train.labels.max()) + 1
    if config.model == "torchvision":
        model = stock_resnet.resnet18(classes)
    else:
        model = resnet.resnet18(classes, config.width, config.stem_stride)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    body: torch.nn.Module = model[:-1]
    head = model[-1]
    loss_of = criterion.on_features(config)
    optimizer = Optimizer(config, model, steps * config.epochs)
    if device.type == "cuda" and optimizer.can_be_saved:
        with autocast:
            body = graphed.Graphed(
                body, next(batches.train(config.batch_size, torch.Generator()))[0]
            )

    def train_step(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        with autocast:
            features = body(inputs)
        features = features.float()  # Rounded logits would tie, and move the support.
        loss = loss_of(features, head, labels)
        loss.backward()
        with torch.no_grad():
            logits = head(features)
        optimizer.step()
        return loss.detach()[None], logits, labels

    def train_epoch(epoch: int) -> tuple[Tensor, Tensor, Tensor]:
        """The mean loss, and each image's logits and label."""
        model.train()
        # So that a loss that samples draws the same after a resume.
        torch.manual_seed(training.generator(config.seed, epoch, 1).initial_seed())
        shuffled = batches.train(config.batch_size, training.generator(config.seed, epoch))
        idle = time.process_time() - run.timers.get("train", 0)
        with run.timer("train"):
            outputs = list(itertools.starmap(train_step, itertools.islice(shuffled, steps)))
        if config.clock == "processor":
            run.timers["train"] = time.process_time() - idle
        losses, logits, labels = map(torch.cat, zip(*outputs, strict=True))
        training.require_finite(losses.mean(), f"epoch {epoch}")
        return losses.mean(), logits, labels

    @torch.no_grad()
    def answers(network: torch.nn.Module) -> np.ndarray:
        """Whether it gets each test image right."""
        network.eval()
        with autocast:
            return torch.cat([network(x).argmax(1) == y for x, y in batches.test()]).cpu().numpy()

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
        try:
            loss, logits, labels = train_epoch(epoch)
        except DivergedError:
            if not config.may_diverge:
                raise
            run.log({"diverged": 1}, step=epoch)
            return
        right = answers(model)
        metrics = {
            "train_loss": loss,
            "train_accuracy": (logits.argmax(1) == labels).double().mean(),
            "test_accuracy": right.mean(),
            "step_size": optimizer.step_size,
            "logit_deviation": logits.std(1).mean(),
            **_support_sizes(logits / config.criterion.get("temperature", 1)),
        }
        if optimizer.averager:
            metrics["averaged_test_accuracy"] = answers(optimizer.averager.averaged_model).mean()
        if config.may_diverge:
            metrics["diverged"] = 0
        for name, judged in judged_epochs(config.epochs).items():
            if config.note_answers and epoch == judged:
                bits = base64.b32encode(np.packbits(right).tobytes()).decode()
                run.note(test_images=len(right), **{f"{name}_answers": bits})
        # Logged before it is saved: an epoch that a kill makes us repeat replaces its row.
        run.log(metrics, step=epoch)
        bar.set_postfix(loss=loss.item(), accuracy=metrics["test_accuracy"])
        if optimizer.can_be_saved:
            state = {"model": model.state_dict(), "epoch": epoch, "timers": dict(run.timers)}
            checkpoints.save(checkpoint, state | optimizer.state_dict())


def _support_sizes(logits: Tensor) -> dict[str, Tensor]:
    return {
        "support_size": pyfamilywise.support_size(logits).float().mean(),
        "support_theorem5": pyfamilywise.estimate_support_size(logits, method="theorem5").mean(),
        "support_root": pyfamilywise.estimate_support_size(logits, method="root").mean(),
    }


if __name__ == "__main__":
    app.main("cifar100")
