"""The race's training loop: a clock, validation outside it, and the best weights kept for the test."""

import math
from collections.abc import Callable, Collection

import torch
from torch import Tensor, nn

import pyfamilywise
import trackexp

from . import progress, schema, stopwatch, training
from .optimizer import Optimizer


class Config(schema.Trained):
    precision: schema.Precision

    @property
    def fuses(self) -> bool:
        return self.fused_criterion is not None or super().fuses


def autocast(config: Config) -> torch.autocast:
    device = torch.device(config.device)
    precision = training.precision(config.precision, device)
    return torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16")


def batches(rows: int, size: int, steps: int, seed: int) -> Tensor:
    """The rows of each step. One shuffled epoch runs into the next, so that every batch is full."""
    epochs = range(math.ceil(steps * size / rows))
    order = torch.cat([torch.randperm(rows, generator=training.generator(seed, e)) for e in epochs])
    return order[: steps * size].view(steps, size)


def ranks(
    features: Tensor, head: nn.Linear, target: Tensor, k: int, exclude: Tensor | None = None
) -> Tensor:
    """Each target's rank from 1, among the classes that are not excluded. Beyond k, it is infinite."""
    top = pyfamilywise.linear_topk(features, head.weight, k, linear_bias=head.bias, exclude=exclude)
    found, place = (top.indices == target[:, None]).max(1)
    return torch.where(found, place + 1, torch.inf)


def share(ranks: Tensor, k: int) -> float:
    """The share of targets among the k best."""
    return float((ranks <= k).float().mean())


def train(
    config: Config,
    run: trackexp.Run,
    model: nn.Module,
    batches: Tensor,
    loss_of: Callable[[Tensor], Tensor],
    validate: Callable[[], float],
    validation_steps: Collection[int],
) -> None:
    """Take a step for each batch. The model ends in eval mode, with its best validation's weights."""
    steps, optimizer = len(batches), Optimizer(config, model, len(batches))
    run.note(precision=training.precision(config.precision, torch.device(config.device)))
    if not config.stand_in:
        stopwatch.keep_freed_memory()
    with torch.no_grad():
        model.eval()
        best, best_step = validate(), 0
        best_weights = [weight.clone() for weight in model.parameters()]
    run.log({"validation_score": best, "train_seconds": 0.0}, step=0)
    model.train()
    # A pass that changes no weight, beside room for the optimizer's state, keeps first-time costs
    # off the clock: compiling kernels, and getting memory from the system.
    room = [torch.zeros_like(weight) for weight in 2 * best_weights]
    loss_of(batches[0]).backward()
    model.zero_grad()
    del room
    stopwatch.reset_peak_memory()
    bar = progress.bar(batches, f"{config.loss}, seed {config.seed}")
    for step, batch in enumerate(bar, 1):
        with run.timer("train"):
            loss = loss_of(batch)
            loss.backward()
            optimizer.step()
        training.require_finite(loss, f"step {step}")
        if step in validation_steps or step == steps:
            peak = stopwatch.resident_bytes(peak=True)
            with torch.no_grad(), run.timer("validation"):
                model.eval()
                if (score := validate()) > best:
                    best, best_step = score, step
                    for kept, weight in zip(best_weights, model.parameters(), strict=True):
                        kept.copy_(weight)
            run.log({"validation_score": score, "peak_bytes": peak}, step)
            bar.set_postfix(loss=loss.item(), validation=score)
            model.train()
            stopwatch.reset_peak_memory()

    run.note(best_step=best_step)
    model.eval()
    with torch.no_grad():
        for kept, weight in zip(best_weights, model.parameters(), strict=True):
            weight.copy_(kept)
