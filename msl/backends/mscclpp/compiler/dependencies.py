"""Which operations must happen before which, and the level of each.

A plain access to a peer's memory is bracketed by two unnamed operations on that peer: a grant
before it, and an acknowledgement after. Hazards are then found rank by rank, and every such access
lies between the start and the end of its owner's kernel, whatever ran before or runs next.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from msl.backends.mscclpp.compiler.graph import Component, RangeStart
from msl.backends.mscclpp.compiler.lowering import EVERY_RANK, DataOperation
from msl.backends.mscclpp.limits import MAX_OPERATION_CHANNELS
from msl.ir.collectives import SCRATCH

START, ENTRY, FIRST_DATA_LEVEL = range(3)
"""The levels of a threadblock's start, of signals that depend on nothing, and of the first data."""

_PUTS_THAT_FILL_LINKS = 16
"""With fewer threadblocks sending at once, a GPU's links have room for those of both turns."""


class Dependencies:
    """The operations, with the unnamed ones added, each after all of its predecessors."""

    def __init__(self, operations: list[DataOperation], ranks: int, uses_packets: bool) -> None:
        self.predecessors: dict[DataOperation, list[DataOperation]] = {}
        """What must be synchronized with. A packet's writer is not listed for its reader."""
        self.level: dict[DataOperation, int] = {}
        self.peer: dict[DataOperation, int] = {}
        """For each unnamed operation, the rank that it synchronizes with."""
        self.delivery: dict[DataOperation, DataOperation] = {}
        """For each acknowledgement of a plain put through a port, that put."""
        self.turns: dict[DataOperation, DataOperation] = {}
        """For each put that waits for its turn, the put before it. They share no memory."""
        self.accesses: dict[RangeStart, list[DataOperation]] = defaultdict(list)
        """The operations of its own rank that touch each range, in order."""
        self._ranks, self.uses_packets = ranks, uses_packets
        self._port_grants: list[DataOperation] = []
        self._last_writer: dict[RangeStart, DataOperation] = {}
        self._readers: dict[RangeStart, list[DataOperation]] = defaultdict(list)
        acknowledgements = [found for each in operations for found in self._add(each)]
        # One that nothing follows only keeps the kernel from ending, so it holds up no other work.
        followed = {earlier for found in self.predecessors.values() for earlier in found}
        last = max(self.level.values(), default=START) + 1
        self.level.update((each, last) for each in acknowledgements if each not in followed)

    def add_rendezvous(self, is_linked: Callable[[int, int], bool]) -> None:
        """Makes every rank's end wait for every rank's start, up and down a tree."""
        parent = _spanning_tree(self._ranks, is_linked)
        children: dict[int, list[int]] = defaultdict(list)
        for rank, above in parent.items():
            children[above].append(rank)
        gathered: dict[int, DataOperation] = {}
        for rank in *reversed(parent), 0:
            below = [gathered[child] for child in children[rank]]
            gathered[rank] = self._unnamed(rank, parent.get(rank, rank), None, below)
        released = {0: gathered[0]}
        for rank, above in parent.items():
            released[rank] = self._unnamed(rank, above, None, [released[above]])

    def add_turns(self, twins: Sequence[tuple[Component, Component]]) -> None:
        """Makes the second of two components that are alike put its data after the first has.

        In step, all threadblocks would leave the links idle while they copy out of scratch.
        """
        first: dict[Component | None, DataOperation] = {}
        for operation in self.predecessors:
            if operation.name:
                first.setdefault(operation.component, operation)
        turns = {
            first[late]: put
            for early, late in twins
            if (put := first.get(early)) and put.name == "put" and not put.uses_port
        }
        puts = Counter(put.rank for put in turns)
        if min(puts.values(), default=0) < _PUTS_THAT_FILL_LINKS:
            return
        self.turns = turns
        delayed = {late for _, late in twins}
        for operation in self.level:
            self.level[operation] += operation.component in delayed

    def port_roles(self) -> list[list[DataOperation]]:
        """The puts through ports, and then their grants and acknowledgements, if there are any.

        A sender waits a round trip for its flush, which must not hold up what arrives meanwhile.
        """
        puts = [operation for operation in self.predecessors if operation.uses_port]
        return [role for role in (puts, [*self._port_grants, *self.delivery]) if role]

    def _add(self, operation: DataOperation) -> list[DataOperation]:
        """Returns the acknowledgements of its remote accesses."""
        reads, writes = map(self._by_owner, (operation.sources, operation.destinations))
        rank = operation.rank
        if self.uses_packets:
            self._add_with_packets(operation, reads[rank], writes[rank])
            return []
        peers = sorted((reads.keys() | writes.keys()) - {rank})
        # With too many peers for one threadblock's channels, others must relay the signals.
        is_relayed = len(peers) > MAX_OPERATION_CHANNELS
        earlier = self._hazards(reads[rank], writes[rank])
        for peer in peers:
            grant = self._unnamed(peer, rank, operation, self._hazards(reads[peer], writes[peer]))
            for address in writes[peer]:
                self.accesses[address].append(grant)
            if operation.uses_port:
                self._port_grants.append(grant)
            earlier.append(self._unnamed(rank, peer, operation, [grant]) if is_relayed else grant)
        self._append(operation, earlier)
        self._record(operation, reads[rank], writes[rank])
        acknowledgements = []
        for peer in peers:
            done = self._unnamed(rank, peer, operation, [operation]) if is_relayed else operation
            acknowledgements.append(self._unnamed(peer, rank, operation, [done]))
            self._record(acknowledgements[-1], reads[peer], writes[peer])
            if operation.uses_port:
                self.delivery[acknowledgements[-1]] = operation
        return acknowledgements

    def _add_with_packets(
        self, operation: DataOperation, reads: list[RangeStart], writes: list[RangeStart]
    ) -> None:
        """Packets order themselves, so they count only for the level."""
        plain_reads = [address for address in reads if address.buffer != SCRATCH]
        plain_writes = [address for address in writes if address.buffer != SCRATCH]
        self._append(operation, self._hazards(plain_reads, plain_writes))
        self._record(operation, plain_reads, plain_writes)
        for address in reads:
            if address.buffer == SCRATCH:
                after = self.level[self._last_writer[address]] + 1
                self.level[operation] = max(self.level[operation], after)
        for address in operation.destinations:
            if address.buffer == SCRATCH:
                self._last_writer[address] = operation

    def _by_owner(self, addresses: list[RangeStart]) -> dict[int, list[RangeStart]]:
        owned: dict[int, list[RangeStart]] = defaultdict(list)
        for address in addresses:
            if address.rank == EVERY_RANK:
                for rank in range(self._ranks):
                    owned[rank].append(address._replace(rank=rank))
            else:
                owned[address.rank].append(address)
        return owned

    def _hazards(self, reads: list[RangeStart], writes: list[RangeStart]) -> list[DataOperation]:
        """The earlier operations that conflict with these accesses."""
        found = [self._last_writer[a] for a in (*reads, *writes) if a in self._last_writer]
        found += (reader for address in writes for reader in self._readers[address])
        return list(dict.fromkeys(found))

    def _record(
        self, operation: DataOperation, reads: list[RangeStart], writes: list[RangeStart]
    ) -> None:
        for address in reads:
            self._readers[address].append(operation)
        for address in writes:
            self._last_writer[address], self._readers[address] = operation, []
        for address in *reads, *writes:
            self.accesses[address].append(operation)

    def _unnamed(
        self, rank: int, peer: int, access: DataOperation | None, earlier: list[DataOperation]
    ) -> DataOperation:
        operation = DataOperation("", rank, access.component if access else None)
        operation.statement = access.statement if access else -1
        self.peer[operation] = peer
        self._append(operation, earlier)
        return operation

    def _append(self, operation: DataOperation, earlier: list[DataOperation]) -> None:
        level = FIRST_DATA_LEVEL if operation.name else ENTRY
        for other in earlier:
            if self.level[other] >= level:
                level = self.level[other] + 1
        self.predecessors[operation], self.level[operation] = earlier, level


def _spanning_tree(ranks: int, is_linked: Callable[[int, int], bool]) -> dict[int, int]:
    """Each rank's parent, parents first, in a shallow tree from rank 0 that keeps to links.

    A rank that no link reaches is joined all the same, as a signal needs no bandwidth.
    """
    parent: dict[int, int] = {}
    reached, waiting = [0], list(range(1, ranks))
    for rank in reached:
        children = [other for other in waiting if is_linked(rank, other)]
        if not children and rank == reached[-1]:
            children = waiting[:1]
        for child in children[: MAX_OPERATION_CHANNELS - 1]:
            parent[child] = rank
            reached.append(child)
            waiting.remove(child)
    return parent
