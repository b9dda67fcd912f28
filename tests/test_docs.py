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


def save_tiny_model(folder):
    """transformers takes a folder of the model's name in place of the download."""
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=384, n_embd=8, n_layer=1, n_head=1)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    transformers.ByT5Tokenizer().save_pretrained(folder)


@pytest.mark.parametrize("page", sorted(filter(blocks, PAGES)), ids=name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "huggingface.md":
        save_tiny_model("distilbert/distilgpt2")
    exec(compile("\n".join(blocks(page)), page.name, "exec"), {})


@pytest.mark.parametrize("page", sorted(PAGES), ids=name)
def test_links(page):
    links = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_project_folders_do_not_shadow_the_packages():
    code = "from pyfamilywise import familywise_loss; from trackexp import init"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
