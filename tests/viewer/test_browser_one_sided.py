"""In the browser, a file of a format that the viewer knows only by its Dataflow."""

from msl import fully_connected
from msl.viewer.page import excerpts_of, page_of
from tests.support.one_sided import EDGES, RANKS, OneSidedFile
from tests.viewer.browsing import click_step, count, heading, rows, step


def page(wanted=None, machine=None):
    return page_of(excerpts_of([OneSidedFile()], wanted, machine), machine).html


def test_every_label_and_every_kind_of_edge_is_drawn(visit):
    tab = visit(page())
    assert rows(tab, ".content [data-step]") == list(range(10))
    assert "read_reduce_and_send_to_all" in step(tab, 1).text_content()
    assert "s0.5:1@0" in step(tab, 9).text_content()
    for kind in "signal", "semaphore", "packet", "barrier":
        assert count(tab, f".content .{kind}") == 1 and kind in tab.text_content(".legend")
    for source, target, _ in EDGES:
        assert step(tab, source).bounding_box()["x"] < step(tab, target).bounding_box()["x"]
    assert "1 chunk of 2 rows" in tab.text_content("#facts") and tab.is_hidden("#channel")


def test_a_step_names_its_operands_on_every_rank_and_its_edges(visit):
    tab = visit(page())
    click_step(tab, 1)
    words = tab.text_content("#selection")
    assert "Adds input[0:0.5], input[0:0.5] of rank 1," in words
    assert "and output[0:0.5] of rank 9." in words
    assert tab.text_content("#selection .data") == "sum of input[0:0.5] over ranks 0-9"
    assert tab.text_content(".site") == "plan.json:11"
    click_step(tab, 0)
    assert "moves no data" in tab.text_content("#selection")
    assert "Waits for a signal from rank 1, threadblock 0, step 0" in tab.text_content("#selection")
    tab.keyboard.press("M")
    assert heading(tab) == "Rank 1, threadblock 0, step 0"


def test_the_route_of_a_row_crosses_ranks_without_a_message(visit):
    tab = visit(page())
    tab.select_option("#chunk-rank", "7")
    assert count(tab, "#chunks .fault") == 0
    tab.click("#output-1")
    assert heading(tab) == "Route of output[0.5:1] of rank 7"
    assert rows(tab, ".lit [data-step]") == [5, 8, 9]


def test_edges_from_a_rank_that_is_not_shown_are_loose_ends(visit):
    tab = visit(page(wanted=[0]))
    assert (count(tab, ".content .loose"), count(tab, ".content .lost")) == (2, 0)


def test_without_a_timing_model_the_file_is_drawn_and_the_page_says_why(visit):
    tab = visit(page(machine=fully_connected(RANKS)))
    assert tab.text_content("#summary").endswith("no timing model for the target one-sided.")
    assert tab.locator("#views button").all_text_contents() == ["Schedule"]
    assert count(tab, ".content [data-step]") == 10
