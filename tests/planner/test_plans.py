import pickle
import re
from itertools import permutations, product

import pytest

from msl import MslError
from msl.planner import check_job, plan_job, search_layouts
from msl.simulator.baseline import baseline, quick_baseline
from msl.topology import load_topology
from tests.planner.jobs import EXAMPLES, EXPERTS, MIB, TINY, tables


def plan(**keys):
    return plan_job(tables(**keys), tune=False)


@pytest.mark.parametrize(
    ("name", "costliest", "placements"),
    [
        ("dense-70b", "tp", ["inside a node", "across 2 nodes", "across 4 nodes"]),
        ("mixtral", "ep", ["inside a node", "inside a node", "across 4 nodes", "inside a node"]),
        ("experts-256", "ep", ["inside a node", *(f"across {n} nodes" for n in (4, 8, 4))]),
    ],
)
def test_the_examples(name, costliest, placements):
    planned = plan_job(EXAMPLES / f"{name}.toml", tune=False)
    assert [group.placement for group in planned.groups] == placements
    assert (planned.costliest, planned.tuned_us, planned.files) == (costliest, None, ())


def test_the_small_example_is_predicted_to_gain_from_tuning():
    planned = plan_job(EXAMPLES / "small-8b.toml")
    assert planned.saving_us == pytest.approx(planned.stock_us - planned.tuned_us)
    assert planned.saving_us > 0.1 * planned.stock_us


@pytest.mark.parametrize(
    ("share", "words"),
    [
        (0.75, "tuning is predicted to save 25% of"),
        (0.999, "tuning does not help here: it is predicted to save less than 1% of"),
        (1.001, "tuning does not help here: it is predicted to save none of"),
    ],
)
def test_the_report_says_whether_tuning_helps(share, words):
    planned = plan_job(tables(**TINY, pp=2, dp=1))
    changed = planned._replace(tuned_us=share * planned.stock_us)
    changed.saving_us = changed.stock_us - changed.tuned_us
    assert words in str(changed)


def test_the_report_names_the_stages_that_make_a_call():
    report = str(plan(tp=2, pp=4))
    assert re.search(r"vocabulary +32 MiB +64  0, 3 ", report)
    assert re.search(r"activations +16 MiB +64 to 128  all ", report)
    assert "stages" not in str(plan(tp=2))


def test_very_large_groups_are_tuned_only_for_a_bundle(monkeypatch, tmp_path):
    monkeypatch.setattr("msl.planner.planning._MAX_RANKS_TUNED", 4)
    quick, full = plan_job(tables(**TINY)), plan_job(tables(**TINY), output=tmp_path / "bundle")
    assert quick.files == () != full.files
    assert "the dp groups were not tuned: above 4 ranks" in quick.notes[0]
    assert (quick.groups[0].tuned_us, quick.tuned_us) == (None, quick.stock_us)
    assert "counts dp at its stock time" in str(quick) and "does not help" not in str(quick)
    assert not any("not tuned" in note for note in full.notes)


@pytest.mark.parametrize(("name", "nodes"), [("dgx_a100", 4), ("pcie8", 3), ("ring(3)", 3)])
def test_two_nodes_stand_for_all_in_a_quick_alltoall(monkeypatch, name, nodes):
    def times():
        machine = load_topology(name).joined(nodes)
        return [quick_baseline("alltoall", machine, size, "msccl") for size in (1024, 64 * MIB)]

    def every_pair(topology):
        return ((*pair, 1) for pair in permutations(range(topology.ranks), 2))

    quick = times()
    monkeypatch.setattr("msl.simulator.textbook._all_pairs", every_pair)
    monkeypatch.setattr("msl.simulator.textbook.cached", lambda topology, key, make: make())
    assert quick == times()


def test_a_groups_time_is_its_calls_on_its_own_part_of_the_machine():
    tp, dp = plan(nodes=2, tp=8, sequence_parallel=False, split_vocabulary=False).groups
    each = baseline("allreduce", load_topology("dgx_a100"), 32 * MIB, "msccl").time_us
    assert tp.stock_us == pytest.approx(each * 4 * 8 * 32)
    assert tp.sent_bytes == 224 * MIB * 8 * 32
    assert dp.members == tuple((rank, rank + 8) for rank in range(8))
    assert dp.stock_us > dp.sent_bytes / 25e3  # one NIC of 25 GB/s, not the node's eight


def test_a_group_is_as_slow_as_its_busiest_stage():
    [pp] = plan(pp=8, batch=10).groups
    assert pp.calls[0].counts == (10, *[20] * 6, 10)
    assert pp.stock_us == pytest.approx(20 * pp.calls[0].stock_us)


