from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.planner.job import (
    PRECISIONS,
    dense_weights,
    expert_weights,
    parameters_in,
    stages_of,
)
from msl.planner.traffic import group_axes, stage_calls
from tests.planner.jobs import EXPERTS, MIB, job

A = 32 * MIB
ONE = {"layers": 1, "batch": 1, "dp": 1, "split_vocabulary": False}
"""One layer and one microbatch."""


def calls(group, stage=0, **keys):
    planned = job(**ONE | keys)
    counts = Counter()
    for call, count in stage_calls(planned, stages_of(planned)[stage]).items():
        if call.group == group:
            counts[call.collective, call.size] += count
    return counts


def sent(counted, ranks):
    return sum(call.bytes_sent(ranks) * count for call, count in counted)


def sent_by(group, ranks, **keys):
    planned = job(**ONE | keys)
    counted = stage_calls(planned, stages_of(planned)[0]).items()
    return sent(((c, n) for c, n in counted if c.group == group and "norm" not in c.purpose), ranks)


def test_tensor_parallel_sends_224_mib_for_each_layer_and_microbatch():
    assert calls("tp", tp=8, sequence_parallel=False) == {("allreduce", A): 4}
    assert sent_by("tp", 8, tp=8, sequence_parallel=False) == 224 * MIB
    assert sent_by("tp", 8, tp=8, regather=False) == 224 * MIB
    assert sent_by("tp", 8, tp=8, regather=False, layers=3, batch=5) == 15 * 224 * MIB


def test_sequence_parallel_gathers_again_and_sums_the_norms_gradients():
    norms = "allreduce", 2 * 4096 * 2
    assert calls("tp", tp=8) == {("allgather", A): 6, ("reduce_scatter", A): 4, norms: 1}
    assert calls("tp", tp=8, batch=4)[norms] == 1


def test_recomputation_repeats_the_forward_traffic():
    assert calls("tp", tp=8, sequence_parallel=False, recompute="full") == {("allreduce", A): 6}
    assert calls("tp", tp=8, sequence_parallel=False, recompute="selective")["allreduce", A] == 4
    assert calls("ep", **EXPERTS, ep=8, dp=8, batch=8, recompute="full") == {("alltoall", 2 * A): 6}


def test_a_split_vocabulary_costs_the_first_and_last_stage():
    keys = {"tp": 2, "pp": 3, "layers": 3, "split_vocabulary": True, "sequence_parallel": False}
    assert [calls("tp", stage, **keys) for stage in range(3)] == [
        {("allreduce", A): 5},
        {("allreduce", A): 4},
        {("allreduce", A): 5, ("allreduce", 4 * 4096): 3},
    ]


def test_an_expert_alltoall_is_64_mib_of_which_56_leave():
    keys = EXPERTS | {"ep": 8, "dp": 8, "batch": 8}
    assert calls("ep", **keys) == {("alltoall", 64 * MIB): 4}
    assert sent_by("ep", 8, **keys) == 4 * 56 * MIB


def test_experts_that_are_split_gather_their_tokens():
    keys, each = EXPERTS | {"tp": 2, "ep": 4, "dp": 4, "batch": 4}, 2 * A // 2
    assert calls("ep", **keys) == {("alltoall", each): 4}
    assert calls("etp", **keys) == {("allgather", 2 * each): 2, ("reduce_scatter", 2 * each): 2}
    assert calls("etp", **keys, etp=1) == {}


def test_routed_experts_replace_the_mlps_tensor_traffic_but_a_shared_one_does_not():
    keys = EXPERTS | {"tp": 2, "sequence_parallel": False}
    assert calls("tp", **keys) == {("allreduce", A): 2}
    assert calls("tp", **keys, shared_width=1024) == {("allreduce", A): 4}


@pytest.mark.parametrize(("zero", "each"), [(0, 3.5), (1, 3.5), (2, 3.5), (3, 5.25)])
def test_bytes_sent_for_each_parameter_on_eight_replicas(zero, each):
    total = sent_by("dp", 8, dp=8, batch=8, zero=zero, wrap_embeddings=True)
    assert total == each * job(**ONE).model.parameters


