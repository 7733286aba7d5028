"""Finds the threadblocks that keep exact time with each other, so that one is simulated for all.

Two threadblocks are alike if they run the same operations, and their peers, the threadblocks they
wait for and the traffic on their wires are alike too. Colour refinement finds the coarsest such
classes. Instances, and the ranks of a symmetric algorithm, fall together without being named.
"""

from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from msl.ir.columns import Ints, grouped, ints, offsets, totals
from msl.ir.operations import Operations
from msl.ir.schedule import NOBODY
from msl.simulator.costs import leads_to_nic
from msl.simulator.network import Crossing, Routes
from msl.topology.topology import Wire

_Hashes = np.ndarray[Any, np.dtype[np.uint64]]


class BlockOperation(NamedTuple):
    """An operation that every threadblock of a class runs."""

    type: int
    chunks: int
    fused_steps: int
    waits: tuple[tuple[int, int], ...]
    """Each class that is waited for, and the position of its operation."""


class BlockClass(NamedTuple):
    """Threadblocks that keep time with each other. `upstream` and `downstream` are classes."""

    operations: list[BlockOperation]
    upstream: int
    downstream: int
    latency: float
    crossing: Crossing | None
    """None if what it sends stays in the node."""


class WireClass(NamedTuple):
    """Wires of one bandwidth that carry the same traffic at the same times."""

    example: Wire
    flows: tuple[tuple[int, int], ...]
    """Each class that sends over one such wire, and how many of its threadblocks do."""


class Lumped(NamedTuple):
    """A schedule on a topology, reduced to its classes of threadblocks and of wires."""

    blocks: list[BlockClass]
    wires: list[WireClass]
    class_of_block: Ints


def lump(operations: Operations, upstream: Ints, downstream: Ints, routes: Routes) -> Lumped:
    """Each threadblock receives from its `upstream` one, and sends to its `downstream` one."""
    classes = _refine(operations, upstream, downstream, routes)
    return quotient(operations, upstream, downstream, routes, *classes)


def _refine(
    operations: Operations, upstream: Ints, downstream: Ints, routes: Routes
) -> tuple[Ints, Ints]:
    """The class of each threadblock, and that of each wire."""
    blocks, wires = len(routes.latency), len(routes.wires)
    position = _positions(operations, blocks)
    steps = _hash_rows(position, operations.type, operations.count, operations.fused_steps)
    colour = _hash_rows(
        _hash_groups(operations.block, blocks, steps),
        routes.latency.view(np.uint64),
        routes.crossing,
    )
    wire_colour = _hash_rows(
        np.array([wire.bandwidth for wire in routes.wires], np.float64).view(np.uint64),
        ints([wire.kind == "network" for wire in routes.wires]),
        ints([leads_to_nic(wire) for wire in routes.wires]),
    )
    waiter = operations.block[operations.wait_owner]
    awaited = operations.block[operations.wait_target]
    wait = _hash_rows(position[operations.wait_owner], position[operations.wait_target])
    class_count = 0
    while (refined := len(np.unique(colour)) + len(np.unique(wire_colour))) > class_count:
        class_count = refined
        traffic = _hash_groups(routes.wire, wires, _hash_rows(colour[routes.sender]))
        wire_colour = _hash_rows(wire_colour, traffic)
        peers = np.append(colour, np.uint64(0))  # NOBODY indexes the last
        colour = _hash_rows(
            colour,
            peers[upstream],
            peers[downstream],
            _hash_groups(waiter, blocks, _hash_rows(wait, colour[awaited])),
            _hash_groups(routes.sender, blocks, _hash_rows(wire_colour[routes.wire])),
        )
    return _numbered(colour), _numbered(wire_colour)


def quotient(
    operations: Operations,
    upstream: Ints,
    downstream: Ints,
    routes: Routes,
    class_of_block: Ints,
    class_of_wire: Ints,
) -> Lumped:
    """The schedule reduced to the given classes, each described by its first member."""
    blocks = len(class_of_block)
    firsts = offsets(totals(operations.block, blocks)).tolist()
    examples = grouped(class_of_block)[1]
    is_example = np.zeros(blocks, dtype=bool)
    is_example[examples] = True

    kept = is_example[operations.block[operations.wait_owner]]
    targets = operations.wait_target[kept]
    waits: dict[int, dict[tuple[int, int], None]] = {}
    for owner, awaited, position in zip(
        operations.wait_owner[kept].tolist(),
        class_of_block[operations.block[targets]].tolist(),
        _positions(operations, blocks)[targets].tolist(),
        strict=True,
    ):
        waits.setdefault(owner, {})[awaited, position] = None

    kind, count = operations.type.tolist(), operations.count.tolist()
    fused = operations.fused_steps.tolist()
    class_of = [*class_of_block.tolist(), NOBODY]  # NOBODY indexes the last
    classes = [
        BlockClass(
            [
                BlockOperation(kind[op], count[op], fused[op], tuple(waits.get(op, ())))
                for op in range(firsts[block], firsts[block + 1])
            ],
            class_of[upstream[block]],
            class_of[downstream[block]],
            float(routes.latency[block]),
            routes.crossings[routes.crossing[block]],
        )
        for block in examples.tolist()
    ]
    return Lumped(classes, _wire_classes(routes, class_of_block, class_of_wire), class_of_block)


def _wire_classes(routes: Routes, class_of_block: Ints, class_of_wire: Ints) -> list[WireClass]:
    flows: dict[int, Counter[int]] = {
        wire: Counter() for wire in grouped(class_of_wire)[1].tolist()
    }
    kept = np.isin(routes.wire, list(flows))
    senders = class_of_block[routes.sender[kept]].tolist()
    for wire, sender in zip(routes.wire[kept].tolist(), senders, strict=True):
        flows[wire][sender] += 1
    return [
        WireClass(wire, tuple(sorted(crossing.items())))
        for wire, crossing in ((routes.wires[number], each) for number, each in flows.items())
    ]


def _positions(operations: Operations, blocks: int) -> Ints:
    """Each operation's position in its threadblock."""
    return np.arange(len(operations)) - offsets(totals(operations.block, blocks))[operations.block]


def _hash_rows(*columns: np.ndarray[Any, Any]) -> _Hashes:
    """A 64-bit hash of each row, by SplitMix64's finalizer."""
    result = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        result += column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
            result ^= result >> np.uint64(shift)
            result *= np.uint64(factor)
        result ^= result >> np.uint64(31)
    return result


def _hash_groups(groups: Ints, size: int, hashes: _Hashes) -> _Hashes:
    """A hash of each group's multiset."""
    result = np.zeros(size, np.uint64)
    np.add.at(result, groups, hashes)
    return result


def _numbered(colours: _Hashes) -> Ints:
    """Numbers the colours in order of first appearance."""
    _, first, inverse = np.unique(colours, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse].astype(np.int64)
