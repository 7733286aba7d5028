"""Decides which network ports each GPU of an imported machine sends through, and how fast.

A machine gives each GPU one NIC, so the ports that serve the same GPUs become one bonded NIC.
"""

import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import product
from math import inf
from textwrap import shorten
from typing import NamedTuple

from msl.diagnostics import plural
from msl.topology.machine import MachineSpec, Nic, Status

DEFAULT_PORT_BANDWIDTH = 25.0

_DIGITS = 9  # of a sum of shares, to drop its rounding error
_MAX_NAME = 100
_MAX_ORIGIN = 200
_NETWORKS_BY_NAME = {
    "efa": r"efa|rdmap\d",
    "slingshot": r"cxi\d",
    "roce": r"roce|bnxt_re|ionic_\d|mlx\d_bond",
    "infiniband": r"ib[ops]\d",
}


class Port(NamedTuple):
    """A network port. Its `bandwidth` and the kind of its `network` are None if unknown."""

    name: str
    bandwidth: float | None = None
    numa: int | None = None
    network: str | None = None


class Link(NamedTuple):
    """One direction of a link inside a node. Paths that cross it share its `bandwidth`."""

    identity: Hashable
    bandwidth: float


class Path(NamedTuple):
    """The way from a GPU to a port, with those of its links whose bandwidth is known."""

    distance: int
    """The kind of path, in NCCL's order: through one switch, several, a CPU, or two CPUs."""
    planned_bandwidth: float = inf
    """The GB/s that NCCL expects of the links, by which it ranks the ports."""
    shared_switches: int = 0
    up: tuple[Link, ...] = ()
    down: tuple[Link, ...] = ()


@dataclass
class _Bond:
    """Ports, and the GPUs that send through all of them."""

    ports: list[int]
    gpus: list[int]


def network_of_device(name: str) -> str | None:
    """The kind of network that the name of an RDMA device shows, if any."""
    matching = (kind for kind, start in _NETWORKS_BY_NAME.items() if re.match(start, name))
    return next(matching, None)


def with_nics(
    machine: MachineSpec,
    ports: Sequence[Port],
    paths: Sequence[Sequence[Path]],
    source: str,
    assumptions: Sequence[str] = (),
) -> MachineSpec:
    """`machine` with NICs made of `ports`, given the `paths[gpu][port]` to them.

    They are credited to `source`, unless `assumptions` were made before or are made here.
    """
    default = machine.nic_bandwidth or DEFAULT_PORT_BANDWIDTH
    speeds = [port.bandwidth or default for port in ports]
    bonds, undecided = _choose_bonds(speeds, paths)
    notes = list(assumptions)
    if undecided:
        notes.append(f"several NICs are equally near {plural(undecided, 'GPU')}; shared out")
    if unused := sum(not bond.gpus for bond in bonds):
        notes.append(f"{plural(unused, 'slower or farther port')} left unused")
    machine = _with_network(machine, [ports[n] for b in bonds if b.gpus for n in b.ports], source)
    nics, is_limited = [], False
    for bond, (bandwidth, widths) in zip(bonds, _capacities(bonds, speeds, paths), strict=True):
        members = [ports[port] for port in bond.ports]
        is_stated = all(port.bandwidth for port in members)
        if len(members) > 1 and not is_stated:
            notes.append(f"bonded ports have {default:g} GB/s each")
        port_speed = round(sum(speeds[port] for port in bond.ports), _DIGITS)
        is_limited |= bandwidth < port_speed
        fed = sum(widths) if widths and len(widths) == len(bond.gpus) else inf
        if min(bandwidth, fed) < port_speed / 2:  # virtual machines state speeds of their own
            notes.append("the stated PCIe speeds hold a NIC to under half of its own")
        usable = {min(width, bandwidth) for width in widths}
        if len(usable) > 1:
            notes.append("a NIC's GPUs reach it at different speeds; the fastest")
        has_own_pcie = usable and max(usable) != min(machine.pcie_bandwidth or 0, bandwidth)
        nics.append(
            Nic(
                _bond_name(members),
                tuple(sorted(bond.gpus)),
                bandwidth if is_stated or bandwidth != default else None,
                members[0].numa if len({port.numa for port in members}) == 1 else None,
                pcie_bandwidth=max(widths) if has_own_pcie else None,
            )
        )
    limits = ["PCIe limits some NICs"] if is_limited else []
    reason = shorten("; ".join([*dict.fromkeys(notes or [source]), *limits]), _MAX_ORIGIN)
    status: Status = "assumed" if notes else "source"
    return machine.with_origin("nics", status, reason, _with_unique_names(nics))


