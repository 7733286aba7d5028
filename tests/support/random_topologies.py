"""Small irregular topologies in which every rank can reach every other."""

from hypothesis import strategies as st

from msl.topology import Topology, distributed_fully_connected, distributed_hub_and_spoke
from msl.topology.machine import MachineSpec, Nic
from msl.topology.physical import MachineTopology

_WIDTHS = st.sampled_from([0, 0, 0.5, 1, 1, 2, 3, 7])


@st.composite
def direct_topologies(draw, most_ranks=6):
    """One-way links of any width, over a ring in any order."""
    ranks = draw(st.integers(2, most_ranks))
    links = [[draw(_WIDTHS) * (src != dst) for src in range(ranks)] for dst in range(ranks)]
    order = draw(st.permutations(range(ranks)))
    for src, dst in zip(order, [*order[1:], order[0]], strict=True):
        links[dst][src] = links[dst][src] or 1
    return Topology("Direct", links)


@st.composite
def capped_topologies(draw):
    links = draw(direct_topologies(5)).links
    ranks = st.lists(st.integers(0, len(links) - 1), min_size=1, unique=True)
    caps = st.tuples(ranks, ranks, st.integers(1, 4), st.just("cap"))
    return Topology("Capped", links, draw(st.lists(caps, min_size=1, max_size=2)))


@st.composite
def machines(draw):
    """Nodes with any mix of switch ports, direct links, PCIe and shared NICs."""
    gpus = draw(st.integers(2, 3))
    pairs = [(a, b) for a in range(gpus) for b in range(a)]
    linked = draw(st.lists(st.sampled_from(pairs), unique=True))
    nic_of = [draw(st.integers(0, gpus - 1)) for _ in range(gpus)]
    nics = (
        Nic(
            f"NIC {nic}",
            tuple(g for g in range(gpus) if nic_of[g] == nic),
            draw(st.integers(1, 40)),
        )
        for nic in sorted(set(nic_of))
    )
    machine = MachineSpec(
        "Machine",
        gpus,
        nodes=draw(st.integers(1, 6 // gpus)),
        fabric="nvlink",
        switch_links=tuple(draw(st.integers(0, 3)) for _ in range(gpus)),
        links=tuple((a, b, draw(st.integers(1, 3))) for a, b in linked),
        nics=tuple(nics),
    )
    return MachineTopology(machine)


@st.composite
def joined_topologies(draw):
    join = draw(st.sampled_from([distributed_fully_connected, distributed_hub_and_spoke]))
    local = draw(direct_topologies(3))
    return join(local, draw(st.integers(2, 6 // local.ranks)), draw(st.sampled_from([0.25, 1, 3])))


topologies = st.one_of(direct_topologies(), capped_topologies(), machines(), joined_topologies())
