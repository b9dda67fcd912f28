"""What belongs to no one experiment: the terms, the abstract's claim and the theorems."""

from collections.abc import Mapping

from . import verdicts
from .markup import Section
from .verdicts import Claim, Verdict

TERMS = """\
- A classifier gives each of K classes a score, its **logit**. H_κ is the sum of the κ largest
  logits, less 1, divided by κ. The **familywise loss** is 1, less the true class's logit, plus the
  largest H_κ.
- **κ̄** is the κ at which H_κ is largest. The κ̄ classes with the largest logits are the
  **support**. Only they and the true class get a gradient.
- **σ** is K times the standard deviation of the logits. The paper's **Theorem 5** estimates κ̄ from
  σ with a formula that solves an equation roughly. **The root** is that equation's exact solution.
- A **parameter-free optimizer** chooses its own step size. The paper uses three: **Prodigy**,
  **GDTUO** (Gradient Descent: The Ultimate Optimizer) and **DoG** (Distance over Gradients).
- The slides compare two **Fenchel-Young losses**, sparsemax and logistic (which is cross entropy),
  with their **Fitzpatrick losses**, which predict in the same way and are never larger.
- A **profile** is the size of an experiment. `paper` is the full size, and `cpu` and `quick` are
  **reduced**. A **point** is a percentage point of accuracy. Square brackets hold a 95% interval."""

_COMPARISONS = {"uci": "UCI", "mnist": "MNIST", "cifar100": "CIFAR-100"}
THEOREMS_FILE = "pyfamilywise/tests/test_theorems.py"
THEOREMS = {
    ("Section 3", "H_κ rises up to κ̄ and then falls (Proposition 3)"): [
        "test_proposition_3_h_rises_to_kappa_bar_and_then_falls"
    ],
    ("Slides", "The theorems about Fitzpatrick losses hold"): [
        "test_fitzpatrick_lies_between_zero_and_fenchel_young",
        "test_convexity",
        "test_zero_exactly_where_the_link_gives_the_target",
        "test_fitzpatrick_is_fenchel_young_with_a_target_dependent_regulariser",
        "test_the_lower_bound",
    ],
}


def abstract(sections: Mapping[str, Section]) -> Claim:
    """The paper's three comparisons together, each already capped by its profile."""
    unrun = Claim("", "", "", "no results", Verdict(verdicts.NOT_RUN))
    parts = {title: sections[name].comparison or unrun for name, title in _COMPARISONS.items()}
    word = verdicts.every(part.verdict for part in parts.values()).word
    return Claim(
        "Abstract",
        "Under parameter-free optimizers familywise beats cross entropy",
        "ahead on all three",
        "; ".join(f"{title}: {part.ours}" for title, part in parts.items()),
        Verdict(word, ", ".join(f"{title} is {x.verdict.word}" for title, x in parts.items())),
        "the 95% intervals of the three leads",
    )


def theorems() -> list[Claim]:
    """These rest on the test suite, which fails if one of them does."""
    return [
        Claim(
            source,
            text,
            "stated as a theorem",
            ", ".join(f"`{test}`" for test in tests),
            Verdict(verdicts.REPRODUCED, "`make test` checks it, and this page does not"),
            f"random inputs in `{THEOREMS_FILE}`",
        )
        for (source, text), tests in THEOREMS.items()
    ]
