"""Decides which NIC each GPU of an imported machine sends through."""

from collections.abc import Sequence

from msl.diagnostics import plural
from msl.topology.machine import MachineSpec, Nic


def with_nics(
    machine: MachineSpec, nics: Sequence[Nic], distances: Sequence[Sequence[int]], source: str
) -> MachineSpec:
    """`machine` with `nics`, each GPU being assigned to one by `distances[gpu][nic]`.

    The assignment is credited to `source` if each GPU has one nearest NIC, and is otherwise marked
    as assumed.
    """
    chosen = _assign_nics(nics, distances)
    if tied := sum(row.count(min(row)) > 1 for row in distances):
        reason = f"several NICs are equally near {plural(tied, 'GPU')}; shared out by bandwidth"
        return machine.with_origin("nics", "assumed", reason, chosen)
    return machine.with_origin("nics", "source", source, chosen)


def _assign_nics(nics: Sequence[Nic], distances: Sequence[Sequence[int]]) -> tuple[Nic, ...]:
    """Gives each GPU, among its nearest NICs, the one with the least load for its bandwidth."""
    users: list[list[int]] = [[] for _ in nics]
    for gpu in sorted(range(len(distances)), key=lambda gpu: min(distances[gpu])):
        costs = [
            (distance, (len(gpus) + 1) / (nic.bandwidth or 1))
            for distance, gpus, nic in zip(distances[gpu], users, nics, strict=True)
        ]
        users[costs.index(min(costs))].append(gpu)
    return tuple(nic._replace(gpus=tuple(sorted(g))) for nic, g in zip(nics, users, strict=True))
