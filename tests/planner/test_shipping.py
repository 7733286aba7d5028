"""Plans against the files that a runtime ships."""

import pytest

from msl import MslError
from msl.backends.msccl.targets import RCCL
from msl.planner import plan_job
from msl.planner.job_file import read_job
from msl.planner.shipping import fills_nodes
from msl.topology import fully_connected
from msl.topology.subsets import Parts
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.search import search
from tests.planner.jobs import MIB, TINY, tables

pytestmark = pytest.mark.usefixtures("slow_library")

ALLREDUCES = TINY | {"topology": "fully_connected(2)", "batch": 8, "zero": 0, "target": "rccl"}
ALLREDUCES |= {"sequence_parallel": False, "split_vocabulary": False}
LAYER_BYTES = 4096


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    """One allreduce for two ranks, which nothing beats at the size of a layer's calls."""
    folder = tmp_path_factory.mktemp("shipped")
    calls = Calls("allreduce", fully_connected(2), RCCL, IN_PLACE, (LAYER_BYTES,), 2)
    best = search(calls).ranked(LAYER_BYTES)[0].recipe
    (folder / "own.xml").write_text(best.build(0, MIB).xml)
    return folder


def test_the_report_says_which_baseline_a_saving_is_over(shipped):
    job = tables(**ALLREDUCES, tp=2)
    without, against = plan_job(job), plan_job(job, against=shipped)
    assert "stock is the library with the files that rccl ships turned off" in str(without)
    assert "no saving is shown" in str(without)
    assert "stock is rccl as it ships" in str(against) and "does not help" in str(against)
    assert against.tuned_us == against.stock_us < without.stock_us
    assert plan_job(job, against=shipped, tune=False).stock_us == against.stock_us


def test_a_file_that_is_not_beaten_is_carried_unchanged(shipped, tmp_path):
    plan = plan_job(tables(**ALLREDUCES, tp=2), against=shipped, output=tmp_path / "bundle")
    [file], [call] = plan.files, plan.groups[0].calls
    assert (call.file, call.why_stock) == (file.path, None)
    assert (tmp_path / "bundle" / file.path).read_bytes() == (shipped / "own.xml").read_bytes()


def test_a_second_stream_selects_no_carried_file(shipped, tmp_path):
    job = tables(**ALLREDUCES, tp=2, nodes=2, bucket="64 KiB")
    plan = plan_job(job, against=shipped, output=tmp_path / "bundle")
    tp, dp = plan.groups
    assert all(call.file for call in tp.calls) and len(plan.files) > 1
    for call in dp.calls:
        assert call.bytes < MIB and "ships" not in call.baseline
        assert not any(file.min_bytes <= call.bytes <= file.max_bytes for file in plan.files)


def test_a_file_is_not_carried_if_every_group_of_its_size_spans_nodes(shipped, tmp_path):
    """The one-node file has two ranks, like each dp group, which has one rank in each node."""
    thirds = {"topology": "fully_connected(3)", "heads": 6, "width": 96, "ffn_width": 192}
    plan = plan_job(
        tables(**ALLREDUCES | thirds, nodes=2, tp=3), against=shipped, output=tmp_path / "bundle"
    )
    assert [(group.name, group.ranks) for group in plan.groups] == [("tp", 3), ("dp", 2)]
    assert plan.files and not any("own.xml" in file.algorithm for file in plan.files)
    [note] = [each for each in plan.warnings if each.code == "not-carried"]
    assert note.severity == "note" and "no group of 2 ranks in this job does" in note.message


def test_a_file_is_carried_if_no_group_has_its_size(shipped):
    plan = plan_job(tables(**ALLREDUCES, nodes=2), against=shipped)
    assert [group.ranks for group in plan.groups] == [4]
    assert "shipped own.xml" in [file.algorithm for file in plan.files]


def test_a_group_that_is_spread_unevenly_fills_no_node():
    three_gpus = read_job(tables(topology="fully_connected(3)", nodes=2)).job
    for members, fills in ([0, 1, 2], True), ([1, 2, 3], False), (list(range(6)), True):
        [part] = Parts(three_gpus.topology.joined(2)).of([members])
        assert fills_nodes(three_gpus, part.topology) == fills


def test_an_average_gains_nothing_from_a_shipped_file(shipped):
    summed, averaged = (
        plan_job(tables(**ALLREDUCES, reduction=name, bucket="64 KiB"), against=shipped, tune=False)
        for name in ("sum", "average")
    )
    assert "ships" in summed.groups[0].calls[0].baseline
    assert "ships" not in averaged.groups[0].calls[0].baseline


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(MslError, match="cannot be read"):
        plan_job(tables(**ALLREDUCES), against=tmp_path / "absent")
