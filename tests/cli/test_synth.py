import json
import os
import subprocess
import sys

import pytest

ON_DGX1 = "--topology", "dgx1"


def point(chunks, steps, rounds):
    return "--chunks", chunks, "--steps", steps, "--rounds", rounds


def test_xml_is_the_output_and_the_score_is_a_note(mslc):
    outcome = mslc("synth", "All-Gather", *ON_DGX1, *point(2, 2, 3))
    assert (outcome.header["coll"], outcome.header["nchunksperloop"]) == ("allgather", "16")
    assert (
        "133.33 GB/s by link load; the bound is 171.43 GB/s and 2 steps; gap 22.2%" in outcome.err
    )
    assert mslc("synth", "allgather", *ON_DGX1, *point(2, 2, 3), "-q") == (0, outcome.out, "")


def test_json_is_the_report_and_the_file_verifies(mslc):
    options = "--chunks", 3, "--target", "rccl", "--json", "-o", "a.xml"
    outcome = mslc("synth", "alltoall", *ON_DGX1, *options)
    report = json.loads(outcome.out)
    assert (report["method"], report["gap"], report["file"]) == ("flow", 0, "a.xml")
    assert report["algbw"] == pytest.approx(report["bound"]["algbw"]) == 75
    assert mslc("verify", "a.xml", "--target", "rccl").status == 0


def test_the_file_s_options_reach_the_compiler(mslc):
    options = "--chunks 2 --root 3 --protocol LL --instances 2 --no-inplace --one-placement"
    sizes = "--min-bytes", "1K", "--max-bytes", "1M", "--target", "azure"
    outcome = mslc("synth", "broadcast", *ON_DGX1, *options.split(), *sizes)
    keys = "proto", "nchunksperloop", "inplace", "minBytes", "maxBytes"
    assert [outcome.header[key] for key in keys] == ["LL", "4", "0", "1024", "1048576"]
    assert "with root 3" in outcome.err


def test_the_frontier_is_a_table_and_a_folder(mslc, workdir):
    outcome = mslc("synth", "allgather", *ON_DGX1, "--frontier", "-o", "points")
    listed = [line.split() for line in outcome.out.splitlines()[1:]]
    assert [row[:3] for row in listed] == [["2", "2", "3"], ["6", "3", "7"]]
    assert mslc("verify", *(row[-1] for row in listed), "--target", "msccl").status == 0
    report = json.loads(
        mslc("synth", "allgather", *ON_DGX1, "--frontier", "--steps", 2, "--json").out
    )
    assert report["proved"] and [found["rounds"] for found in report["points"]] == [3]


@pytest.mark.parametrize(
    ("options", "code"),
    [
        (point(3, 2, 4), "impossible"),
        ((*point(6, 3, 7), "--time-limit", "1e-9"), "out-of-time"),
        (("--instances", 5000), "limit"),
    ],
)
def test_a_failure_leaves_the_output_alone(mslc, workdir, options, code):
    (workdir / "old.xml").write_text("old")
    outcome = mslc("synth", "allgather", *ON_DGX1, *options, "-o", "old.xml")
    assert (outcome.status, outcome.out, outcome.codes("error")) == (1, "", [code])
    assert (workdir / "old.xml").read_text() == "old"


@pytest.mark.parametrize(
    ("arguments", "warnings"),
    [
        ("broadcast --topology mi300x", 1),
        ("broadcast --topology mi300x --chunks 7", 0),
        ("allreduce --topology ring(5)", 1),
        ("allgather --topology ring(5)", 0),
        ("allgather --topology dgx1 --frontier -o points", 1),
    ],
)
def test_a_file_that_common_counts_pass_over_is_warned_of(mslc, workdir, arguments, warnings):
    assert mslc("synth", *arguments.split(), "-q").codes("warning").count("odd-chunks") == warnings


def test_the_best_so_far_comes_with_a_warning(mslc):
    outcome = mslc("synth", "allgather", *ON_DGX1, "--time-limit", "1e-9", "-q")
    assert outcome.header["coll"] == "allgather" and outcome.codes("warning") == ["time-limit"]


