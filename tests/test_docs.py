"""The manual's examples run, and its links lead somewhere."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    *ROOT.glob("docs/*.md"),
    ROOT / "pyfamilywise/README.md",
    ROOT / "trackexp/README.md",
]


def blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)), ids=name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {})


@pytest.mark.parametrize("page", sorted(PAGES), ids=name)
def test_links(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_project_folders_do_not_shadow_the_packages():
    code = "from pyfamilywise import familywise_loss; from trackexp import init"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
