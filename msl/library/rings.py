"""Chooses the rings that the ring algorithms run on."""

from math import ceil

from msl import MslError, Topology
from msl.backends.msccl.targets import MAX_ELEMENTS, TARGETS
from msl.diagnostics import bad_call, plural
from msl.library.programs import machine
from msl.support.units import whole_number
from msl.topology import disjoint_rings

_CHANNELS = min(target.channels for target in TARGETS.values())
_STEPS = min(target.max_steps for target in TARGETS.values())


def machine_and_rings(
    topology: Topology | None, ranks: int | None, rings: int | None, instances: int
) -> tuple[Topology, list[list[int]]]:
    """The machine, and the order of the ranks in each of `rings` rings that share no link.

    By default that is one ring if no topology is given, and else as many as fit every target.
    """
    if rings is not None:
        rings = whole_number(rings, "rings", least=1)
    chosen = machine(topology, ranks)
    most = rings or _rings_that_fit(chosen.ranks, whole_number(instances, "instances", least=1))
    searches = chosen.ranks > 1 and (topology is not None or rings not in (None, 1))
    if not (found := _rings_if_any(chosen, most) if searches else []):
        # If this is no ring, the attempt to use it names a missing link and what works instead.
        return chosen, [list(range(chosen.ranks))]
    if rings is not None and len(found) < rings:
        problem = f"rings is {rings}, but {chosen.name} gives only {plural(len(found), 'ring')}"
        raise bad_call("bad-argument", problem, f"use rings={len(found)}")
    return chosen, found


def channel_of(number: int, rings: list[list[int]]) -> int | None:
    """Rings over parallel links need a channel each. A lone ring is left to the compiler."""
    return number if len(rings) > 1 else None


def in_ring_order(topology: Topology, node_ranks: list[list[int]]) -> list[list[int]]:
    """Each node's ranks, all in the order of a ring in the first node, on fast links if it can."""
    first = node_ranks[0]
    for linked in topology.is_fast, topology.link:
        links = [[int(src != dst and bool(linked(src, dst))) for src in first] for dst in first]
        if found := _rings_if_any(Topology("node", links), 1):
            return [[node[place] for place in found[0]] for node in node_ranks]
    return node_ranks


def _rings_that_fit(ranks: int, instances: int) -> int:
    """Judged by an unfused allreduce: two laps of messages, and up to three steps for each."""
    messages = 2 * ranks
    channels_each = ceil(messages / _STEPS)
    return max(1, min(_CHANNELS // channels_each, MAX_ELEMENTS // (3 * messages)) // instances)


def _rings_if_any(topology: Topology, most: int) -> list[list[int]]:
    try:
        return disjoint_rings(topology, most)
    except MslError as error:
        if error.code != "no-link":
            raise
        return []
