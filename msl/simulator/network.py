"""The wires that each sending threadblock's messages cross."""

from typing import NamedTuple

import numpy as np

from msl.diagnostics import Diagnostic, MslError, plural
from msl.ir.columns import Flags, Floats, Ints, expand, grouped, ints, offsets
from msl.ir.operations import Operations
from msl.ir.schedule import SENDS, Schedule
from msl.topology import Topology
from msl.topology.topology import Wire, route_wires


class Routes(NamedTuple):
    """`latency` and `leaves_node` have a row for each threadblock, `block` and `wire` one for each
    wire that a threadblock's route crosses."""

    wires: list[Wire]
    latency: Floats
    leaves_node: Flags
    block: Ints
    wire: Ints


def find_routes(schedule: Schedule, operations: Operations, topology: Topology) -> Routes:
    _check_ranks(schedule, topology)
    blocks = schedule.blocks
    senders = np.unique(operations.block[SENDS[operations.type] & (operations.count > 0)])
    pair_of_sender, firsts = grouped(blocks.rank[senders], blocks.send_peer[senders])
    examples = senders[firsts]
    pairs = zip(blocks.rank[examples].tolist(), blocks.send_peer[examples].tolist(), strict=True)
    numbers: dict[Wire, int] = {}
    paths = []
    for block, (src, dst) in zip(examples.tolist(), pairs, strict=True):
        if not (path := route_wires(topology, src, dst)):
            message = f"{topology.name} has no link from rank {src} to rank {dst}"
            detail = f"{schedule.block_name(block)} sends there"
            raise MslError(Diagnostic("no-link", message, schedule.site_of_block(block), (detail,)))
        paths.append([numbers.setdefault(wire, len(numbers)) for wire in path])
    wires, lengths = list(numbers), ints([len(path) for path in paths])
    sender, position = expand(lengths[pair_of_sender])
    crossed = ints([number for path in paths for number in path])
    block, wire = senders[sender], crossed[offsets(lengths)[pair_of_sender[sender]] + position]

    def summed(of_wires: list[float]) -> Floats:
        return np.bincount(block, np.array(of_wires)[wire], len(blocks)).astype(np.float64)

    leaves_node = summed([each.kind == "network" for each in wires]) > 0
    return Routes(wires, summed([each.latency for each in wires]), leaves_node, block, wire)


def _check_ranks(schedule: Schedule, topology: Topology) -> None:
    if schedule.ranks == topology.ranks:
        return
    message = (
        f"the schedule is for {plural(schedule.ranks, 'rank')}, "
        f"but {topology.name} has {topology.ranks:,}"
    )
    node = topology.ranks // (topology.node_count or 1)
    hints = [f"use --nodes {schedule.ranks // node}"] if schedule.ranks % node == 0 else []
    raise MslError(
        Diagnostic("rank-mismatch", message, schedule.site, tuple(hints), (), "error", False)
    )
