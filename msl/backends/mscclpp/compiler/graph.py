"""A Trace as a graph of values, without the script's own scratch, copies and hints.

A value is an input chunk, a chunk that has arrived from another rank, or a sum. Values that never
meet form separate components, and components that are copies of each other at neighbouring
offsets merge into one wider component. A plan then needs no more chunks than the data's routes do.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field
from itertools import chain
from math import gcd
from typing import NamedTuple

import numpy as np

from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.custom import Tabulated
from msl.ir.trace import Moves


class RangeStart(NamedTuple):
    """Where a range of chunks starts. In place, it names the buffer that holds both."""

    rank: int
    buffer: int
    offset: int


@dataclass(eq=False, slots=True)
class Value:
    """An input (no operands), an arrival (one, on another rank) or a sum (several, on its own)."""

    rank: int
    operands: list["Value"] = field(default_factory=list)
    statement: int = -1
    origin: RangeStart | None = None
    """Where an input starts out."""
    outputs: list[RangeStart] = field(default_factory=list)
    """The output chunks that must end with this value."""
    is_ordered: bool = False
    """Whether a sum must add its operands in order, as another rank computes the same one."""

    @property
    def is_arrival(self) -> bool:
        return len(self.operands) == 1

    @property
    def is_sum(self) -> bool:
        return len(self.operands) > 1

    @property
    def is_unsummed(self) -> bool:
        """Whether it is an input chunk, on the rank that had it or on any other."""
        value = self
        while value.is_arrival:
            value = value.operands[0]
        return not value.is_sum


@dataclass(eq=False, slots=True)
class Component:
    """Values that depend on each other, operands first. Each is `width` chunks long."""

    values: list[Value]
    accumulators: dict[int, RangeStart]
    """For each rank that sums, a range of the caller's memory that may hold a partial result."""
    width: int = 1

    def addresses(self) -> Iterator[RangeStart]:
        """The ranges of the callers' buffers that it may touch."""
        for value in self.values:
            if value.origin:
                yield value.origin
            yield from value.outputs
        yield from self.accumulators.values()

    def moved(self, multiplier: int, divisor: int, shift: int, width: int) -> "Component":
        """A copy in which offset x becomes x * multiplier / divisor + shift."""

        def move(address: RangeStart) -> RangeStart:
            rank, buffer, offset = address
            return RangeStart(rank, buffer, offset * multiplier // divisor + shift)

        copies: dict[Value, Value] = {}
        for value in self.values:
            copies[value] = Value(
                value.rank,
                [copies[operand] for operand in value.operands],
                value.statement,
                value.origin and move(value.origin),
                list(map(move, value.outputs)),
                value.is_ordered,
            )
        accumulators = {rank: move(address) for rank, address in self.accumulators.items()}
        return Component(list(copies.values()), accumulators, width)


class Graph(NamedTuple):
    """The components of a program, and its collective in the chunks that they count in.

    Two ranges of the components are identical or disjoint.
    """

    collective: Collective
    components: list[Component]

    def subdivided(self, parts: int) -> "Graph":
        """This graph with each chunk cut into `parts`, and a component for every new chunk."""
        if parts == 1 and all(component.width == 1 for component in self.components):
            return Graph(self.collective.replicated(1), self.components)
        components = [
            component.moved(parts, 1, shift, width=1)
            for component in self.components
            for shift in range(component.width * parts)
        ]
        return Graph(self.collective.replicated(parts), components)

    def synchronizes_all_ranks(self) -> bool:
        """Whether every rank receives something that stems from every other."""
        ranks = self.collective.ranks
        heard_from = [1 << rank for rank in range(ranks)]
        for component in self.components:
            sources: dict[Value, int] = {}
            for value in component.values:
                mask = 1 << value.rank
                for operand in value.operands:
                    mask |= sources[operand]
                sources[value] = mask
                heard_from[value.rank] |= mask
        return all(mask.bit_count() == ranks for mask in heard_from)


def build_graph(moves: Moves, collective: Collective) -> Graph:
    """`collective` is the program's own, as the plan's caller sees it."""
    values = _live_values(moves, collective)
    _mark_ordered_sums(values)
    components = [
        Component(members, _accumulators(members, collective))
        for members in _components(_flatten_sums(values))
    ]
    return _coarsened(Graph(collective, _merge_neighbours(components)))


def in_largest_chunks(moves: Moves, collective: Collective) -> tuple[Moves, Collective]:
    """Joins the chunks that no move separates, as the graph has values for every chunk."""
    names = "count", "src_offset", "dst_offset", "base_offset"
    columns = {name: getattr(moves, name) for name in names}
    factor = gcd(collective.chunk_factor, *(int(np.gcd.reduce(c)) for c in columns.values()))
    if factor == 1 or isinstance(collective, Tabulated):
        return moves, collective
    coarse = copy(collective)
    coarse.chunk_factor //= factor
    return moves.replace(**{name: column // factor for name, column in columns.items()}), coarse


def _live_values(moves: Moves, collective: Collective) -> list[Value]:
    """Executes the moves, and returns the values that reach an output, operands first."""
    values: list[Value] = []
    memory: dict[tuple[int, int, int], Value] = {}
    arrivals: dict[tuple[Value, int], Value] = {}
    for rank in range(collective.ranks):
        buffer, start = collective.window(rank, INPUT)
        for offset, content in enumerate(collective.starts_with(rank), start):
            if content is not None:
                values.append(Value(rank, origin=RangeStart(rank, buffer, offset)))
                memory[rank, buffer, offset] = values[-1]

    storage = (collective.storage,) * 2 if collective.inplace else (INPUT, OUTPUT)
    real_buffer = *storage, SCRATCH
    columns = (
        *(moves.reduces, moves.count, moves.statement),
        *(moves.src_rank, moves.src_buffer, moves.src_offset),
        *(moves.dst_rank, moves.dst_buffer, moves.dst_offset),
        *(moves.base_buffer, moves.base_offset),
    )
    for row in zip(*(column.tolist() for column in columns), strict=True):
        reduces, count, statement, src_rank, src, src_offset, rank, dst, offset, base, start = row
        for chunk in range(count):
            value = memory[src_rank, real_buffer[src], src_offset + chunk]
            if src_rank != rank:
                if (value, rank) not in arrivals:
                    values.append(Value(rank, [value], statement))
                    arrivals[value, rank] = values[-1]
                value = arrivals[value, rank]
            if reduces:
                addend = memory[rank, real_buffer[base], start + chunk]
                values.append(value := Value(rank, [addend, value], statement))
            memory[rank, real_buffer[dst], offset + chunk] = value

    for rank in range(collective.ranks):
        buffer, start = collective.window(rank, OUTPUT)
        for offset, content in enumerate(collective.ends_with(rank), start):
            if content is not None:
                memory[rank, buffer, offset].outputs.append(RangeStart(rank, buffer, offset))
    live: set[Value] = set()
    for value in reversed(values):
        if value.outputs or value in live:
            live.add(value)
            live.update(value.operands)
    return [value for value in values if value in live]


def _mark_ordered_sums(values: list[Value]) -> None:
    """Marks the sums whose tree of additions is computed more than once.

    Reordering any other sum is invisible, because all who use it get the same bits.
    """
    tree_of: dict[Value, int] = {}
    trees: dict[Hashable, int] = {}
    for value in values:
        if value.is_arrival:
            tree_of[value] = tree_of[value.operands[0]]
        else:
            shape = value.origin or frozenset(tree_of[operand] for operand in value.operands)
            tree_of[value] = trees.setdefault(shape, len(trees))
    times = Counter(tree_of[value] for value in values if value.is_sum)
    for value in values:
        value.is_ordered = value.is_sum and times[tree_of[value]] > 1
        if value.is_ordered:
            # A sum of packets clamps its first operand alone, so even a + b and b + a can differ.
            value.operands.sort(key=lambda operand: (operand.is_unsummed, tree_of[operand]))


def _flatten_sums(values: list[Value]) -> list[Value]:
    """Folds each sum that only feeds another on its rank into that one."""
    uses = Counter(operand for value in values for operand in value.operands)
    folded: set[Value] = set()
    for value in values:
        if not value.is_sum:
            continue
        inner = [o for o in value.operands if o.is_sum and uses[o] == 1 and not o.outputs]
        if value.is_ordered:
            inner = inner[:1]  # one operation adds from left to right, so only one can be nested
        if inner:
            others = [operand for operand in value.operands if operand not in inner]
            value.operands = inner[0].operands  # taken over, not copied: chains can be long
            value.operands += chain(*(other.operands for other in inner[1:]), others)
            folded.update(inner)
    kept = [value for value in values if value not in folded]
    for value in kept:
        if value.is_sum and not value.is_ordered:
            value.operands.sort(key=_sender)
    return kept


def _sender(value: Value) -> int:
    return value.operands[0].rank if value.is_arrival else value.rank


def _components(values: list[Value]) -> Iterator[list[Value]]:
    """The connected components, each in an order that depends on its shape alone."""
    neighbours: dict[Value, list[Value]] = {value: list(value.operands) for value in values}
    for value in values:
        for operand in value.operands:
            neighbours[operand].append(value)
    seen: set[Value] = set()
    for first in values:
        if first in seen:
            continue
        members = [first]
        seen.add(first)
        for member in members:
            for other in neighbours[member]:
                if other not in seen:
                    seen.add(other)
                    members.append(other)
        results = sorted((value for value in members if value.outputs), key=lambda v: v.outputs)
        yield _operands_first(results)


def _operands_first(results: list[Value]) -> list[Value]:
    ordered: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(results)]
    while stack:
        value, is_expanded = stack.pop()
        if is_expanded:
            ordered[value] = None
        elif value not in ordered:
            stack.append((value, True))
            stack += ((operand, False) for operand in reversed(value.operands))
    return list(ordered)


def _accumulators(values: list[Value], collective: Collective) -> dict[int, RangeStart]:
    """The component's own chunk of each summing rank, or else one borrowed from its output."""
    own = {v.rank: v.origin for v in values if v.origin and collective.inplace}
    own |= {value.rank: value.outputs[0] for value in values if value.outputs}
    first_input = next(value.origin for value in values if value.origin)
    accumulators = {}
    for rank in sorted({value.rank for value in values if value.is_sum}):
        buffer, start = collective.window(rank, OUTPUT)
        offset = start + first_input.offset % collective.size(rank, OUTPUT)
        accumulators[rank] = own.get(rank) or RangeStart(rank, buffer, offset)
    return accumulators


def _merge_neighbours(components: list[Component]) -> list[Component]:
    """Widens each component over those that repeat it one chunk further on."""
    shapes: dict[Hashable, int] = {}
    by_position = {}
    for component in components:
        start = next(component.addresses()).offset
        by_position[shapes.setdefault(_shape(component, start), len(shapes)), start] = component
    successor = {
        component: by_position[shape, start + 1]
        for (shape, start), component in by_position.items()
        if (shape, start + 1) in by_position
    }
    _cut_where_any_is_cut(components, successor)
    followers = set(successor.values())
    heads = [component for component in components if component not in followers]
    for head in heads:
        last = head
        while last in successor:
            last, head.width = successor[last], head.width + 1
    return heads


def _shape(component: Component, start: int) -> Hashable:
    number = {value: index for index, value in enumerate(component.values)}
    values = tuple(
        (v.rank, v.is_ordered, len(v.outputs), *(number[operand] for operand in v.operands))
        for v in component.values
    )
    return values, tuple((r, buffer, offset - start) for r, buffer, offset in component.addresses())


def _cut_where_any_is_cut(
    components: list[Component], successor: dict[Component, Component]
) -> None:
    """Removes links until all ranges that share a chunk begin and end together.

    Threadblocks that split a range take the same slices only of ranges of equal length.
    """
    users: dict[RangeStart, list[Component]] = defaultdict(list)
    for component in components:
        for address in component.addresses():
            users[address].append(component)
    followers = set(successor.values())
    # A boundary is named by the chunk before it.
    boundaries = [address for c in components if c not in successor for address in c.addresses()]
    boundaries += (
        RangeStart(rank, buffer, offset - 1)
        for component in components
        if component not in followers
        for rank, buffer, offset in component.addresses()
    )
    for boundary in boundaries:
        for component in users.pop(boundary, ()):
            if successor.pop(component, None):
                boundaries += component.addresses()


def _coarsened(graph: Graph) -> Graph:
    """`graph` in the largest chunks that every range is made of."""
    collective, components = graph
    offsets = (address.offset for component in components for address in component.addresses())
    factor = gcd(collective.chunk_factor, *(c.width for c in components), *offsets)
    if factor == 1 or isinstance(collective, Tabulated):
        return graph
    coarse = copy(collective)
    coarse.chunk_factor //= factor
    return Graph(coarse, [c.moved(1, factor, 0, c.width // factor) for c in components])
