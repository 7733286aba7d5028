import csv
import json
from pathlib import Path

import pytest

from msl import load_topology
from msl.simulator import simulate, timeline_trace
from tests.support.handmade import block, step, two_ranks

ON_A100 = "--topology", "dgx_a100"
PAIR = "--topology", "fully_connected(2)"


@pytest.fixture
def ring(mslc):
    assert mslc("compile", "allreduce_ring", "--instances", 4, "-o", "ring.xml").status == 0
    return "ring.xml"


def test_json_has_an_object_for_each_file_and_size_and_equals_the_python_call(mslc, ring):
    status, out, _ = mslc(
        "simulate", ring, "allreduce_allpairs", *ON_A100, "--sizes", "64KiB,1M", "--json"
    )
    records = json.loads(out)
    assert status == 0
    assert [(r["file"], r["bytes"]) for r in records] == [
        (file, size) for file in (ring, "allreduce_allpairs") for size in (1 << 16, 1 << 20)
    ]
    assert records[:2] == [
        each._asdict() for each in simulate(ring, "dgx_a100", [1 << 16, 1 << 20])
    ]
    assert records[0]["busbw"] == pytest.approx(65536 / records[0]["time_us"] / 1e3 * 2 * 7 / 8)


def test_the_table_names_its_baseline_and_status_and_marks_sizes_that_are_not_selected(mslc, ring):
    out = mslc("simulate", ring, *ON_A100, "--sizes", "1000,1M,1G").out
    assert (
        "predicted for DGX_A100 (roughly fitted)" in out and "baseline: stock NCCL, fitted" in out
    )
    assert "time: from a model roughly fitted" in out
    assert ["*" in line for line in out.splitlines()[2:5]] == [True, False, True]
    assert "do not divide into 32 chunks; above the file's largest size, 128 MiB" in out


def test_files_stand_side_by_side(mslc, ring):
    out = mslc(
        "simulate", ring, "allreduce_one_shot", "--topology", "mi300x", "--sizes", "1K,64M"
    ).out
    assert [line.split()[-1] for line in out.splitlines()[-3:]] == [
        "fastest",
        "allreduce_one_shot",
        "baseline",
    ]


def test_an_algorithm_gets_the_machine_and_the_words_after_two_dashes(mslc):
    command = "simulate", "allgather_ring", *ON_A100, "--nodes", 2, "--sizes", "8M", "--json"
    one, four = (json.loads(mslc(*command, "--", "--rings", n).out)[0]["time_us"] for n in (1, 4))
    assert four < one / 3


def test_default_sizes_divide_into_the_chunks(mslc):
    records = json.loads(mslc("simulate", "allreduce_ring", "--topology", "ring(6)", "--json").out)
    assert len(records) == 21 and not any("divide" in (r["not_selected"] or "") for r in records)


def test_a_file_that_hangs_is_marked_and_warned_of(mslc, script):
    steps = step("s", cnt=3), step("rrc", cnt=3)
    script(two_ranks(block(*steps, talks=True), chunks=3), "a.xml")
    status, out, errors = mslc("simulate", "a.xml", *PAIR, "--sizes", "3K,48M")
    assert status == 0 and "warning[deadlock]" in errors
    assert ["hangs" in line for line in out.splitlines()[2:4]] == [False, True]
    failed = mslc("simulate", "a.xml", *PAIR, "--sizes", "48M", "--trace", "t.json")
    assert (failed.status, failed.out) == (1, "") and "hangs at 48 MiB" in failed.err


def test_a_file_that_cannot_run_at_all_is_an_error(mslc, script):
    script(two_ranks(block(step("s"), talks=True)), "a.xml")
    status, out, errors = mslc("simulate", "a.xml", *PAIR)
    assert (status, out) == (1, "") and "error[" in errors


def test_the_trace_has_a_slice_for_each_step_and_an_arrow_for_each_message(mslc, ring, workdir):
    assert mslc("simulate", ring, *ON_A100, "--sizes", "1M", "--trace", "t.json").status == 0
    text = (workdir / "t.json").read_text()
    assert text == timeline_trace(ring, "dgx_a100", 1 << 20)
    events = json.loads(text)["traceEvents"]
    slices, starts, ends = ([e for e in events if e["ph"] == phase] for phase in "Xsf")
    assert (len(slices), len(starts)) == (8 * 4 * 15, 8 * 4 * 14)
    assert all(s["id"] == f["id"] and s["ts"] <= f["ts"] for s, f in zip(starts, ends, strict=True))
    [prediction] = simulate(ring, "dgx_a100", [1 << 20])
    assert max(e["ts"] + e["dur"] for e in slices) == pytest.approx(prediction.time_us, abs=0.002)


def test_the_bound_can_be_shown_with_its_cut(mslc, ring):
    assert "171.43 GB/s" in mslc("simulate", ring, *ON_A100, "--sizes", "1M", "--bound").out


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ((), 2),
        ((*ON_A100, "--sizes", "0"), 2),
        ((*ON_A100, "--sizes", "1M,,"), 2),
        ((*ON_A100, "--trace", "ring.xml"), 2),
        ((*ON_A100, "--sizes", "99999T"), 1),
        ((*ON_A100, "--nodes", 2), 1),
        (("--topology", "nowhere"), 1),
    ],
)
def test_bad_usage_and_input_print_no_result(mslc, ring, words, status):
    assert mslc("simulate", ring, *words)[:2] == (status, "")


