"""In the browser, what is drawn can be seen, read and reached."""

import pytest

from msl.topology import load_topology
from msl.viewer import view
from tests.support.handmade import block, swap_and_add, two_ranks
from tests.support.handmade import step as xml_step
from tests.viewer import pages
from tests.viewer.browsing import (
    click_step,
    count,
    heading,
    is_in_sight,
    rows,
    saved_svg,
    scroll_figure,
    step,
)


@pytest.fixture(scope="module")
def alltoall():
    machine = load_topology("dgx_a100", 8)
    return view("alltoall_two_step", topology=machine, show="0,9,18,27,36", sizes=[1 << 20]).html


def boxes(tab, selector):
    return tab.eval_on_selector_all(selector, "all => all.map(e => e.getBoundingClientRect())")


def test_each_gpu_is_drawn_in_its_own_node(visit, alltoall):
    tab = visit(alltoall)
    tab.keyboard.press("3")
    names = tab.locator(".link-map .node + text").all_text_contents()
    assert names == [f"node {number}" for number in range(5)]
    gpus = boxes(tab, ".link-map .gpu")
    inside = [
        [n for n, gpu in enumerate(gpus) if frame["left"] < gpu["left"] < frame["right"]]
        for frame in boxes(tab, ".link-map .node")
    ]
    assert inside == [[0], [1], [2], [3], [4]]
    assert count(tab, ".link-map .device") == 5 + 5 + 1


@pytest.mark.parametrize(("machine", "nodes"), [("dgx1", 1), ("dgx1", 2), ("mi250", 1)])
def test_no_link_passes_through_a_bar(visit, machine, nodes):
    topology = load_topology(machine, nodes)
    tab = visit(view("allgather_ring", topology=topology, show="0,7", sizes=[1 << 20]).html)
    tab.keyboard.press("3")
    crossings = tab.eval_on_selector_all(
        ".wire path:first-of-type",
        """paths => paths.filter((path) => {
          const bars = [...document.querySelectorAll(".device rect, .gpu rect")];
          const along = (n) => path.getPointAtLength(path.getTotalLength() * n / 40);
          const points = Array.from({ length: 41 }, (_, n) => along(n));
          return bars.some((bar) => points.some((point) => bar.isPointInFill(point)));
        }).length""",
    )
    assert count(tab, ".wire") > 32 and crossings == 0


@pytest.mark.parametrize("arrangement", ["threadblocks", "ranks"])
def test_steps_open_readable_and_zoom_changes_their_height(visit, alltoall, arrangement):
    tab = visit(alltoall)
    tab.select_option("#rows", arrangement)
    opened = step(tab, 0).bounding_box()
    assert opened["height"] >= 12 and step(tab, 0).text_content()
    tab.click("#zoom-in")
    assert step(tab, 0).bounding_box()["height"] > opened["height"]
    tab.click("#zoom-out", click_count=3)
    assert step(tab, 0).bounding_box()["height"] < opened["height"] / 2


def test_axes_and_headings_stay_in_sight(visit, alltoall):
    tab = visit(alltoall)
    for key in "2++":
        tab.keyboard.press(key)
    unscrolled = dict(saved_svg(tab).find("*[@class='head']").attrib)
    scroll_figure(tab, 400, 1000)
    assert not is_in_sight(step(tab, 0))
    for selector in ".head > text", ".legend text", ".columns text", ".labels >> text=rank 9":
        assert is_in_sight(tab.locator(selector).first), selector
    assert sum(map(is_in_sight, tab.locator(".ruler text").all())) >= 4
    assert dict(saved_svg(tab).find("*[@class='head']").attrib) == unscrolled


def test_a_table_keeps_its_headings_in_sight(visit, ring):
    tab = visit(view(ring, topology="ring(4)", sizes=range(1024, 50 * 1024, 1024)).html)
    tab.keyboard.press("4")
    scroll_figure(tab, 0, 5000)
    assert not is_in_sight(tab.locator("tbody td").first) and is_in_sight(tab.locator("th").first)


def test_a_long_title_keeps_its_calibration(visit, script):
    machine = load_topology("ring(2)")
    machine.name = "A_MACHINE_WITH_A_LONG_NAME " * 4
    xml = script(swap_and_add(name="Wide_NAME_" * 30), "long.xml")
    tab = visit(view(xml, topology=machine, sizes=[4096]).html)
    for key in "234":
        tab.keyboard.press(key)
        [picture] = boxes(tab, "#figure svg")
        assert is_in_sight(tab.locator("#figure tspan", has_text="(uncalibrated)"))
        for line in boxes(tab, "#figure tspan"):
            assert line["right"] <= picture["right"] and line["top"] >= picture["top"]


def test_a_key_that_goes_to_a_filtered_step_brings_it_into_sight(visit, ring):
    tab = visit(view(ring).html)
    tab.fill("#ranks", "0")
    click_step(tab, 0)
    tab.keyboard.press("m")
    assert heading(tab) == "Rank 1, threadblock 0, step 1"
    assert tab.input_value("#ranks") == "0,1" and is_in_sight(tab.locator('.lit [data-step="8"]'))
    tab.fill("#ranks", "2")
    assert count(tab, "#selection h2") == 0


def test_the_next_finding_is_brought_out_of_a_filtered_channel(visit, script):
    talking = block(xml_step("s"), xml_step("r", dst="s0"), talks=True)
    racing = two_ranks(talking, block(xml_step("re", "s0"), chan=1))
    tab = visit(view(script(racing, "race.xml"), target="rccl").html)
    tab.keyboard.press("Escape")
    tab.select_option("#channel", "1")
    tab.press("#figure", "f")
    assert tab.input_value("#channel") == "all"
    assert rows(tab, ".finding [data-ring]", "data-ring") == [0, 2]


def test_keys_never_select_a_step_under_the_pinned_headings(visit, alltoall):
    tab = visit(alltoall)
    scroll_figure(tab, 0, 600)
    click_step(tab, rows(tab, ".content [data-step]")[200])
    for _ in range(20):
        tab.keyboard.press("ArrowUp")
        scroll_figure(tab, *tab.eval_on_selector("#figure", "e => [e.scrollLeft, e.scrollTop]"))
        [selected] = rows(tab, ".marks > [data-ring]", "data-ring")
        assert is_in_sight(tab.locator(f'.lit [data-step="{selected}"]'))


def test_the_key_help_is_one_key_away_and_a_buffer_is_one_tab_stop(visit, script):
    tab = visit(view(script(pages.wrong_on_rank_two(chunks=30), "a.xml")).html)
    for keys, is_open in (("Tab", "Enter"), True), (("Escape",), False), (("?",), True):
        for key in keys:
            tab.keyboard.press(key)
        assert tab.locator(".keys").is_visible() == is_open
    tab.focus("#chunk-rank")
    for key in "Tab", "Tab", "Home", "ArrowRight", "Enter":
        tab.keyboard.press(key)
    assert heading(tab) == "Route of output[1] of rank 2"


def test_a_route_lists_every_step(visit, script):
    tab = visit(view("allreduce_ring", arguments=["--ranks", "32"]).html)
    tab.click("#input-0")
    assert count(tab, ".route li") == count(tab, ".lit [data-step]") == 63

    tab = visit(view(script(pages.LONG_ROUTE), target="rccl").html)
    tab.click("#input-0")
    assert count(tab, ".route li") < count(tab, ".lit [data-step]")
    tab.click(".more")
    assert count(tab, ".route li") == count(tab, ".lit [data-step]")
    assert not tab.locator(".more").is_visible()
