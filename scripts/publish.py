"""Make every table and figure, and the report, from results/ alone."""

import argparse
import importlib
import importlib.util
import os
from pathlib import Path

from experiments.base.errors import as_messages
from experiments.driver import composing

from . import markup, verdicts
from .markup import Figure, Section
from .stored import Results, turn, write_text
from .verdicts import Claim


def _figure(figure: Figure, experiment: str, results: Path) -> str:
    command = "make reproduce-quick" if figure.profile == "quick" else f"make {experiment}"
    link = Path(os.path.relpath(figure.path, results)).as_posix()
    origin = f"`{command}`, `profile={figure.profile}`, {markup.text(figure.hardware)}."
    return f"![{figure.path.stem}]({link})\n\n{figure.caption}\n{origin}"


def _summary(claims: list[Claim]) -> str:
    lines = []
    for word in verdicts.VERDICTS:
        if own := [claim for claim in claims if claim.verdict.word == word]:
            lines.append(f"**{word.capitalize()}**\n")
            for claim in own:
                reason = f"; {claim.verdict.reason}" if claim.verdict.reason else ""
                lines.append(f"- {claim.text} ({claim.source}{reason})")
            lines.append("")
    return "\n".join(lines).strip()


def publish(results: Path, figures: Path) -> None:
    with turn(results):
        _publish(results, figures)
    print(f"Wrote {results / 'REPORT.md'} and the figures in {figures}.")


def _publish(results: Path, figures: Path) -> None:
    claims, body, choices = [], [], []
    for experiment in composing.names():
        if importlib.util.find_spec(name := f"scripts.sections.{experiment}") is None:
            continue
        module = importlib.import_module(name)
        body.append(f"## {module.TITLE}")
        choices.append(f"**{module.TITLE}** (`configs/{experiment}.yaml`)\n\n{module.CHOICES}")
        stored, section = None, Section([], [f"There are no results. Run `make {experiment}`."])
        if any((results / experiment).glob("*.csv")):
            stored = Results.load(results / experiment, figures)
            section = module.section(stored)
            claims += [
                verdicts.capped(c, section.profile or stored.profile) for c in section.claims
            ]
        if not section.claims and getattr(module, "HAS_CLAIMS", True):
            unrun = verdicts.Verdict(verdicts.NOT_RUN)
            claims.append(Claim(f"`make {experiment}`", module.TITLE, "", "too few results", unrun))
        body += [
            _figure(part, experiment, results) if isinstance(part, Figure) else part
            for part in section.body
        ]
        if stored and len(stored.missing):
            body.append(
                f"{len(stored.missing)} of {len(stored.runs)} declared runs are missing: see `{experiment}/runs.csv`."
            )

    rows = [
        [
            *claim[:4],
            f"**{claim.verdict.word}**" + f": {claim.verdict.reason}" * bool(claim.verdict.reason),
        ]
        for claim in claims
    ]
    parts = [
        "# What held, and what did not",
        'The claims of "Gradient-as-retrieval: classification beyond cross entropy" and of the slides\n'
        '"Learning with Fitzpatrick Losses". `make figures` writes this page from the CSV files beside it.',
        _summary(claims),
        "## The claims",
        markup.markdown_table(["source", "claim", "the paper", "ours", "verdict"], rows),
        verdicts.RULES,
        *body,
        "## Our choices where the papers are silent",
        *choices,
    ]
    write_text("\n\n".join(parts) + "\n", results / "REPORT.md")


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
