from xml.etree import ElementTree

import pytest

from benchmarks import chart, page
from benchmarks.page import Section
from sennit import machine

TEXT = """\
Prose before.
<!-- section first -->
<!-- isa another_cpu -->
Figures from elsewhere.

<!-- end -->
Prose between.
<!-- section second -->
<!-- end -->
Prose after.
"""
STAND_IN = """\
import sys

print(*sys.argv[1:])
sys.exit("fail" in sys.argv)
"""


@pytest.fixture
def path(tmp_path, monkeypatch):
    """A page, with a benchmark beside it that prints its arguments."""
    (tmp_path / "stand_in.py").write_text(STAND_IN)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (tmp_path / "page.md").write_text(TEXT)
    return tmp_path / "page.md"


def test_a_run_replaces_only_the_figures_of_its_own_instruction_set(path):
    for figure, rounds in (("old", None), ("new", 2)):
        assert page.update(path, {"first": Section(f"stand_in {figure}")}, rounds) == []
    block = (
        f"<!-- isa {machine.isa()} -->\n**{page.hardware()}, `{machine.isa()}`**\n\n"
        "`python -m stand_in new --rounds 2`\n\nnew --rounds 2\n\n"
    )
    assert path.read_text() == TEXT.replace("<!-- end -->", f"{block}<!-- end -->", 1)


@pytest.mark.parametrize("command", ["stand_in fail", "stand_in"], ids=["fails", "prints nothing"])
def test_a_failing_section_keeps_its_figures_and_the_rest_go_on(path, command):
    page.update(path, {"first": Section("stand_in good")}, None)
    before = page.read_blocks(path.read_text(), "first")
    assert page.update(path, {"first": Section(command), "second": Section("stand_in 42")}, None) == ["first"]
    assert page.read_blocks(path.read_text(), "first") == before
    assert page.read_blocks(path.read_text(), "second")[machine.isa()].endswith("\n42")


def test_a_lost_marker_is_reported_before_anything_runs(path):
    path.write_text(broken := TEXT.replace("<!-- end -->\n", "", 1))
    with pytest.raises(SystemExit, match="no section first"):
        page.update(path, {"second": Section("stand_in 1"), "first": Section("stand_in 2")}, None)
    assert path.read_text() == broken


def test_the_real_page_has_every_section_and_can_be_charted():
    text = page.PAGE.read_text()
    for name in page.SECTIONS:
        page.find_section(text, name)
    assert "SmolLM2-1.7B-Instruct, Q4_K_M" in ElementTree.fromstring(page.draw_chart(text)).itertext()


def test_bars_are_in_proportion_to_the_table():
    table = (
        "| File | Workload | Sennit | b | c | d | Over the fastest |\n|-|-|-|-|-|-|-|\n"
        "| a | decode | 1,200.0 | 90.0* | 4,803.0 | fails | 0.25 |"
    )
    svg = ElementTree.fromstring(chart.draw([chart.Row("A model", "A & B", chart.read_table(table)["a"])]))
    *_, ours, theirs = (float(bar.get("width")) for bar in svg.findall("{*}rect"))
    assert ours / theirs == pytest.approx(0.25)
    assert "4,803" in svg.itertext()


@pytest.mark.parametrize(
    ("cpu", "short"),
    [("Intel(R) Xeon(R) Processor @ 2.80GHz (Ice Lake)", "Intel Ice Lake"), ("Neoverse V2", "Neoverse V2")],
)
def test_the_chart_names_hardware_briefly(cpu, short):
    assert page.short_hardware(f"**{cpu}, 2 threads, `avx512`**") == f"{short}, 2 threads"
