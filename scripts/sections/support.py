"""Figure 3: the size of the support, and its estimates."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from experiments.support import KAPPA, SIGMA

from .. import style, verdicts
from ..markup import Section
from ..stored import Results
from ..verdicts import Claim, Interval

TITLE = "The size of the support"
QUESTION = "How many classes get a gradient when the logits are Gaussian?"
CHOICES = """\
- Theorem 5's formula is read as the share κ̄ / K, and its σ / K as a standard deviation. Up to its
  peak at σ = √e it is taken as K.
- The paper gives K = 10,000 and σ = 1,000, but no range for σ. Ours is 1 to 10^5, with 500 rows each."""

_COLUMNS = "panel classes sigma kappa h support_size low high error theorem5 root"


def _h_panel(axes: Axes, rows: pd.DataFrame) -> None:
    classes, sigma = rows["classes"].iloc[0], rows["sigma"].iloc[0]
    kappa = np.geomspace(1, classes - 1, 2000)
    share = kappa / classes
    limit = (sigma * stats.norm.pdf(stats.norm.isf(share)) / share - 1 / share) / classes
    axes.plot(
        kappa,
        limit,
        **style.look("root", label="limit, (σ ES(p) − 1/p) / K at p = κ / K", linestyle="-"),
    )
    axes.plot(
        rows["kappa"],
        rows["h"],
        **style.look("familywise", label="one row", linestyle="", marker="."),
    )
    best = rows["kappa"].to_numpy()[rows["h"].argmax()]
    axes.axvline(
        best, **style.look("familywise", label=f"the row's maximum, κ = {best:.0f}", linewidth=0.8)
    )
    peak = kappa[limit.argmax()]
    axes.axvline(peak, **style.look("root", label=f"the limit's maximum, κ = {peak:.1f}"))
    axes.set(
        xscale="log", xlabel="κ", ylabel="$H_κ$", title=f"K = {classes:,.0f}, σ = {sigma:,.0f}"
    )
    style.legend_below(axes)


def section(results: Results) -> Section:
    table = results.table(*_COLUMNS.split())
    one_row, sizes = table[table["panel"] == KAPPA], table[table["panel"] == SIGMA]
    figure, (left, right) = style.canvas(2)
    _h_panel(left, one_row)
    right.plot(sizes["sigma"], sizes["support_size"], **style.look("familywise", label="actual"))
    right.fill_between(
        sizes["sigma"],
        sizes["low"],
        sizes["high"],
        color=style.look("familywise")["color"],
        alpha=0.2,
        linewidth=0,
    )
    for method in ("theorem5", "root"):
        right.plot(sizes["sigma"], sizes[method], **style.look(method))
    right.set(
        xscale="log",
        yscale="log",
        xlabel="σ = K × deviation of the logits",
        ylabel=r"support size $\bar{κ}$ (classes)",
    )
    style.legend_below(right)
    caption = (
        "**Figure 3.** Left: H_κ of one row of Gaussian logits, and its limit as K grows. ES(p) is the "
        "mean of the top share p of a standard Gaussian. Right: κ̄ and its two estimates."
    )
    drawn = style.save(
        figure, results, "fig3_support_size", caption, "The band spans 20% to 80% of the rows."
    )

    errors = sizes[["theorem5", "root"]].div(sizes["support_size"], axis=0) - 1
    at = sizes.index[(sizes["sigma"] - one_row["sigma"].iloc[0]).abs().argmin()]
    mean, half = sizes["support_size"][at], 1.96 * sizes["error"][at]
    actual, estimate = Interval(mean, mean - half, mean + half), sizes["theorem5"][at]
    held = sizes.loc[errors["theorem5"].abs() <= 0.2, "sigma"]
    claims = [
        Claim(
            "Figure 3",
            f"Theorem 5 predicts κ̄ at the paper's σ = {sizes['sigma'][at]:,.0f}",
            "close",
            f"κ̄ is {actual:.1f}; Theorem 5 gives {estimate:.1f}, and the root {sizes['root'][at]:.1f}",
            verdicts.within(errors["theorem5"][at], 0.2),
            "20% of the mean, not the interval",
            verdicts.contains(actual, estimate),
        ),
        Claim(
            "Figure 3",
            "Theorem 5 predicts κ̄ as σ varies",
            "close",
            f"within 20% at {len(held)} of {len(sizes)} values of σ, "
            f"and at worst {errors['theorem5'].abs().max():.0%} off",
            verdicts.across(
                "the range of σ",
                {i: verdicts.within(error, 0.2) for i, error in errors["theorem5"].items()},
            ),
            "20% of the mean, at each σ",
        ),
    ]
    finding = (
        f"Theorem 5 predicts a support of {estimate:.1f} classes where we measure {mean:.1f}, and it is "
        f"within 20% at {len(held)} of our {len(sizes)} settings."
    )
    return Section(claims, [drawn], finding=finding)
