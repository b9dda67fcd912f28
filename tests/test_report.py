"""What the report says, and the figures that it shows."""

import math
import re
from pathlib import Path

import pandas as pd
import pytest

from scripts import overall, publish, verdicts
from scripts.markup import Section
from scripts.sections import timing
from scripts.verdicts import Claim, Interval, Verdict

ROOT = Path(__file__).parents[1]


def test_the_median_of_ten_lies_between_the_second_and_the_ninth():
    assert verdicts.median_interval([*range(10, 0, -1), math.nan]) == (5.5, 2, 9)
    assert verdicts.contains(verdicts.median_interval([1, 2, 3]), 2) == ""
    assert [verdicts.contains(Interval(2, 1, 3), x) for x in (0, 2, 4)] == ["no", "yes", "no"]


def test_a_missing_value_is_a_dash():
    assert f"{verdicts.mean_interval([]):+.2f}" == "–"


def test_a_negative_lead_is_worded_as_behind():
    assert verdicts.standing(Interval(-2, -3, 1), 0) == "2 [-1, 3] points behind"
    assert verdicts.standing(Interval(2, 1, 3), 0) == "2 [1, 3] points ahead of"


@pytest.mark.parametrize("word", verdicts.VERDICTS)
def test_the_abstract_is_as_good_as_its_weakest_experiment(word):
    words = {"uci": "reproduced", "mnist": word, "cifar100": "reproduced"}
    sections = {k: Section(comparison=Claim("", "", "", "", Verdict(x))) for k, x in words.items()}
    assert overall.abstract(sections).verdict.word == word


@pytest.mark.parametrize(
    ("seconds", "words"),
    [
        (lambda k: k * math.log(k), ["not reproduced", "not reproduced"]),
        (lambda k: k**0.98, ["reproduced", "reproduced"]),
    ],
)
def test_slopes_tell_linear_time_from_a_sorts(seconds, words):
    rows = pd.DataFrame(
        {"panel": timing.CLASSES, "classes": 10**power}
        | dict.fromkeys(["partition", "heaps", "naive"], scale * seconds(10**power))
        for power in range(1, 7)
        for scale in (1, 2, 3)
    )
    assert [claim.verdict.word for claim in timing._growth_claims(rows)] == words


def test_the_report_names_the_tests_of_the_theorems():
    named = {test for tests in overall.THEOREMS.values() for test in tests}
    source = (ROOT / overall.THEOREMS_FILE).read_text("utf-8")
    assert named <= set(re.findall(r"^def (test_\w+)", source, re.MULTILINE))


def test_without_results_nothing_is_found(tmp_path):
    publish.publish(tmp_path, tmp_path / "figures")
    report = (tmp_path / "REPORT.md").read_text("utf-8")
    assert "What we found" not in report
    assert re.search(r"^\| Abstract .*\*\*not run\*\*", report, re.MULTILINE)


@pytest.mark.parametrize("path", sorted(ROOT.glob("figures/*.pdf")), ids=lambda path: path.stem)
def test_figures_embed_truetype_fonts_only(path):
    pdf = path.read_bytes()
    assert b"/FontFile2" in pdf
    assert b"/Type3" not in pdf
