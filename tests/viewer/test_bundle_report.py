"""A bundle's report.html, in a browser."""

from pathlib import Path

import pytest

from msl import fully_connected
from msl.tuner.bundle import write_bundle
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.page import page
from tests.tuner.conftest import entry

SIZES = 12, 96, 128, 192, 384, 1024, 1536, 8192


def manifest_for(ranks):
    """Its one file has a chunk for each rank, and serves sizes up to 4 KiB."""
    each = entry(0, 4096, topology=fully_connected(ranks))
    calls = Calls("allreduce", each.recipe.topology, each.recipe.target, IN_PLACE, SIZES)
    return write_bundle("b", [each], [calls], notes=["a <i>note</i>"])


@pytest.fixture
def manifest(workdir):
    return manifest_for(3)


def rows_under(tab, heading):
    rows = tab.locator(f"h2:has-text('{heading}') ~ table").first.locator("tbody tr")
    return [row.locator("td").all_inner_texts() for row in rows.all()]


def test_it_says_how_to_deploy(visit, manifest):
    tab = visit(Path("b/report.html").read_text())
    shell, python = (row[1] for row in rows_under(tab, "Deploy it"))
    assert "MSL_LIBRARY=" in shell and "env.sh" in shell and "msl.activate(" in python
    assert "needs a build of Azure/msccl-executor-nccl" in tab.inner_text("main")


def test_it_shows_every_warning_and_note_as_text(visit, manifest):
    manifest["hazards"] = ["may <b>hang</b>", "wrong root"]
    manifest["files"][0] |= {"carried_from": "shipped.xml", "notes": ["its own note"]}
    manifest["predictions"][0]["unreachable"] = "no framework calls it"
    for row in manifest["predictions"][0]["sizes"]:
        row["speedup"] = None
    tab = visit(page(manifest))
    assert rows_under(tab, "Warnings") == [["may <b>hang</b>"], ["wrong root"]]
    assert ["a <i>note</i>"] in rows_under(tab, "Notes")
    assert {row[-1] for row in rows_under(tab, "allreduce on")} == {"-"}
    for words in manifest["baseline"], "shipped.xml", "its own note", "no framework calls it":
        assert words in tab.inner_text("main")


@pytest.mark.parametrize(("ranks", "selecting"), [(3, [12, 96, 192, 384, 1536]), (4, SIZES[1:-1])])
def test_only_sizes_that_select_a_file_are_shaded(visit, workdir, ranks, selecting):
    tab = visit(page(manifest_for(ranks)))
    shades = [shade.bounding_box() for shade in tab.locator("svg rect:has(title)").all()]
    markers = [mark.bounding_box() for mark in tab.locator("g.schedule path:has(title)").all()]
    shaded = [
        size
        for size, marker in zip(SIZES, markers, strict=True)
        if any(0 <= marker["x"] + marker["width"] / 2 - s["x"] <= s["width"] for s in shades)
    ]
    assert shaded == list(selecting)


def test_each_size_has_its_file_range_and_condition(visit, manifest):
    tab = visit(page(manifest))
    selection = {row[0]: row[1:4] for row in rows_under(tab, "allreduce on")}
    path, none = manifest["files"][0]["path"], "(left to the stock library)"
    assert selection["96 B"] == [path, "0 B to 4 KiB", "a multiple of 3 elements"]
    assert selection["128 B"] == [none, "-", "not a multiple of 3 elements"]
    assert selection["8 KiB"] == [none, "-", "in no file's range"]
