import numpy as np
import pytest

from msl.emulator import ProcessGroup, diagnose
from msl.emulator.diagnosis import trends
from msl.emulator.numerics import element_type
from tools.sweep_diagnose import Trial, false_alarms

BFLOAT16 = element_type("bfloat16")


def trial(distribution, ranks, op="avg", elements=512):
    return Trial(0, distribution, "ring", op, ranks, elements, BFLOAT16)


def test_right_reductions_raise_no_alarm():
    assert list(false_alarms(32, seed=0)) == []


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize("ranks", [16, 32])
def test_dividing_by_one_rank_too_few_is_an_error(distribution, ranks):
    verdict = trial(distribution, ranks).verdict(divisor=ranks - 1)
    assert (verdict.kind, verdict.missing_rank, verdict.doubled_rank) == ("error", None, None)
    assert verdict.scale == pytest.approx(ranks / (ranks - 1), abs=0.005)
    assert f"dividing by {ranks - 1} instead of {ranks}" in str(verdict)


def test_a_scale_is_found_beside_the_noise_of_adding_all_positive_terms_first():
    noisy = Trial(0, "scales by element", "falling chain", "avg", 32, 1024, BFLOAT16)
    assert noisy.verdict(divisor=31).scale == pytest.approx(32 / 31, abs=0.005)


def test_a_scale_is_found_in_ones_and_in_short_blocks_taken_together():
    ones = np.ones((32, 64), BFLOAT16)
    assert diagnose(ones, np.full(64, 32 / 31, BFLOAT16), op="avg").scale > 1.03
    inputs = np.random.default_rng(0).standard_normal((32, 256)).astype(BFLOAT16)
    scaled = (inputs.astype("f8").sum(axis=0) * 0.97).astype(BFLOAT16)
    verdict = diagnose(inputs, scaled, collective="reduce_scatter")
    assert verdict.scale == pytest.approx(0.97, abs=0.002)


def test_a_scale_within_the_tolerance_is_no_error():
    inputs = np.random.default_rng(0).uniform(1, 2, (4, 100)).astype("f4")
    scaled = inputs.sum(axis=0) * np.float32(1.01)
    assert diagnose(inputs, scaled).cause == "the result is 1.01 times the exact one"
    assert diagnose(inputs, scaled, tolerance=0.1).cause is None


def test_small_inputs_that_a_large_one_swallows_are_not_taken_for_a_scale(monkeypatch):
    inputs = np.random.default_rng(0).uniform(0.002, 0.003, (32, 500)).astype(BFLOAT16)
    inputs[0] = 1
    total = sum(inputs[1:], inputs[0])
    assert (total == 1).all()  # 7% below the exact sum
    assert diagnose(inputs, total).cause is None
    monkeypatch.setattr(trends, "_BIAS_MARGIN", 0)
    assert diagnose(inputs, total).scale < 0.95


@pytest.mark.parametrize("distribution", ["normal", "uniform"])
@pytest.mark.parametrize(("ranks", "op"), [(16, "sum"), (32, "avg"), (64, "sum")])
def test_a_missing_rank_is_named_whether_or_not_an_element_proves_it(distribution, ranks, op):
    verdict = trial(distribution, ranks, op).verdict(without=5)
    assert (verdict.missing_rank, verdict.scale) == (5, None)
    assert (verdict.kind == "error") == (verdict.wrong > 0)


def test_a_rank_is_named_when_only_a_few_elements_are_wrong():
    verdict = trial("normal", 40, "sum").verdict(without=7)
    assert 0 < verdict.wrong < verdict.elements / 2
    assert (verdict.kind, verdict.cause) == ("error", "the input of rank 7 is missing")


def test_a_rank_is_named_when_the_others_were_averaged_among_themselves():
    inputs = np.random.default_rng(0).uniform(size=(16, 300)).astype(BFLOAT16)
    ProcessGroup(range(15)).all_reduce(others := list(inputs[1:].copy()), "avg")
    assert diagnose(inputs, others[0], op="avg").missing_rank == 0


@pytest.mark.parametrize("name", ["bfloat16", "float16"])
def test_narrow_values_that_were_saved_as_float32_are_recognised(name):
    narrow = np.random.default_rng(0).standard_normal((8, 200)).astype(element_type(name))
    right, without_0 = sum(narrow[1:], narrow[0]), sum(narrow[2:], narrow[1])
    verdict = diagnose(narrow.astype("f4"), right.astype("f4"))
    assert verdict.kind == "error" and f"the reduction was in {name}" in verdict.cause
    assert "reduction was in" not in str(diagnose(narrow.astype("f4"), without_0.astype("f4")))
