"""In the browser, every fault and warning is on the page, the tab, the legend and the saved SVG."""

import pytest

from msl.viewer import view
from tests.support.handmade import swap_and_add
from tests.viewer import pages
from tests.viewer.browsing import count, heading, is_in_sight, saved_svg

RACE_MESSAGE = "two accesses to input[0] of rank 0 are not ordered"


def saved_text(tab):
    return "".join(saved_svg(tab).itertext())


def badge_colour(tab):
    return tab.eval_on_selector("#status", "badge => getComputedStyle(badge).backgroundColor")


def test_a_comparison_marks_the_faulty_files_under_a_good_file_s_tab(visit, script):
    files = {"good": swap_and_add(), "race": pages.RACE, "stuck": pages.RECEIVES_FIRST}
    paths = [script(xml, f"{name}.xml") for name, xml in files.items()]
    tab = visit(view(*paths, target="rccl", topology="ring(2)", sizes=[1024, 4096]).html)
    tab.keyboard.press("4")
    assert tab.text_content("#status") == "verified on rccl"
    assert tab.locator("#files .fault").all_text_contents() == ["fault: race", "fault: deadlock"]
    assert tab.locator(".legend text").all_text_contents()[:3] == [
        "good.xml",
        "race.xml (fault: race)",
        "stuck.xml (fault: deadlock; no time is predicted)",
    ]
    lines = tab.locator(".chart .schedule > path:first-child").all()[::-1]
    assert [bool(line.get_attribute("stroke-dasharray")) for line in lines] == [False, True, True]
    assert RACE_MESSAGE in saved_text(tab) and "error[deadlock]" in saved_text(tab)

    tab.click("#concerns >> text=race.xml")
    assert heading(tab) == "Fault: race" and count(tab, ".finding .clash") == 1
    assert tab.text_content("#summary").startswith("This file is faulty")
    for key in "1234":
        tab.keyboard.press(key)
        assert "fault: race" in tab.text_content("#figure svg") and RACE_MESSAGE in saved_text(tab)


@pytest.mark.parametrize(
    ("name", "arguments", "code", "words"),
    [
        ("allreduce_allpairs", ["--instances", "16"], "resident-threadblocks", "may hang"),
        ("broadcast_chain", [], "fixed-root", "root"),
    ],
)
def test_a_warning_is_in_every_view_and_every_saved_svg(visit, name, arguments, code, words):
    tab = visit(view(name, arguments=arguments, topology="dgx_a100", sizes=[4096], show="0").html)
    assert "warning" in tab.text_content("#status")
    assert "verified" not in tab.text_content("header") and code in tab.title()
    for key in "1234":
        tab.keyboard.press(key)
        row = tab.locator("#concerns .warning", has_text=f"warning[{code}]")
        assert is_in_sight(row) and words in row.text_content()
        assert code in tab.text_content("#figure svg")
        assert row.text_content().replace("] ", "]: ", 1) in saved_text(tab)
    row.click()
    assert heading(tab) == f"Warning: {code}"


def test_only_a_file_with_no_fault_and_no_warning_is_green(visit, script, ring):
    tab = visit(view(ring, "broadcast_chain", script(pages.RACE, "race.xml")).html)
    assert count(tab, "#concerns *") == 0 and count(tab, "#files .status") == 2
    colours = set()
    for button in tab.locator("#files button").all():
        button.click()
        colours.add(badge_colour(tab))
    assert len(colours) == 3


def test_a_wrong_result_opens_the_chunks_of_its_rank_at_the_wrong_one(visit, script):
    xml = script(pages.wrong_on_rank_two(chunks=300), "wrong.xml")
    tab = visit(view(xml).html)
    assert "Rank 2 output[299]" in tab.text_content("#selection")
    assert tab.input_value("#chunk-rank") == "2"
    assert tab.locator("#chunk-rank option").all_text_contents()[:3] == [
        "0",
        "1",
        "2 (wrong output)",
    ]
    assert tab.text_content("#chunks .fault") == "299"
    assert is_in_sight(tab.locator("#chunks .fault"))
