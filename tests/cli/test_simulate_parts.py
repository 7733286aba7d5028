"""`simulate` and `view` on a part of a machine, and the speedups that they withhold."""

import json
from pathlib import Path

import pytest

from msl.cli.main import main
from msl.simulator import simulate
from msl.viewer import view

pytestmark = pytest.mark.usefixtures("workdir")


def mslc(words, capsys):
    status = main(words.split())
    return status, *capsys.readouterr()


def test_ranks_takes_the_part_of_a_node_that_a_file_was_tuned_for(capsys):
    flags = "--topology dgx_a100 --sizes 64K"
    mslc(f"tune allreduce {flags} --ranks 4 --placement in-place --quick --workers 1 -o b", capsys)
    [row] = json.loads(Path("b/manifest.json").read_text())["predictions"][0]["sizes"]
    file = f"b/{row['file']}"
    status, _, said = mslc(f"simulate {file} {flags}", capsys)
    assert status == 1 and "--ranks 4" in said
    [printed] = json.loads(mslc(f"simulate {file} {flags} --ranks 4 --json", capsys)[1])
    for key in "time_us", "baseline_us", "speedup":
        assert printed[key] == pytest.approx(row[key], abs=0.001)
    assert simulate(file, "dgx_a100", "64K", ranks=4)[0].time_us == printed["time_us"]
    assert "from 8 GPUs" in mslc(f"view {file} {flags} --ranks 4 -o -", capsys)[1]
    assert "from 8 GPUs" in view(file, topology="dgx_a100", ranks=4, sizes="64K").html


def test_ranks_is_the_commands_before_an_algorithm_and_the_algorithms_after_it(capsys):
    flags = "--topology dgx_a100 --sizes 64K"
    assert "from 8 GPUs" in mslc(f"simulate --ranks 4 allreduce_ring {flags}", capsys)[1]
    assert "3 ranks" in mslc("view allreduce_ring --ranks 3 -o ring.html", capsys)[2]


def test_a_faulty_file_has_a_time_but_no_speedup(capsys):
    mslc("compile allreduce_ring --target msccl -o ring.xml", capsys)
    Path("wrong.xml").write_text(Path("ring.xml").read_text().replace('"rrs"', '"rcs"'))
    sound, wrong = (simulate(name, "dgx_a100", "1M")[0] for name in ("ring.xml", "wrong.xml"))
    assert sound.speedup and wrong.time_us and wrong.speedup is None


def test_a_plans_speedup_says_that_it_needs_a_graph(capsys):
    words = "allreduce_allpairs --target mscclpp --topology dgx_h100 --sizes 64K"
    assert "in a CUDA graph" in mslc(f"simulate {words}", capsys)[1]
    assert "in a CUDA graph" in mslc(f"view {words} -o -", capsys)[1]
