import re

import pytest
from lxml import html

from msl import MslError, compile_program
from msl.algorithms.allgather_ring import allgather_ring
from msl.viewer import predictions, ranks, view
from tests.viewer import pages


def test_programs_compiled_files_paths_and_names_share_a_page(workdir):
    program = allgather_ring(ranks=2)
    (workdir / "a.xml").write_text(compile_program(program).xml)
    sources = program, compile_program(program), workdir / "a.xml", "allgather_ring"
    records = pages.files_in(view(*sources, arguments=["--ranks", "2"]).html)
    assert [record["steps"]["label"] for record in records] == [records[0]["steps"]["label"]] * 4
    assert [record["hasScript"] for record in records] == [True, True, False, True]


def test_a_page_names_no_other_file_and_no_folder(workdir, script):
    page = view(workdir / script(pages.RING), "allreduce_ring", arguments=["--ranks", "4"])
    page.save(workdir / "page.html")
    text = (workdir / "page.html").read_text(encoding="utf-8")
    assert text == page.html and str(workdir) not in text
    assert html.fromstring(text).xpath("//@src | //@href") == ["data:,"]
    assert set(re.findall(r"https?://[^\"]*", text)) == {"http://www.w3.org/2000/svg"}
    assert pages.files_in(text)[1]["sources"][0]["name"] == "allreduce_ring.py"


def test_only_lines_near_a_step_are_taken_from_a_script(script):
    text = view(script(f"# far from any step\n{pages.RING}")).html
    assert "c.copy((index + hop) % 4)" in text and "far from any step" not in text


def test_a_large_file_is_cut_down_to_a_few_ranks_with_its_faults_first(script):
    xml = compile_program(allgather_ring(ranks=40)).xml
    [record] = pages.files_in(view(script(xml, "a.xml")).html)
    assert record["ranks"] == list(range(8)) and len(record["steps"]["label"]) == 8 * 40
    head, mark, tail = xml.rpartition('type="r" srcbuf="o"')
    [record] = pages.files_in(view(script(head + 'type="cpy" srcbuf="o"' + tail, "b.xml")).html)
    assert mark and record["ranks"] == [0, 1, 2, 3, 4, 5, 38, 39]


def test_too_many_steps_are_refused(monkeypatch):
    monkeypatch.setattr(ranks, "MAX_STEPS", 40)
    assert view("allreduce_ring", show="0-1").html
    with pytest.raises(MslError, match="choose fewer with --show"):
        view("allreduce_ring", show="0-2")


def test_a_file_that_hangs_gets_what_can_be_predicted(script):
    files = script(pages.FULL_FIFOS, "a.xml"), script(pages.RECEIVES_FIRST, "b.xml")
    page = view(*files, topology="ring(2)", size=64 << 20, sizes=[1024, 64 << 20]).html
    sometimes, always = pages.files_in(page)
    assert "64 MiB hangs" in sometimes["summary"] and "timeline" not in sometimes
    assert "cannot run to its end" in always["summary"]
    assert html.fromstring(page).xpath("//template/@id") == ["sizes-0"]
    assert ">hangs<" in page


def test_a_long_schedule_is_charted_at_fewer_sizes(monkeypatch):
    monkeypatch.setattr(predictions, "_MAX_STEPS_SWEPT_FINELY", 1)
    page = html.fromstring(view("allreduce_one_shot", topology="ring(2)").html)
    sizes = page.xpath("//template[@id='sizes-0']//td[1]/text()")
    assert sizes == ["1 KiB", "32 KiB", "1 MiB", "32 MiB", "1 GiB"]


def test_a_chart_compares_only_files_of_one_collective():
    names = "allreduce_ring", "allreduce_one_shot", "allgather_ring"
    page = html.fromstring(view(*names, topology="fully_connected(2)", sizes=[4096]).html)
    charts = [page.get_element_by_id(f"sizes-{number}") for number in range(3)]
    assert [len(chart.find_class("schedule")) for chart in charts] == [2, 2, 1]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"show": "3-1"}, "such as 0-3,8"),
        ({"show": [1.5]}, "an integer"),
        ({"show": [8]}, "has 8 ranks"),
        ({"show": [99]}, "cannot show rank 99"),
        ({"show": []}, "is empty"),
        ({"size": 4096}, "need a topology"),
        ({"topology": "ring(8)", "size": 0}, "at least 1"),
        ({"topology": 8}, "a path or a Topology"),
    ],
)
def test_bad_arguments_are_named(options, words):
    with pytest.raises(MslError, match=words):
        view("allreduce_ring", **options)


@pytest.mark.parametrize(("machine", "ships_files"), [("mi300x", True), ("dgx_a100", False)])
def test_the_chart_says_when_the_baseline_lacks_the_shipped_files(machine, ships_files):
    page = html.fromstring(view("allreduce_allpairs", topology=machine, sizes=[32768]).html)
    [legend] = page.get_element_by_id("sizes-0").find_class("legend")
    assert ("with the files that rccl ships turned off" in legend.text_content()) == ships_files
    assert ("mslc tune --against" in legend.text_content()) == ships_files


@pytest.mark.parametrize(("target", "is_skipped"), [("azure", True), ("rccl", False)])
def test_the_page_says_that_pytorch_never_selects_an_alltoall(target, is_skipped):
    page = view("alltoall_direct", target=target, topology="fully_connected(2)", sizes=[4096])
    [record] = pages.files_in(page.html)
    assert ("no speedup over the baseline: PyTorch makes" in record["summary"]) == is_skipped
