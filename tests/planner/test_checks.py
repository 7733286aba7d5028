import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError
from msl.planner import check_job, plan_job
from tests.planner.jobs import EXPERTS, tables


def failures(**keys):
    return {check.name: check for check in check_job(tables(**keys)) if not check}


def test_a_good_layout_passes_the_four_checks_and_the_rest():
    checks = check_job(tables(**EXPERTS, pp=2, ep=4))
    assert all(checks)
    messages = {check.name: check.message for check in checks}
    assert messages["ep_divisibility"] == "n_exp=8/ep=4 = 2 experts/rank"
    assert messages["expert_hidden_divisibility"] == "hff_exp=14336/t_exp=1 = 14336"
    assert messages["device_limit"] == "8/8 devices used"
    assert messages["ep_pp_stage_feasibility"] == "Stage expert mem=11.3GB <= capacity=85.9GB"


@pytest.mark.parametrize(
    ("keys", "name", "message", "nearest"),
    [
        ({"tp": 0, "dp": -1}, "positive_degrees", "tp=0, dp=-1 must be", [{"tp": 1, "dp": 8}]),
        (EXPERTS | {"ep": 3}, "ep_divisibility", "remainder=2", [{"ep": 2}, {"ep": 4}]),
        ({"ep": 2}, "ep_divisibility", "n_exp=1 not divisible", [{"ep": 1}]),
        (
            EXPERTS | {"etp": 4, "expert_width": 1026},
            "expert_hidden_divisibility",
            "hff_exp=1026 not divisible by t_exp=4",
            [{"etp": 2}],
        ),
        ({"tp": 4, "dp": 4}, "device_limit", "=16 > total", [{"dp": 2}, {"tp": 2}, {"nodes": 2}]),
        ({"pp": 3, "layers": 12}, "dense_ranks", "=3", [{"pp": 2}, {"pp": 4}, {"nodes": 3}]),
        (
            EXPERTS | {"ep": 8, "tp": 2},
            "expert_ranks",
            "ranks=8 not divisible by (etp*ep*pp)=16",
            [{"ep": 4}, {"etp": 1}, {"nodes": 2}],
        ),
        ({"tp": 2, "order": "dp-pp"}, "rank_order", "leaves out tp", [{"order": "tp-cp-ep-dp-pp"}]),
        (
            EXPERTS | {"ep": 2, "pp": 2, "order": "tp-cp-ep-pp-dp"},
            "rank_order",
            "1 ranks apart for dense layers, but 2 for experts",
            [{"order": "tp-cp-ep-dp-pp"}],
        ),
        ({"tp": 8, "kv_heads": 4}, "tensor_split", "kv_heads=4 not", [{"tp": 4}]),
        ({"tp": 8, "dp": 1, "kv_heads": 4}, "tensor_split", "tp=8", [{"tp": 4, "dp": 2}]),
        (
            {"cp": 4, "sequence": 4100},
            "sequence_split",
            "(2*cp)=8",
            [{"cp": 2}, {"sequence": 4096}, {"sequence": 4104}],
        ),
        ({"cp": 4, "kv_heads": 2, "context": "ulysses"}, "sequence_split", "kv_h", [{"cp": 2}]),
        ({"pp": 4, "layers": 6}, "layer_split", "pp=4", [{"pp": 2}, {"uneven_stages": True}]),
        ({"interleave": 2}, "layer_split", "needs pp above 1", [{"pp": 2}, {"interleave": 1}]),
        ({"batch": 60}, "batch_split", "batch=60", [{"batch": 56}, {"batch": 64}]),
        (
            {"pp": 4, "interleave": 2, "batch": 12},
            "batch_split",
            "microbatches=6 not divisible by pp=4",
            [{"batch": 8}, {"batch": 16}, {"interleave": 1}],
        ),
    ],
)
def test_a_failure_names_its_cause_and_the_nearest_values(keys, name, message, nearest):
    check = failures(**keys)[name]
    assert message in check.message
    assert list(check.nearest) == nearest


def test_the_stage_check_sees_the_fullest_stage():
    keys = {"experts": 64, "top_k": 2, "layers": 16, "pp": 2, "dp": 2, "tp": 2, "etp": 1, "ep": 4}
    check = failures(**keys, zero=2)["ep_pp_stage_feasibility"]
    assert check.message == "Stage expert mem=112.7GB > capacity=85.9GB (exp/rank=16, ZeRO-2)"


def test_memory_is_checked_without_a_pipeline_too():
    [check] = failures(layers=32, zero=0).values()
    assert check.name == "memory"
    assert {"tp": 2} in check.nearest and {"zero": 1} in check.nearest


def test_where_no_one_key_is_enough_a_whole_layout_is_named():
    keys = {"layers": 160, "sequence": 8192}
    [changes] = failures(**keys)["memory"].nearest
    assert len(changes) > 1 and not failures(**keys | changes)


def test_a_model_too_large_for_any_layout_has_no_remedy():
    keys = {"layers": 4096, "width": 65536, "zero": 3, "batch": 60}
    found = failures(**keys)
    assert (found["memory"].nearest, found["memory"].is_enough) == ((), False)
    assert not found["batch_split"].is_enough
    with pytest.raises(MslError, match=r"this check alone: batch = 56; batch = 64\n.*no degrees"):
        plan_job(tables(**keys))


def test_a_value_that_runs_out_of_memory_is_not_named():
    assert failures(layers=32, zero=0, tp=2, dp=8)["device_limit"].nearest == (
        {"dp": 4},
        {"nodes": 2},
    )


def test_a_remedy_for_memory_passes_the_stage_check_and_the_other_way_round():
    keys = EXPERTS | {"layers": 16, "kv_heads": 8}
    assert {"pp": 2} not in failures(**keys, nodes=2, cp=2)["memory"].nearest
    assert {"pp": 1} not in failures(**keys, nodes=4, pp=2)["ep_pp_stage_feasibility"].nearest


def test_unrelated_faults_are_repaired_together():
    assert failures(ep=2, batch=60)["batch_split"].nearest == (
        {"batch": 64, "ep": 1},
        {"batch": 56, "ep": 1},
    )
    nearest = failures(layers=13, pp=8, batch=8, micro_batch=3)["batch_split"].nearest
    assert nearest[0] == {"batch": 9, "uneven_stages": True}


DEGREE = st.integers(0, 6)


@settings(max_examples=25)
@given(st.booleans(), DEGREE, DEGREE, DEGREE, DEGREE, st.none() | DEGREE, st.sampled_from([60, 64]))
def test_each_remedy_passes_every_check(has_experts, tp, cp, pp, ep, dp, batch):
    keys = (EXPERTS if has_experts else {"layers": 32, "zero": 0}) | {"batch": batch}
    keys |= {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "dp": dp}
    for check in failures(**keys).values():
        assert check.nearest and check.is_enough
        for changes in check.nearest:
            assert not failures(**keys | changes)
