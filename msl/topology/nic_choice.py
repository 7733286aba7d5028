"""Picks the NIC that each GPU sends through, where a file only says how near they are."""

from collections.abc import Sequence

from msl.diagnostics import plural
from msl.topology.machine import Machine, Nic


def with_nics(
    machine: Machine, nics: Sequence[Nic], distances: Sequence[Sequence[int]], source: str
) -> Machine:
    """The choice is the source's only if each GPU has one nearest NIC."""
    chosen = _assigned(nics, distances)
    if tied := sum(row.count(min(row)) > 1 for row in distances):
        reason = f"several NICs are equally near {plural(tied, 'GPU')}; shared out by bandwidth"
        return machine.noting("nics", "assumed", reason, chosen)
    return machine.noting("nics", "source", source, chosen)


def _assigned(nics: Sequence[Nic], distances: Sequence[Sequence[int]]) -> tuple[Nic, ...]:
    """Gives each GPU, of its nearest NICs by `distances[gpu][nic]`, that with most to spare."""
    users: list[list[int]] = [[] for _ in nics]
    for gpu in sorted(range(len(distances)), key=lambda gpu: min(distances[gpu])):
        costs = [
            (distance, (len(gpus) + 1) / (nic.bandwidth or 1))
            for distance, gpus, nic in zip(distances[gpu], users, nics, strict=True)
        ]
        users[costs.index(min(costs))].append(gpu)
    return tuple(nic._replace(gpus=tuple(sorted(g))) for nic, g in zip(nics, users, strict=True))
