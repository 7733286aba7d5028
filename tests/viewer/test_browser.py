"""The page in headless Chromium, used with the mouse and the keyboard."""

from msl import compile_program
from msl.loader.scripts import load_program
from msl.loader.sources import load_executable
from msl.pipeline import executable_of
from msl.simulator.predict import Simulator
from msl.topology import load_topology
from msl.viewer import view
from msl.viewer.chart import format_time
from tests.support.handmade import block, local, swap_and_add
from tests.viewer import pages
from tests.viewer.browsing import click_step, count, heading, rows, saved_svg, step

MARKUP = "</script><!--<img src=x onerror=alert(1)>\u2028&amp;"


def test_every_step_is_drawn_after_the_send_that_feeds_it(visit, ring):
    tab = visit(view(ring).html)
    assert rows(tab, ".content [data-step]") == list(range(28))
    assert count(tab, ".content .message") == 24
    assert tab.text_content("#status") == "verified on msccl"
    send, receive = step(tab, 0).bounding_box(), step(tab, 8).bounding_box()
    assert send["x"] + send["width"] < receive["x"] and send["y"] < receive["y"]


def test_a_step_shows_its_script_line_and_its_data(visit, ring):
    tab = visit(view(ring).html)
    click_step(tab, 9)
    assert heading(tab) == "Rank 1, threadblock 0, step 2"
    assert tab.text_content(".site") == "ring.py:7"
    assert tab.text_content(".source .current").strip() == pages.RING.split("\n")[7].strip()
    assert tab.text_content("#selection .data") == "sum of input[3] over ranks 0-1, 3"
    assert rows(tab, ".lit [data-step]") == [1, 9, 17]
    tab.click("text=rank 2, threadblock 0, step 3")
    assert tab.text_content("#selection .data") == "sum of input[3] over ranks 0-3"
    assert tab.locator(".site").all_text_contents() == ["ring.py:7", "ring.py:9, for its send"]


def test_a_chunk_shows_its_route(visit, ring):
    tab = visit(view(ring).html)
    tab.click("#input-0")
    assert heading(tab) == "Route of input[0] of rank 0"
    assert rows(tab, ".lit [data-step]") == [0, 4, 8, 12, 16, 20, 24]
    assert count(tab, ".overlay .chosen") == 6
    tab.select_option("#chunk-rank", "3")
    tab.click("#output-0")
    assert tab.text_content("#selection .data") == "Ends as sum of input[0] over ranks 0-3."
    assert rows(tab, ".lit [data-step]") == [0, 8, 16, 24]


def test_a_route_is_dotted_through_ranks_that_are_not_shown(visit, ring):
    tab = visit(view(ring, show=[0, 2]).html)
    assert "this page holds ranks 0, 2" in tab.text_content("#facts")
    assert count(tab, ".content .loose") == 24
    tab.click("#input-0")
    assert rows(tab, ".lit [data-step]") == [0, 4, 9, 13]
    assert (count(tab, ".overlay .detour"), count(tab, ".overlay .chosen")) == (3, 0)


def test_the_keyboard_does_what_the_mouse_does(visit, script):
    tab = visit(view(script(pages.WAITS, "waits.xml")).html)
    assert count(tab, ".content .wait") == 2
    for key, expected in (
        ("ArrowRight", "Rank 0, threadblock 0, step 0"),
        ("m", "Rank 1, threadblock 0, step 1"),
        ("ArrowDown", "Rank 1, threadblock 1, step 0"),
        ("w", "Rank 1, threadblock 0, step 1"),
        ("M", "Rank 0, threadblock 0, step 0"),
        ("ArrowRight", "Rank 0, threadblock 0, step 1"),
        ("c", "Route of a chunk of rank 0, threadblock 0, step 1"),
    ):
        tab.keyboard.press(key)
        assert heading(tab) == expected
    tab.keyboard.press("Escape")
    assert count(tab, ".lit *") == 0


def test_the_controls_choose_and_arrange_what_is_drawn(visit):
    tab = visit(view("allgather_allpairs", arguments=["--ranks", "4", "--instances", "2"]).html)
    tab.select_option("#rows", "threadblocks")
    everything, width = count(tab, ".content [data-step]"), step(tab, 0).bounding_box()["width"]
    tab.fill("#ranks", "1, 3")
    assert count(tab, ".content [data-step]") == everything / 2
    tab.select_option("#channel", "1")
    assert count(tab, ".content [data-step]") == everything / 4
    tab.select_option("#rows", "ranks")
    assert tab.locator(".labels text").all_text_contents() == ["rank 1", "rank 3"]
    for _ in range(2):
        tab.click("#zoom-out")
    assert tab.locator(".content [data-step]").first.bounding_box()["width"] < width
    tab.fill("#ranks", "9")
    assert "No threadblock" in tab.text_content("#figure")


