"""Holds each library algorithm to the figures in its docstring."""

from xml.etree import ElementTree

import numpy as np
import pytest
from msl.algorithms.allreduce_allpairs import allreduce_allpairs
from msl.algorithms.allreduce_halving_doubling import allreduce_halving_doubling
from msl.algorithms.allreduce_ring import allreduce_ring
from msl.algorithms.alltoall_two_step import alltoall_two_step

from msl import compile_program
from msl.loader import library_names
from tests.support.interpreter import explain
from tests.support.language import refused
from tests.support.metrics import measure

ALLREDUCES = allreduce_ring, allreduce_allpairs, allreduce_halving_doubling
both_placements = pytest.mark.parametrize("inplace", [True, False], ids=["inplace", "apart"])


def sound_xml(program):
    compiled = compile_program(program)
    assert compiled.warnings == ()
    assert explain(compiled.xml, runs=1) == []
    return compiled.xml


def sends_the_least(metrics, ranks):
    """Whether each rank sends 2(N-1)/N of the buffer."""
    return {sent * ranks for sent in metrics.chunks_sent} == {
        2 * (ranks - 1) * metrics.nchunksperloop
    }


def sends(xml, rank):
    """The (peer, channel, chunks) of each message, in the order of each threadblock."""
    return [
        (int(block.get("send")), int(block.get("chan")), int(step.get("cnt")))
        for block in ElementTree.fromstring(xml).findall(f"gpu[@id='{rank}']/tb")
        for step in block
        if step.get("type").endswith("s")
    ]


@pytest.mark.parametrize("name", library_names())
def test_every_algorithm_compiles_with_no_arguments(mslc, name):
    outcome = mslc("compile", name)
    assert (outcome.header["name"], outcome.codes("warning")) == (name, [])
    assert explain(outcome.out, runs=1) == []


@pytest.mark.parametrize("algorithm", [*ALLREDUCES, alltoall_two_step])
@pytest.mark.parametrize(("instances", "protocol"), [(2, "Simple"), (3, "LL"), (4, "LL128")])
def test_instances_multiply_the_chunks_under_every_protocol(algorithm, instances, protocol):
    size = (2, 2) if algorithm is alltoall_two_step else (4,)
    xml = sound_xml(algorithm(*size, instances=instances, protocol=protocol))
    assert f'proto="{protocol}"' in xml
    assert measure(xml).nchunksperloop == 4 * instances


@pytest.mark.parametrize("algorithm", ALLREDUCES)
def test_a_numpy_integer_is_a_rank_count_like_any_other(algorithm):
    assert compile_program(algorithm(np.int64(3))).xml == compile_program(algorithm(3)).xml


@both_placements
@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 13])
def test_the_ring_takes_two_laps_and_sends_the_least(ranks, inplace):
    xml = sound_xml(allreduce_ring(ranks, inplace=inplace))
    assert measure(xml).chain_hops == 2 * (ranks - 1)
    assert sends_the_least(measure(xml), ranks)
    assert {peer for peer, _, _ in sends(xml, 0)} <= {1}


@both_placements
@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 18])
def test_all_pairs_takes_two_hops_and_sends_the_least_to_every_peer(ranks, inplace):
    xml = sound_xml(allreduce_allpairs(ranks, inplace=inplace))
    assert measure(xml).chain_hops == (2 if ranks > 1 else 0)
    assert sends_the_least(measure(xml), ranks)
    assert {peer for peer, _, _ in sends(xml, 0)} == set(range(1, ranks))


@both_placements
@pytest.mark.parametrize("ways", [1, 2, 3])
@pytest.mark.parametrize("k", range(5))
def test_halving_doubling_on_2_to_the_k_ranks_takes_2k_hops_and_sends_the_least(k, ways, inplace):
    metrics = measure(sound_xml(allreduce_halving_doubling(1 << k, ways=ways, inplace=inplace)))
    assert metrics.chain_hops == 2 * k
    assert sends_the_least(metrics, 1 << k)


def test_halving_doubling_keeps_its_figures_on_64_ranks():
    metrics = measure(compile_program(allreduce_halving_doubling(64)).xml)
    assert metrics.chain_hops == 12
    assert sends_the_least(metrics, 64)


@pytest.mark.parametrize(("ways", "inplace"), [(1, True), (2, False)])
@pytest.mark.parametrize("ranks", [3, 5, 6, 7, 9, 12, 15])
def test_halving_doubling_on_other_counts_takes_at_most_two_more_hops(ranks, ways, inplace):
    metrics = measure(sound_xml(allreduce_halving_doubling(ranks, ways=ways, inplace=inplace)))
    assert metrics.chain_hops <= 2 * (ranks.bit_length() - 1) + 2


def test_each_way_of_halving_doubling_has_its_own_channel_and_first_dimension():
    messages = sends(sound_xml(allreduce_halving_doubling(8, ways=3)), 0)
    assert {(peer, channel) for peer, channel, n in messages if n == 4} == {(1, 0), (2, 1), (4, 2)}


def test_halving_doubling_defaults_to_four_ranks():
    assert allreduce_halving_doubling().topology.name == "FullyConnected(n=4)"


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 1), (1, 4), (3, 1), (2, 2), (3, 4), (2, 8)])
def test_two_step_alltoall_sends_one_large_message_to_each_other_node(nodes, gpus):
    xml = sound_xml(alltoall_two_step(nodes, gpus))
    assert measure(xml).chain_hops == (nodes > 1) + (gpus > 1)
    for rank in range(nodes * gpus):
        remote = [n for peer, _, n in sends(xml, rank) if peer // gpus != rank // gpus]
        assert remote == [gpus] * (nodes - 1)


@pytest.mark.parametrize(
    ("algorithm", "arguments", "words"),
    [
        (allreduce_ring, {"ranks": 0}, "ranks"),
        (allreduce_allpairs, {"instances": 0}, "instances"),
        (allreduce_halving_doubling, {"ranks": -4}, "ranks"),
        (allreduce_halving_doubling, {"ways": 0}, "ways"),
        (allreduce_halving_doubling, {"protocol": "fast"}, "Simple, LL, LL128"),
        (alltoall_two_step, {"nodes": -2, "gpus_per_node": -4}, "nodes"),
        (alltoall_two_step, {"gpus_per_node": 0}, "gpus_per_node"),
    ],
)
def test_a_bad_parameter_is_named(algorithm, arguments, words):
    with refused("bad-argument", words):
        algorithm(**arguments)
