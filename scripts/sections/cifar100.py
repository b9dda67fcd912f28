"""Figures 1, 6 and 7, and what the swap costs under a recipe made for cross entropy."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from .. import markup, style, verdicts
from ..markup import Figure, Section
from ..stored import Layout, Results, read_runs
from ..verdicts import Claim, Interval

TITLE = "CIFAR-100 with ResNet18 and DoG"
QUESTION = "Does familywise start behind cross entropy and end ahead, when DoG trains a ResNet18?"
CHOICES = """\
- The network's first layer, its stem, is a 3 × 3 convolution with no max-pool. Images are cropped at
  random from 4 pixels of padding, flipped, and normalised per channel.
- The body runs in bfloat16 where the hardware has it, and the last layer in float32.
- The figures show the model. The table also has DoG's running average of its weights.
- κ̄ and its estimates are means over an epoch's training batches.
- "Starts behind" is judged a tenth of the way through training.
- `profile=cpu` has a quarter of the width and a stem of stride 2, and trains for 30 epochs.
- `optimizer=sgd` is Nesterov momentum 0.9, weight decay 5e-4 and one cycle up to 0.1, for 12 epochs."""

_SEEDS = "Student's interval over seeds"
_GDTUO = Claim(
    "Section 5.3",
    "GDTUO is unstable on CIFAR-100",
    "unstable",
    "",
    verdicts.Verdict(verdicts.NOT_RUN, "we have not trained this network with GDTUO"),
)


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
            "**Figure 1.** Test accuracy against training time. Each run had the machine to itself.",
        ),
        (
            "replicates",
            others,
            "epoch",
            "DoG, further seeds",
            "fig7_cifar100_seeds",
            "**Figure 7.** Test accuracy on further seeds, with a line for each.",
        ),
        (
            "sgd",
            sgd,
            "epoch",
            "SGD, a recipe made for cross entropy",
            "cifar100_sgd",
            "The same comparison under SGD, which is not in the paper. Each line is one seed.",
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
    if len(run):
        caption += (
            f" On this one seed κ̄ peaks at {run['support_size'].max():.0f}, while the table of claims "
            "gives means over the seeds."
        )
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
        f"the mean κ̄ of {own['seed'].nunique()} seeds starts at {sizes.iloc[0]:.0f}, "
        f"peaks at {sizes.max():.0f} in epoch {sizes.idxmax()} and ends at {sizes.iloc[-1]:.0f}"
    )
    return [
        Claim(
            "Figures 1, 7",
            "On CIFAR-100 familywise starts behind",
            "behind",
            f"{start:+.1f} points at epoch {early}",
            verdicts.below(start),
            _SEEDS,
        ),
        Claim(
            "Figures 1, 7",
            "On CIFAR-100 familywise ends ahead",
            "ahead at epoch 200",
            f"{end:+.1f} points at epoch {last}",
            verdicts.above(end),
            _SEEDS,
        ),
        Claim(
            "Figure 6",
            "κ̄ falls as accuracy rises",
            "falls",
            f"rank correlation {rank:+.2f}; {course}",
            verdicts.below(rank),
            _SEEDS,
        ),
        Claim(
            "Figure 6",
            "Theorem 5's estimate follows κ̄ through training",
            "reasonable",
            f"in the mean over seeds, off by {errors.median():.0%} in the median epoch, "
            f"and at worst by {errors.max():.1%}",
            verdicts.within(errors.max(), 0.2),
            "20% of κ̄, in every epoch",
        ),
    ]


def _finding(curves: pd.DataFrame) -> str:
    last = curves["epoch"].max()
    if pd.isna((lead := _lead(_by_loss(curves, last))).estimate):
        return ""
    return (
        f"On CIFAR-100 familywise is {verdicts.standing(lead, 1)} cross entropy after epoch {last}, "
        "where the paper has it ahead after epoch 200."
    )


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
        runs = read_runs(results.folder, Layout.of(results.folder.name))
        begun = runs["finished"][runs["profile"] == "paper"].any()
        state = "are not all finished" if begun else "have not been run"
        body.insert(
            0,
            f"The paper's 200-epoch runs {state}, and these shorter runs of a narrower "
            "network cannot say how they would end.",
        )
    section = Section([_GDTUO], body, results.profile)
    if (curves["loss"] == "familywise").any():
        starts, ends, *others = _claims(curves)
        section.claims += [starts, ends, *others]
        section.finding = _finding(curves)
        section.comparison = ends if section.finding else None
    return section
