from collections import Counter
from fractions import Fraction
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import compile_program
from msl.algorithms.allreduce_allpairs import allreduce_allpairs
from msl.bounds.lower_bound import lower_bound
from msl.ir.collectives import COLLECTIVES
from msl.simulator.predict import Simulator, load_all, simulate
from msl.synthesis import synthesize
from msl.topology import hub_and_spoke, load_topology
from msl.topology.machine import MachineSpec, Nic
from msl.topology.physical import MachineTopology


def switched(ports, nodes=1, nic=25.0):
    nics = tuple(Nic(f"NIC {gpu}", (gpu,), nic) for gpu in range(len(ports)))
    machine = MachineSpec("lab", len(ports), nodes=nodes, multicast=True, fabric="nvlink")
    return MachineTopology(
        machine._replace(switch_links=tuple(ports), link_bandwidth=25, pcie_bandwidth=0, nics=nics)
    )


@pytest.mark.parametrize(
    ("nodes", "with_switch", "without"),
    [
        (1, 450, Fraction(8 * 450, 14)),
        (2, 400, Fraction(16 * 500, 30)),
        (4, Fraction(4 * 400, 6), Fraction(32 * 500, 62)),
    ],
)
def test_allreduce_on_h100(nodes, with_switch, without):
    machine = load_topology("dgx_h100", nodes)
    assert lower_bound("allreduce", machine).algbw == with_switch
    assert lower_bound("allreduce", machine, multicast=False).algbw == without


@pytest.mark.parametrize("name", sorted(set(COLLECTIVES) - {"allreduce"}))
def test_a_ranks_own_port_limits_the_other_collectives_on_h100(name):
    machine = load_topology("dgx_h100", 2)
    assert lower_bound(name, machine).algbw == lower_bound(name, machine, multicast=False).algbw


def test_a_switch_is_taken_to_multicast_only_if_that_is_known_or_asked():
    assert lower_bound("allreduce", load_topology("dgx_a100")).algbw == Fraction(8 * 300, 14)
    assert lower_bound("allreduce", hub_and_spoke(4)).algbw == Fraction(4 * 25, 6)
    assert lower_bound("allreduce", hub_and_spoke(4), multicast=True).algbw == 25


def rate_through_the_switch(machine):
    """The algbw of an allreduce in which each rank of a node looks after an equal share.

    The switch sums the share, the ranks in that place in each node allreduce it in a ring, and the
    switch copies it to the others.
    """
    nodes, load = machine.node_count, Counter()
    for ranks in machine.node_ranks:
        share = Fraction(1, len(ranks))
        for owner in ranks:
            switch = machine.route(ranks[0], ranks[1])[1]
            for rank in ranks:
                load[rank, switch] += share
                load[switch, rank] += share
            route = machine.route(owner, (owner + len(ranks)) % machine.ranks)
            for edge in pairwise(route):
                load[edge] += share * Fraction(2 * (nodes - 1), nodes)
    return min(Fraction(machine.graph.edges[e]["bandwidth"]) / load[e] for e in load)


@settings(max_examples=20)
@given(
    st.lists(st.integers(1, 6), min_size=2, max_size=5),
    st.integers(1, 3),
    st.sampled_from([5.0, 25.0, 200.0]),
)
def test_an_allreduce_through_the_switch_does_not_beat_the_bound(ports, nodes, nic):
    machine = switched(ports, nodes, nic)
    bound = lower_bound("allreduce", machine).algbw
    assert bound >= rate_through_the_switch(machine)
    assert bound >= lower_bound("allreduce", machine, multicast=False).algbw


def test_such_an_allreduce_beats_the_bound_for_switches_that_only_forward():
    machine = switched([4] * 4, nodes=2, nic=25.0)
    assert rate_through_the_switch(machine) == 100
    assert lower_bound("allreduce", machine, multicast=False).algbw < 100


def test_synthesis_and_xml_are_held_to_the_bound_for_switches_that_only_forward():
    forwarding = Fraction(8 * 450, 14)
    machine = load_topology("dgx_h100")
    assert synthesize("allreduce", machine).bound.algbw == forwarding
    ring = load_all(["allreduce_ring"], "msccl", ["--ranks", "8"], machine)[0]
    assert Simulator(ring, machine).bound.algbw == forwarding


def test_a_switch_plan_beats_that_bound_and_is_held_to_its_own():
    size, machine = 1 << 30, load_topology("dgx_h100")
    program = allreduce_allpairs(topology=machine, instances=16)
    plan = compile_program(program, target="mscclpp", switch=True, zero_copy=True, max_bytes=size)
    [call] = simulate(plan, machine, [size])
    forwarding = lower_bound("allreduce", machine, multicast=False)
    assert call.bound_us == pytest.approx(size / 450e3)
    assert call.bound_us < call.time_us < forwarding.time_us(size)
    assert "unless the switch's multicast is used" in str(forwarding)


@pytest.mark.parametrize(("line", "algbw"), [("", 100), ("multicast = false", Fraction(400, 6))])
def test_a_machine_file_decides_the_bound(script, line, algbw):
    keys = 'gpus = 4\narchitecture = "sm_90"\nfabric = "nvlink"\nswitch_links = 4'
    bound = lower_bound("allreduce", load_topology(script(f"version = 2\n{keys}\n{line}", "m")))
    assert (bound.algbw, "multicast" in str(bound)) == (algbw, False)
