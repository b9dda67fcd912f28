"""Fine-tuning a language model with the fused output layer. The papers make no claim about it."""

from dataclasses import replace
from typing import Any

import pandas as pd

from .. import markup, race, style
from ..markup import Section
from ..stored import Results, write_csv

TITLE = "Fine-tuning a language model"
QUESTION = (
    "Can another loss fine-tune the language model distilgpt2 as well as cross entropy, and sooner?"
)
HAS_CLAIMS = False
CHOICES = """\
- "The race" in `docs/experiments.md` has the whole protocol.
- The text is Python's reference topics without repeated paragraphs. 5% is held out for validation
  and to fit a temperature, and another 5% for testing; each is cut to 4,096 tokens."""

_COLUMNS = {
    "step_seconds": ("step (s)", ".2f"),
    "optimizer_seconds": ("of which the optimizer (s)", ".2f"),
    "peak_megabytes": ("peak memory (MB)", ",.0f"),
    "best_accuracy": ("best accuracy", ".1%"),
    "final_accuracy": ("final accuracy", ".1%"),
    "worst_seed": ("worst seed", ".1%"),
    "best_seed": ("best seed", ".1%"),
    "seconds_to_cross_entropy_best": ("time to cross entropy's best (s)", ".0f"),
    "temperature": ("temperature", ".3f"),
    "perplexity": ("perplexity", ".1f"),
}


def _summary(curves: pd.DataFrame) -> pd.DataFrame:
    """From each loss's curve, averaged over the seeds."""
    means = curves.groupby(["loss", "step"], as_index=False).mean(numeric_only=True)
    goal, rows = means.loc[means["loss"] == "cross_entropy", "test_accuracy"].max(), []
    for loss, own in means.groupby("loss"):
        last = own.iloc[-1]
        ends = curves.loc[(curves["loss"] == loss) & (curves["step"] == last["step"])]
        values = (
            last["train_seconds"] / last["step"],
            last["optimizer_seconds"] / last["step"],
            own["peak_bytes"].max() / 1e6,
            own["test_accuracy"].max(),
            last["test_accuracy"],
            ends["test_accuracy"].min(),
            ends["test_accuracy"].max(),
            own.loc[own["test_accuracy"] >= goal, "train_seconds"].min(),
            last["temperature"],
            last["perplexity"],
        )
        rows.append([loss, *values])
    return pd.DataFrame(rows, columns=["loss", *_COLUMNS])


def _under_prodigy(results: Results) -> Section:
    """The stage `fine_tuning`, which release 0.1.0 stored."""
    curves = results.table(
        "test_accuracy",
        "support_size",
        "train_seconds",
        "optimizer_seconds",
        "temperature",
        "perplexity",
        "peak_bytes",
    ).query("optimizer == 'prodigy'")
    figure, (left, right) = style.canvas(2)
    for (loss, seed), run in curves.groupby(["loss", "seed"]):
        look: dict[str, Any] = style.look(str(loss), marker=".") | (
            {"label": None} if seed != curves["seed"].min() else {}
        )
        left.plot(run["train_seconds"], 100 * run["test_accuracy"], **look)
        right.plot(run["step"], run["support_size"], **look)
    left.set(xlabel="training time (s)", ylabel="held-out next-token accuracy (%)")
    right.set(xlabel="step", ylabel=r"mean support size $\bar{κ}$ (tokens)", ylim=(0, None))
    left.legend()
    caption = (
        "Fine-tuning with `linear_familywise_loss`, and with a linear layer and cross entropy. "
        "Each line is one seed."
    )
    drawn = style.save(figure, results, "language", caption)

    summary = _summary(curves)
    write_csv(summary, results.folder / "table.csv")
    rows = (
        [
            style.label(row["loss"]),
            *(
                "not reached" if pd.isna(row[key]) else format(row[key], spec)
                for key, (_, spec) in _COLUMNS.items()
            ),
        ]
        for row in summary.to_dict("records")
    )
    table = markup.markdown_table(["loss", *(title for title, _ in _COLUMNS.values())], rows)
    note = (
        "The figures are means over the seeds. Memory is the whole process's. "
        "Perplexity is after temperature scaling."
    )
    recipe = "These runs are of release 0.1.0's recipe: float32 under Prodigy, with no validation."
    finding = "When Prodigy fine-tunes distilgpt2, " + ", and ".join(
        f"{markup.text(style.label(row['loss']))} predicts {row['final_accuracy']:.1%} of the next "
        f"tokens and takes {row['step_seconds']:.2f} s a step"
        for row in summary.to_dict("records")
    )
    return Section(
        [], ["### Under Prodigy", recipe, drawn, table, note], results.profile, f"{finding}."
    )


def section(results: Results) -> Section:
    raced = race.section(results)
    raced.body = raced.body or ["The race on this model has no results yet. Run `make language`."]
    released = Results.load(results.folder, results.figures, ["fine_tuning"])
    if not released.has("fine_tuning"):
        return raced
    earlier = _under_prodigy(released)
    return replace(raced if raced.finding else earlier, body=raced.body + earlier.body)
