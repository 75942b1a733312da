"""What the manual names exists, and what exists is named."""

import dataclasses
import inspect
import re

import pytest
import typer.main

from sennit import LLM, SamplingParams, models
from sennit.cli import app
from sennit.options import EngineOptions
from tests.docs.manual import FENCE, PAGES, ROOT


def prose(path):
    return FENCE.sub("", path.read_text())


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(path):
    text = re.sub(r"`[^`]*`", "", prose(path))
    return [link for link in re.findall(r"\]\(([^)]+)\)", text) if "://" not in link]


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for link in links(PAGES[page]):
        name, _, anchor = link.partition("#")
        target = PAGES[page].parent / name if name else PAGES[page]
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link


@pytest.mark.parametrize("page", PAGES)
def test_named_targets_and_files_exist(page):
    text = PAGES[page].read_text()
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"(?:`|^)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)
    paths = re.findall(r"\b(?:tests|examples|benchmarks)/[\w/.]*\w", text)
    paths += [f"benchmarks/{name}.py" for name in re.findall(r"-m benchmarks\.(\w+)", text)]
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in links(PAGES["README"])}
    assert set(PAGES.values()) - linked == {PAGES["README"]}


@pytest.mark.parametrize(
    ("page", "names"),
    [
        ("python", [f"`{field.name}`" for field in dataclasses.fields(EngineOptions)]),
        ("python", [f"`{field.name}`" for field in dataclasses.fields(SamplingParams)]),
        ("python", [f"`sennit {name} " for name in typer.main.get_command(app).commands]),
        ("models", [f"`{name.removesuffix('_text')}`" for name in models._FAMILIES]),
        ("architecture", [f"`{path.parent.name}/`" for path in ROOT.glob("src/sennit/*/__init__.py")]),
    ],
    ids=["options", "sampling", "commands", "families", "packages"],
)
def test_the_reference_is_complete(page, names):
    text = PAGES[page].read_text()
    assert [name for name in names if name not in text] == []


def test_the_methods_are_printed_with_their_real_parameters():
    methods = re.findall(r"^\| `(\w+)\((.*?)\)` \|", PAGES["python"].read_text(), re.MULTILINE)
    assert methods
    for name, printed in methods:
        parameters = inspect.signature(getattr(LLM, name)).parameters
        assert set(re.findall(r"\w+", printed)) <= set(parameters), name
