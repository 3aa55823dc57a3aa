"""Runs each page's Python examples in order. A block after `<!-- hub -->` downloads a model, and waits for parity."""

import re
import shlex
from pathlib import Path

import pytest

import transformer as tj
from train.cli import _parse
from train.recipe.schema import FIELDS

ROOT = Path(__file__).parent.parent
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}


def examples(page, hub):
    return [
        code
        for mark, code in re.findall(r"(<!-- hub -->\n)?```python\n(.*?)```", PAGES[page], re.DOTALL)
        if bool(mark) == hub
    ]


def marks(page, hub):
    if hub:
        return [pytest.mark.parity]
    return [] if page == "README.md" else [pytest.mark.slow]


@pytest.mark.parametrize(
    ("page", "hub"),
    [pytest.param(page, hub, marks=marks(page, hub)) for page in PAGES for hub in (False, True) if examples(page, hub)],
)
def test_examples_run(page, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for code in examples(page, hub):
        exec(compile(code, page, "exec"), names)


def test_the_research_examples_are_short():
    for start, limit in (("def alibi", 25), ("def experts", 25), ("def beam_search", 40)):
        (code,) = (code for code in examples("extending.md", False) if start in code)
        assert code.count("\n") < limit


@pytest.mark.parametrize("page", PAGES)
def test_commands_parse_and_links_lead_somewhere(page):
    for line in re.findall(r"^transformer (.*)", PAGES[page].replace("\\\n", ""), re.MULTILINE):
        assert _parse(shlex.split(line, comments=True)).command
    for target in re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page]):
        assert (ROOT / ("" if page == "README.md" else "docs") / target).exists(), target


def anchors(text):
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES)
def test_links_to_headings_lead_somewhere(page):
    links = re.findall(r"\]\((?:docs/)?([\w-]+\.md)?#([^)]+)\)", PAGES[page])
    assert [f"{target}#{name}" for target, name in links if name not in anchors(PAGES.get(target or page, ""))] == []


def test_every_public_name_and_recipe_key_is_documented():
    text = "\n".join(PAGES.values())
    assert [
        name for name in [*tj.__all__, *(key.split(".")[-1] for key in FIELDS)] if not re.search(rf"[`.]{name}\b", text)
    ] == []