def _with_network(machine: MachineSpec, used: Sequence[Port], source: str) -> MachineSpec:
    """Sets the kind of network, if every port in use shows the same one."""
    networks = {port.network for port in used}
    if len(networks) > 1 or None in networks:
        return machine
    reason = f"the names and types of the ports in {source}"
    return machine.with_origin("network", "source", reason, networks.pop())


def _bond_name(ports: Sequence[Port]) -> str:
    name = "+".join(port.name for port in ports)
    return name if len(name) <= _MAX_NAME else f"{ports[0].name}+{len(ports) - 1} more"


def _with_unique_names(nics: Sequence[Nic]) -> tuple[Nic, ...]:
    if len({nic.name for nic in nics}) == len(nics):
        return tuple(nics)
    return tuple(nic._replace(name=f"{nic.name} ({number})") for number, nic in enumerate(nics))


def _choose_bonds(
    speeds: Sequence[float], paths: Sequence[Sequence[Path]]
) -> tuple[list[_Bond], int]:
    """The bonds, and the number of GPUs for which other ports would have been as good.

    NCCL calls a GPU's fastest ports its local ones, and among those the nearest. But it searches
    for rings from the nearest ports first, so they are used if the faster ones would be crowded.
    """
    fastest_first = [
        [
            (-min(speed, path.planned_bandwidth), float(path.distance))
            for speed, path in zip(speeds, row, strict=True)
        ]
        for row in paths
    ]
    nearest_first = [[cost[::-1] for cost in row] for row in fastest_first]
    choices = []
    for costs in fastest_first, nearest_first:
        local = [_positions_of_minimum(row) for row in costs]
        choices.append((_deal_ports(local, speeds, paths), local))
    bonds, local = max(choices, key=lambda choice: _smallest_share(choice[0], speeds, paths))
    undecided = sum(not set(local[gpu]) <= set(bond.ports) for bond in bonds for gpu in bond.gpus)
    return bonds, undecided


def _positions_of_minimum(costs: Sequence[tuple[float, float]]) -> list[int]:
    minimum = min(costs)
    return [position for position, cost in enumerate(costs) if cost == minimum]


def _smallest_share(
    bonds: Sequence[_Bond], speeds: Sequence[float], paths: Sequence[Sequence[Path]]
) -> float:
    """The GB/s that NCCL would plan for the GPU that is worst off."""
    return min(
        sum(
            min(speeds[port] / len(bond.gpus), paths[gpu][port].planned_bandwidth)
            for port in bond.ports
        )
        for bond in bonds
        for gpu in bond.gpus
    )


def _deal_ports(
    local: Sequence[Sequence[int]], speeds: Sequence[float], paths: Sequence[Sequence[Path]]
) -> list[_Bond]:
    """Bonds in which each GPU has some of its `local` ports, and each such port has a GPU."""
    bond_of = [_Bond([port], []) for port in range(len(speeds))]

    def join(bond: _Bond, ports: Sequence[int]) -> None:
        bond.ports += ports
        for port in ports:
            bond_of[port] = bond

    def load(bond: _Bond, added_gpus: int = 0) -> float:
        return (len(bond.gpus) + added_gpus) / sum(speeds[port] for port in bond.ports)

    for ports, gpus in _neighbourhoods(local, paths):
        free = [port for port in ports if not bond_of[port].gpus]
        if len(free) <= len(gpus):
            for gpu in gpus:
                least_loaded = min((bond_of[port] for port in ports), key=lambda b: load(b, 1))
                least_loaded.gpus.append(gpu)
            continue
        # Ports that do not divide evenly among the GPUs are all shared.
        teams = [gpus] if len(free) % len(gpus) else [[gpu] for gpu in gpus]
        size = len(free) // len(teams)
        for start, team in zip(range(0, len(free), size), teams, strict=True):
            bond = bond_of[free[start]]
            bond.gpus += team
            join(bond, free[start + 1 : start + size])
    bond_of_gpu = {gpu: bond for bond in bond_of for gpu in bond.gpus}
    for port in sorted({port for ports in local for port in ports}):
        if not bond_of[port].gpus:
            takers = (bond_of_gpu[gpu] for gpu, ports in enumerate(local) if port in ports)
            join(max(takers, key=load), [port])
    return [bond for port, bond in enumerate(bond_of) if bond.ports[0] == port]