def test_a_simple_broadcast_is_marked_as_hanging_across_nodes(mslc):
    mslc("compile", "broadcast_chain", "--ranks", 16, "--protocol", "Simple", "-o", "b.xml")
    across, inside = (
        simulate("b.xml", machine, [1 << 20])[0]
        for machine in (load_topology("dgx_a100", 2), "dgx2")
    )
    assert across.time_us is None and "hangs across nodes" in across.limit and inside.time_us


def test_a_file_that_may_not_run_is_never_the_fastest(mslc, script):
    script(two_ranks(block(step("cpy", dst="s0"))), "idle.xml")
    command = "simulate", "idle.xml", "allreduce_ring", *PAIR, "--sizes", "1M"
    assert mslc(*command).out.split()[-1] != "idle.xml"
    idle, ring = json.loads(mslc(*command, "--json").out)
    assert idle["doubt"].startswith("faulty on msccl") and ring["doubt"] is None


def test_more_threadblocks_than_multiprocessors_is_a_doubt():
    [crowded] = simulate("allreduce_allpairs", "dgx1", [1 << 20], arguments=["--instances", "12"])
    assert "on 80 multiprocessors" in crowded.doubt


def test_xml_stands_beside_an_algorithm_with_flags_at_sizes_that_suit_both(mslc, ring):
    command = "simulate", ring, "allreduce_ring", "--instances", 3, *ON_A100, "--json"
    records = json.loads(mslc(*command, "--element-bytes", 8).out)
    assert records and all(record["bytes"] % (96 * 8) == 0 for record in records)


def test_a_gather_is_selected_by_one_ranks_share():
    whole, ragged = simulate("gather_direct", "mi300x", [1024, 1027])
    assert whole.not_selected is None and "among 8 ranks" in ragged.not_selected


@pytest.mark.parametrize(("machine", "ships_files"), [("mi300x", True), ("dgx_a100", False)])
def test_the_footer_says_when_the_baseline_lacks_the_shipped_files(mslc, machine, ships_files):
    command = "simulate", "allreduce_allpairs", "--instances", 4, "--sizes", "32KiB"
    out = mslc(*command, "--topology", machine).out
    assert ("with the files that rccl ships turned off" in out) == ships_files
    assert ("mslc tune --against" in out) == ships_files


@pytest.mark.parametrize(("machine", "is_skipped"), [("dgx_h100", True), ("mi300x", False)])
def test_an_alltoall_that_pytorch_never_selects_gets_no_speedup(mslc, machine, is_skipped):
    command = "simulate", "alltoall_direct", "--instances", 4, "--sizes", "16MiB"
    _, heading, row, *footer = mslc(*command, "--topology", machine).out.splitlines()
    speedup = row[: heading.index("  limit")].split()[-1]
    assert speedup == "-"  # on mi300x, as the stock alltoall was never timed there
    reason = "no speedup is shown: PyTorch makes its alltoall from sends and receives"
    assert any(line.startswith(reason) for line in footer) == is_skipped


def test_no_speedup_is_shown_without_evidence_and_the_baseline_is_not_ranked(mslc):
    command = "simulate", "allreduce_ring", "allreduce_allpairs", "--topology", "dgx_b200"
    out = mslc(*command, "--sizes", "1M").out
    assert "no speedup is shown: no such file was timed on such a machine" in out
    assert out.splitlines()[-2].split()[-1] != "baseline"
    records = json.loads(mslc(*command, "--sizes", "1M", "--json").out)
    assert [each["speedup"] for each in records] == [None, None]
    assert all(each["baseline_us"] and "uncalibrated" in each["basis"] for each in records)


def test_csv_holds_what_json_does_and_a_name_is_never_a_formula(mslc, ring):
    Path(ring).rename("=1+1.xml")
    command = "simulate", "=1+1.xml", *ON_A100, "--sizes", "64K,1M"
    records = json.loads(mslc(*command, "--json", "--csv", "times.csv").out)
    text = Path("times.csv").read_text(encoding="utf-8")
    assert mslc(*command, "--csv", "-").out == text
    rows = list(csv.DictReader(text.splitlines()))
    assert [list(row) for row in rows] == [list(record) for record in records]
    assert [float(row["speedup"]) for row in rows] == [
        record["baseline_us"] / record["time_us"] for record in records
    ]
    assert {row["file"] for row in rows} == {"'=1+1.xml"}


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--csv", "ring.xml"], "the output would replace ring.xml"),
        (["--csv", "-", "--json"], "would both write to standard output"),
        (["--csv", "out", "--trace", "out"], "name the same file"),
    ],
)
def test_csv_replaces_nothing_else(mslc, ring, flags, words):
    status, out, err = mslc("simulate", ring, *ON_A100, *flags)
    assert (status, out) == (2, "") and words in err


def test_an_algorithm_with_a_csv_parameter_keeps_it(mslc, script):
    source = """
        from msl import algorithm
        from msl.algorithms.allgather_ring import allgather_ring

        @algorithm
        def mine(csv: int = 1):
            return allgather_ring(instances=csv)
    """
    command = script(source), *ON_A100, "--sizes", "8M", "--json"
    one, four = (json.loads(mslc("simulate", *command, "--csv", n).out) for n in (1, 4))
    assert four[0]["time_us"] < one[0]["time_us"] / 2 and not Path("4").exists()
    assert mslc("simulate", "allgather_ring", *command[1:], "--csv", "library.csv").status == 0
    assert Path("library.csv").exists()
