"""Turns a graph of values into data operations, in an order in which they could run one by one.

Each scratch range is written once in a call. The callers' buffers are reused like registers: before
a range of them is overwritten, what it holds is saved to scratch if it is still needed.
"""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import Self, TypeVar

from msl.backends.mscclpp.compiler.graph import Component, Graph, RangeStart, Value
from msl.backends.mscclpp.limits import MAX_OPERATION_CHANNELS, MAX_OPERATION_SPANS
from msl.ir.collectives import SCRATCH

EVERY_RANK = -1
"""In place of the rank of an address that is reached through the switch."""

_MAX_PEERS = MAX_OPERATION_CHANNELS
"""Of one operation. A threadblock has channels enough for two to each."""
_MIN_PEERS_TO_PACK_FIRST = 4
"""For fewer, reading the input again for each costs less than a further operation."""
_Item = TypeVar("_Item")


@dataclass(eq=False, slots=True)
class DataOperation:
    """An operation of the plan, before it has a threadblock.

    One without a name only synchronizes: it stands for a remote access on the rank that owns the
    memory, and becomes a signal or a wait.
    """

    name: str
    rank: int
    component: Component | None
    sources: list[RangeStart] = field(default_factory=list)
    destinations: list[RangeStart] = field(default_factory=list)
    statement: int = -1
    uses_port: bool = False

    @property
    def width(self) -> int:
        return self.component.width if self.component else 0

    @property
    def can_be_joined(self) -> bool:
        """Whether it is a send that has an entry for each destination, and needs no port."""
        return self.name in ("put", "ppkt") and not self.uses_port

    def remote_ranks(self) -> list[int]:
        addresses = *self.sources, *self.destinations
        return sorted({address.rank for address in addresses} - {self.rank})


class Lowering(ABC):
    """Walks the values hop by hop, and tracks where each can be read."""

    uses_packets = False
    zero_copy = False
    is_pipelined = False

    def __init__(self, graph: Graph, node_of_rank: Sequence[int]) -> None:
        self.graph = graph
        self.operations: list[DataOperation] = []
        self.scratch_chunks = [0] * graph.collective.ranks
        self._node_of_rank = node_of_rank
        self._in_buffer: dict[Value, RangeStart] = {}
        self._in_scratch: dict[Value, RangeStart] = {}
        self._contents: dict[RangeStart, Value] = {}
        self._component: dict[Value, Component] = {}
        self._readers: dict[Value, list[Value]] = defaultdict(list)
        for component in graph.components:
            for value in component.values:
                self._component[value] = component
                if value.origin:
                    self._stored(value, value.origin)
                for operand in value.operands:
                    self._readers[operand].append(value)
        self._reads_left = Counter({value: len(found) for value, found in self._readers.items()})

    def run(self) -> Self:
        hops: dict[Value, int] = {}
        for value in self._component:
            hops[value] = max((hops[o] for o in value.operands), default=0) + value.is_arrival
        for value in sorted(hops, key=hops.__getitem__):
            self._compute(value)
        for value in hops:
            for output in value.outputs:
                if self._contents.get(output) is not value:
                    self._write(value, output)
        return self

    @abstractmethod
    def _compute(self, value: Value) -> None:
        """Makes `value` if it is a sum, and sends it on."""

    @abstractmethod
    def _save(self, value: Value) -> RangeStart:
        """Puts `value`, which is only in a caller's buffer, in scratch."""

    @abstractmethod
    def _copy_name(self, source: RangeStart) -> str:
        """The operation that copies from `source` to a caller's buffer."""

    def _emit(
        self,
        name: str,
        value: Value,
        sources: list[RangeStart],
        destinations: list[RangeStart],
        rank: int | None = None,
        uses_port: bool = False,
    ) -> DataOperation:
        """Adds an operation for `value`, on its own rank unless another is given."""
        rank, component = value.rank if rank is None else rank, self._component[value]
        operation = DataOperation(name, rank, component, sources, destinations, value.statement)
        operation.uses_port = uses_port
        self.operations.append(operation)
        return operation

    def _new_scratch(self, value: Value) -> RangeStart:
        self._in_scratch[value] = RangeStart(value.rank, SCRATCH, self.scratch_chunks[value.rank])
        self.scratch_chunks[value.rank] += self._component[value].width
        return self._in_scratch[value]

    def _scratch_address(self, value: Value) -> RangeStart:
        return self._in_scratch.get(value) or self._save(value)

    def _any_address(self, value: Value) -> RangeStart:
        return self._in_buffer.get(value) or self._in_scratch[value]

    def _stored(self, value: Value, address: RangeStart) -> RangeStart:
        self._contents[address], self._in_buffer[value] = value, address
        return address

    def _is_needed(self, address: RangeStart) -> bool:
        """Whether overwriting `address` would lose a value that is still to be read or output."""
        value = self._contents.get(address)
        if value is None or value in self._in_scratch:
            return False
        unwritten = any(o == address or self._contents.get(o) is not value for o in value.outputs)
        return unwritten or self._reads_left[value] > 0

    def _claim(self, value: Value, address: RangeStart) -> RangeStart:
        """Makes room for `value` at `address` of a caller's buffer."""
        if old := self._contents.get(address):
            if self._is_needed(address):
                self._in_buffer[old] = address
                self._save(old)
            if self._in_buffer.get(old) == address:
                del self._in_buffer[old]
        return self._stored(value, address)

    def _write(self, value: Value, address: RangeStart) -> RangeStart:
        source = self._any_address(value)
        self._emit(self._copy_name(source), value, [source], [self._claim(value, address)])
        return address

    def _accumulator(self, value: Value) -> RangeStart:
        return (
            value.outputs[0] if value.outputs else self._component[value].accumulators[value.rank]
        )

    def _partial_sum(self, of: Value) -> Value:
        partial = Value(of.rank, statement=of.statement)
        self._component[partial], self._reads_left[partial] = self._component[of], 1
        return partial

    def _arrivals(self, value: Value) -> tuple[list[Value], list[Value]]:
        """The copies of `value` on other ranks: those in its own node, and the rest."""
        node = self._node_of_rank[value.rank]
        near: list[Value] = []
        far: list[Value] = []
        for reader in self._readers[value]:
            if reader.is_arrival:
                (near if self._node_of_rank[reader.rank] == node else far).append(reader)
        return near, far

    def _send_through_ports(self, name: str, value: Value, arrivals: list[Value]) -> None:
        """A port reads only scratch rightly, whatever the caller's offset."""
        for batch in batches(arrivals, _MAX_PEERS):
            sources = [self._scratch_address(value)] * (len(batch) if name == "put" else 1)
            destinations = list(map(self._new_scratch, batch))
            self._emit(name, batch[0], sources, destinations, value.rank, uses_port=True)
            self._reads_left[value] -= len(batch)


