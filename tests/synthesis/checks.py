"""A naive reading of transfers that shares nothing with the methods, and topologies to try."""

from collections import Counter
from itertools import pairwise, product
from math import ceil

from hypothesis import strategies as st

from msl import Topology
from msl.backends.msccl.targets import MSCCL
from msl.support.deadline import Deadline
from msl.synthesis.problem import Problem


def problem_on(topology, kind="allgather"):
    return Problem(kind, topology, MSCCL, 0, False, 0, Deadline(), lambda units: None)


def rows(transfers):
    columns = transfers.step, transfers.origin, transfers.index, transfers.src, transfers.dst
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def check_transfers(transfers, topology, kind, root=0):
    """Each chunk is sent only after it came, comes once, and reaches all who need it."""
    ranks, came = range(topology.ranks), {}
    for step, origin, index, src, dst in rows(transfers):
        assert src == origin or came.get((origin, index, src), step) < step, "sent too soon"
        assert dst != origin and (origin, index, dst) not in came, "received twice"
        assert topology.link(src, dst), "no link"
        came[origin, index, dst] = step
    origins = [root] if kind == "broadcast" else ranks
    for origin, rank, part in product(origins, ranks, range(transfers.chunks)):
        index = rank * transfers.chunks + part if kind == "alltoall" else part
        assert rank == origin or (origin, index, rank) in came, "never arrives"


def rounds_taken(transfers, topology, unit=25):
    load = Counter()
    for step, _, _, src, dst in rows(transfers):
        load.update((step, edge) for edge in pairwise(topology.route(src, dst)))
    rounds = [1] * transfers.steps
    for (step, edge), chunks in load.items():
        needed = ceil(chunks * unit / topology.graph.edges[edge]["bandwidth"] - 1e-9)
        rounds[step] = max(rounds[step], needed)
    return sum(rounds)


def renumbered(topology, order):
    return Topology("renumbered", [[topology.link(src, dst) for src in order] for dst in order])


@st.composite
def connected_topologies(draw, max_ranks=6, widths=(0, 0, 1, 1, 2, 3)):
    """Any one-way links, beside a ring that keeps every rank in reach."""
    ranks = draw(st.integers(2, max_ranks))
    links = [[draw(st.sampled_from(widths)) * (a != b) for a in range(ranks)] for b in range(ranks)]
    for rank in range(ranks):
        links[rank][rank - 1] = links[rank][rank - 1] or 1
    return Topology("drawn", links, node_count=1)