def test_groups_that_share_a_nic_are_slower_and_it_is_said(script):
    def over(nics):
        machine = f"version = 1\ngpus = 4\nnics = {nics}\nnic_bandwidth = 5"
        return plan(topology=script(machine, "m.toml"), nodes=2, tp=4)

    own, shared = over([[0], [1], [2], [3]]), over([[0, 1, 2, 3]])
    assert shared.groups[1].stock_us > 3 * own.groups[1].stock_us
    assert set(shared.notes) - set(own.notes) == {
        "up to 4 dp groups share a NIC or link, in equal parts"
    }


def test_groups_that_straddle_nodes_set_the_pace():
    keys = {"heads": 24, "width": 3072, "ffn_width": 12288, "tp": 3, "sequence": 768, "batch": 8}
    inside, straddling = plan(**keys, dp=2), plan(**keys | {"batch": 16}, dp=4, nodes=2)
    assert straddling.groups[0].placement == "inside a node, or across 2 nodes"
    assert straddling.groups[0].stock_us > 3 * inside.groups[0].stock_us
    assert "the layout leaves 4 GPUs idle" in straddling.notes
    assert any("the tp groups lie in" in note for note in straddling.notes)


def test_a_group_without_links_is_refused():
    with pytest.raises(MslError, match=r"the tp group of ranks 0-3 lacks the links"):
        plan(topology="ring(8)", tp=4)
    assert plan(topology="torus(4, 4)", tp=4).costliest == "tp"


def test_one_rank_sends_nothing():
    alone = plan_job(tables(dp=1))
    assert (alone.groups, alone.stock_us, alone.costliest) == ((), 0, None)
    assert "needs no communication" in str(alone)


def test_a_search_finds_exactly_the_layouts_that_pass_and_ranks_them():
    keys = EXPERTS | {"layers": 12, "kv_heads": 2, "cp": 1}
    ranking, expected = search_layouts(tables(**keys)), set()
    for degrees in product([1, 2, 4, 8], repeat=4):
        chosen = dict(zip(["tp", "pp", "ep", "etp"], degrees, strict=True))
        if degrees[0] * degrees[1] <= 8 and all(check_job(tables(**keys, **chosen))):
            expected.add(degrees)
    found = [tuple(map(each.degrees.get, ["tp", "pp", "ep", "etp"])) for each in ranking.layouts]
    assert sorted(found) == sorted(expected) != []
    times = [round(layout.step_us, 3) for layout in ranking.layouts]
    assert times == sorted(times)
    assert {"memory", "tensor_split", "layer_split"} <= ranking.dropped.keys()


def test_a_search_keeps_to_listed_values_and_agrees_with_the_plan():
    ranking = search_layouts(tables(tp=[2, 4], pp=2, cp=1, zero=[1, 3]))
    assert {(each.degrees["tp"], each.zero) for each in ranking.layouts} == {
        *product([2, 4], [1, 3])
    }
    best = ranking.layouts[0]
    planned = plan(**best.degrees, zero=best.zero)
    assert (best.stock_us, best.memory) == (pytest.approx(planned.stock_us), planned.memory)


def test_a_search_drops_layouts_that_lack_links():
    ranking = search_layouts(tables(topology="ring(8)", cp=1, pp=1))
    assert {layout.degrees["tp"] for layout in ranking.layouts} == {1, 8}
    assert ranking.dropped == {"links": 2}


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"layers": 128}, r"no layout passes(.|\n)*fail memory(.|\n)*recompute = \"full\""),
        ({"tp": 3}, "ranks=8 not divisible by"),
        ({"tp": 0}, "tp=0 must be >= 1"),
    ],
)
def test_a_search_that_finds_nothing_says_why(keys, words):
    with pytest.raises(MslError, match=words):
        search_layouts(tables(**keys, sequence=16384))


def test_a_plan_and_its_calls_unpack_into_the_released_fields():
    plan = plan_job(tables(topology="dgx_b200"))
    call = plan.groups[0].calls[0]
    *_, warnings = plan
    *_, file = call
    assert (len(plan), len(call)) == (15, 10)
    assert warnings is plan.warnings and file is None
    for same in plan, plan._replace(notes=()), pickle.loads(pickle.dumps(plan)):
        assert same.baseline == same.as_dict()["baseline"] == "the library with no file loaded"
        assert "no runtime" in same.as_dict()["groups"][0]["calls"][0]["why_stock"]
    assert "no runtime" in call._replace(bytes=1).why_stock
