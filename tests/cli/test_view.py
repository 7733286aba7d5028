import gzip
import os
import re
import subprocess
import sys

import pytest

from msl.viewer import view
from tests.viewer import pages


def test_the_command_writes_what_the_call_returns(mslc, script, workdir):
    file = script(f"print('noise')\n{pages.RING}")
    assert mslc("view", file, "-o", "page.html") == (
        0,
        "",
        f"noise\nmslc: note: drew {file}: 4 ranks\n",
    )
    written = (workdir / "page.html").read_text(encoding="utf-8")
    assert mslc("view", "-q", file, "-o", "-") == (0, written, "noise\n")
    assert written == view(file).html


def test_a_fault_is_drawn_and_named(mslc, workdir):
    (workdir / "a.xml.gz").write_bytes(gzip.compress(pages.RECEIVES_FIRST.encode()))
    status, out, err = mslc("view", "a.xml.gz", "--target", "rccl", "-o", "-")
    assert status == 0 and "1 fault on rccl: deadlock" in err
    assert pages.files_in(out)[0]["findings"][0]["isCycle"]


@pytest.mark.parametrize(
    ("words", "ranks"),
    [
        ("allreduce_ring a.xml --ranks 3 -o -", [3, 2]),
        ("-o - allreduce_ring --show=0 allgather_ring -- --ranks 5", [5, 5]),
        ("allreduce_hierarchical --nodes 3 --gpus-per-node 2 -o -", [6]),
        ("allreduce_hierarchical --topology ring(3) --nodes 2 --sizes 6K -o -", [6]),
    ],
)
def test_other_arguments_go_to_the_algorithms(mslc, script, words, ranks):
    script(pages.WRONG, "a.xml")
    status, out, err = mslc("view", *words.split())
    assert status == 0, err
    assert [record["rankCount"] for record in pages.files_in(out)] == ranks


@pytest.mark.parametrize(("show", "ranks"), [("1,5", [[1], [1, 5]]), ("5", [[0, 1], [5]])])
def test_a_rank_that_only_some_files_have_gets_a_warning(mslc, script, show, ranks):
    file = script(pages.WRONG, "a.xml")
    status, out, err = mslc("view", "-q", file, "allreduce_ring", "--show", show, "-o", "-")
    assert status == 0 and err.count("absent-rank") == 1
    assert "a.xml: warning[absent-rank]: a file of 2 ranks has no rank 5" in err
    small, large = pages.files_in(out)
    assert [small["ranks"], large["ranks"]] == ranks and "no rank 5" in small["facts"][-1]


def test_the_terminal_and_the_page_have_the_same_warnings(mslc, script):
    file = script(mslc("compile", "allreduce_allpairs", "--instances", "16").out, "a.xml")
    words = "view", file, "--sizes", "1M", "--show", "0", "-o", "-", "--topology"
    for machine, is_crowded in ("dgx_a100", True), ("dgx_h100", False):
        _, out, err = mslc(*words, machine)
        [record] = pages.files_in(out)
        listed = [(finding["level"], finding["code"]) for finding in record["findings"]]
        assert listed == re.findall(r"(warning|note)\[([\w-]+)\]", err)
        assert (("warning", "resident-threadblocks") in listed) == is_crowded


def test_the_note_says_which_ranks_are_shown(mslc):
    _, out, err = mslc("view", "allreduce_ring", "--show", "6-7, 1", "-o", "-")
    assert "ranks 1, 6-7 of 8" in err and pages.files_in(out)[0]["ranks"] == [1, 6, 7]


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("a.xml", 2, "required: -o"),
        ("-o page.html", 2, "required: FILE"),
        ("--rings 4 allreduce_ring -o page.html", 2, "unknown option --rings"),
        ("a.xml --rings 4 -o page.html", 2, "a compiled file takes no arguments"),
        ("a.xml --ranks 4 -o page.html", 2, "give --topology"),
        ("a.xml --show x -o page.html", 2, "such as 0-3,8"),
        ("a.xml --show 0-99999999 -o page.html", 2, "no file has a rank"),
        ("a.xml --size 1M -o page.html", 2, "need --topology"),
        ("a.xml -o a.xml", 2, "would replace a.xml"),
        ("a.xml missing.xml -o page.html", 1, "error[no-input]"),
        ("a.xml --show 2 -o page.html", 1, "error[bad-rank]"),
        ("a.xml --show 99 -o page.html", 1, "cannot show rank 99: a.xml has 2 ranks"),
        ("a.xml allreduce_ring --show 8-9 -o page.html", 1, "ranks 8-9: the largest file, allr"),
        ("a.xml --topology ring(4) -o page.html", 1, "error[rank-mismatch]"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(mslc, script, workdir, words, status, message):
    script(pages.WRONG, "a.xml")
    script("kept", "page.html")
    outcome = mslc("view", *words.split())
    assert (outcome.status, outcome.out) == (status, "") and message in outcome.err
    assert (workdir / "page.html").read_text() == "kept"
    assert (workdir / "a.xml").read_text() == pages.WRONG


def test_equal_input_gives_equal_bytes_in_any_locale():
    words = [
        "view",
        "allreduce_hierarchical",
        "--topology",
        "pcie8",
        "--sizes",
        "1M",
        "-q",
        "-o",
        "-",
    ]

    def page(seed, **variables):
        environment = os.environ | {"PYTHONHASHSEED": seed} | variables
        command = [sys.executable, "-m", "msl", *words]
        return subprocess.run(command, env=environment, capture_output=True, check=True).stdout

    assert page("1") == page("2", PYTHONIOENCODING="ascii")


def test_a_rank_that_the_file_lacks_is_named_and_the_others_are_drawn(mslc):
    outcome = mslc("view", "allreduce_ring", "--show", "0,99", "-o", "page.html")
    assert (outcome.status, outcome.codes("warning")) == (0, ["absent-rank"])
    assert "has no rank 99, so its tab shows rank 0" in outcome.err
