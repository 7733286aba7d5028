"""Holds each library algorithm to the figures in its docstring."""

import inspect
from fractions import Fraction
from xml.etree import ElementTree

import numpy as np
import pytest

from msl import Topology, compile_program, dgx1, ring
from msl.algorithms.allreduce_allpairs import allreduce_allpairs
from msl.algorithms.allreduce_halving_doubling import allreduce_halving_doubling
from msl.algorithms.allreduce_hierarchical import allreduce_hierarchical
from msl.algorithms.allreduce_one_shot import allreduce_one_shot
from msl.algorithms.allreduce_ring import allreduce_ring
from msl.algorithms.allreduce_swing import allreduce_swing
from msl.algorithms.alltoall_two_step import alltoall_two_step
from msl.library.names import library_algorithm, library_names
from tests.support.language import refused
from tools.oracle.costs import SYMMETRIC_COSTS
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import explain

ALLREDUCES = allreduce_ring, allreduce_allpairs, allreduce_halving_doubling
RINGS = [name for name in SYMMETRIC_COSTS if name.endswith("_ring")]
TWO_LEVELS = [name for name in SYMMETRIC_COSTS if name.endswith("_hierarchical")]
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
    assert outcome.header["name"] == name
    if name.startswith(("all", "reduce_scatter")):
        assert outcome.codes("warning") == []
        assert explain(outcome.out, runs=1) == []
    else:  # the runtimes cannot select by root or peer, and every such file says so
        assert set(outcome.codes("warning")) <= {"fixed-root", "fixed-peers", "written-as-custom"}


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


@pytest.mark.parametrize("name", SYMMETRIC_COSTS)
@pytest.mark.parametrize(
    ("ranks", "inplace", "target"),
    [(1, False, "msccl"), (4, False, "rccl"), (6, True, "azure"), (7, False, "msccl")],
)
def test_hops_and_traffic_are_those_of_the_docstring(name, ranks, inplace, target):
    nodes = 1 if ranks % 2 else 2
    size = (nodes, ranks // nodes) if name in TWO_LEVELS else (ranks,)
    compiled = compile_program(library_algorithm(name)(*size, inplace=inplace), target=target)
    assert compiled.warnings == ()
    assert explain(compiled.xml, target, runs=1) == []
    metrics = measure(compiled.xml)
    sent = Fraction(max(metrics.chunks_sent), metrics.nchunksperloop)
    assert (metrics.chain_hops, sent) == SYMMETRIC_COSTS[name](*size)


@pytest.mark.parametrize("name", RINGS)
def test_rings_on_a_dgx1_fill_every_nvlink(name):
    machine = dgx1()
    xml = sound_xml(library_algorithm(name)(topology=machine, inplace=False))
    used = {(peer, channel) for peer, channel, _ in sends(xml, 0)}
    assert len(used) == 6
    assert all(machine.is_fast(0, peer) for peer, _ in used)


def test_the_rings_found_leave_channels_for_the_instances():
    program = allreduce_ring(instances=16, topology=dgx1())
    assert measure(compile_program(program).xml).channels == 32


def test_rings_can_be_asked_for_without_a_topology():
    assert len({peer for peer, _, _ in sends(sound_xml(allreduce_ring(5, rings=3)), 0)}) == 3


def test_more_rings_than_fit_are_refused():
    with refused("bad-argument", "use rings=2"):
        allreduce_ring(rings=3, topology=ring(5))


def test_a_topology_without_a_ring_is_told_what_works():
    with refused("no-link", "allreduce_halving_doubling"):
        allreduce_ring(topology=Topology("fork", [[0, 1, 1], [1, 0, 0], [1, 0, 0]]))


@pytest.mark.parametrize("name", TWO_LEVELS)
def test_two_levels_keep_to_nvlink_and_to_one_rail(name):
    program = library_algorithm(name)(nodes=2, topology=dgx1())
    xml = compile_program(program).xml
    for rank in range(8):
        peers = {peer for peer, _, _ in sends(xml, rank)}
        assert {peer for peer in peers if peer >= 8} == {rank + 8}
        assert all(program.topology.is_fast(rank, peer) for peer in peers if peer < 8)


@pytest.mark.parametrize("name", TWO_LEVELS)
@pytest.mark.parametrize(("within", "across"), [("allpairs", "bruck"), ("halving", "doubling")])
def test_each_level_takes_any_method(name, within, across):
    sound_xml(library_algorithm(name)(3, 3, within=within, across=across, inplace=False))


def test_swing_keeps_its_partners_near():
    xml = compile_program(allreduce_swing(16)).xml
    assert {(peer, n) for peer, _, n in sends(xml, 0)} == {(1, 8), (15, 4), (3, 2), (11, 1)}


@both_placements
def test_groups_of_nodes_split_what_one_shot_sends(inplace):
    options = {"within": "allpairs", "across": "one_shot", "inplace": inplace}
    xml = sound_xml(allreduce_hierarchical(6, 2, group_nodes=2, **options))
    remote = [(peer, chunks) for peer, _, chunks in sends(xml, 0) if peer > 1]
    assert {peer for peer, _ in remote} == {2, 4, 8}
    assert sum(chunks for _, chunks in remote) == 12  # (2(K-1) + M/K - 1)/(KG) of 12 chunks
    with refused("bad-argument", "must divide the number of nodes, 6"):
        allreduce_hierarchical(6, 2, group_nodes=4)


def test_one_shot_adds_in_the_same_order_on_every_rank():
    gpus = ElementTree.fromstring(sound_xml(allreduce_one_shot(4)))
    for gpu in gpus:
        assert [step.get("srcoff") for step in gpu.iterfind("*/step[@type='re']")] == list("123")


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


@pytest.mark.parametrize("name", library_names())
def test_a_copy_of_an_algorithms_file_compiles_like_the_original(name, mslc, script):
    copy = script(inspect.getsource(inspect.getmodule(library_algorithm(name))), "copy.py")
    outcome = mslc("compile", copy)
    assert (outcome.status, outcome.out) == (0, mslc("compile", name).out)


@pytest.mark.parametrize("name", ["allreduce_ring", "allreduce_hierarchical"])
def test_nodes_joins_copies_of_the_topology_for_every_algorithm(name, mslc):
    assert mslc("compile", name, "--topology", "ring(4)", "--nodes", 3).header["ngpus"] == "12"


def test_ranks_that_form_no_nodes_are_refused_with_the_sizes_that_would(mslc):
    outcome = mslc("compile", "allreduce_hierarchical", "--topology", "ring(9)")
    assert outcome.codes("error") == ["rank-mismatch"]
    assert "gpus_per_node can be 1, 3, 9" in outcome.err


def test_sending_over_pcie_beside_faster_links_is_warned_of(mslc):
    def warnings(name, machine):
        return mslc("compile", name, "--topology", machine).codes("warning")

    assert warnings("allreduce_allpairs", "dgx1") == ["uses-pcie"]
    assert warnings("allreduce_ring", "dgx1") == warnings("allreduce_allpairs", "dgx_a100") == []


def test_a_suggested_algorithm_works_for_the_same_root(mslc):
    def error(root):
        return mslc(
            "compile", "broadcast_binomial_tree", "--topology", "line(5)", "--root", root
        ).err

    assert "use broadcast_chain" in error(0)
    assert "broadcast_chain" not in error(2)


def test_the_note_says_when_no_power_of_two_selects_the_file(mslc):
    assert "no power of two" in mslc("compile", "allreduce_ring", "--topology", "dgx1").err
    assert "no power of two" not in mslc("compile", "allreduce_ring").err
