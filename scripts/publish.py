"""Make every table and figure, and the report, from results/ alone."""

import argparse
import importlib
import importlib.util
import os
from pathlib import Path
from types import ModuleType

from experiments.base.errors import as_messages
from experiments.driver import composing

from . import markup, overall, verdicts
from .markup import Figure, Section
from .stored import Results, turn, write_text
from .verdicts import Claim


def _figure(figure: Figure, experiment: str, results: Path) -> str:
    command = "make reproduce-quick" if figure.profile == "quick" else f"make {experiment}"
    link = Path(os.path.relpath(figure.path, results)).as_posix()
    size = "at full size" if figure.profile == "paper" else f"with `profile={figure.profile}`"
    origin = f"Made by `{command}` {size}, on {markup.text(figure.hardware)}."
    return f"![{figure.path.stem}]({link})\n\n{figure.caption}\n{origin}"


def _is_ours(module: ModuleType) -> bool:
    return not getattr(module, "HAS_CLAIMS", True)


def _section(experiment: str, module: ModuleType, results: Path, figures: Path) -> Section:
    """An experiment's section, with its verdicts capped and its gaps named."""
    section = Section([], [f"There are no results yet. Run `make {experiment}`."])
    if any((results / experiment).glob("*.csv")):
        stored = Results.load(results / experiment, figures)
        section = module.section(stored)
        profile = section.profile or stored.profile
        section.claims = [verdicts.capped(claim, profile) for claim in section.claims]
        section.comparison = section.comparison and verdicts.capped(section.comparison, profile)
        if section.finding and profile != "paper":
            section.finding += f" That is from a reduced run (`profile={profile}`)."
        if len(stored.missing):
            section.body.append(
                f"{len(stored.missing)} of {len(stored.runs)} declared runs are missing: "
                f"see `{experiment}/runs.csv`."
            )
    if not section.claims and not _is_ours(module):
        unrun = verdicts.Verdict(verdicts.NOT_RUN)
        section.claims = [Claim(f"`make {experiment}`", module.TITLE, "", "too few results", unrun)]
    return section


def _chapter(experiment: str, module: ModuleType, section: Section, results: Path) -> list[str]:
    body = [
        _figure(part, experiment, results) if isinstance(part, Figure) else part
        for part in section.body
    ]
    return [
        f"### {module.TITLE}",
        getattr(module, "QUESTION", ""),
        section.finding,
        *(f"#{part}" if part.startswith("#") else part for part in body),
        f"These choices are ours (`configs/{experiment}.yaml`):",
        module.CHOICES,
    ]


def _tally(claims: list[Claim]) -> str:
    words = [claim.verdict.word for claim in claims]
    counts = ", ".join(f"{words.count(word)} {word}" for word in verdicts.VERDICTS)
    return f"Our verdicts on [the {len(claims)} claims](#the-claims) are: {counts}."


def _claims_table(claims: list[Claim]) -> str:
    header = ["source", "the claim", "the paper", "ours", "judged by", "verdict"]
    rows = (
        [
            *(cell or "–" for cell in (*claim[:4], claim.basis)),
            f"**{claim.verdict.word}**" + f": {claim.verdict.reason}" * bool(claim.verdict.reason),
            claim.inside or "–",
        ]
        for claim in claims
    )
    return markup.markdown_table([*header, "paper's figure inside our interval?"], rows)


def publish(results: Path, figures: Path) -> None:
    with turn(results):
        _publish(results, figures)
    print(f"Wrote {results / 'REPORT.md'} and the figures in {figures}.")


def _publish(results: Path, figures: Path) -> None:
    modules = {
        experiment: importlib.import_module(name)
        for experiment in composing.names()
        if importlib.util.find_spec(name := f"scripts.sections.{experiment}")
    }
    sections = {name: _section(name, module, results, figures) for name, module in modules.items()}
    ours = [name for name, module in modules.items() if _is_ours(module)]
    theirs = [name for name in modules if name not in ours]
    claims = [overall.abstract(sections), *overall.theorems()]
    claims += [claim for section in sections.values() for claim in section.claims]

    def findings(lead: str, names: list[str]) -> str:
        first = sorted(names, key=lambda name: sections[name].comparison is None)
        found = [sections[name].finding for name in first if sections[name].finding]
        return "\n".join([lead, *found]) if found else ""

    def chapters(names: list[str]) -> list[str]:
        return [x for name in names for x in _chapter(name, modules[name], sections[name], results)]

    parts = [
        "# What held, and what did not",
        'The paper "Gradient-as-retrieval: classification beyond cross entropy" says that the familywise\n'
        'loss is cheap to compute and can beat cross entropy. The slides "Learning with Fitzpatrick Losses"\n'
        "present losses that score like the usual ones.",
        findings("**What we found in their experiments.**", theirs),
        findings("**What we found in our own experiments.**", ours),
        f"{_tally(claims)}\n`make figures` writes this page from the CSV files beside it.",
        "## Terms",
        overall.TERMS,
        "## The claims",
        "The rules for a verdict were fixed before the runs.",
        verdicts.RULES,
        _claims_table(claims),
        "## The papers' experiments",
        *chapters(theirs),
        "## Our own experiments",
        "Neither the paper nor the slides have these experiments, so they get no verdicts.",
        *chapters(ours),
    ]
    write_text("\n\n".join(filter(None, parts)) + "\n", results / "REPORT.md")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m scripts.publish", description=__doc__)
    parser.add_argument("--results", type=Path, default=Path("results"))
    parser.add_argument("--figures", type=Path, default=Path("figures"))
    args = parser.parse_args()
    if not args.results.is_dir():
        parser.error(f"there is no folder {args.results}")
    publish(args.results, args.figures)


if __name__ == "__main__":
    with as_messages():
        main()
