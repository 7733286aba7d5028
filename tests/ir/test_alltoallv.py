"""The uneven all-to-all, from its declaration to its bound and its baseline."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import (
    AllToAllV,
    Buffer,
    Custom,
    MslError,
    Program,
    Topology,
    chunk,
    compile_program,
    fully_connected,
    line,
    load_topology,
)
from msl.emulator import emulate
from msl.ir.alltoallv import Exchange, alltoallv_counts, declared_outputs
from msl.simulator import lower_bound, simulate
from msl.simulator.baseline import baseline, exchange_baseline
from tests.support.random_topologies import topologies
from tests.support.throughput import best_rate

COUNTS = [[1, 3, 0], [2, 0, 1], [0, 2, 2]]
TARGETS = "msccl", "azure", "rccl", "mscclpp"


def direct(counts, instances=1, declared=None):
    exchange = AllToAllV(counts)
    with Program("v", fully_connected(len(counts)), declared or exchange, instances) as program:
        for (src, dst), count in np.ndenumerate(counts):
            if count:
                block = chunk(src, Buffer.input, exchange.send_offset(src, dst), int(count))
                block.copy(dst, Buffer.output, exchange.recv_offset(src, dst))
    return program


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("instances", [1, 2])
def test_every_target_delivers_each_block(target, instances):
    compiled = compile_program(direct(COUNTS, instances), target=target)
    sizes = [5] * 3 if target == "mscclpp" else [4, 3, 4]
    inputs = [np.repeat(10 * rank + np.arange(n), 8).astype("f4") for rank, n in enumerate(sizes)]
    outputs = emulate(compiled, inputs).outputs
    for output, expected in zip(
        outputs, ([0, 10, 11], [1, 2, 3, 20, 21], [12, 22, 23]), strict=True
    ):
        assert output[: 8 * len(expected)].tolist() == np.repeat(expected, 8).tolist()
    assert ('coll="alltoallv"' in compiled.text) == (target in ("azure", "rccl"))


def test_a_block_in_the_wrong_place_is_an_error():
    with pytest.raises(MslError) as raised:
        compile_program(direct([[0, 1], [1, 1]], declared=AllToAllV([[1, 0], [1, 1]])))
    assert raised.value.code in ("wrong-result", "bad-index")


def test_in_place_the_output_may_be_longer_than_the_input():
    with Program("v", fully_connected(2), AllToAllV([[1, 0], [1, 1]], inplace=True)) as program:
        chunk(1, Buffer.input, 0).copy(0, Buffer.output, 1)
        chunk(1, Buffer.input, 1).copy(1, Buffer.output, 0)
    for target in TARGETS:
        assert (
            simulate(compile_program(program, target=target), "ring(2)", [50_000])[0].bound_us == 1
        )


def test_a_custom_collective_of_that_shape_is_written_as_one_and_can_be_repaired(mslc, script):
    gaps = Custom([2, 3], [[(1, 0), (1, 1)], [(1, 2), None, (0, 0), (0, 1)]])
    with Program("gaps", fully_connected(2), gaps) as program:
        chunk(1, Buffer.input, 0, 2).copy(0, Buffer.output, 0)
        chunk(1, Buffer.input, 2).copy(1, Buffer.output, 0)
        chunk(0, Buffer.input, 0, 2).copy(1, Buffer.output, 2)
    file = script(compile_program(program, target="azure").xml, "gaps.xml")
    again = mslc("compile", file, "--target", "rccl")
    assert again.header["coll"] == "alltoallv"
    assert "mscclRunAlgo" in again.err


@pytest.mark.parametrize(
    "outputs",
    [
        [[(1, 0)], [(1, 0)]],
        [[[(0, 0), (1, 0)]], []],
        [[(1, 1), (1, 0)], []],
        [[(1, 0), None, (1, 1)], []],
        [[None], [None]],
    ],
)
def test_other_collectives_are_not_taken_for_one(outputs):
    assert alltoallv_counts(declared_outputs(Custom([2, 2], outputs)), inplace=False) is None


@pytest.mark.parametrize("target", TARGETS)
def test_a_file_gets_the_same_bound_and_baseline_once_it_is_saved(script, target):
    compiled = compile_program(direct(COUNTS, 2), target=target)
    saved = script(compiled.text, "v.json" if target == "mscclpp" else "v.xml")
    fresh, read = (simulate(each, "ring(3)", [1_000_000])[0] for each in (compiled, saved))
    # Rank 1 receives the whole size, over two links of 25 GB/s.
    assert fresh.bound_us == read.bound_us == 20
    assert fresh.baseline_us == read.baseline_us > 24


@settings(max_examples=12)
@given(topologies, st.data())
def test_no_routing_beats_the_bound(topology, data):
    ranks = topology.ranks
    counts = np.reshape(
        data.draw(st.lists(st.integers(0, 2), min_size=ranks**2, max_size=ranks**2)), (ranks, ranks)
    )
    counts[0, 1] += 1
    exchange = AllToAllV(counts)
    chunks = [(s, [d]) for (s, d), n in np.ndenumerate(counts) if s != d for _ in range(n)]
    best = exchange.chunks_per_loop * best_rate(topology, chunks)
    assert lower_bound(exchange, topology, pcie=True).algbw >= best - 1e-6


def test_even_counts_give_the_bound_and_the_baseline_of_an_alltoall():
    machine, even = load_topology("dgx_a100", 2), AllToAllV(np.ones((16, 16), int))
    assert lower_bound(even, machine)[1:4] == lower_bound("alltoall", machine)[1:4]
    stock = exchange_baseline(Exchange(even.counts, 16), machine, 1 << 20, "msccl")
    assert stock.time_us == baseline("alltoall", machine, 1 << 20, "msccl").time_us


def test_only_the_pairs_that_exchange_data_need_links():
    neighbours = AllToAllV([[0, 3, 0], [1, 0, 1], [0, 0, 0]])
    bound = lower_bound(neighbours, line(3))
    assert (bound.algbw, bound.hops, bound.latency_us) == (Fraction(25), 1, 0.7)
    stock = exchange_baseline(Exchange(neighbours.counts, 3), line(3), 1 << 20, "msccl")
    assert bound.time_us(1 << 20) < stock.time_us < 3 * bound.time_us(1 << 20)
    with pytest.raises(MslError, match="no links lead from rank 1 to rank 0"):
        lower_bound(neighbours, Topology("chain", [[0, 0, 0], [1, 0, 0], [0, 1, 0]]))
    with pytest.raises(MslError, match="counts are for 3 ranks"):
        lower_bound(neighbours, line(4))


@pytest.mark.parametrize(
    ("counts", "words"),
    [
        (4, "`counts` must be a list"),
        (np.array(4), "`counts` must be a list"),
        ([1, 2], r"`counts\[0\]` must be a list"),
        ([[1, 2], [1]], "has 1 count for 2 ranks"),
        ([[1, -2], [1, 1]], r"counts\[0\]\[1\]"),
        ([[1, 0.5], [1, 1]], r"counts\[0\]\[1\]"),
        ([[0, 0], [0, 0]], "every count is 0"),
        ([[10**12, 0], [0, 0]], "over the runtimes'"),
    ],
)
def test_bad_counts(counts, words):
    with pytest.raises(MslError, match=words):
        AllToAllV(counts)