def _neighbourhoods(
    local: Sequence[Sequence[int]], paths: Sequence[Sequence[Path]]
) -> list[tuple[tuple[int, ...], list[int]]]:
    """Sets of ports, each with the GPUs to which they are the closest local ones, nearest first."""
    gpus_near: dict[tuple[int, tuple[int, ...]], list[int]] = {}
    for gpu, ports in enumerate(local):
        row = paths[gpu]
        deepest = max(row[port].shared_switches for port in ports)
        closest = tuple(port for port in ports if row[port].shared_switches == deepest)
        gpus_near.setdefault((row[closest[0]].distance, closest), []).append(gpu)
    order = sorted(gpus_near, key=lambda key: (key[0], len(key[1])))
    return [(ports, gpus_near[distance, ports]) for distance, ports in order]


def _capacities(
    bonds: Sequence[_Bond], speeds: Sequence[float], paths: Sequence[Sequence[Path]]
) -> list[tuple[float, list[float]]]:
    """For each bond, its GB/s as a NIC, and the GB/s of its GPUs' paths to it."""
    climbers = Counter(
        link
        for bond in bonds
        for gpu in bond.gpus
        for link in {link for port in bond.ports for link in paths[gpu][port].up}
    )
    private = {link for link, count in climbers.items() if count == 1}
    capacities = []
    for bond, sent, offered in zip(
        bonds,
        _bond_rates(bonds, speeds, paths, ignored=set()),
        _bond_rates(bonds, speeds, paths, ignored=private),
        strict=True,
    ):
        # Where the GPUs' own links are the limit, the NIC is not made to look slower than it is.
        widths = _path_widths(bond, paths)
        is_held_by_gpus = max(widths, default=inf) * len(bond.gpus) <= sent
        capacities.append((max(sent, offered) if is_held_by_gpus else sent, widths))
    return capacities


def _bond_rates(
    bonds: Sequence[_Bond],
    speeds: Sequence[float],
    paths: Sequence[Sequence[Path]],
    ignored: set[Link],
) -> list[float]:
    """Each bond's GB/s while all GPUs send, as the ports and all but the `ignored` links allow."""
    owners, flows = [], []
    for number, bond in enumerate(bonds):
        for gpu, port in product(bond.gpus, bond.ports):
            path = paths[gpu][port]
            links = *path.up, *path.down, Link(port, speeds[port])
            owners.append(number)
            flows.append([link for link in links if link not in ignored])
    totals = [0.0 if bond.gpus else speeds[bond.ports[0]] for bond in bonds]
    for number, rate in zip(owners, _fair_rates(flows), strict=True):
        totals[number] += rate
    return [round(total, _DIGITS) for total in totals]


def _path_widths(bond: _Bond, paths: Sequence[Sequence[Path]]) -> list[float]:
    """The GB/s at which each GPU could feed the bond by itself, for the GPUs where it is known."""
    rows = ([paths[gpu][port] for port in bond.ports] for gpu in bond.gpus)
    return [
        round(sum(_fair_rates([path.up + path.down for path in row])), _DIGITS)
        for row in rows
        if all(path.up for path in row)
    ]


def _fair_rates(flows: Sequence[Sequence[Link]]) -> list[float]:
    """The max-min fair rate of each flow, given the links that it crosses."""
    rising: dict[Link, set[int]] = {}
    for flow, links in enumerate(flows):
        for link in links:
            rising.setdefault(link, set()).add(flow)
    spare = {link: link.bandwidth for link in rising}
    rates = [0.0] * len(flows)
    while rising:
        full = min(rising, key=lambda link: spare[link] / len(rising[link]))
        rate = spare[full] / len(rising[full])
        for flow in list(rising[full]):
            rates[flow] = rate
            for link in flows[flow]:
                spare[link] -= rate
                rising[link].remove(flow)
                if not rising[link]:
                    del rising[link]
    return rates
