import pytest

from msl.planner import memory
from msl.planner.memory import chunks_in_flight, peak_memory, stage_memory
from tests.planner.jobs import EXPERTS, GIB, job

GPT = {"ffn_width": 4 * 4096, "gated": False}
SBH = 4096 * 4096


def layer_activations(planned):
    return memory.layer_activations(planned, planned.model.layers[0])


def state(**keys):
    planned = job(**keys)
    peak = peak_memory(planned)
    return (peak.weights + peak.gradients + peak.optimizer) / planned.model.parameters


@pytest.mark.parametrize(
    ("zero", "expected"), [(0, 16), (1, 4 + 12 / 64), (2, 2 + 14 / 64), (3, 16 / 64)]
)
def test_mixed_precision_adam_takes_16_bytes_that_zero_shards(zero, expected):
    estimate = state(layers=2000, nodes=8, zero=zero)
    assert expected <= estimate < expected + 0.005  # a layer or two are whole for a moment


def test_weights_that_are_not_resharded_stay_whole():
    assert state(zero=3, reshard=False) > 2 + 14 / 8 > state(layers=2000, zero=3)


def test_precision_of_weights_and_gradients():
    assert state(zero=0, gradients="fp32") == 18
    assert state(zero=0, precision="fp32") == 16


def test_experts_are_sharded_over_their_own_replicas_only():
    planned = job(**EXPERTS, nodes=2, ep=8, zero=1)
    experts = 8 * 8 * 3 * 4096 * 14336
    dense = planned.model.parameters - experts
    assert peak_memory(planned).optimizer == 12 * (dense // 16 + experts // 8 // 2)


def test_a_layers_activations_are_the_published_ones_without_dropout_masks():
    assert layer_activations(job(**GPT)) == 32 * SBH
    assert layer_activations(job(**GPT, tp=8)) == 32 * SBH // 8
    assert layer_activations(job(**GPT, tp=8, sequence_parallel=False)) == (8 + 3) * SBH
    assert layer_activations(job(**GPT, cp=4)) == 32 * SBH // 4


def test_selective_recomputation_drops_the_scores():
    scores = 2 * 2 * 32 * 4096**2
    assert layer_activations(job(**GPT, fused_attention=False)) == 32 * SBH + scores
    selective = job(**GPT, fused_attention=False, recompute="selective")
    assert layer_activations(selective) == 32 * SBH


def test_a_token_is_kept_by_each_of_its_experts():
    routed = 2 * (2 + 2 * 4) * 2 * SBH
    assert layer_activations(job(**GPT, **EXPERTS)) == 16 * SBH + routed


def test_full_recomputation_keeps_each_layers_input_and_one_whole_layer():
    planned = job(**GPT, pp=2, recompute="full")
    assert stage_memory(planned, 0).activations == 2 * 4 * 2 * SBH + 32 * SBH


def test_microbatches_in_flight():
    assert [chunks_in_flight(job(pp=4), stage) for stage in range(4)] == [4, 3, 2, 1]
    assert chunks_in_flight(job(pp=4, dp=1, batch=2), 0) == 2
    assert chunks_in_flight(job(pp=4, interleave=2), 0) == 4 * 2 + 3
    assert stage_memory(job(**GPT, pp=4), 0).activations == 8 * 32 * SBH


def test_the_last_stage_can_be_the_fullest():
    assert peak_memory(job(pp=4)).stage == 0
    assert peak_memory(job(pp=4, vocabulary=256000)).stage == 3


def test_the_reserve_counts():
    assert peak_memory(job()).total - peak_memory(job(reserve="1 GiB")).total == 3 * GIB
