"""Figures 1, 6 and 7, and the SGD ablation's."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from .. import style
from ..markup import Figure
from ..stored import Results

_CLOCKS = {
    "wall": ("training time (s)", "Each run had the machine to itself."),
    "processor": (
        "processor time of training (s)",
        "The runs went side by side, so the clock is each one's processor time.",
    ),
}


def _accuracy(axes: Axes, rows: pd.DataFrame, title: str, clock: str = "") -> None:
    for loss in style.PAIR:
        for number, (_, run) in enumerate(rows[rows["loss"] == loss].groupby("seed")):
            look: dict[str, Any] = style.look(loss, linewidth=1.2)
            if number:
                look["label"] = None
            along = run["train_seconds" if clock else "epoch"]
            axes.plot(along, 100 * run["test_accuracy"], **look)
    axes.set(
        xlabel=_CLOCKS[clock][0] if clock else "epoch", ylabel="test accuracy (%)", title=title
    )
    if len(rows):
        axes.legend(loc="upper left")


def by_epoch(results: Results, rows: pd.DataFrame, title: str, name: str, caption: str) -> Figure:
    figure, (axes,) = style.canvas()
    _accuracy(axes, rows, f"CIFAR-100: {title}")
    return style.save(figure, results, name, caption)


def by_clock(results: Results, rows: pd.DataFrame, network: str, clock: str) -> Figure:
    figure, (axes,) = style.canvas()
    _accuracy(axes, rows, f"CIFAR-100: {network}, DoG, seed 0", clock)
    caption = f"**Figure 1.** Test accuracy against training time. {_CLOCKS[clock][1]}"
    return style.save(figure, results, "fig1_cifar100_wall_clock", caption)


def support(results: Results, rows: pd.DataFrame, network: str) -> Figure:
    run = rows[rows["loss"] == "familywise"]
    figure, (left, right) = style.canvas(2)
    _accuracy(left, run, f"CIFAR-100: {network}, DoG, seed 0")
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
        caption += f" In this one run κ̄ peaks at {run['support_size'].max():.0f}."
    return style.save(figure, results, "fig6_cifar100_support", caption)
