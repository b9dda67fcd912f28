"""The slides' table of label proportion estimation, and the four losses in two classes."""

import math
from collections.abc import Iterator, Mapping

import pandas as pd
import torch

import pyfamilywise

from .. import markup, style, verdicts
from ..markup import Figure, Section
from ..stored import Results, write_csv, write_text
from ..verdicts import Claim

TITLE = "Label proportion estimation"
QUESTION = "Do Fitzpatrick losses predict each label's share of an example as well as Fenchel-Young losses?"
CHOICES = """\
- Rows with no label are dropped, and each row's labels are scaled to sum to 1. Nominal features of
  more than two values are one-hot, or in a variant integer codes. Dense features are standardised on
  the training set.
- A linear model with no intercept minimises the summed loss plus λ/2 |W|². λ is chosen from 1e-4,
  1e-3, …, 1e4 on 25% of the training set, with at most 100 iterations each from the fit before.
  The refit has at most 1,000. Sets with sparse features, the large ones, are fitted in float32.
- The score is the test mean of |prediction − y|², predicting with sparsemax or softmax.
- cal500 gets a seeded 75/25 split. tmc2007-500 is a reduction of the slides' Tmc to 500 features."""

_LOSSES = ["sparsemax", "fitzpatrick_sparsemax", "logistic", "fitzpatrick_logistic"]
_SLIDES = pd.DataFrame.from_dict(
    {
        "birds": (0.531, 0.513, 0.519, 0.522),
        "cal500": (0.035, 0.035, 0.034, 0.034),
        "delicious": (0.051, 0.052, 0.056, 0.055),
        "ecthr_a": (0.514, 0.514, 0.431, 0.423),
        "emotions": (0.317, 0.318, 0.327, 0.320),
        "flags": (0.186, 0.188, 0.184, 0.187),
        "mediamill": (0.191, 0.203, 0.207, 0.220),
        "scene": (0.363, 0.355, 0.344, 0.368),
        "tmc": (0.151, 0.152, 0.161, 0.160),
        "unfair": (0.149, 0.148, 0.157, 0.158),
        "yeast": (0.186, 0.187, 0.183, 0.185),
    },
    orient="index",
    columns=_LOSSES,
)


def _two_classes(results: Results) -> Figure:
    figure, panels = style.canvas(2, sharey=True)
    margin = torch.linspace(-4, 4, 401)
    logits = torch.stack([margin, torch.zeros_like(margin)], 1)
    for axes, share in zip(panels, (1.0, 0.7), strict=True):
        target = torch.tensor([share, 1 - share]).expand_as(logits)
        for name in _LOSSES:
            loss = getattr(pyfamilywise, f"{name}_loss")
            axes.plot(margin, loss(logits, target, reduction="none"), **style.look(name))
        axes.set(xlabel="margin $z_1 - z_2$", title=f"y = ({share:g}, {1 - share:.1g})")
    panels[0].set_ylabel("loss")
    panels[0].legend()
    caption = (
        "The four losses for two classes. Each Fitzpatrick loss lies under its Fenchel-Young loss."
    )
    # The curves come from no run, so none is missing from them.
    return style.save(figure, results.only(finished=True), "proportions_two_classes", caption)


def _gaps(errors: pd.DataFrame) -> pd.DataFrame:
    return (errors - _SLIDES.reindex(errors.index)).abs()


def _cells(name: str, errors: pd.DataFrame) -> Iterator[str]:
    for loss in _LOSSES:
        error = errors[loss].get(name, math.nan)
        value = "not run" if math.isnan(error) else f"{error:.3f}"
        if name in _SLIDES.index:
            slides = _SLIDES[loss][name]
            value = f"{f'**{value}**' if abs(error - slides) > 0.01 else value} ({slides:.3f})"
        yield value


