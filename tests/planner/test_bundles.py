"""Gives small jobs' bundles to the emulator, whose groups select files as the runtimes do."""

import json

import ml_dtypes
import numpy as np
import pytest

from msl import MslError, verify_file
from msl.backends.msccl.targets import AZURE, MSCCL, RCCL
from msl.emulator import ProcessGroup
from msl.planner import plan_job
from msl.planner.call_classes import CallClass, Demand
from msl.planner.selection import choose_files
from msl.planner.traffic import GroupCall
from msl.topology import fully_connected, load_topology
from msl.topology.subsets import Parts
from tests.planner.jobs import TINY, job, tables

TYPES = {"bf16": ml_dtypes.bfloat16, "fp32": np.float32}
SMALL = TINY | {"topology": "fully_connected(4)", "nodes": 4, "tp": 4, "dp": 4, "batch": 8}
SMALL |= {"gradients": "fp32", "zero": 3, "experts": 4, "top_k": 2, "ep": 4, "etp": 1}
SMALL |= {"reduction": "sum", "overlap": False}
"""tp and ep lie inside a node, and dp and edp across nodes. All have four ranks."""


@pytest.fixture(scope="module", params=["azure", "msccl"])
def bundle(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle")
    return folder, plan_job(tables(**SMALL), output=folder, target=request.param)


def lane_of(demands, target, **others):
    return CallClass(demands, target, {d.call.group: d.topologies for d in demands} | others)


def choose(target, call_classes, **keys):
    return choose_files(
        job(target=target.name, **{"overlap": False} | keys), target, call_classes, False
    )


def pair_of(machine):
    return Parts(load_topology(machine)).of([[0, 1]])[0].topology


def run(group, call):
    """Makes the call on small integers, whose sums are exact, and checks its result."""
    ranks, dtype = group.size(), np.dtype(TYPES[call.precision])
    data = np.random.default_rng(0).integers(-8, 8, (ranks, call.bytes // dtype.itemsize))
    if call.collective == "allreduce":
        result, expected = list(data.astype(dtype)), [data.sum(0)] * ranks
        group.all_reduce(result, inplace=call.inplace)
    else:
        blocks, result = data.reshape(ranks, ranks, -1), [None] * ranks
        lists = [list(row) for row in blocks.astype(dtype)]
        if call.collective == "reduce_scatter":
            group.reduce_scatter(result, lists, inplace=call.inplace)
            expected = blocks.sum(0)
        elif call.collective == "allgather":
            group.all_gather(result, [row[0] for row in lists], inplace=call.inplace)
            expected = [blocks[:, 0]] * ranks
        else:
            group.all_to_all(result, lists, inplace=call.inplace)
            expected = blocks.swapaxes(0, 1)
    assert np.array_equal(np.array(result).astype(int), expected)
    return group.last_call


def test_each_planned_collective_selects_its_file_and_is_right(bundle):
    folder, plan = bundle
    selected = set()
    for group in plan.groups:
        emulated = ProcessGroup(group.members[-1], schedules=folder)
        for call in group.calls:
            record = run(emulated, call)
            assert (record.size, record.file) == (call.bytes, call.file and str(folder / call.file))
            selected.add(call.file)
    assert selected - {None} == {file.path for file in plan.files}
    assert len(plan.files) >= 3


def test_the_files_verify_and_are_predicted_to_help(bundle):
    folder, plan = bundle
    for file in plan.files:
        assert list(verify_file(str(folder / file.path), target=plan.target).sound_on) == [
            plan.target
        ]
    assert plan.tuned_us < plan.stock_us


def test_the_manifest_predicts_what_the_plan_does(bundle):
    folder, plan = bundle
    manifest = json.loads((folder / "manifest.json").read_text())
    predicted = {
        (each["collective"], row["bytes"], row["file"], row["time_us"])
        for each in manifest["predictions"]
        for row in each["sizes"]
    }
    for call in (call for group in plan.groups for call in group.calls):
        if call.collective != "alltoall":
            assert (call.collective, call.bytes, call.file, round(call.tuned_us, 3)) in predicted
    assert manifest["notes"][: len(plan.notes)] == list(plan.notes)
    assert any(note.startswith("left to the stock library: ep all") for note in manifest["notes"])


@pytest.mark.parametrize(("target", "files"), [(MSCCL, 4), (AZURE, 5)])
def test_only_msccl_is_held_to_four_files(target, files):
    demands = [tp_allreduce(1024 << shift, 1e6) for shift in range(5)]
    choice = choose(target, [lane_of([demand], target) for demand in demands])
    assert len(choice.entries) == files
    assert any("loads at most 4 files" in note for note in choice.notes) == (files == 4)
    assert list(choice.why_stock.values()) == ["the runtime loads no more files"][: 5 - files]


def test_groups_of_equal_size_are_kept_apart_or_share_a_file(bundle):
    _, plan = bundle
    users = {}
    for group in plan.groups:
        for call in group.calls:
            users.setdefault(call.file, set()).add(group.name)
    for file in plan.files:
        is_said = any("cannot tell" in note and file.path in note for note in plan.notes)
        assert is_said == (len(users[file.path]) > 1)
    assert any("cannot tell" in note or "only size keeps" in note for note in plan.notes)


def test_a_file_that_is_unsafe_on_one_of_two_groups_serves_neither():
    """LL128 is safe over NVLink, but not over PCIe."""
    nvlink, pcie = pair_of("dgx_a100"), pair_of("pcie8")
    tp, dp = (
        Demand(GroupCall(group, "allreduce", 1 << 18, "bf16", True, ""), 1, (topology,), 1e6)
        for group, topology in (("tp", nvlink), ("dp", pcie))
    )
    alone, both = lane_of([tp], AZURE), lane_of([tp, dp], AZURE)
    recipe = next(each for each in alone.candidates() if "LL128" in str(each))
    assert alone.saving(recipe, 1 << 18) > 0 > -1e30 > both.saving(recipe, 1 << 18)
    choice = choose(AZURE, [both])
    assert choice.served[tp.call].entry == choice.served[dp.call].entry
    assert "LL128" not in str(choice.entries[0].recipe)


def test_a_file_is_sound_even_on_a_group_that_plans_no_call_for_it():
    tp = Demand(
        GroupCall("tp", "allreduce", 1 << 19, "bf16", True, ""), 1, (pair_of("dgx_a100"),), 1e6
    )
    [alone], [beside_pcie] = (
        choose(AZURE, [lane_of([tp], AZURE, **others)]).entries
        for others in ({}, {"pp": [pair_of("pcie8")]})
    )
    assert "LL128" in str(alone.recipe) and "LL128" not in str(beside_pcie.recipe)


def test_a_group_that_a_file_would_slow_is_named():
    """All pairs suit one node, but send most blocks over the network where there are two."""
    call = GroupCall("tp", "allgather", 1 << 20, "bf16", False, "")
    tp = Demand(call, 1, (load_topology("mi300x"),), 1e6)
    two_nodes = Parts(load_topology("mi300x", 2)).of([[0, 1, 2, 3, 8, 9, 10, 11]])[0].topology
    quiet, warned = (
        choose(MSCCL, [lane_of([tp], MSCCL, dp=[topology])]).notes
        for topology in (tp.topologies[0], two_nodes)
    )
    assert quiet == []
    assert "an unplanned out-of-place allgather by the dp groups could" in warned[0]


def test_a_shared_file_that_slows_one_of_its_groups_says_so():
    tp, dp = (
        Demand(
            GroupCall(group, "allreduce", 1024, "bf16", True, ""), 1, (fully_connected(2),), stock
        )
        for group, stock in (("tp", 1e6), ("dp", 1.0))
    )
    choice = choose(MSCCL, [lane_of([tp, dp], MSCCL)])
    assert choice.served[dp.call].time_us > dp.stock_us
    assert choice.notes[0].endswith(
        "dp's call of 1 KiB is predicted to take longer than its stock time"
    )


def test_groups_of_equal_size_get_a_range_each():
    bucket = uncertain(range(1024, 1409, 128), 1e6)
    choice = choose(MSCCL, [lane_of([bucket, tp_allreduce(1536, 0)], MSCCL)])
    assert [(entry.min_bytes, entry.max_bytes) for entry in choice.entries] == [(1024, 1408)]
    assert "only size keeps their files apart" in choice.notes[0]


def uncertain(sizes, stock_us):
    demand = tp_allreduce(sizes[0], stock_us, "dp")
    return demand._replace(call=demand.call._replace(possible=sizes))


def test_a_call_within_the_sizes_of_another_streams_call_gets_no_file():
    demands = [uncertain(range(1024, 2049, 128), 1e6), tp_allreduce(1536, 1e6)]
    assert choose(AZURE, [lane_of(demands, AZURE)], overlap=True).entries == []


def test_a_file_must_gain_at_the_largest_size_of_a_bucket_too():
    bucket = uncertain(range(1024, 4097, 128), 1e6)._replace(largest_stock_us=0.1)
    assert choose(MSCCL, [lane_of([bucket], MSCCL)]).entries == []


@pytest.mark.parametrize("head_width", [8, 64])
def test_fsdp_selects_its_file_whatever_the_biases(head_width, slow_library, tmp_path):
    keys = TINY | {"topology": "fully_connected(4)", "zero": 3, "width": 256, "heads": 4}
    plan = plan_job(tables(**keys, head_width=head_width), output=tmp_path / "bundle")
    gather = plan.groups[0].calls[0]
    emulated = ProcessGroup(range(4), schedules=tmp_path / "bundle")
    for extra in 0, 2 * head_width, 2 * 256 + 3 * 4 * head_width, -2 * 256:
        record = run(emulated, gather._replace(bytes=gather.bytes + 2 * extra))
        assert record.file == str(tmp_path / "bundle" / gather.file)


def test_sends_get_no_file():
    plan = plan_job(tables(**TINY, pp=2, cp=2, dp=1, batch=1), target="azure")
    sends = [call for group in plan.groups for call in group.calls if call.collective == "sendrecv"]
    assert [(call.file, call.tuned_us == call.stock_us) for call in sends] == [(None, True)] * 2


def test_a_job_without_collectives_has_no_bundle(tmp_path):
    with pytest.raises(
        MslError, match=r"none of its calls can have a file\n +pp sendrecv: a file for"
    ):
        plan_job(tables(**TINY, pp=2, dp=1), output=tmp_path / "bundle")
    assert not (tmp_path / "bundle").exists()


def tp_allreduce(size, stock_us, group="tp"):
    return Demand(
        GroupCall(group, "allreduce", size, "bf16", True, ""), 1, (fully_connected(2),), stock_us
    )


@pytest.mark.parametrize(("gain", "files"), [(0.9, 0), (1.0, 0), (1.029, 0), (1.031, 1)])
def test_a_file_is_kept_only_for_a_gain_of_three_percent(gain, files):
    [best] = choose(MSCCL, [lane_of([tp_allreduce(1024, 1e6)], MSCCL)]).served.values()
    choice = choose(MSCCL, [lane_of([tp_allreduce(1024, gain * best.time_us)], MSCCL)])
    assert len(choice.entries) == files
    assert list(choice.why_stock.values()) == ([] if files else ["no file is predicted to gain 3%"])


class TimedLane(CallClass):
    """A call class whose two candidates take given times at its two sizes."""

    def __init__(self, times):
        super().__init__([tp_allreduce(size, 100) for size in (1024, 2048)], MSCCL, {})
        self.times = dict(zip(super().candidates()[:2], times, strict=True))

    def candidates(self, max_loss):
        return list(self.times)

    def time(self, recipe, demand):
        return self.times[recipe][self.sizes.index(demand.call.size)]


@pytest.mark.parametrize(
    ("times", "ranges"),
    [
        ([(10, 20.5), (15, 20)], [(1024, 2048)]),
        ([(10, 30), (10.2, 20)], [(1024, 2048)]),
        ([(10, 20.7), (10.4, 20)], [(1024, 1024), (2048, 2048)]),
    ],
)
def test_a_file_must_also_gain_on_its_neighbour(times, ranges):
    entries = choose(MSCCL, [TimedLane(times)]).entries
    assert [(entry.min_bytes, entry.max_bytes) for entry in entries] == ranges


@pytest.mark.parametrize("target", [AZURE, RCCL])
def test_a_size_that_two_overlapping_groups_call_gets_no_file(target):
    demands = [tp_allreduce(size, 1e6) for size in (1024, 2048, 4096)]
    call_class = lane_of([*demands, tp_allreduce(2048, 1e6, "dp")], target)
    choice = choose(target, [call_class], overlap=True)
    assert [(e.min_bytes, e.max_bytes) for e in choice.entries] == [(1024, 1024), (4096, 4096)]
    assert len(choose(target, [call_class], overlap=False).served) == 4


def test_no_range_covers_a_barred_size():
    demands = [tp_allreduce(size, 1e6, "dp") for size in (1024, 1536, 4096)]
    choice = choose(AZURE, [CallClass(demands, AZURE, {}, barred=[1536])])
    assert [(e.min_bytes, e.max_bytes) for e in choice.entries] == [(1024, 1024), (4096, 4096)]
    assert "coalesced" in choice.why_stock[demands[1].call]


@pytest.mark.parametrize(("target", "is_served"), [(MSCCL, False), (AZURE, True)])
def test_no_file_reaches_a_count_that_msccl_would_wrap(target, is_served):
    call = GroupCall("dp", "allgather", 3 << 30, "bf16", True, "")
    call_class = lane_of([Demand(call, 1, (fully_connected(6),), 1e12)], target)
    assert (call in choose(target, [call_class]).served) == is_served


def test_where_nothing_gains_a_bundle_has_the_nearest_file_and_says_so():
    call_class = lane_of([tp_allreduce(size, 0.1) for size in (1 << 10, 1 << 24)], MSCCL)
    choice = choose_files(job(), MSCCL, [call_class], False, needs_file=True)
    assert [entry.max_bytes for entry in choice.entries] == [1 << 10]
    assert "no file is predicted to gain 3% on any call" in choice.notes[0]
