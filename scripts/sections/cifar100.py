"""Figures 1, 6 and 7, and what the swap costs under a recipe made for cross entropy."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from .. import markup, style, verdicts
from ..markup import Figure, Section
from ..stored import Results
from ..verdicts import Claim, Interval

TITLE = "CIFAR-100 with ResNet18 and DoG"
CHOICES = """\
- A 3 × 3 stem with no max-pool, random crops from 4 pixels of padding, flips, and per-channel
  normalisation. The body runs in bfloat16 where the hardware has it, and the last layer in float32.
- The figures show the model. DoG's averaged model is logged beside it.
- κ̄ and its estimates are means over an epoch's training batches.
- "Starts behind" is judged a tenth of the way through training.
- `profile=cpu` has a base width of 16 for 64, a stem of stride 2, and 30 epochs for 200.
- `optimizer=sgd` is Nesterov momentum 0.9, weight decay 5e-4 and one cycle up to 0.1, for 12 epochs."""


def _accuracy(axes: Axes, rows: pd.DataFrame, x: str, title: str) -> None:
    for loss in style.PAIR:
        for number, (_, run) in enumerate(rows[rows["loss"] == loss].groupby("seed")):
            look: dict[str, Any] = style.look(loss, linewidth=1.2) | (
                {"label": None} if number else {}
            )
            axes.plot(run[x], 100 * run["test_accuracy"], **look)
    axes.set(
        xlabel="epoch" if x == "epoch" else "training time (s)",
        ylabel="test accuracy (%)",
        title=title,
    )
    if len(rows):
        axes.legend(loc="upper left")


def _figures(
    results: Results, curves: pd.DataFrame, ablation: Results, sgd: pd.DataFrame
) -> list[Figure]:
    first, others, drawn = curves[curves["seed"] == 0], curves[curves["seed"] != 0], []
    for stage, rows, x, title, name, caption in (
        (
            "timed",
            first,
            "train_seconds",
            "DoG, seed 0",
            "fig1_cifar100_wall_clock",
            "**Figure 1.** Each run had the machine to itself.",
        ),
        (
            "replicates",
            others,
            "epoch",
            "DoG, further seeds",
            "fig7_cifar100_seeds",
            "**Figure 7.** A line for each seed.",
        ),
        (
            "sgd",
            sgd,
            "epoch",
            "SGD, a recipe made for cross entropy",
            "cifar100_sgd",
            "The swap under SGD. A line for each seed.",
        ),
    ):
        figure, (axes,) = style.canvas()
        _accuracy(axes, rows, x, f"CIFAR-100: {title}")
        drawn.append(
            style.save(
                figure, ablation if stage == "sgd" else results.only(stage=stage), name, caption
            )
        )

    run = first[first["loss"] == "familywise"]
    figure, (left, right) = style.canvas(2)
    _accuracy(left, run, "epoch", "CIFAR-100: DoG, seed 0")
    right.plot(run["epoch"], run["support_size"], **style.look("familywise", label="actual"))
    for method in ("theorem5", "root"):
        right.plot(run["epoch"], run[f"support_{method}"], **style.look(method))
    right.set(
        xlabel="epoch",
        ylabel=r"mean support size $\bar{κ}$ (classes)",
        title="The support and its estimates",
        ylim=(0, None),
    )
    right.legend()
    caption = "**Figure 6.** Figure 1's familywise run, with κ̄ and its two estimates."
    drawn.insert(
        1, style.save(figure, results.only(stage="timed"), "fig6_cifar100_support", caption)
    )
    return drawn


def _by_loss(rows: pd.DataFrame, epoch: float, column: str = "test_accuracy") -> pd.DataFrame:
    return 100 * rows[rows["epoch"] == epoch].pivot(
        index="seed", columns="loss", values=column
    ).reindex(columns=style.PAIR)


def _lead(table: pd.DataFrame) -> Interval:
    return verdicts.mean_interval(table["familywise"] - table["cross_entropy"])


def _claims(curves: pd.DataFrame) -> list[Claim]:
    last = curves["epoch"].max()
    early = max(1, round(last / 10))
    start, end = (_lead(_by_loss(curves, epoch)) for epoch in (early, last))
    own = curves[curves["loss"] == "familywise"]
    rank = verdicts.mean_interval(
        run["support_size"].corr(run["test_accuracy"], "spearman") for _, run in own.groupby("seed")
    )
    means = own.groupby("epoch")[["support_size", "support_theorem5"]].mean()
    sizes, errors = (
        means["support_size"],
        (means["support_theorem5"] / means["support_size"] - 1).abs(),
    )
    course = (
        f"κ̄ starts at {sizes.iloc[0]:.0f}, "
        f"peaks at {sizes.max():.0f} in epoch {sizes.idxmax()} and ends at {sizes.iloc[-1]:.0f}"
    )
    return [
        Claim(
            "Figures 1, 7",
            "On CIFAR-100 familywise starts behind",
            "behind",
            f"{start:+.1f} points at epoch {early}",
            verdicts.below(start),
        ),
        Claim(
            "Figures 1, 7",
            "On CIFAR-100 familywise ends ahead",
            "ahead at epoch 200",
            f"{end:+.1f} points at epoch {last}",
            verdicts.above(end),
        ),
        Claim(
            "Figure 6",
            "κ̄ falls as accuracy rises",
            "falls",
            f"rank correlation {rank:+.2f}; {course}",
            verdicts.below(rank),
        ),
        Claim(
            "Figure 6",
            "Theorem 5's estimate follows κ̄ through training",
            "reasonable",
            f"off by {errors.median():.0%} in the median epoch, and at worst by {errors.max():.1%}",
            verdicts.within(errors.max(), 0.2),
        ),
    ]


def section(results: Results) -> Section:
    ablation = Results.load(results.folder, results.figures, ["sgd"])
    results = Results.load(results.folder, results.figures, ["timed", "replicates"])
    columns = ["test_accuracy", "averaged_test_accuracy", *["train_seconds"] * results.has("timed")]
    curves = results.table(*columns, "support_size", "support_theorem5", "support_root")
    sgd = ablation.table("test_accuracy", file="sgd.csv")
    rows = []
    for recipe, own, column in (
        ("DoG", curves, "test_accuracy"),
        ("DoG's averaged model", curves, "averaged_test_accuracy"),
        ("SGD", sgd, "test_accuracy"),
    ):
        if len(own):
            final = _by_loss(own, own["epoch"].max(), column)
            means = (f"{verdicts.mean_interval(final[loss]):.1f}" for loss in style.PAIR)
            rows.append(
                [
                    f"{recipe}, `{own['profile'].iloc[0]}`",
                    own["epoch"].max(),
                    len(final),
                    *means,
                    f"{_lead(final):+.1f}",
                ]
            )
    header = [
        "recipe",
        "epochs",
        "seeds",
        "familywise (%)",
        "cross entropy (%)",
        "difference (points)",
    ]
    body: list[str | Figure] = [
        *_figures(results, curves, ablation, sgd),
        markup.markdown_table(header, rows),
    ]
    if results.reduced:
        body.insert(
            0, "`profile=paper`, 200 epochs of the full network, has not been run: it needs a GPU."
        )
    return Section(
        _claims(curves) if (curves["loss"] == "familywise").any() else [], body, results.profile
    )