class PacketLowering(Lowering):
    """Sends packets, so that no transfer needs a signal.

    Scratch holds nothing else, since plain data there could pass for a packet in a later call. A
    sum of packets always has one plain operand, which it adds last, and a plain destination.

    Across nodes many instances cost the proxy many requests, so few are used. There, each peer of
    a forwarded value gets an operation that another threadblock can run. With `spreads_sums` so
    does each peer of a sum, which adds a step.
    """

    uses_packets = True

    def __init__(self, graph: Graph, node_of_rank: Sequence[int], spreads_sums: bool) -> None:
        super().__init__(graph, node_of_rank)
        self._spreads_sums, self._crosses_nodes = spreads_sums, any(node_of_rank)
        self._producer: dict[Value, DataOperation] = {}

    def _compute(self, value: Value) -> None:
        near, far = self._arrivals(value)
        is_spread = self._crosses_nodes and len(near) > 1
        is_spread &= self._spreads_sums or not value.is_sum
        if value.is_sum:
            fused, near = ([], near) if is_spread else (near[:_MAX_PEERS], near[_MAX_PEERS:])
            self._add_all(value)
            self._producer[value].destinations += map(self._new_scratch, fused)
            self._name_sum(value)
            self._reads_left[value] -= len(fused)
        self._send_through_ports("rppkt", value, far)
        if value.origin and value in self._in_buffer and not self._packs_first(value, near):
            # `ppkt` serves its peers in turn. Sends that share a threadblock are joined again.
            for arrival in near:
                source, destination = self._in_buffer[value], self._new_scratch(arrival)
                self._emit("ppkt", arrival, [source], [destination], value.rank)
        else:
            for batch in batches(near, 1 if is_spread else MAX_OPERATION_SPANS):
                destinations = list(map(self._new_scratch, batch))
                sources = [self._scratch_address(value)]
                self._emit("rppkt", batch[0], sources, destinations, value.rank)
        self._reads_left[value] -= len(near)

    def _packs_first(self, value: Value, near: list[Value]) -> bool:
        """Whether an input goes to its peers from scratch, which one `rppkt` reads once for all.

        An input that its rank's sum overwrites cannot be sent by threadblocks side by side.
        """
        accumulator = self._component[value].accumulators.get(value.rank)
        return accumulator == value.origin and len(near) >= _MIN_PEERS_TO_PACK_FIRST

    def _add_all(self, value: Value) -> None:
        operands = value.operands
        commutes = len(operands) == 2 and not any(operand.is_unsummed for operand in operands)
        if not value.is_ordered or commutes:
            operands = sorted(operands, key=self._in_buffer.__contains__)
        while len(operands) > MAX_OPERATION_SPANS:
            partial = self._partial_sum(value)
            if value.is_ordered:
                self._add(partial, operands[:MAX_OPERATION_SPANS])
                operands = [partial, *operands[MAX_OPERATION_SPANS:]]
            else:
                self._add(partial, operands[-MAX_OPERATION_SPANS:])
                operands = [*operands[:-MAX_OPERATION_SPANS], partial]
        self._add(value, operands)

    def _add(self, total: Value, operands: list[Value]) -> None:
        *others, last = operands
        packets, accumulator = list(map(self._scratch_address, others)), self._accumulator(total)
        plain = self._in_buffer.get(last) or self._write(last, accumulator)
        self._reads_left.subtract(operands)
        destination = self._claim(total, accumulator)
        self._producer[total] = self._emit("repkt", total, [plain, *packets], [destination])

    def _save(self, value: Value) -> RangeStart:
        address = self._new_scratch(value)
        if value in self._producer:  # the sum can write the packets as it goes
            self._producer[value].destinations.insert(1, address)
            self._name_sum(value)
        else:
            self._emit("cpkt", value, [self._in_buffer[value]], [address])
        return address

    def _name_sum(self, value: Value) -> None:
        operation = self._producer[value]
        if operation.remote_ranks():
            operation.name = "recspkt" if value in self._in_scratch else "respkt"
        else:
            operation.name = "recpkt" if value in self._in_scratch else "repkt"

    def _copy_name(self, source: RangeStart) -> str:
        return "upkt" if source.buffer == SCRATCH else "copy"


