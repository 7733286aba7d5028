"""Plans for MSCCL++ must be ones that a PlanCommunicator on each served group can load and run."""

import json

import pytest

from msl import MslError
from msl.backends.mscclpp.backend import MSCCLPP
from msl.distributed.plans import load_plans
from msl.planner import plan_job
from msl.planner.call_classes import CallClass, Demand, why_ineligible
from msl.planner.traffic import GroupCall, Pricer
from msl.topology import fully_connected
from tests.planner.jobs import GIB, TINY, job, tables

PAIRS = TINY | {"topology": "fully_connected(4)", "tp": 2, "dp": 2, "target": "mscclpp"}
PAIRS |= {"split_vocabulary": False}


@pytest.fixture(autouse=True)
def few_instances(monkeypatch):
    monkeypatch.setattr("msl.tuner.search.Scores._neighbours", lambda self, known: [])


def served(plan):
    return [(group.name, call) for group in plan.groups for call in group.calls if call.file]


def slowed(monkeypatch, factor_of):
    """Multiplies the stock time of each group's calls."""
    real = Pricer.price

    def price(self, topology, call, is_ring=False):
        stock = real(self, topology, call, is_ring)
        return stock._replace(time_us=stock.time_us * factor_of[call.group])

    monkeypatch.setattr(Pricer, "price", price)


def test_several_groups_get_no_packets_and_each_call_finds_its_plan(monkeypatch, tmp_path):
    slowed(monkeypatch, {"tp": 1e3, "dp": 1e6})
    plan = plan_job(tables(**PAIRS), output=tmp_path)
    loaded = load_plans(tmp_path, 2, by_size_alone=True)
    assert len(loaded) == len(plan.files)
    assert not any(each.scratch.depends_on_flag for each in loaded)
    assert {name for name, _ in served(plan)} == {"tp", "dp"}
    for _, call in served(plan):
        own = [each for each in loaded if each.collective == call.collective.replace("_", "")]
        for size in call.byte_range or [call.bytes]:
            first = next(each for each in own if each.why_not(size, False) is None)
            assert first.source == str(tmp_path / call.file)
    assert any("give each tp and dp group, and no other" in note for note in plan.notes)
    assert json.loads((tmp_path / "manifest.json").read_text())["target"] == "mscclpp"


def test_packets_for_one_group_leave_the_others_without_plans(monkeypatch):
    slowed(monkeypatch, {"tp": 10, "dp": 0.01})
    plan = plan_job(tables(**PAIRS, sequence_parallel=False))
    assert {name for name, _ in served(plan)} == {"tp"} and "packets" in plan.files[0].algorithm
    assert all("would hang beside" in call.why_stock for call in plan.groups[1].calls)
    assert any("hides overflow" in note for note in plan.notes)


@pytest.mark.parametrize(("collective", "copied"), [("allgather", False), ("reduce_scatter", True)])
def test_a_call_of_the_other_placement_pays_for_a_copy(collective, copied):
    pair = (fully_connected(2),)
    demands = {
        inplace: Demand(GroupCall("tp", collective, 1_000_000, "bf16", inplace, ""), 1, pair, 1e6)
        for inplace in (False, True)
    }
    both = CallClass(list(demands.values()), MSCCLPP, {})
    recipe = both.candidates()[0]
    extra_us = both.time(recipe, demands[copied]) - both.time(recipe, demands[not copied])
    assert extra_us == pytest.approx(4 + 1)


@pytest.mark.parametrize(
    ("collective", "size", "keys", "words"),
    [
        ("sendrecv", 64, {}, "makes no sends"),
        ("allgather", 2 * GIB, {}, "cannot start at 2 GiB"),
        ("allgather", 64, {"coalesced": True}, "only torch"),
        ("reduce_scatter", 64, {"zero": 3}, "FSDP2 averages"),
        ("alltoall", 64, {}, None),
    ],
)
def test_calls_that_no_plan_can_serve(collective, size, keys, words):
    call = GroupCall("dp", collective, size, "bf16", False, "")
    reason = why_ineligible(job(target="mscclpp", **keys), call)
    assert words in reason if words else reason is None


def test_a_group_that_lies_unevenly_gets_no_plan():
    keys = TINY | {"topology": "fully_connected(2)", "nodes": 2, "dp": 3, "batch": 3}
    [group] = plan_job(tables(**keys), target="mscclpp").groups
    assert all("same number of ranks in each" in call.why_stock for call in group.calls)


def test_the_proxy_limits_the_number_of_plans(monkeypatch):
    slowed(monkeypatch, {"tp": 1e3})
    monkeypatch.setattr("msl.planner.communicators.proxy_share", lambda each: len(list(each)) / 2)
    plan = plan_job(tables(**PAIRS | {"dp": 1}))
    assert len(plan.files) == 2 and any("otherwise 3 files" in note for note in plan.notes)


@pytest.mark.parametrize("options", [{"max_channels": 2}, {"against": "."}])
def test_options_for_xml_are_refused(options):
    with pytest.raises(MslError, match=r"not for plans|no folder of its own"):
        plan_job(tables(**PAIRS), **options)


def test_buckets_that_no_plan_divides_are_refused_with_the_cause_and_a_cure(tmp_path):
    keys = TINY | {"topology": "dgx_h100", "nodes": 4, "tp": 1, "pp": 1, "dp": 32, "zero": 1}
    with pytest.raises(MslError) as refusal:
        plan_job(tables(**keys, target="mscclpp"), output=tmp_path / "bundle")
    assert refusal.value.code == "nothing-to-tune"
    reason = refusal.value.diagnostics[0].details[-1]
    assert "16 bytes for each of the 32 ranks, or 256 elements in all" in reason
    assert "a multiple of 128;" in reason and "--multiple-of 256 --element-bytes 2" in reason
