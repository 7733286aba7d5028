from dataclasses import FrozenInstanceError
from enum import IntEnum
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.parallel import ConstraintResult, EpConstraints, StageExperts

stage_check = EpConstraints.check_ep_pp_stage_feasibility
LARGE = StageExperts(8, 64, 4096, 14336, 2)
SMALL = StageExperts(4, 8, 4096, 14336, 2)


@pytest.mark.parametrize(
    ("arguments", "passed", "message"),
    [
        ((0, 0), False, "ep=0 must be >= 1"),
        ((0, 2), False, "n_exp=0 must be >= 1"),
        ((8, 3), False, "n_exp=8 not divisible by ep=3, remainder=2"),
        ((8, 4), True, "n_exp=8/ep=4 = 2 experts/rank"),
    ],
)
def test_experts_over_ranks(arguments, passed, message):
    result = EpConstraints.check_ep_divisibility(*arguments)
    assert result == ConstraintResult("ep_divisibility", passed, message)
    assert bool(result) is passed


@pytest.mark.parametrize(
    ("arguments", "passed", "message"),
    [
        ((0, 0), False, "t_exp=0 must be >= 1"),
        ((0, 4), True, "hff_exp=0 (dense FFN, no expert TP needed)"),
        ((7168, 5), False, "hff_exp=7168 not divisible by t_exp=5, remainder=3"),
        ((7168, 4), True, "hff_exp=7168/t_exp=4 = 1792"),
    ],
)
def test_expert_width_over_ranks(arguments, passed, message):
    result = EpConstraints.check_expert_hidden_divisibility(*arguments)
    assert result == ConstraintResult("expert_hidden_divisibility", passed, message)


@pytest.mark.parametrize(
    ("arguments", "passed", "message"),
    [
        ((2, 2, 1, 2, 4), False, "dp=2*tp=2*pp=1*cp=2=8 > total_devices=4"),
        ((2, 2, 1, 1, 8), True, "4/8 devices used"),
        ((2, 2, 1, 2, 8), True, "8/8 devices used"),
    ],
)
def test_device_limit(arguments, passed, message):
    result = EpConstraints.check_device_limit(*arguments)
    assert result == ConstraintResult("device_limit", passed, message)


@pytest.mark.parametrize(("zero", "gb"), [(0, 180.4), (1, 180.4), (2, 112.7), (3, 90.2), (4, 90.2)])
def test_a_stage_that_is_too_large(zero, gb):
    message = f"Stage expert mem={gb}GB > capacity=80.0GB (exp/rank=16, ZeRO-{zero})"
    expected = ConstraintResult("ep_pp_stage_feasibility", False, message)
    assert stage_check(LARGE, 4, 2, 80, zero) == expected


@pytest.mark.parametrize(
    ("dp", "matrices", "gb"), [(1, 3, 11.3), (0, 3, 11.3), (1, 2, 7.5), (2, 3, 7.0)]
)
def test_a_stage_that_fits(dp, matrices, gb):
    result = stage_check(4, 8, 4, dp, 4096, 14336, 2, 80, n_ffMM=matrices)
    assert (result.passed, result.message) == (True, f"Stage expert mem={gb}GB <= capacity=80.0GB")


def test_a_stage_may_fill_the_device_exactly():
    weights = 45_097_156_608
    assert stage_check(LARGE, 4, 2, 4 * weights / 1e9, 0)
    assert not stage_check(LARGE, 4, 2, (4 * weights - 1) / 1e9, 0)


def test_a_dense_stage_passes_before_ep_is_looked_at():
    dense = stage_check(StageExperts(0, 8, 4096, 14336, 2), 0, 1, 80)
    assert (dense.passed, dense.message) == (True, "Dense-only stage, no expert memory")
    assert stage_check(SMALL, 0, 1, 80).message == "ep=0 must be >= 1"


@given(*[st.integers(0, 9)] * 6, st.integers(1, 100))
def test_all_call_forms_agree(layers, ep, dp, zero, t_exp, matrices, capacity):
    figures = {"n_moe_layers": layers, "n_exp": 64, "h": 4096, "hff_exp": 14336, "bytes_p": 2}
    rest = {"ep": ep, "dp": dp, "device_capacity_gb": capacity, "zero_level": zero, "t_exp": t_exp}
    record = StageExperts(**figures, n_ff_mm=matrices)
    results = {
        stage_check(record, *rest.values()),
        stage_check(experts=record, **rest),
        stage_check(layers, 64, ep, dp, 4096, 14336, 2, capacity, zero, t_exp, matrices),
        stage_check(**figures, **rest, n_ffMM=matrices),
    }
    assert len(results) == 1


@pytest.mark.parametrize(
    ("args", "kwargs"),
    [
        ((), {}),
        ((SMALL, 4, 2), {}),
        ((SMALL, 4, 2, 80), {"n_ffMM": 2}),
        ((SMALL, 4, 2, 80), {"ep": 4}),
        ((SMALL, 4, 2, 80), {"experts": SMALL}),
        ((), {"experts": 8, "ep": 4, "dp": 2, "device_capacity_gb": 80}),
        ((4, 8, 4, 2, 4096, 14336, 2), {}),
        ((4, 8, 4, 2, 4096, 14336, 2, 80), {"n_ff_mm": 2}),
        ((4, 8, 4, 2, 4096, 14336, 2, 80), {"h": 1}),
    ],
)
def test_a_missing_unknown_or_doubled_argument(args, kwargs):
    with pytest.raises(TypeError):
        stage_check(*args, **kwargs)


def test_the_stage_record_is_frozen():
    with pytest.raises(FrozenInstanceError):
        SMALL.h = 1


def validated(**changes):
    three = {"n_exp": 8, "ep": 4, "hff_exp": 14336, "etp": 1, "d": 2, "t": 1, "p": 1, "cp": 1}
    return EpConstraints.validate_all(SimpleNamespace(**three | changes), 16, 80)


STAGED = {"p": 2, "h": 4096, "bytes_p": 2, "comm_d_exp": IntEnum("Zero", "ONE TWO").TWO}


def test_validate_all_adds_the_stage_check_only_for_stages_of_experts():
    names = ["ep_divisibility", "expert_hidden_divisibility", "device_limit"]
    assert [result.name for result in validated()] == names
    assert [result.name for result in validated(p=2, n_exp=1, ep=1)] == names
    assert validated(**STAGED, n_lay=8)[3].message == "Stage expert mem=7.0GB <= capacity=80.0GB"


def test_validate_all_has_defaults_and_rounds_layers_down():
    assert validated(**STAGED)[3].message == "Dense-only stage, no expert memory"
    assert validated(**STAGED, n_lay=9)[3] == validated(**STAGED, n_lay=8)[3]
    assert "mem=2.3GB" in validated(**STAGED, n_lay=8, n_ffMM=0)[3].message


@pytest.mark.parametrize(("etp", "tp", "t_exp"), [(4, 2, 4), (1, 2, 2), (0, 0, 1)])
def test_validate_all_splits_an_expert_by_etp_or_else_tp(etp, tp, t_exp):
    assert f"/t_exp={t_exp} " in validated(etp=etp, t=tp)[1].message


def test_validate_all_goes_on_after_a_failure():
    assert list(map(bool, validated(**STAGED, ep=3, etp=5, d=9, n_lay=8000))) == [False] * 4
