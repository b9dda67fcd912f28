"""Fine-tuning distilgpt2 through transformers' Trainer, with and without `hf.fuse`."""

import math
import tempfile
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import pyfamilywise
from experiments.data import text
from experiments.models import language

from .measure import Result

MODEL, CONTEXT, BATCH, STEPS = "distilbert/distilgpt2", 128, 4, 30
HELD_OUT_SHARE, HELD_OUT_WINDOWS = 0.05, 32


class _Run(NamedTuple):
    seconds: float
    perplexity: float


def _fine_tune(steps: int, fused: bool) -> _Run:
    model = language.pretrained(MODEL)
    from transformers import PrinterCallback, Trainer, TrainingArguments

    def windows(part: str) -> Any:  # A list serves as a data set.
        rows = torch.tensor(model.encode(part)).unfold(0, CONTEXT, CONTEXT)
        return [{"input_ids": row, "labels": row} for row in rows]

    training, _, held_out = map(windows, text.split(text.read(None), HELD_OUT_SHARE))
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            per_device_eval_batch_size=BATCH,
            learning_rate=1e-4,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
            report_to=[],
        )
        trainer = Trainer(model.module, arguments, train_dataset=training)
        trainer.remove_callback(PrinterCallback)
        start = time.perf_counter()
        if fused:
            pyfamilywise.hf.fuse(model.module)
        if steps:
            trainer.train()
        seconds = time.perf_counter() - start
        return _Run(seconds, math.exp(trainer.evaluate(held_out[:HELD_OUT_WINDOWS])["eval_loss"]))


def fine_tuning(steps: int = STEPS) -> Iterator[Result]:
    """One run of each, on the same batches. The seconds include `fuse`, and leave out evaluation."""
    before = _fine_tune(0, fused=False)
    ours, theirs = _fine_tune(steps, fused=True), _fine_tune(steps, fused=False)
    case, peer = f"distilgpt2, {steps} steps of {BATCH} x {CONTEXT} tokens", "Trainer in float32"
    yield Result("hf.fuse", case, peer, "s", ours.seconds, theirs.seconds, 1.0)
    yield Result("hf.fuse", case, peer, "perplexity", ours.perplexity, theirs.perplexity)
    yield Result("hf.fuse", case, "no training", "perplexity", ours.perplexity, before.perplexity)
