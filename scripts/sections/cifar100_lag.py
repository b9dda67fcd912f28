"""Why familywise lags on CIFAR-100: DoG's first step, and the scale of the logits."""

from typing import NamedTuple

import pandas as pd

from .. import markup, style, verdicts
from ..markup import Figure
from ..stored import Results
from ..verdicts import Interval

_EARLY = 2  # An epoch in which DoG's step is still growing under the paper's recipe.
_SHOWN = {"support_size": "κ̄", "logit_deviation": "deviation of the logits"}


class _Variant(NamedTuple):
    name: str
    loss: str
    line: str
    rows: pd.DataFrame
    peer: pd.DataFrame  # Cross entropy under the same optimizer.

    def accuracy(self, epoch: int) -> Interval:
        return verdicts.mean_interval(_at(self.rows, epoch))

    def lead(self, epoch: int) -> Interval:
        return verdicts.mean_interval(_at(self.rows, epoch) - _at(self.peer, epoch))

    def mean(self, column: str, epoch: int) -> float:
        return float(self.rows[column][self.rows["epoch"] == epoch].mean())


def _at(rows: pd.DataFrame, epoch: int) -> pd.Series:
    return 100 * rows[rows["epoch"] == epoch].set_index("seed")["test_accuracy"]


def _variants(results: Results, lag: pd.DataFrame) -> list[_Variant]:
    """The paper's recipe is read from the main runs, since DoG has no schedule to fit their length."""
    main = results.table("test_accuracy", "support_size").reindex(columns=lag.columns)
    main = main[main["seed"].isin(lag["seed"]) & main["epoch"].isin(lag["epoch"])]
    is_warm = lag["criterion.temperature"].notna()
    larger, warm = lag[~is_warm], lag[is_warm]
    return [
        _Variant(
            name, loss, line, own[own["loss"] == loss], peers[peers["loss"] == "cross_entropy"]
        )
        for name, line, own, peers, losses in (
            ("the paper's recipe", "-", main, main, style.PAIR),
            ("reps_rel=1e-4", "--", larger, larger, style.PAIR),
            ("temperature=16", ":", warm, main, ["familywise"]),
        )
        for loss in losses
        if (own["loss"] == loss).any()
    ]


def _table(variants: list[_Variant], last: int) -> str:
    header = ["recipe", "loss", f"accuracy at epoch {last} (%)"]
    header += [f"lead at epoch {epoch} (points)" for epoch in (_EARLY, last)]
    rows = []
    for own in variants:
        ours = own.loss == "familywise"
        leads = [f"{own.lead(epoch):+.1f}" if ours else "–" for epoch in (_EARLY, last)]
        size, deviation = (own.mean(column, last) for column in _SHOWN)
        rows.append(
            [
                markup.text(own.name),
                style.label(own.loss),
                f"{own.accuracy(last):.1f}",
                *leads,
                f"{size:.0f}" if ours else "–",
                "not logged" if pd.isna(deviation) else f"{deviation:.2f}",
            ]
        )
    return markup.markdown_table([*header, *_SHOWN.values()], rows)


def _explanation(variants: list[_Variant], last: int) -> str:
    """It needs the main runs, with which the two changes are compared."""
    ours = {own.name: own for own in variants if own.loss == "familywise"}
    if len(ours) < 3:
        return ""
    paper, larger, warm = ours.values()
    peer = larger._replace(rows=larger.peer)
    return (
        f"Under the paper's recipe familywise is {verdicts.standing(paper.lead(_EARLY), 1)} cross "
        f"entropy at epoch {_EARLY}, while DoG's step is still growing. With the larger first step it "
        f"is {verdicts.standing(larger.lead(_EARLY), 1)} it then, and "
        f"{verdicts.standing(larger.lead(last), 1)} it at epoch {last}. By that epoch its logits have "
        f"a deviation of {larger.mean('logit_deviation', last):.2f}, against cross entropy's "
        f"{peer.mean('logit_deviation', last):.2f}, and an image's gradient is spread evenly over "
        f"{larger.mean('support_size', last):.0f} classes. The loss asks for a lead of only 1, and "
        "gives no more of the gradient to a likely rival than to an unlikely one in the support. "
        f"Asking for a lead of 16 changes its accuracy from {paper.accuracy(last).estimate:.1f}% to "
        f"{warm.accuracy(last).estimate:.1f}%, which is {verdicts.standing(warm.lead(last), 1)} "
        "cross entropy."
    )


def _figure(results: Results, variants: list[_Variant]) -> Figure:
    figure, (left, right) = style.canvas(2)
    for own in variants:
        means = own.rows.groupby("epoch")[["test_accuracy", "logit_deviation"]].mean()
        look = style.look(own.loss, linestyle=own.line)
        look["label"] += f", {own.name}"
        left.plot(means.index, 100 * means["test_accuracy"], **look)
        right.plot(means.index, means["logit_deviation"], **look)
    left.set(
        xlabel="epoch", ylabel="test accuracy (%)", title="CIFAR-100: two changes to the recipe"
    )
    right.set(xlabel="epoch", ylabel="standard deviation", title="The logits", yscale="log")
    style.legend_below(left, columns=1)
    caption = "The two changes, which are not in the paper. Each line is a mean over the seeds."
    return style.save(figure, results, "cifar100_lag", caption)


def parts(results: Results) -> list[str | Figure]:
    if not results.has("lag") or len(results.missing):
        return []
    lag = results.table("test_accuracy", *_SHOWN, file="lag.csv")
    variants, last = _variants(results, lag), int(lag["epoch"].max())
    return [
        "### Why familywise lags",
        f"We tried two changes on the narrow network, for {last} epochs of {lag['seed'].nunique()} "
        "seeds. `reps_rel` sets DoG's first step, and DoG's authors advise 1e-4 in place of the "
        "paper's 1e-6 where a network has batch norm. `temperature` is the margin by which the "
        "familywise loss wants the true class to lead, and is 1 in the paper.",
        *filter(None, [_explanation(variants, last)]),
        _table(variants, last),
        "A lead is over cross entropy with the same `reps_rel` and seed. κ̄ and the standard "
        "deviation of an image's logits are means over the last epoch's training images.",
        _figure(results, variants),
    ]