def test_faults_are_drawn_where_they_are(visit, script):
    names = "FULL_FIFOS", "RECEIVES_FIRST", "RACE", "UNMATCHED", "WRONG", "OUT_OF_BOUNDS"
    tab = visit(view(*(script(getattr(pages, name), f"{name}.xml") for name in names)).html)

    def opened(name):
        tab.click(f"#files >> text={name}")
        return heading(tab), rows(tab, ".finding [data-ring]", "data-ring")

    assert opened("FULL_FIFOS") == ("Fault: deadlock", [0, 3])
    assert count(tab, ".finding .fault") == 2
    assert "waits for room in the FIFO to rank 1" in tab.text_content("#selection")

    assert opened("RECEIVES_FIRST") == ("Fault: deadlock", [0, 3])
    click_step(tab, 1)
    assert "This step never runs." in tab.text_content("#selection")
    assert tab.text_content(".site") == "RECEIVES_FIRST.xml:5"
    assert 'type="s" srcbuf="i" srcoff="0"' in tab.text_content("#selection")
    assert count(tab, ".finding .fault") == 2

    assert opened("RACE") == ("Fault: race", [0, 2])
    assert count(tab, ".finding .clash") == 1

    assert opened("UNMATCHED") == ("Fault: unmatched", [])
    assert (count(tab, ".finding .strip"), count(tab, ".content .lost")) == (2, 1)

    assert opened("WRONG") == ("Fault: wrong-result", [1])
    tab.click("#chunks .fault")
    assert "It should be sum of input[0] over ranks 0-1." in tab.text_content("#selection")

    assert opened("OUT_OF_BOUNDS") == ("Fault: load", [1])
    assert "cannot be followed" in tab.text_content("#chunks")


def test_a_file_without_steps_is_an_empty_figure(visit, script):
    tab = visit(view(script(local(block()), "a.xml"), topology="ring(2)", sizes=[4]).html)
    for key in "1", "ArrowRight", "2", "3", "4":
        tab.keyboard.press(key)
        assert count(tab, "#figure > svg") == 1 and "NaN" not in tab.inner_html("#figure")


def test_a_machine_adds_the_timeline_the_links_and_the_chart(visit, ring, script):
    machine, size = load_topology("ring(4)"), 1 << 16
    timeline = Simulator(load_executable(ring), machine).timeline(size)
    tab = visit(view(ring, topology=machine, size=size, sizes=[1024, size]).html)
    call = f"{format_time(timeline.time_us)} for 64 KiB on {machine.name} (uncalibrated)"
    assert tab.text_content("#summary").startswith(f"Predicted {call}")

    tab.click("text=Timeline")
    assert count(tab, ".content [data-step]") == len(timeline.start)
    assert count(tab, ".critical rect") == len(timeline.critical)
    first, last = (int(timeline.operation[row]) for row in timeline.critical[[0, -1]])
    assert step(tab, first).bounding_box()["x"] < step(tab, last).bounding_box()["x"]
    click_step(tab, last)
    assert "on the critical path" in tab.text_content("#selection")

    tab.keyboard.press("3")
    assert (count(tab, ".wire:not(.idle)"), count(tab, ".wire.idle")) == (4, 4)
    assert "GPU 0 to GPU 1: 96 KiB, predicted" in tab.text_content(".link-map")

    tab.click("text=Time against size")
    assert [count(tab, f".chart .{role}") for role in ("schedule", "baseline", "bound")] == [
        1,
        1,
        1,
    ]
    assert format_time(timeline.time_us) in tab.text_content("#figure tbody tr:last-child")


def test_the_critical_path_is_whole_when_ranks_are_left_out(visit, ring):
    timeline = Simulator(load_executable(ring), load_topology("ring(4)")).timeline(4096)
    tab = visit(view(ring, topology="ring(4)", show="1", size=4096, sizes=[4096]).html)
    tab.keyboard.press("2")
    assert tab.text_content(".labels").count("other ranks") == 1
    assert count(tab, ".critical rect") == len(timeline.critical)


def test_markup_in_names_and_lines_stays_text(visit, script):
    file = script(
        pages.RING.replace('"ring"', repr(MARKUP)).replace("(c)", f"(c)  # {MARKUP}"),
        f"{MARKUP}.py",
    )
    name = MARKUP.replace("\u2028&amp;", "")
    xml = script(swap_and_add(name=name, proto=name, coll=name), "<b>.xml")
    tab = visit(view(xml, file).html)
    names = tab.eval_on_selector_all("#files button", "all => all.map(e => e.firstChild.data)")
    assert names == ["<b>.xml", file]
    assert tab.text_content("#title") == name and tab.title().startswith(name)
    assert name in tab.text_content("#facts") and name in tab.text_content("#side")
    assert (count(tab, "img, b"), count(tab, "script")) == (0, 2)
    tab.click("#files button:last-child")
    click_step(tab, 9)
    assert tab.text_content(".site") == f"{file}:7"
    assert tab.text_content(".source .current").endswith(f"# {MARKUP}")
    assert (count(tab, "img, b"), count(tab, "script")) == (0, 2)


def test_every_view_is_saved_as_svg_in_which_markup_stays_text(visit, ring):
    compiled, machine = compile_program(load_program(ring)), load_topology("ring(4)")
    executable_of(compiled).name = executable_of(compiled).schedule.name = machine.name = (
        MARKUP  # which the compiler would have cleaned
    )
    tab = visit(view(compiled, topology=machine, sizes=[1024, 4096]).html)
    for key in "1234":
        tab.keyboard.press(key)
        picture = saved_svg(tab)
        assert picture.tag == "{http://www.w3.org/2000/svg}svg"
        assert "".join(picture.itertext()).count(MARKUP) >= (1 if key == "1" else 2)
        assert count(tab, "img") == 0


def test_in_a_notebook_the_page_works_inside_its_own_frame(visit, ring):
    cell = view(ring)._repr_html_()
    tab = visit(f"<!DOCTYPE html><meta charset=utf-8><h1 id=title>Notebook</h1>{cell}{cell}")
    frame = tab.frame_locator("iframe").first
    frame.locator('.content [data-step="9"]').click()
    assert frame.locator("#selection h2").text_content() == "Rank 1, threadblock 0, step 2"
    assert tab.text_content("#title") == "Notebook"
    assert tab.evaluate("document.querySelector('iframe').contentDocument") is None
