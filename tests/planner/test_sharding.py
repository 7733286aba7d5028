"""FSDP2's calls. tools/check_fsdp.py compares the same rules with FSDP2 itself."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from msl.planner.job import stages_of
from msl.planner.traffic import stage_calls
from tests.planner.jobs import job

SHAPE = {"layers": 3, "width": 256, "heads": 4, "kv_heads": 2, "ffn_width": 704, "vocabulary": 1001}
LAYER = 2 * 256 * 256 + 2 * 128 * 256 + 3 * 704 * 256 + 2 * 256


def gathers(**keys):
    planned = job(**SHAPE | {"zero": 3, "dp": 8, "batch": 8} | keys)
    made = stage_calls(planned, stages_of(planned)[0])
    return {call: count for call, count in made.items() if call.collective == "allgather"}


def elements(**keys):
    return {call.size // 2: count for call, count in gathers(**keys).items()}


def test_the_root_holds_the_padded_embeddings_and_is_gathered_once():
    assert elements() == {LAYER: 6, 2 * 1008 * 256 + 256: 1}
    assert elements(tied_embeddings=True) == {LAYER: 6, 1008 * 256 + 256: 1}
    assert elements(wrap_embeddings=True) == {LAYER: 6, 1008 * 256: 4}


def test_a_unit_that_is_not_resharded_is_gathered_once():
    assert elements(reshard=False)[LAYER] == 3


def test_experts_that_are_not_split_are_gathered_with_their_layer():
    experts = {"experts": 8, "top_k": 2}
    assert {call.group for call in gathers(**experts, ep=2)} == {"dp", "edp"}
    assert elements(**experts)[LAYER + 7 * 3 * 704 * 256 + 8 * 256] == 6


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.integers(2, 48), st.booleans(), st.booleans(), st.booleans(), st.integers(0, 8))
def test_a_real_buffer_has_one_of_the_planned_sizes(ranks, fused, biases, transposed, norms):
    rows = [512, 1408] if fused else [256, 128, 128, 704, 704]
    matrices = [*((each, 256) for each in rows), (256, 256), (256, 704)]
    shapes = [matrix[::-1] if transposed else matrix for matrix in matrices] + [(256,)] * norms
    if biases:
        shapes += [(64,), (64,), *(matrix[:1] for matrix in matrices)]
    real = sum(math.ceil(first / ranks) * ranks * math.prod(rest) for first, *rest in shapes)
    layer, _ = gathers(topology=f"fully_connected({ranks})", dp=ranks, batch=ranks)
    assert 2 * real in layer.sizes
    assert 2 * (real + 704 * 256 * 2) not in layer.sizes
