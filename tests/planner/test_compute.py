import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.planner import plan_job, search_layouts
from msl.planner.compute import compute_of, rate_note, stage_flops, tflops_of
from msl.planner.job import stages_of
from tests.planner.jobs import EXPERTS, job, tables

LAYER = 4 * 4096**2 + 3 * 4096 * 14336 + 2 * 4096
SCORES = 2 * 4096 * 4096


def flops_of_a_token(**keys):
    planned = job(layers=2, pp=2, **keys)
    return stage_flops(planned, stages_of(planned)[0]) / 4096


def test_a_token_costs_six_operations_for_each_parameter_that_it_meets():
    assert flops_of_a_token() == 6 * LAYER + 3 * SCORES
    assert flops_of_a_token(recompute="selective") == 6 * LAYER + 4 * SCORES
    assert flops_of_a_token(recompute="full") == 8 * LAYER + 4 * SCORES
    assert flops_of_a_token(tp=2, cp=2) == flops_of_a_token() / 4
    assert flops_of_a_token(**EXPERTS) - flops_of_a_token() == 6 * (3 * 14336 + 8) * 4096


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 3), st.integers(1, 4))
def test_equal_stages_idle_for_the_known_share_of_a_step(pp, interleave, rounds):
    planned = job(layers=48, vocabulary=1, pp=pp, dp=1, interleave=interleave, batch=pp * rounds)
    compute_us, bubble_us = compute_of(planned, {})
    assert bubble_us / compute_us == pytest.approx((pp - 1) / (interleave * pp * rounds), abs=1e-4)


def test_the_slowest_stage_sets_the_pace():
    planned = job(layers=3, vocabulary=1, pp=2, dp=1, batch=10, uneven_stages=True, tflops=100)
    layer_us = 4096 * (6 * LAYER + 3 * SCORES) / 100e6
    assert compute_of(planned, {}) == pytest.approx((15 * layer_us, 6 * layer_us), rel=1e-4)


def test_stages_also_wait_for_the_calls_inside_layers():
    planned = job(pp=4, dp=1, batch=10)
    quiet, busy = (compute_of(planned, {"tp": each, "dp": each}) for each in (0.0, 1000.0))
    assert busy.bubble_us - quiet.bubble_us == pytest.approx(3 * 100)


def test_the_rate_is_the_jobs_or_is_called_a_guess():
    assert tflops_of(job()) == 312 / 2 and "a guess from the peak of an A100" in rate_note(job())
    assert tflops_of(job(topology="mi300x", precision="fp32")) == 1307 / 4
    assert "this GPU's is unknown" in rate_note(job(topology="fully_connected(8)"))
    slow, fast = (plan_job(tables(pp=2, tflops=rate), tune=False) for rate in (100, 400))
    assert (slow.compute_us, slow.bubble_us) == pytest.approx(
        (4 * fast.compute_us, 4 * fast.bubble_us)
    )
    assert not any("guess" in note for note in slow.notes)


def test_bubbles_keep_a_deep_pipeline_from_the_top_unless_compute_is_free():
    def best_pp(tflops):
        keys = {"layers": 16, "nodes": 2, "batch": 16, "tp": 1, "cp": 1, "sequence": 1024}
        return search_layouts(tables(**keys, tflops=tflops)).layouts[0].degrees["pp"]

    assert best_pp(10) == 1 and best_pp(1e6) >= 8
