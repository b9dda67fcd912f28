"""Table 1 with its Wald tests, and what the paper leaves out."""

from collections.abc import Iterator
from typing import Any

import pandas as pd
from scipy import stats

from .. import markup, style, verdicts
from ..markup import Figure, Section
from ..stored import Results, write_csv, write_text
from ..verdicts import Claim, Interval

TITLE = "Linear classifiers on the UCI collection"
QUESTION = (
    "Which loss gives the more accurate linear classifier under Prodigy, on a collection of small "
    "tabular data sets?"
)
CHOICES = """\
- Each step uses the whole training set. The paper does not say how long it trains, so we score
  at 100, 300 and 1,000 iterations.
- A set with no test file uses the first pair of its folds. Each file is standardised by its own
  mean and deviation, since in 11 sets only one of the two files is.
- Ties are counted on numbers of correct rows.
- Arora's panel, the subset that the paper's caption names, is taken to be the sets with no test file and
  at most 5,000 rows."""

_READING = """\
A loss wins a set if its median test accuracy over the seeds is the higher. Familywise's share is its
part of the wins, with ties left out, and it has one interval for each length of training.
[UCI-metadata.csv](uci/UCI-metadata.csv) describes each set, and
[UCI-accuracy-table.csv](uci/UCI-accuracy-table.csv) has its accuracies after the longest training."""

_FEW, _MANY = "< 30", "≥ 30"
_PAPER = {_FEW: (22, 44, 20), _MANY: (15, 9, 10)}  # Familywise's wins, cross entropy's, and ties.
_METADATA = [
    "rows",
    "features",
    "classes",
    "has_test_file",
    "train_rows",
    "validation_rows",
    "test_rows",
]


def _scores(results: Results) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Each set's facts, and its median number of correct test rows for each loss and length."""
    sets = results.notes(*_METADATA).groupby("dataset")[_METADATA].first()
    sets = sets.astype(int).astype({"has_test_file": bool})
    sets["arora_panel"] = ~sets["has_test_file"] & (sets["rows"] <= 5000)
    medians = results.table("test_correct").pivot_table(
        "test_correct", ["dataset", "iterations"], "loss", "median"
    )
    losses = list(dict.fromkeys([*style.PAIR, *medians.columns]))
    return sets, medians.reindex(columns=losses)


def _groups(pairs: pd.DataFrame) -> Iterator[tuple[str, int, pd.DataFrame]]:
    for group in _PAPER:
        for iterations in sorted(pairs["iterations"].unique()):
            many = pairs["features"] >= 30
            yield (
                group,
                iterations,
                pairs[(many == (group == _MANY)) & (pairs["iterations"] == iterations)],
            )


def _wald_row(wins: int, losses: int, ties: int) -> dict[str, Any]:
    share, p_value = verdicts.wald(wins, losses)
    counts = {"familywise": wins, "cross_entropy": losses, "ties": ties}
    return counts | {
        "share": share.estimate,
        "ci_low": share.low,
        "ci_high": share.high,
        "p_value": p_value,
    }


