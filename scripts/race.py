"""The race's tables, results/race.csv and its figure, which span two experiments."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from . import markup, style
from .markup import Figure, Section
from .stored import PROFILES, Results, write_csv

TARGET = 0.98  # Of cross entropy's best validation score.
CONTENDERS = ["cross_entropy", "sampled_softmax", "retrieval_cross_entropy", "familywise"]
_OPTIONS = ["criterion.negatives", "criterion.samples", "criterion.temperature"]
_OURS = "This race is ours, and is in neither the paper nor the slides."
_TERMS = f"""\
Each task trains one model with each loss, and times how soon it reaches the **target**, which is
{TARGET:.0%} of cross entropy's best validation score. **Sampled softmax** scores only the true class and
some random ones. **Retrieval cross entropy** is `linear_retrieval_cross_entropy`, which estimates
cross entropy's gradient from a sample of the classes. Higher scores are better, except for
perplexity. "The race" in `docs/experiments.md` describes the tasks and their scores."""


class Task(NamedTuple):
    experiment: str
    stages: list[str]  # That which tries the options, and that which adds seeds to the best.
    score: str
    logged: dict[str, str]  # Each test score's column in race.csv, and in curves.csv.


_HITS = {"score": "test_score", "top1": "test_top1", "top10": "test_top10"}
TASKS = {
    "wn18rr": Task(
        "catalogues", ["wn18rr_options", "wn18rr_seeds"], "Hits@1", _HITS | {"mrr": "test_mrr"}
    ),
    "beauty": Task("catalogues", ["beauty_options", "beauty_seeds"], "NDCG@10", _HITS),
    "distilgpt2": Task(
        "language",
        ["options", "seeds"],
        "top-1",
        _HITS | {"score": "test_accuracy", "top1": "test_accuracy", "perplexity": "perplexity"},
    ),
}
_OTHER_SCORES = {
    "top1": ("top-1", ".4f"),
    "top10": ("top-10", ".4f"),
    "mrr": ("MRR@100", ".4f"),
    "perplexity": ("perplexity", ".1f"),
}
_COSTS = {
    "seconds_to_target": ("time to the target (s)", ".1f"),
    "share_of_cross_entropy_time": ("as a share of cross entropy's", ".2f"),
    "step_milliseconds": ("step (ms)", ".1f"),
    "peak_megabytes": ("peak memory (MB)", ",.0f"),
}


def _curves(results: Results, name: str) -> pd.DataFrame:
    """What a task's runs logged, with each one's `option`, and whether that was `chosen`."""
    task, keys = TASKS[name], ["loss", *_OPTIONS, "seed"]
    keys.append("task" if task.experiment == "catalogues" else "optimizer")
    runs = results.runs[results.runs["stage"].isin(task.stages)]
    columns = ["validation_score", "train_seconds", "peak_bytes", *task.logged.values()]
    curves = results.table(*dict.fromkeys(columns)).astype(dict.fromkeys(_OPTIONS, float))
    curves = curves.merge(runs[[*keys, "stage"]].astype(dict.fromkeys(_OPTIONS, float)), on=keys)
    curves["option"] = [
        " ".join(f"{key.partition('.')[2]}={x:g}" for key, x in row.items() if pd.notna(x))
        for row in curves[_OPTIONS].to_dict("records")
    ]
    # An option counts as chosen once it has been run with a further seed.
    chosen = curves["stage"].eq(task.stages[1]).groupby([curves["loss"], curves["option"]])
    return curves.assign(chosen=chosen.transform("any"))


def _contenders(curves: pd.DataFrame) -> Iterator[tuple[str, pd.DataFrame]]:
    chosen = curves[curves["chosen"]]
    for loss in sorted({*chosen["loss"]}, key=lambda x: ([*CONTENDERS, x].index(x), x)):
        yield loss, chosen[chosen["loss"] == loss]


def _mean_curve(own: pd.DataFrame) -> pd.DataFrame:
    return own.groupby("step")[["train_seconds", "validation_score"]].mean()


def _target(curves: pd.DataFrame) -> float:
    own = curves[curves["chosen"] & (curves["loss"] == "cross_entropy")]
    return TARGET * _mean_curve(own)["validation_score"].max()


def seconds_to(target: float, curve: pd.DataFrame) -> float:
    """When the straight lines between the validations first reach `target`. NaN if they never do."""
    (reached,) = np.nonzero(curve["validation_score"].to_numpy() >= target)
    if not len(reached):
        return math.nan
    around = curve.iloc[max(0, reached[0] - 1) : reached[0] + 1]
    return float(np.interp(target, around["validation_score"], around["train_seconds"]))


def _standings(results: Results, name: str, curves: pd.DataFrame) -> pd.DataFrame:
    target, rows = _target(curves), []
    for loss, own in _contenders(curves):
        ends = own[own["step"] == own["step"].max()]
        row: dict[str, Any] = {"profile": results.profile, "task": name, "loss": loss}
        row |= {"option": own["option"].iloc[0], "seeds": len(ends)}
        for column, logged in TASKS[name].logged.items():
            row |= {column: ends[logged].mean(), f"{column}_std": ends[logged].std()}
        rows.append(
            row
            | {
                "best_validation_score": _mean_curve(own)["validation_score"].max(),
                "target": target,
                "seconds_to_target": seconds_to(target, _mean_curve(own)),
                "step_milliseconds": 1000 * (ends["train_seconds"] / ends["step"]).mean(),
                "peak_megabytes": own.groupby("seed")["peak_bytes"].max().mean() / 1e6,
                "hardware": results.hardware,
            }
        )
    table = pd.DataFrame(rows)
    seconds = table["seconds_to_target"]
    reference = seconds[table["loss"] == "cross_entropy"].max()
    table.insert(len(table.columns) - 3, "share_of_cross_entropy_time", seconds / reference)
    return table


def _tables(results: Results, name: str) -> Iterator[str]:
    curves, task = _curves(results, name), TASKS[name]
    others = {k: x for k, x in _OTHER_SCORES.items() if k in task.logged}
    shown = {k: x for k, x in others.items() if task.logged[k] != task.logged["score"]} | _COSTS
    standings = _standings(results, name, curves)
    rows = (
        [
            markup.text(style.label(row["loss"])),
            row["option"],
            f"{row['score']:.4f} ± {row['score_std']:.4f}",
            *("–" if pd.isna(row[k]) else format(row[k], spec) for k, (_, spec) in shown.items()),
        ]
        for row in standings.to_dict("records")
    )
    yield f"### {name}"
    header = ["loss", "chosen option", task.score, *(title for title, _ in shown.values())]
    yield markup.markdown_table(header, rows)
    yield (
        "Scores are on the test set: the mean over the seeds, ± their standard deviation. The target "
        f"is a validation score of {_target(curves):.4f}, and a dash means that it was not reached. "
        "The options were chosen from these runs of one seed:"
    )
    tried = curves[(curves["stage"] == task.stages[0]) & (curves["option"] != "")]
    trials = (
        [
            markup.text(style.label(str(loss))),
            option,
            f"{own['validation_score'].max():.4f}",
            f"{1000 * own['train_seconds'].max() / own['step'].max():.1f}",
        ]
        for (loss, option), own in tried.groupby(["loss", "option"], sort=False)
    )
    yield markup.markdown_table(["loss", "option", "best validation score", "step (ms)"], trials)


def _raced(results: Results) -> dict[str, Results]:
    """The tasks that have results, in this experiment's folder or in the other's beside it."""
    found = {}
    for name, task in TASKS.items():
        if (folder := results.folder.with_name(task.experiment)).joinpath("runs.csv").exists():
            own = Results.load(folder, results.figures, task.stages)
            if own.has(task.stages[1]):
                found[name] = own
    return found


def _overview(results: Results, raced: dict[str, Results]) -> Figure:
    """Write race.csv, and draw the figure."""
    figure, panels = style.canvas(len(raced), width=4.0)
    standings = []
    for axes, (name, own_results) in zip(panels, raced.items(), strict=True):
        curves = _curves(own_results, name)
        standings.append(_standings(own_results, name, curves))
        for loss, own in _contenders(curves):
            mean, scores = _mean_curve(own), own.groupby("step")["validation_score"]
            look = style.look(loss, label=f"{style.label(loss)} {own['option'].iloc[0]}")
            axes.plot(mean["train_seconds"], mean["validation_score"], **look)
            axes.fill_between(
                mean["train_seconds"],
                scores.min(),
                scores.max(),
                color=look["color"],
                alpha=0.2,
                lw=0,
            )
        axes.axhline(_target(curves), color="#444444", linestyle=":", linewidth=1, label="target")
        axes.set(title=name, xlabel="training time (s)", ylabel=f"validation {TASKS[name].score}")
        style.legend_below(axes, columns=1)
    table = pd.concat(standings)
    scores = [column + end for column in _OTHER_SCORES for end in ("", "_std")]
    first = ["profile", "task", "loss", "option", "seeds", "score", "score_std"]
    table = table.reindex(columns=[*dict.fromkeys([*first, *scores, *table.columns])])
    write_csv(table, results.folder.with_name("race.csv"))

    note = f"{_OURS} Lines are means over the seeds, and bands span them."
    caption = (
        f"{note} The target is {TARGET:.0%} of cross entropy's best. `race.csv` has the numbers."
    )
    together = results._replace(runs=pd.concat([own.runs for own in raced.values()]))
    return style.save(figure, together, "race", caption, note)


def _finding(results: Results, name: str) -> str:
    standings = _standings(results, name, _curves(results, name))
    times = {
        markup.text(style.label(row["loss"])): row["seconds_to_target"]
        for row in standings.sort_values("seconds_to_target").to_dict("records")
    }
    if style.label("cross_entropy") not in times:
        return ""
    reached = [
        f"{seconds:.1f} s with {loss}" for loss, seconds in times.items() if pd.notna(seconds)
    ]
    missed = [loss for loss, seconds in times.items() if pd.isna(seconds)]
    listed = " and ".join(filter(None, [", ".join(reached[:-1]), *reached[-1:]]))
    return (
        f"On {name}, reaching {TARGET:.0%} of cross entropy's best validation score takes "
        f"{listed}." + f" It is not reached with {' or '.join(missed)}." * bool(missed)
    )


def section(results: Results) -> Section:
    """An experiment's share of the report. The one with the last task also shows the figure."""
    raced = _raced(results)
    if not (own := [name for name in raced if TASKS[name].experiment == results.folder.name]):
        return Section()
    body: list[str | Figure] = [_TERMS] * (own[0] == next(iter(raced)))
    body += [part for name in own for part in _tables(raced[name], name)]
    if own[-1] == [*raced][-1]:
        body += ["### The race on every task", _overview(results, raced)]
    finding = " ".join(filter(None, (_finding(raced[name], name) for name in own)))
    return Section([], body, min((raced[x].profile for x in own), key=PROFILES.index), finding)
