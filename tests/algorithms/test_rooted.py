"""What the sweep leaves out of the rooted and node-aware algorithms: roots, links and NICs."""

from collections import Counter

import pytest

from msl import Topology, compile_program, fully_connected, line, ring
from msl.algorithms.alltoall_three_step import alltoall_three_step
from msl.algorithms.sendrecv_next_node import sendrecv_next_node
from msl.lang.program import trace_of
from msl.library.names import library_algorithm
from msl.pipeline import executable_of
from msl.topology import hypercube
from tests.support.language import refused
from tools.oracle.xml_interpreter import faults

CHAINS = "broadcast_chain", "reduce_chain"
TREES = "broadcast_binomial_tree", "reduce_binomial_tree"
ONE_WAY = Topology("one way", [[int(dst == (src + 2) % 5) for src in range(5)] for dst in range(5)])


def is_sound(name, root, **options):
    xml = compile_program(library_algorithm(name)(root=root, **options), target="rccl").xml
    return faults(xml, "rccl", root=root) == set()


def network_messages(program, gpus):
    """The sender and the chunks of each transfer between nodes."""
    moves = trace_of(program).moves
    crossing = moves.take(moves.src_rank // gpus != moves.dst_rank // gpus)
    return sorted(zip(crossing.src_rank.tolist(), crossing.count.tolist(), strict=True))


@pytest.mark.parametrize("name", [*CHAINS, *TREES, "gather_direct", "scatter_direct"])
@pytest.mark.parametrize(("ranks", "root", "inplace"), [(4, 3, True), (7, 2, False), (7, 6, True)])
def test_any_rank_can_be_the_root(name, ranks, root, inplace):
    assert is_sound(name, root, ranks=ranks, inplace=inplace)


@pytest.mark.parametrize("name", CHAINS)
@pytest.mark.parametrize(("topology", "root"), [(ring(5), 3), (ONE_WAY, 1), (line(4), 3)])
def test_a_chain_follows_the_links(name, topology, root):
    assert is_sound(name, root, topology=topology, chunks=3)


@pytest.mark.parametrize("name", TREES)
def test_a_tree_keeps_to_a_hypercube(name):
    assert is_sound(name, 5, topology=hypercube(3))


@pytest.mark.parametrize("name", [*CHAINS, *TREES])
def test_only_simple_is_refused_across_nodes(name):
    nodes = fully_connected(2).joined(2)
    assert is_sound(name, 0, topology=nodes)
    with refused("hangs-across-nodes", "use LL or LL128"):
        compile_program(library_algorithm(name)(protocol="Simple", topology=nodes))


def test_three_step_sends_one_message_for_each_pair_of_nodes_from_gateways_in_turn():
    messages = network_messages(alltoall_three_step(5, 2), gpus=2)
    assert Counter(messages) == {(rank, 4): 2 for rank in range(10)}


@pytest.mark.parametrize("inplace", [False, True])
def test_three_step_gives_every_node_the_same_threadblocks(inplace):
    schedule = executable_of(compile_program(alltoall_three_step(6, 2, inplace=inplace))).schedule
    blocks, first = schedule.blocks, schedule.first_steps()
    nodes = [Counter() for _ in range(6)]
    for block, rank in enumerate(blocks.rank):
        peers = blocks.send_peer[block], blocks.recv_peer[block]
        distances = [(peer - rank) % 12 if peer >= 0 else None for peer in peers]
        types = schedule.steps.type[first[block] : first[block + 1]]
        nodes[rank // 2][rank % 2, *distances, *types] += 1
    assert all(node == nodes[0] for node in nodes)


def test_every_gpu_carries_an_equal_share_to_the_next_node():
    assert network_messages(sendrecv_next_node(3, 4), gpus=4) == [(rank, 1) for rank in range(12)]