@pytest.mark.parametrize(
    ("zero", "expected"),
    [
        (0, {"allreduce": 4}),
        (1, {"reduce_scatter": 4, "allgather": 2}),
        (2, {"reduce_scatter": 5 * 4, "allgather": 2}),
        (3, {"reduce_scatter": 5 * 4, "allgather": 5 * 2 * 2}),
    ],
)
def test_bytes_for_each_parameter_in_five_microbatches(zero, expected):
    made = calls("dp", dp=8, batch=40, zero=zero, gradients="fp32", wrap_embeddings=True)
    total = Counter()
    for (collective, size), count in made.items():
        total[collective] += size * count
    parameters = job(**ONE).model.parameters
    assert total == {collective: each * parameters for collective, each in expected.items()}


def test_gradients_go_in_buckets():
    full, rest = divmod(2 * job(**ONE).model.parameters, 16 * MIB)
    made = calls("dp", dp=8, batch=8, zero=0, bucket="16 MiB")
    assert made == {("allreduce", 16 * MIB): full, ("allreduce", rest): 1}


def test_dense_weights_are_shared_over_cp_and_experts_over_edp():
    keys = EXPERTS | {"cp": 2, "dp": 4, "batch": 4, "ep": 4, "zero": 0, "bucket": "64 GiB"}
    assert calls("edp", **keys) == {("allreduce", 2 * 3 * 4096 * 14336 * 2): 1}
    dense = 4 * 4096**2 + (2 + 8) * 4096 + 2 * 32000 * 4096
    assert calls("dp-cp", **keys) == {("allreduce", 2 * dense): 1}


@pytest.mark.parametrize("interleave", [1, 2])
def test_each_pipeline_boundary_is_crossed_both_ways(interleave):
    keys = {"pp": 4, "layers": 8, "batch": 4, "interleave": interleave}
    sends = sum(calls("pp", stage, **keys)["sendrecv", A] for stage in range(4))
    assert sends == 4 * 2 * (4 * interleave - 1)


def test_a_stage_passes_on_only_its_share_of_the_sequence():
    keys = {"pp": 2, "layers": 2, "tp": 4}
    assert calls("pp", **keys) == {("sendrecv", A // 4): 1}
    assert calls("pp", **keys, sequence_parallel=False) == {("sendrecv", A): 1}


def test_tied_embeddings_join_the_ends_of_the_pipeline():
    keys = {"pp": 3, "layers": 3, "tp": 2, "tied_embeddings": True, "split_vocabulary": True}
    table = {("allreduce", 32000 * 4096 // 2 * 2): 1}
    assert [calls("embedding", stage, **keys) for stage in range(3)] == [table, {}, table]


KV = 2 * 1024 * (8 * 128 // 2) * 2


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("ring", {("sendrecv", KV): 3 * 3}),
        ("gather", {("allgather", 4 * KV): 2, ("reduce_scatter", 4 * KV): 1}),
        ("ulysses", {("alltoall", A // 4 // 2): 4, ("alltoall", KV // 2): 4}),
    ],
)
def test_context_parallel(method, expected):
    assert calls("cp", cp=4, tp=2, kv_heads=8, context=method) == expected


POWERS = st.sampled_from([1, 2, 4])


@given(POWERS, POWERS, POWERS, POWERS, st.integers(0, 3), st.integers(1, 3))
def test_every_call_is_whole_and_has_its_group(tp, cp, pp, ep, zero, thirds):
    planned = job(
        **EXPERTS, tp=tp, cp=cp, pp=pp, ep=ep, dp=4 * thirds, zero=zero, context="gather", batch=96
    )
    sizes = {name: len(axes.groups()[0]) for name, axes in group_axes(planned).items()}
    made = {call for stage in stages_of(planned) for call in stage_calls(planned, stage)}
    in_layers = {"edp"} if zero == 3 and ep == 1 else set()
    assert {call.group for call in made} == set(sizes) - in_layers
    for call in made:
        blocks = 1 if call.collective in ("allreduce", "sendrecv") else sizes[call.group]
        assert call.sizes.step % (blocks * PRECISIONS[call.precision]) == 0
        assert call.size in call.sizes and call.size % call.sizes.step == 0


@given(st.integers(1, 8), st.integers(1, 3), st.integers(24, 70), st.integers(0, 9))
def test_the_stages_hold_the_whole_model_once(pp, interleave, layers, dense):
    planned = job(**EXPERTS, layers=layers, dense_layers=dense, pp=pp, interleave=interleave)
    stages = stages_of(planned)
    held = sum(
        parameters_in(dense_weights(planned, s) + expert_weights(planned, s)) for s in stages
    )
    assert held == planned.model.parameters
    assert max(s.layer_count for s in stages) - min(s.layer_count for s in stages) <= 1
