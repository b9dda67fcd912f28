"""CIFAR-100 with ResNet18 and DoG: the paper's section 5.3."""

import itertools
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch import Tensor

import pyfamilywise
import trackexp

from .base import app, checkpoints, training
from .base.errors import ExperimentError
from .data import images
from .data.augment import Batches
from .models.resnet import resnet18

RESUMES = True


def files(config: DictConfig) -> list[Path]:
    return [] if config.stand_in else images.cifar100_files(config)


def run(config: DictConfig, run: trackexp.Run) -> None:
    device = training.require_device(
        config.device, "Use profile=cpu, or device=cpu if you can wait."
    )
    train, test = (
        images.digits(enlarged=True) if config.stand_in else images.read_cifar100(*files(config))
    )
    batches = Batches(train, test, config.padding, device)
    steps = config.max_steps or math.ceil(len(train.labels) / config.batch_size)
    precision = _precision(config.precision, device)
    run.note(precision=precision)
    autocast = torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")
    torch.backends.cudnn.benchmark = True

    model = resnet18(int(train.labels.max()) + 1, config.width, config.stem_stride)
    model.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    criterion = instantiate(config.criterion)
    optimizer = instantiate(config.stepper, list(model.parameters()))
    parts: dict[str, Any] = {"model": model, "optimizer": optimizer}
    if config.averager:
        parts["averager"] = instantiate(config.averager, _partial_=True)(model)
    if config.schedule:
        schedule = instantiate(config.schedule, _partial_=True)
        parts["schedule"] = schedule(optimizer, total_steps=steps * config.epochs)

    def train_step(inputs: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        with autocast:
            features = model[:-1](inputs)
        logits = model[-1](features.float())  # Rounded logits would tie, and move the support.
        loss = criterion(logits, labels)
        optimizer.zero_grad()
        loss.backward()
        for part in list(parts.values())[1:]:
            part.step()
        return loss.detach(), logits.detach()

    def accuracy(network: torch.nn.Module) -> float:
        network.eval()
        with autocast:
            return training.correct(network, batches.test()) / len(test.labels)

    checkpoint, done = run.path / "checkpoint.pt", 0
    run.timers.clear()
    if checkpoint.exists():
        state = checkpoints.load(checkpoint)
        for name, part in parts.items():
            part.load_state_dict(state[name])
        for group in optimizer.param_groups:  # Loading leaves DoG's running sums on the CPU.
            group.update({key: x.to(device) for key, x in group.items() if isinstance(x, Tensor)})
        done = state["epoch"]
        run.timers.update(state["timers"])

    for epoch in training.progress(
        range(done + 1, config.epochs + 1), f"{config.loss}, seed {config.seed}"
    ):
        model.train()
        shuffled = batches.train(config.batch_size, training.generator(config.seed, epoch))
        try:
            with run.timer("train"):
                losses, logits = zip(
                    *itertools.starmap(train_step, itertools.islice(shuffled, steps)), strict=True
                )
        except AssertionError as error:  # This is how DoG reports a NaN.
            raise ExperimentError(f"the run diverged in epoch {epoch}: {error}") from None
        loss = torch.stack(losses).mean()
        training.require_finite(loss, f"epoch {epoch}")
        group = optimizer.param_groups[0]
        metrics = {
            "train_loss": loss,
            "test_accuracy": accuracy(model),
            "step_size": group["eta"][0] if "eta" in group else group["lr"],
            **_support_sizes(logits),
        }
        if "averager" in parts:
            metrics["averaged_test_accuracy"] = accuracy(parts["averager"].averaged_model)
        # Logged before it is saved: an epoch that a kill makes us repeat replaces its row.
        run.log(metrics, step=epoch)
        states = {name: part.state_dict() for name, part in parts.items()}
        checkpoints.save(checkpoint, states | {"epoch": epoch, "timers": dict(run.timers)})


def _precision(asked: str, device: torch.device) -> str:
    if asked != "auto":
        return asked
    if device.type == "cuda":
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return (
        "bfloat16" if device.type == "cpu" and torch.cpu._is_avx512_bf16_supported() else "float32"
    )


def _support_sizes(batches: Iterable[Tensor]) -> dict[str, Tensor]:
    logits = torch.cat(list(batches))
    return {
        "support_size": pyfamilywise.support_size(logits).float().mean(),
        "support_theorem5": pyfamilywise.estimate_support_size(logits, method="theorem5").mean(),
        "support_root": pyfamilywise.estimate_support_size(logits, method="root").mean(),
    }


if __name__ == "__main__":
    app.main("cifar100")