@pytest.mark.parametrize(
    ("arguments", "code"),
    [
        ("reduce --nodes 2 --protocol Simple", "hangs-across-nodes"),
        ("reduce -o no/a.xml", "io"),
        ("reduce -o .", "io"),
        (f"reduce --frontier -o {os.devnull}", "io"),
    ],
)
def test_a_file_that_cannot_be_written_is_not_searched_for(mslc, monkeypatch, arguments, code):
    monkeypatch.setattr("msl.cli.synth.synthesize", None)
    monkeypatch.setattr("msl.cli.synth.frontier", None)
    assert mslc("synth", *arguments.split(), *ON_DGX1).codes("error") == [code]


@pytest.mark.parametrize(
    "arguments",
    [
        "scatter",
        "allgather --chunks 0",
        "allgather --time-limit nan",
        "allgather --method flow",
        "allgather --method trees --steps 2",
        "allgather --frontier --rounds 3",
        "allgather --json -o -",
        "allgather --min-bytes 2M --max-bytes 1M",
        "allreduce --chunks 3",
    ],
)
def test_wrong_usage(mslc, arguments):
    assert mslc("synth", *arguments.split(), *ON_DGX1)[:2] == (2, "")


def in_a_process(code, **environment):
    command = [sys.executable, "-c", f"import sys; from msl.cli import main\n{code}"]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_without_the_extra_it_says_what_to_install():
    run = "sys.exit(main(['synth', 'allgather', '--topology', 'dgx1']))"
    done = in_a_process(f"sys.modules.update(scipy=None, pysat=None); {run}")
    assert (done.returncode, done.stdout) == (1, "")
    assert "error[missing-extra]" in done.stderr and "pip install '.[synth]'" in done.stderr


def test_equal_input_gives_equal_bytes_whatever_the_hash_seed():
    calls = "allgather --chunks 2 --steps 2 --rounds 3", "allreduce --method greedy", "alltoall"
    code = f"for call in {calls}: main(['synth', '--topology', 'dgx1', *call.split()])"
    one, other = (in_a_process(code, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert one == other and one.count("</algo>") == 3


def report_of(mslc, arguments):
    return json.loads(mslc("synth", *arguments.split(), "--json").out)


def test_instances_are_chosen_unless_a_count_is_given(mslc):
    common = "allgather --topology dgx_a100"
    chosen, one = report_of(mslc, common), report_of(mslc, f"{common} --instances 1")
    assert (chosen["gap"], one["gap"], one["instances"]) == (0, 0, 1)
    assert chosen["predicted"]["algbw"] > 1.5 * one["predicted"]["algbw"]
    quiet = mslc("synth", *common.split(), "-q")
    assert quiet.header["nchunksperloop"] == str(8 * chosen["instances"])
    counted = mslc("synth", *common.split(), "--chunks", 1)
    assert counted.header["nchunksperloop"] == "8"
    assert f"--instances {chosen['instances']} is predicted at" in counted.err


def test_a_graph_keeps_one_instance_and_shows_no_speedup(mslc):
    report = report_of(mslc, "allgather --topology ring(4)")
    assert (report["instances"], report["predicted"]["speedup"]) == (1, None)


def test_instances_that_cost_a_plan_its_sizes_are_offered_and_not_taken(mslc, monkeypatch):
    monkeypatch.setattr("msl.cli.synth_speed._MAX_INSTANCES", 2)
    outcome = mslc("synth", "allreduce", "--topology", "dgx_h100", "--target", "mscclpp")
    assert "with 1 instance" in outcome.err
    assert "but admits only sizes up to" in outcome.err


def test_a_file_too_large_to_time_says_what_link_load_leaves_out(mslc, monkeypatch):
    monkeypatch.setattr("msl.cli.synth_speed._MAX_TRANSFERS", 10)
    assert "the file was not timed" in mslc("synth", "allgather", "--topology", "dgx_a100").err
