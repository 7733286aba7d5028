"""The part of a machine that each group of `--ranks` consecutive ranks runs on."""

from msl.diagnostics import bad_call
from msl.support.units import checked_integer
from msl.topology import Topology
from msl.topology.subsets import Parts


def parts_for_groups(machine: Topology, ranks: int) -> list[Topology]:
    """The distinct parts, starting with that of ranks 0 to `ranks` - 1.

    As many groups as fit run at once, and so share the wires that they have in common.
    """
    ranks = checked_integer(ranks, "ranks", minimum=2)
    if ranks > machine.ranks:
        problem = f"{machine.name} has {machine.ranks} ranks, so no group has {ranks}"
        raise bad_call("bad-argument", problem, "give more --nodes")
    if ranks == machine.ranks:
        return [machine]
    node = len(machine.node_ranks[0]) if machine.node_ranks else machine.ranks
    if ranks > node and ranks % node:
        problem = f"a group of {ranks} ranks is neither part of a node of {node}, nor whole nodes"
        raise bad_call("bad-argument", problem)
    # A group within a node never needs the other nodes.
    last_start = (node if ranks <= node else machine.ranks) - ranks
    groups = [range(start, start + ranks) for start in range(0, last_start + 1, ranks)]
    return list(dict.fromkeys(part.topology for part in Parts(machine).of(groups)))


def first_part(machine: Topology, ranks: int | None) -> Topology:
    """The part whose times the tuner reports; with no `ranks`, the whole machine."""
    return machine if ranks is None else parts_for_groups(machine, ranks)[0]
