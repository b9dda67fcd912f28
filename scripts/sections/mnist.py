"""Figure 5, and every loss on MNIST."""

import math

from .. import markup, style, verdicts
from ..markup import Section
from ..stored import Results, write_csv
from ..verdicts import Claim

TITLE = "MNIST with GDTUO"
QUESTION = "Does a small network that GDTUO trains end more accurate with the familywise loss?"
CHOICES = """\
- The recipe is the one in gdtuo's README. Its last tanh confines the logits to [-1, 1], so we also
  run it without that tanh.
- The verdicts rest on the recipe as published, which the paper says that it kept.
- The recipe's `create_graph=True` is left out: it changes no number, and leaks memory.
- The clock leaves out testing, which happens five times an epoch."""

_PAPER = {"familywise": 97.93, "cross_entropy": 97.66}
_VARIANTS = {True: "the recipe", False: "without its last tanh"}


def section(results: Results) -> Section:
    if not results.has("recipe", "ablation"):
        return Section([], ["No run of the recipe has finished."])
    curves = results.table("test_accuracy", "train_seconds")
    curves = curves.assign(accuracy=100 * curves["test_accuracy"])
    figure, panels = style.canvas(2, sharey=True)
    for axes, (last_tanh, title) in zip(panels, _VARIANTS.items(), strict=True):
        for loss in style.PAIR:
            rows = curves[(curves["loss"] == loss) & (curves["last_tanh"] == last_tanh)]
            style.band(axes, rows, "step", "accuracy", style.look(loss), x="train_seconds")
        for loss, paper in _PAPER.items():
            name = f"{style.label(loss)} in the paper, {paper}%"
            axes.axhline(paper, **style.look(loss, label=name, linestyle="--", linewidth=0.9))
        axes.set(xlabel="training time (s)", title=f"MNIST, {title}")
    panels[0].set_ylabel("test accuracy (%)")
    panels[0].legend(loc="lower right")
    caption = "**Figure 5.** Test accuracy against the training time. Dashed lines mark the paper's final medians."
    note = "Lines are medians over seeds, and bands span 20% to 80%."
    timed = results._replace(runs=results.runs[results.runs["loss"].isin(style.PAIR)])
    drawn = style.save(figure, timed, "fig5_mnist", caption, note)

    ends = curves[curves["step"] == curves["step"].max()]
    losses = list(dict.fromkeys([*style.PAIR, *ends["loss"]]))
    final = {
        last_tanh: ends[ends["last_tanh"] == last_tanh]
        .pivot(index="seed", columns="loss", values="accuracy")
        .reindex(columns=losses)
        for last_tanh in _VARIANTS
    }
    leads = {
        (last_tanh, loss): verdicts.mean_interval(table[loss] - table["cross_entropy"])
        for last_tanh, table in final.items()
        for loss in losses
    }
    summary = ends.groupby(["last_tanh", "loss"])["test_accuracy"].agg(
        ["median", "min", "max", "count"]
    )
    write_csv(summary.reset_index(), results.folder / "accuracy.csv")
    table = markup.markdown_table(
        [
            "loss",
            *(
                name
                for title in _VARIANTS.values()
                for name in (f"median (%), {title}", "points over cross entropy")
            ),
        ],
        (
            [markup.text(style.label(loss))]
            + [
                cell
                for v in _VARIANTS
                for cell in (
                    f"{final[v][loss].median():.2f}" if final[v][loss].count() else "–",
                    f"{leads[v, loss]:+.2f}" * (loss != "cross_entropy"),
                )
            ]
            for loss in losses
        ),
    )
    lead, bare = leads[True, "familywise"], leads[False, "familywise"]
    claimed = _PAPER["familywise"] - _PAPER["cross_entropy"]
    ahead = Claim(
        "Figure 5",
        "On MNIST familywise ends ahead",
        f"by {claimed:.2f} points",
        f"{lead:+.2f} points; without the last tanh {bare:+.2f}",
        verdicts.above(lead)._replace(
            reason=f"without the last tanh it is {verdicts.above(bare).word}"
        ),
        "Student's interval over seeds, with the last tanh",
        verdicts.contains(lead, claimed),
    )
    medians = {loss: verdicts.median_interval(final[True][loss]) for loss in _PAPER}
    values = [
        Claim(
            "Figure 5",
            f"On MNIST {style.label(loss)} reaches {paper}%",
            f"median {paper}%",
            f"median {medians[loss]:.2f}",
            verdicts.within(medians[loss].estimate - paper, 0.5),
            "0.5 points from the median, not its interval (from the seeds' ranks)",
            verdicts.contains(medians[loss], paper),
        )
        for loss, paper in _PAPER.items()
    ]
    section = Section([ahead, *values], [drawn, table])
    if not math.isnan(lead.estimate):
        section.comparison = ahead._replace(ours=f"{lead:+.2f} points")
        section.finding = (
            f"On MNIST familywise ends {verdicts.standing(lead)} cross entropy, where the paper has it "
            f"{claimed:.2f} ahead. Its median accuracy is {medians['familywise'].estimate:.2f}%, against "
            f"the paper's {_PAPER['familywise']}%."
        )
        if not math.isnan(bare.estimate):
            section.finding += f" Without the network's last tanh, its lead is {bare:+.2f} points."
    return section
