"""Figure 5, and every loss on MNIST."""

from .. import markup, style, verdicts
from ..markup import Section
from ..stored import Results, write_csv
from ..verdicts import Claim

TITLE = "MNIST with GDTUO"
CHOICES = """\
- The recipe is the one in gdtuo's README. Its last tanh confines the logits to [-1, 1], so we also
  run it without. The verdicts rest on the recipe as published, which the paper says that it kept.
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
        axes.set(xlabel="training time (s)", title=f"MNIST, {title}")
    panels[0].set_ylabel("test accuracy (%)")
    panels[0].legend(loc="lower right")
    caption = "**Figure 5.** Test accuracy against the training clock."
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
                    f"{final[v][loss].median():.2f}",
                    f"{leads[v, loss]:+.2f}" * (loss != "cross_entropy"),
                )
            ]
            for loss in losses
        ),
    )
    ahead = {variant: verdicts.above(leads[variant, "familywise"]) for variant in _VARIANTS}
    claims = [
        Claim(
            "Figure 5",
            "On MNIST familywise ends ahead",
            f"by {_PAPER['familywise'] - _PAPER['cross_entropy']:.2f} points",
            f"{leads[True, 'familywise']:+.2f} points; without the last tanh {leads[False, 'familywise']:+.2f}",
            ahead[True]._replace(reason=f"without the last tanh, {ahead[False].word}"),
        )
    ]
    for loss, paper in _PAPER.items():
        median = final[True][loss].median()
        ours = f"median {median:.2f}%, mean {verdicts.mean_interval(final[True][loss]):.2f}"
        text = f"On MNIST {style.label(loss)} reaches {paper}%"
        claims.append(
            Claim("Figure 5", text, f"median {paper}%", ours, verdicts.within(median - paper, 0.5))
        )
    return Section(claims, [drawn, table])