def _wald_table(pairs: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for group, iterations, own in _groups(pairs):
        counts = (
            int(outcome.sum()) for outcome in (own["lead"] > 0, own["lead"] < 0, own["lead"] == 0)
        )
        rows.append({"features": group, "iterations": iterations, **_wald_row(*counts)})
    return pd.DataFrame(rows)


def _share(row: Any) -> Interval:
    return Interval(row["share"], row["ci_low"], row["ci_high"])


def _table_1(
    results: Results, wald: pd.DataFrame, name: str, caption: str, with_paper: bool
) -> str:
    header = [
        "features",
        "iterations",
        "familywise wins",
        "cross entropy wins",
        "ties",
        "familywise's share",
        "p",
    ]
    rows = []
    for group, own in wald.groupby("features"):
        paper: list[Any] = [
            {"iterations": "the paper", **_wald_row(*_PAPER[str(group)])}
        ] * with_paper
        for row in [*own.to_dict("records"), *paper]:
            tested = (
                [f"{_share(row):.3f}", f"{row['p_value']:.4f}"]
                if pd.notna(row["share"])
                else ["", ""]
            )
            rows.append(
                [
                    group,
                    row["iterations"],
                    row["familywise"],
                    row["cross_entropy"],
                    row["ties"],
                    *tested,
                ]
            )
    markdown = f"{markup.markdown_table(header, rows)}\n\n{markup.text(caption)}"
    write_text(f"{markdown}\n", results.folder / f"{name}.md")
    write_text(markup.latex_table(header, rows, caption), results.folder / f"{name}.tex")
    return markdown


def _gaps(results: Results) -> str:
    """Which of the paper's sets and seeds the tables lack."""
    if results.reduced:
        return f" Made from stand-in data with profile={results.profile}: none of the paper's sets."
    study, names = results.only(stage="study").runs, []
    for name, own in study.groupby("dataset"):
        lacking = own[~own["finished"]]
        runs = ", ".join(
            f"{loss} seed {seed}"
            for loss, seed in zip(lacking["loss"], lacking["seed"], strict=True)
        )
        names += [str(name) if len(lacking) == len(own) else f"{name} ({runs})"] * bool(
            len(lacking)
        )
    return f" Missing: {'; '.join(names)}." if names else ""


def _p_value(pairs: pd.DataFrame) -> float:
    return float(stats.wilcoxon(pairs["points"]).pvalue) if pairs["lead"].any() else float("nan")


def _wilcoxon(results: Results, pairs: pd.DataFrame) -> str:
    rows = []
    whole = (("all", iterations, own) for iterations, own in pairs.groupby("iterations"))
    for group, iterations, own in (*whole, *_groups(pairs)):
        rows.append(
            (group, iterations, len(own), *verdicts.mean_interval(own["points"]), _p_value(own))
        )
    columns = ["features", "iterations", "sets", "mean_points", "ci_low", "ci_high", "p_value"]
    write_csv(pd.DataFrame(rows, columns=columns), results.folder / "wilcoxon.csv")
    header = ["features", "iterations", "sets", "familywise's mean lead (points)", "Wilcoxon's p"]
    return markup.markdown_table(
        header, ([*r[:3], f"{Interval(*r[3:6]):+.2f}", f"{r[6]:.4f}"] for r in rows)
    )


def _scatter(results: Results, pairs: pd.DataFrame) -> Figure:
    figure, panels = style.canvas(pairs["iterations"].nunique(), 3.2, sharey=True)
    for axes, (iterations, own) in zip(panels, pairs.groupby("iterations"), strict=True):
        for loss, won in zip(style.PAIR, (own["lead"] > 0, own["lead"] < 0), strict=True):
            look = style.look(
                loss, label=f"{style.label(loss)} wins", linestyle="", marker="o", markersize=3
            )
            axes.plot(own["features"][won], own["points"][won], **look)
        tied = own[own["lead"] == 0]
        axes.plot(tied["features"], tied["points"], "x", color="#777777", markersize=3, label="tie")
        axes.axvline(30, color="black", linewidth=0.8, linestyle=":")
        axes.set(xscale="log", xlabel="features", title=f"{iterations:,} iterations")
        axes.tick_params(which="minor", labelbottom=False)
    panels[0].set_ylabel("familywise's lead (points of accuracy)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=3)
    caption = "Each set's difference in median test accuracy, against its number of features."
    return style.save(
        figure, results, "uci_difference", caption, "The dotted line is at 30 features."
    )


def _papers_share(wald: pd.DataFrame, group: str) -> tuple[float, int, int]:
    """The paper's share, how many of our intervals hold it, and how many we have."""
    share = verdicts.wald(*_PAPER[group][:2])[0].estimate
    rows = wald[wald["features"] == group].to_dict("records")
    answers = [verdicts.contains(_share(row), share) for row in rows]
    return share, answers.count("yes"), sum(map(bool, answers))


def _claim(wald: pd.DataFrame, group: str, text: str) -> Claim:
    rows = wald[wald["features"] == group].to_dict("records")
    judge = verdicts.below if group == _FEW else verdicts.above
    ours = ", ".join(
        f"{_share(row):.2f} at {row['iterations']:,}" for row in rows if pd.notna(row["share"])
    )
    share, held, count = _papers_share(wald, group)
    variants = {row["iterations"]: judge(_share(row), 0.5) for row in rows}
    verdict = verdicts.across("how long one trains", variants)
    inside = {0: "no, whatever the training length", count: "yes, at every training length"}
    return Claim(
        "Table 1",
        text,
        f"familywise has {share:.2f} of the wins",
        f"it has {ours} iterations" if ours else "no set has a winner",
        verdict._replace(reason=verdict.reason or "this is so at every training length"),
        "Wald's interval of the share, against a half",
        inside.get(held, f"at {held} of {count} training lengths") if count else "",
    )


def _comparison(pairs: pd.DataFrame) -> Claim:
    leads = {n: verdicts.mean_interval(own["points"]) for n, own in pairs.groupby("iterations")}
    longest = pairs["iterations"].max()
    return Claim(
        "Abstract",
        "On the UCI sets familywise beats cross entropy",
        "ahead",
        f"{leads[longest]:+.2f} points at {longest:,} iterations",
        verdicts.across("how long one trains", {n: verdicts.above(x) for n, x in leads.items()}),
    )


def _finding(pairs: pd.DataFrame, wald: pd.DataFrame) -> str:
    last = pairs[pairs["iterations"] == pairs["iterations"].max()]
    lead = verdicts.standing(verdicts.mean_interval(last["points"]))
    test = f" (Wilcoxon's p = {_p_value(last):.3f})" if last["lead"].any() else ""
    sentences = [
        f"Over {len(last)} UCI data sets familywise ends on average {lead} cross entropy{test}."
    ]
    for group, name in ((_FEW, "with fewer than 30 features"), (_MANY, "with 30 or more features")):
        share, held, count = _papers_share(wald, group)
        where = {0: "outside all", count: "inside all"}.get(held, f"inside {held} of")
        if count:
            sentences.append(
                f"On sets {name} the paper gives it {share:.0%} of the wins, which lies {where} our "
                "intervals."
            )
    return " ".join(sentences)


def section(results: Results) -> Section:
    sets, medians = _scores(results)
    write_csv(sets.reset_index(), results.folder / "UCI-metadata.csv")
    longest = medians.xs(medians.index.get_level_values("iterations").max(), level="iterations")
    write_csv(
        longest.div(sets["test_rows"], axis=0).reset_index(),
        results.folder / "UCI-accuracy-table.csv",
    )

    lead = (medians["familywise"] - medians["cross_entropy"]).dropna()
    pairs = lead.rename("lead").reset_index().join(sets, "dataset")
    if pairs.empty:
        return Section([], [f"No data set has runs of both losses.{markup.text(_gaps(results))}"])
    pairs["points"] = 100 * pairs["lead"] / pairs["test_rows"]
    panel = pairs[pairs["arora_panel"]]
    wald, body = _wald_table(pairs), [_READING]
    for name, csv, own, what in (
        ("table1", "wald", pairs, "Table 1:"),
        ("table1-arora", "wald-arora", panel, "Arora's panel:"),
    ):
        if len(own):
            caption = (
                f"{what} wins over {own['dataset'].nunique()} data sets, "
                f"with 95% Wald intervals and binomial p-values.{_gaps(results)}"
            )
            write_csv(table := _wald_table(own), results.folder / f"{csv}.csv")
            body.append(_table_1(results, table, name, caption, with_paper=own is pairs))
    body.append(
        "The paper's rows are computed here from its counts. The intervals that it prints, (0.464, 0.990) and\n"
        "(0.540, 0.825), belong to other counts, and its caption says 90 sets where its cells add up to 120."
    )
    claims = [
        _claim(wald, _FEW, "Under 30 features cross entropy wins, significantly"),
        _claim(wald, _MANY, "From 30 features up familywise wins, though not significantly"),
    ]
    body.append(
        "Counting wins ignores their size. The next table, which is not in the paper, gives the mean "
        "lead with Student's interval, and Wilcoxon's signed-rank test."
    )
    return Section(
        claims,
        [*body, _wilcoxon(results, pairs), _scatter(results, pairs)],
        finding=_finding(pairs, wald),
        comparison=_comparison(pairs),
    )
