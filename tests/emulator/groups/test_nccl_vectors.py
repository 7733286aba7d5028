"""The reference vectors, which come from NCCL's own code compiled for a CPU."""

from hashlib import sha256

import numpy as np
import pytest

from msl.emulator import Machine, ProcessGroup
from msl.emulator.numerics import element_type
from tests.nccl.machines import golden

CASES = 12


def digest(arrays):
    return sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()


def inputs_of(case, ranks):
    length = case["count"] * (ranks if case["collective"] == "reduce_scatter" else 1)
    generator = np.random.default_rng(case["rng"]).bit_generator
    for _ in range(ranks):
        raw = generator.random_raw(length)
        mantissas = ((raw >> 40).astype(np.int32) - (1 << 23)).astype(np.float32)
        scales = np.exp2(-23 - np.arange(8)).astype(np.float32)[raw & 7]
        yield (mantissas * scales).astype(element_type(case["dtype"]))


@pytest.mark.parametrize("number", range(CASES))
def test_a_vector_matches_by_hash(shared, number):
    cases = golden(shared)["cases"]
    assert len(cases) == CASES
    case, expected = cases[number], cases[number]["expected"]
    machine = Machine.from_dict(case["machine"])
    group = ProcessGroup(range(machine.ranks), machine=machine, env=case["env"])
    inputs = list(inputs_of(case, machine.ranks))
    assert digest(inputs) == expected["input_sha256"]
    if case["collective"] == "allreduce":
        group.all_reduce(inputs, op=case["op"])
        assert {digest([result]) for result in inputs} == {expected["result_sha256"]}
    else:
        out = [np.empty_like(row[: case["count"]]) for row in inputs]
        group.reduce_scatter(out, [np.split(row, machine.ranks) for row in inputs], op=case["op"])
        assert digest(out) == expected["result_sha256"]
    call = group.last_call
    keys = "algorithm", "protocol", "channels_used", "threads"
    assert (call.algorithm, call.protocol, call.channels, call.threads) == tuple(
        expected[key] for key in keys
    )
