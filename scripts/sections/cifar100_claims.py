"""The paper's claims about CIFAR-100, each judged on the runs that can speak to it."""

import base64

import numpy as np
import pandas as pd

from experiments.cifar100 import judged_epochs

from .. import style, verdicts
from ..stored import Results
from ..verdicts import Claim, Interval

_SEEDS = "Student's interval over seeds"
_IMAGES = "the paired interval over test images, which leaves out the spread of seeds"


def by_loss(rows: pd.DataFrame, epoch: float, column: str = "test_accuracy") -> pd.DataFrame:
    """Percentages, with a row for each seed."""
    table = rows[rows["epoch"] == epoch].pivot(index="seed", columns="loss", values=column)
    return 100 * table.reindex(columns=style.PAIR)


def lead(table: pd.DataFrame) -> Interval:
    return verdicts.mean_interval(table["familywise"] - table["cross_entropy"])


def unpacked(note: str, images: int) -> np.ndarray:
    """A run's note of which test images it got right."""
    return np.unpackbits(np.frombuffer(base64.b32decode(note), np.uint8), count=images)


def leads_over_seeds(curves: pd.DataFrame) -> dict[int, Interval]:
    epochs = judged_epochs(int(curves["epoch"].max())).values()
    return {epoch: lead(by_loss(curves, epoch)) for epoch in epochs}


def leads_over_images(results: Results, curves: pd.DataFrame) -> dict[int, Interval]:
    runs, leads = results.notes("early_answers", "last_answers", "test_images"), {}
    for name, epoch in judged_epochs(int(curves["epoch"].max())).items():
        right = {
            run["loss"]: unpacked(run[f"{name}_answers"], int(run["test_images"]))
            for run in runs.to_dict("records")
        }
        leads[epoch] = lead(100.0 * pd.DataFrame(right))
    return leads


def course(network: str, leads: dict[int, Interval], one_seed: bool) -> list[Claim]:
    """That familywise starts behind, and that it ends ahead."""
    return [
        Claim(
            "Figures 1, 7",
            f"On CIFAR-100 familywise {text} ({network})",
            paper,
            f"{leads[epoch]:+.1f} points at epoch {epoch}",
            judge(leads[epoch]),
            _IMAGES if one_seed else _SEEDS,
        )
        for text, paper, epoch, judge in (
            ("starts behind", "behind", min(leads), verdicts.below),
            ("ends ahead", "ahead at epoch 200", max(leads), verdicts.above),
        )
    ]


def support_falls(network: str, curves: pd.DataFrame) -> Claim:
    own = curves[curves["loss"] == "familywise"]
    rank = verdicts.mean_interval(
        run["support_size"].corr(run["test_accuracy"], "spearman") for _, run in own.groupby("seed")
    )
    sizes = own.groupby("epoch")["support_size"].mean()
    return Claim(
        "Figure 6",
        f"κ̄ falls as accuracy rises ({network})",
        "falls",
        f"rank correlation {rank:+.2f}; the mean κ̄ of {own['seed'].nunique()} seeds starts at "
        f"{sizes.iloc[0]:.0f}, peaks at {sizes.max():.0f} in epoch {sizes.idxmax()} and ends at "
        f"{sizes.iloc[-1]:.0f}",
        verdicts.below(rank),
        _SEEDS,
    )


def estimate_follows(network: str, curves: pd.DataFrame) -> Claim:
    own = curves[curves["loss"] == "familywise"]
    means = own.groupby("epoch")[["support_size", "support_theorem5"]].mean()
    errors = (means["support_theorem5"] / means["support_size"] - 1).abs()
    return Claim(
        "Figure 6",
        f"Theorem 5's estimate follows κ̄ through training ({network})",
        "reasonable",
        "in the mean over seeds, " * (own["seed"].nunique() > 1)
        + f"off by {errors.median():.0%} in the median epoch, and at worst by {errors.max():.1%}",
        verdicts.within(errors.max(), 0.2),
        "20% of κ̄, in every epoch",
    )


def gdtuo(results: Results) -> Claim:
    """The paper says only that it met numerical trouble. We look for it after each epoch."""
    rows = results.table("diverged", file="gdtuo.csv")
    rows = rows.reindex(columns=["loss", "epoch", "diverged", "step_size", "test_accuracy"])
    found, unstable = [], []
    for loss, run in rows.groupby("loss"):
        end, negative = run.iloc[-1], run["epoch"][run["step_size"] < 0]
        outcome = "diverges in" if end["diverged"] else f"has {end['test_accuracy']:.1%} after"
        found.append(f"{style.label(str(loss))} {outcome} epoch {end['epoch']}")
        if len(negative):
            found[-1] += f", and its step size is negative after epoch {negative.iloc[0]}"
        unstable.append(end["diverged"] or len(negative))
    word = verdicts.REPRODUCED if any(unstable) else verdicts.NOT_REPRODUCED
    return Claim(
        "Section 5.3",
        "GDTUO is unstable on CIFAR-100",
        "unstable",
        "; ".join(found),
        verdicts.Verdict(word if found else verdicts.NOT_RUN),
        "a loss that is not finite, or a learned step size below zero, with either loss",
        profile=results.profile,
    )