def _agreement(name: str, variants: Mapping[str, pd.DataFrame]) -> Claim:
    """Whether some sets' errors are the slides', under each encoding that was run on them."""
    gaps = {key: _gaps(errors).stack().dropna() for key, errors in variants.items()}
    gaps = {key: own for key, own in gaps.items() if len(own)}
    found = "; ".join(
        f"{key}: "
        * (len(gaps) > 1)
        + f"{(own <= 0.01).sum()} of {len(own)} cells are within 0.01, and the furthest is "
        f"{own.max():.3f} off"
        for key, own in gaps.items()
    )
    judged = {key: verdicts.within(own.max(), 0.01) for key, own in gaps.items()}
    return Claim(
        "Slides",
        f"The squared errors on {name} are as in the table",
        "the table below",
        found or "none of the slides' sets was run",
        verdicts.across("how nominal features are encoded", judged)
        if judged
        else verdicts.Verdict(verdicts.NOT_RUN),
        "0.01 of squared error, in every cell",
    )


def section(results: Results) -> Section:
    final = results.table("test_error").dropna(subset="test_error")
    ours, codes = (
        final[final["encoding"] == encoding]
        .pivot(index="dataset", columns="loss", values="test_error")
        .reindex(columns=_LOSSES)
        for encoding in ("one_hot", "codes")
    )
    slides = _SLIDES.reindex(ours.index)
    write_csv(ours.join(slides.add_prefix("slides_")).reset_index(), results.folder / "table.csv")

    names, rows = sorted(results.runs["dataset"].unique()), []
    for name in names:
        title = markup.text(name) + " (a reduction of Tmc)" * (name == "tmc2007-500")
        rows.append([title, *_cells(name, ours)])
        if name in codes.index:
            rows.append([f"{title}, with integer codes", *_cells(name, codes)])
    table = markup.markdown_table(["data set", *map(style.label, _LOSSES)], rows)
    table += (
        "\n\nMean squared error on the test set, with the slides' in parentheses. "
        "Bold is more than 0.01 from them."
    )
    if unrun := [markup.text(name) for name in names if name not in ours.index]:
        table += f"\nNot run: {', '.join(unrun)}."
    write_text(f"{table}\n", results.folder / "table.md")

    differences = [
        (ours[f"fitzpatrick_{name}"] - ours[name]).abs().mean()
        for name in ("sparsemax", "logistic")
    ]
    compared = _gaps(ours).stack().dropna()
    nominal = codes.index.intersection(_SLIDES.index).intersection(ours.index)
    claims = [
        Claim(
            "Slides",
            "Fitzpatrick and Fenchel-Young losses score alike",
            "alike",
            f"mean absolute difference in error over {len(ours)} sets: "
            f"sparsemax {differences[0]:.4f}, logistic {differences[1]:.4f}"
            if pd.notna(differences).all()
            else "too few results",
            verdicts.every(verdicts.within(gap, 0.01) for gap in differences),
            "0.01 of squared error, with no interval",
        ),
        _agreement(
            "the sets that we ran" + f", apart from {' and '.join(nominal)}," * bool(len(nominal)),
            {"one-hot": ours.drop(nominal)},
        ),
        *(
            _agreement(name, {"one-hot": ours.loc[[name]], "integer codes": codes.loc[[name]]})
            for name in nominal
        ),
    ]
    sentences = []
    if pd.notna(differences).all():
        sentences.append(
            "On label proportions a Fitzpatrick loss's squared error differs from its Fenchel-Young "
            f"loss's by {differences[0]:.3f} (sparsemax) and {differences[1]:.3f} (logistic) on average."
        )
    if len(compared):
        sentences.append(
            f"Of the {len(compared)} cells of the slides' table that we ran, "
            f"{(compared <= 0.01).sum()} agree within 0.01."
        )
    if len(nominal):
        recoded = _gaps(pd.concat([ours.drop(nominal), codes.loc[nominal]])).stack().dropna()
        sentences.append(
            f"With integer codes for nominal features, {(recoded <= 0.01).sum()} of {len(recoded)} do."
        )
    return Section(claims, [table, _two_classes(results)], finding=" ".join(sentences))
