"""CIFAR-100: which runs stand for the paper's, and the table of final accuracies."""

import pandas as pd

from .. import markup, style, verdicts
from ..markup import Figure, Section
from ..stored import Results
from ..verdicts import Interval
from . import cifar100_claims as claims
from . import cifar100_figures as figures
from . import cifar100_lag

TITLE = "CIFAR-100 with ResNet18 and DoG"
QUESTION = "Does familywise start behind cross entropy and end ahead, when DoG trains a ResNet18?"
CHOICES = """\
- The paper says only "ResNet18". The usual one for small images has a 3 × 3 convolution with no
  max-pool as its first layer, or stem. torchvision's has a 7 × 7 convolution and a max-pool.
- The narrow network, of `profile=cpu`, is the usual one at a quarter of the width, with a stem of
  stride 2. It trains for 30 epochs.
- Images are cropped at random from 4 pixels of padding, flipped, and normalised per channel.
- The body runs in bfloat16 where the hardware has it, and the last layer in float32.
- The figures show the model. The table also has DoG's running average of its weights.
- κ̄ and its estimates are means over an epoch's training batches.
- "Starts behind" is judged a tenth of the way through training.
- `optimizer=sgd` is Nesterov momentum 0.9, weight decay 5e-4 and one cycle up to 0.1, for 12 epochs."""

_STOCK = "torchvision's ResNet18"
_LOGGED = (
    "test_accuracy",
    "averaged_test_accuracy",
    "support_size",
    "support_theorem5",
    "support_root",
)


def _network(results: Results) -> str:
    return "the narrow ResNet18" if results.reduced else "the usual ResNet18"


def _final_accuracies(recipes: list[tuple[str, str, pd.DataFrame]]) -> str:
    rows = []
    for network, optimizer, own in recipes:
        columns = {optimizer: "test_accuracy"}
        if optimizer == "DoG":
            columns["DoG's averaged model"] = "averaged_test_accuracy"
        for recipe, column in columns.items() if len(own) else ():
            final = claims.by_loss(own, last := own["epoch"].max(), column)
            means = (f"{verdicts.mean_interval(final[loss]):.1f}" for loss in style.PAIR)
            rows.append([network, recipe, last, len(final), *means, f"{claims.lead(final):+.1f}"])
    header = ["network", "recipe", "epochs", "seeds", "familywise (%)", "cross entropy (%)"]
    return markup.markdown_table([*header, "difference (points)"], rows)


def _finding(network: str, leads: dict[int, Interval]) -> str:
    if pd.isna((lead := leads[max(leads)]).estimate):
        return ""
    return (
        f"On CIFAR-100 with {network}, familywise is {verdicts.standing(lead, 1)} cross entropy "
        f"after epoch {max(leads)}, where the paper has it ahead after epoch 200."
    )


def _unrun(has_long: bool) -> str:
    if has_long:
        return (
            f"The long runs are one seed of {_STOCK}. More seeds, and the usual ResNet18 at full "
            "width, have not been run in full."
        )
    return (
        f"The paper's 200 epochs have not been run in full, with the usual ResNet18 or with {_STOCK}. "
        "These shorter runs of a narrower network cannot say how they would end."
    )


def section(results: Results) -> Section:
    def stages(*names: str) -> Results:
        return Results.load(results.folder, results.figures, list(names))

    seeds, ablation, long = stages("timed", "replicates"), stages("sgd"), stages("long")
    curves = seeds.table(*_LOGGED, *["train_seconds"] * seeds.has("timed"))
    sgd = ablation.table("test_accuracy", file="sgd.csv")
    has_long = long.has("long") and long.missing.empty
    stock = long.table(*_LOGGED, "train_seconds", file="long.csv")

    section, network = Section([claims.gdtuo(stages("gdtuo"))], [], seeds.profile), _network(seeds)
    if (curves["loss"] == "familywise").any():
        leads = claims.leads_over_seeds(curves)
        starts, ends = claims.course(network, leads, one_seed=False)
        own = [starts, ends, claims.support_falls(network, curves)]
        own.append(claims.estimate_follows(network, curves))
        section.claims += [claim._replace(profile=seeds.profile) for claim in own]
        section.finding = _finding(network, leads)
        section.comparison = ends if section.finding else None
    if has_long:
        leads = claims.leads_over_images(long, stock)
        starts, ends = claims.course(_STOCK, leads, one_seed=True)
        own = [starts, ends, claims.estimate_follows(_STOCK, stock)]
        section.claims += [claim._replace(profile=long.profile) for claim in own]
        if seeds.reduced:
            section.profile, section.comparison = long.profile, ends
            section.finding = _finding(_STOCK, leads)

    if has_long and seeds.reduced:
        first, clock = (long, stock, _STOCK), long.notes("clock")["clock"].iloc[0]
    else:
        first, clock = (seeds.only(stage="timed"), curves[curves["seed"] == 0], network), "wall"
    drawn: list[str | Figure] = [
        figures.by_clock(*first, clock),
        figures.support(*first),
        figures.by_epoch(
            seeds.only(stage="replicates"),
            curves[curves["seed"] != 0],
            f"{network}, DoG, further seeds",
            "fig7_cifar100_seeds",
            "**Figure 7.** Test accuracy on further seeds, with a line for each.",
        ),
        figures.by_epoch(
            ablation,
            sgd,
            "SGD, a recipe made for cross entropy",
            "cifar100_sgd",
            "The same comparison under SGD, which is not in the paper. Each line is one seed.",
        ),
    ]
    recipes = [(_STOCK, "DoG", stock), (network, "DoG", curves), (_network(ablation), "SGD", sgd)]
    section.body = [
        *[_unrun(has_long)] * seeds.reduced,
        *drawn,
        _final_accuracies(recipes),
        *cifar100_lag.parts(stages("lag")),
    ]
    return section