class PlainLowering(Lowering):
    """Moves plain data: a sum reads its operands from peers, and everything else is pushed.

    Peers reach only scratch, unless `zero_copy`. In a pipeline, `re` and `res` do not wrap scratch
    in their later sources, so there a local sum adds one range to one of the caller's.
    """

    def __init__(
        self, graph: Graph, node_of_rank: Sequence[int], zero_copy: bool, is_pipelined: bool
    ) -> None:
        super().__init__(graph, node_of_rank)
        self.zero_copy, self.is_pipelined = zero_copy, is_pipelined
        self._pulled = {
            operand
            for value in self._component
            if value.is_sum
            for operand in self._pullable_operands(value)
        }

    def _pullable_operands(self, total: Value) -> list[Value]:
        """The arrivals that exist only for this sum, less one if it would have no local operand."""
        node = self._node_of_rank[total.rank]
        pullable = [
            operand
            for operand in total.operands
            if operand.is_arrival
            and self._node_of_rank[operand.operands[0].rank] == node
            and len(self._readers[operand]) == 1
            and not operand.outputs
        ]
        leading = total.operands[:2] if total.is_ordered else total.operands
        return pullable[1:] if pullable[: len(leading)] == leading else pullable

    def _compute(self, value: Value) -> None:
        if value in self._pulled:
            return
        near, far = self._arrivals(value)
        pushed = [arrival for arrival in near if arrival not in self._pulled]
        if value.is_sum:
            is_read_remotely = bool(far) or (len(pushed) < len(near) and not self.zero_copy)
            pushed = self._add_all(value, pushed, is_read_remotely)
        self._send_through_ports("put", value, far)
        for batch in batches(pushed, _MAX_PEERS):
            sources = [self._any_address(value)] * len(batch)
            self._emit("put", batch[0], sources, list(map(self._landing, batch)), value.rank)
            self._reads_left[value] -= len(batch)

    def _add_all(self, value: Value, pushed: list[Value], to_scratch: bool) -> list[Value]:
        """Computes the sum, stores it to as many of `pushed` as it can, and returns the others."""
        operands = list(value.operands)
        # Swapping the first two operands changes no bit.
        reordered = slice(0, 2) if value.is_ordered else slice(None)
        operands[reordered] = sorted(operands[reordered], key=self._pulled.__contains__)
        runs = list(self._runs(operands[1:]))
        total = operands[0]
        for run in runs[:-1]:
            partial = self._partial_sum(value)
            self._add(partial, total, run, [], to_scratch=not self.is_pipelined)
            total = partial
        is_local = runs[-1][0] not in self._pulled
        peers = set() if is_local else {operand.operands[0].rank for operand in runs[-1]}
        fused: list[Value] = []
        for arrival in () if is_local and self.is_pipelined else pushed:
            if len(peers | {arrival.rank}) <= _MAX_PEERS:
                peers.add(arrival.rank)
                fused.append(arrival)
        self._add(value, total, runs[-1], fused, to_scratch or not value.outputs)
        return [arrival for arrival in pushed if arrival not in fused]

    def _runs(self, operands: list[Value]) -> Iterator[list[Value]]:
        """The operands in groups that one operation can add to a running total."""
        local_run = 1 if self.is_pipelined else MAX_OPERATION_SPANS - 1
        for is_pulled, run in groupby(operands, key=self._pulled.__contains__):
            yield from batches(list(run), _MAX_PEERS if is_pulled else local_run)

    def _add(
        self, total: Value, first: Value, run: list[Value], pushed: list[Value], to_scratch: bool
    ) -> None:
        if run[0] in self._pulled:
            name = "rres" if pushed else "rre"
            operands = [first, *(operand.operands[0] for operand in run)]
            sources = [self._any_address(first), *map(self._shared_address, operands[1:])]
        else:
            name, operands = "res" if pushed else "re", [first, *run]
            if self.is_pipelined:
                operands.sort(key=self._in_buffer.__contains__)
                if operands[-1] not in self._in_buffer:
                    self._write(operands[-1], self._accumulator(total))
            sources = list(map(self._any_address, operands))
        self._reads_left.subtract(operands)
        own = (
            self._new_scratch(total) if to_scratch else self._claim(total, self._accumulator(total))
        )
        self._emit(name, total, sources, [own, *map(self._landing, pushed)])
        self._reads_left[total] -= len(pushed)

    def _shared_address(self, value: Value) -> RangeStart:
        """Where a peer may read `value`."""
        return self._any_address(value) if self.zero_copy else self._scratch_address(value)

    def _landing(self, arrival: Value) -> RangeStart:
        """Where a peer may write `arrival`."""
        if self.zero_copy and arrival.outputs and not self._is_needed(arrival.outputs[0]):
            return self._claim(arrival, arrival.outputs[0])
        return self._new_scratch(arrival)

    def _save(self, value: Value) -> RangeStart:
        address = self._new_scratch(value)
        self._emit("copy", value, [self._in_buffer[value]], [address])
        return address

    def _copy_name(self, source: RangeStart) -> str:
        return "copy"


class SwitchLowering(PlainLowering):
    """Gives each component of an all-pairs allreduce or allgather to the switch, as one operation.

    `switch.why_not_switched` says whether a graph has that shape.
    """

    def _compute(self, value: Value) -> None:
        component = self._component[value]
        if value is not component.values[0]:
            return
        inputs = [member for member in component.values if member.origin]
        results = [member for member in component.values if member.outputs]
        total = next((member for member in component.values if member.is_sum), None)
        if self.zero_copy:
            source, destination = self._in_buffer[inputs[0]], results[0].outputs[0]
            self._contents.update((result.outputs[0], result) for result in results)
        else:
            source = self._in_buffer[inputs[0]]
            destination = RangeStart(EVERY_RANK, SCRATCH, self.scratch_chunks[0])
            for addend in inputs if total else ():
                source = self._save(addend)
            for result in results:
                self._in_scratch[result] = destination._replace(rank=result.rank)
                self.scratch_chunks[result.rank] = destination.offset + component.width
        destinations = [destination._replace(rank=EVERY_RANK)]
        if total:
            self._emit("glres", total, [source._replace(rank=EVERY_RANK)], destinations)
        else:
            self._emit("gstore", results[-1], [source], destinations, inputs[0].rank)


def batches(items: list[_Item], size: int) -> list[list[_Item]]:
    if len(items) <= size:
        return [items] if items else []
    return [items[start : start + size] for start in range(0, len(items), size)]
