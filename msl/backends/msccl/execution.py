"""The runtime's execution model: threadblocks that pass pieces through bounded FIFOs."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import (
    MAX_ITERATIONS,
    PIECES_IN_FLIGHT,
    MscclTarget,
    cut_into_pieces,
    packed_bytes,
)
from msl.ir.columns import Ints, filled, grouped, offsets, totals
from msl.ir.operations import Operations
from msl.ir.schedule import NOBODY, RECEIVES, SENDS, Schedule

RUNNABLE, NEEDS_DATA, NEEDS_ROOM, NEEDS_FLAG, FINISHED = range(5)
_RECEIVES, _SENDS = 1, 2


class Connections(NamedTuple):
    """The connections of a schedule: for each threadblock, its sender and its receiver."""

    upstream: Ints
    downstream: Ints


def connect(schedule: Schedule) -> Connections:
    """Pairs the threadblocks' declared peers. Of several that declare one end, any is taken."""
    blocks = schedule.blocks
    senders = np.flatnonzero(blocks.send_peer != NOBODY)
    receivers = np.flatnonzero(blocks.recv_peer != NOBODY)
    connection, first = grouped(
        np.concatenate([blocks.rank[senders], blocks.recv_peer[receivers]]),
        np.concatenate([blocks.send_peer[senders], blocks.rank[receivers]]),
        np.concatenate([blocks.channel[senders], blocks.channel[receivers]]),
    )
    outgoing, incoming = connection[: len(senders)], connection[len(senders) :]
    sender_of, receiver_of = filled(len(first), NOBODY), filled(len(first), NOBODY)
    sender_of[outgoing], receiver_of[incoming] = senders, receivers
    result = Connections(filled(len(blocks), NOBODY), filled(len(blocks), NOBODY))
    result.upstream[receivers] = sender_of[incoming]
    result.downstream[senders] = receiver_of[outgoing]
    return result


def match_messages(schedule: Schedule, operations: Operations, connections: Connections) -> Ints:
    """For each operation that receives, the one that sends its message; otherwise NOBODY.

    The n-th send of a connection meets its n-th receive, for as long as both ends have one.
    """
    sends = np.flatnonzero(SENDS[operations.type] & (operations.count > 0))
    receives = np.flatnonzero(RECEIVES[operations.type] & (operations.count > 0))
    first_send = offsets(totals(operations.block[sends], len(schedule.blocks)))
    first_receive = offsets(totals(operations.block[receives], len(schedule.blocks)))
    block = operations.block[receives]
    source = connections.upstream[block]
    send = first_send[source] + np.arange(len(receives)) - first_receive[block]
    is_connected = (source != NOBODY) & (connections.downstream[source] == block)
    is_matched = is_connected & (send < first_send[source + 1])
    sender = filled(len(operations), NOBODY)
    sender[receives[is_matched]] = sends[send[is_matched]]
    return sender


class Stall(NamedTuple):
    """A blocked threadblock: its operation, what that needs, and the threadblock that owes it."""

    block: int
    operation: int
    need: int
    blocker: int
    awaited: int
    """For NEEDS_FLAG, the operation that must end."""


class Run:
    """A run of one loop iteration, as far as it gets, with up to `chunks_per_piece` in a piece.

    No action ever disables another, so one run decides for every interleaving. Connections must
    be matched, and every wait must have a target.
    """

    def __init__(
        self,
        schedule: Schedule,
        operations: Operations,
        connections: Connections,
        chunks_per_piece: int = 1,
    ) -> None:
        blocks = len(schedule.blocks)
        bounds = np.searchsorted(operations.block, np.arange(blocks + 1))
        moves_data = operations.count > 0
        flows = (RECEIVES * _RECEIVES + SENDS * _SENDS)[operations.type] * moves_data
        self.chunks_per_piece = chunks_per_piece
        self.order: list[int] = []
        """The operations that have ended, in an order in which they can end."""
        self._operations = operations
        self._flows: list[int] = flows.tolist()
        self._pieces_left: list[int] = (-(-operations.count // chunks_per_piece)).tolist()
        self._position: list[int] = bounds[:-1].tolist()
        self._end: list[int] = bounds[1:].tolist()
        self._next_wait: list[int] = np.searchsorted(operations.wait_owner, bounds[:-1]).tolist()
        self._wait_owner: list[int] = [*operations.wait_owner.tolist(), NOBODY]
        self._wait_target: list[int] = operations.wait_target.tolist()
        self._upstream: list[int] = connections.upstream.tolist()
        self._downstream: list[int] = connections.downstream.tolist()
        self._in_flight = [0] * blocks  # indexed by the sending block, as is capacity
        self._capacity = [PIECES_IN_FLIGHT[schedule.protocol]] * blocks
        self._state = [RUNNABLE] * blocks
        self._ended = [False] * len(operations)
        self._sleepers: dict[int, list[int]] = {}
        self._advance(list(range(blocks)))

    @property
    def finished(self) -> bool:
        return len(self.order) == len(self._operations)

    def cycles(self) -> list[list[Stall]]:
        """The cycles of threadblocks that block each other now."""
        stalls = {b: self._stall(b) for b, state in enumerate(self._state) if state != FINISHED}
        cycles = []
        for start in list(stalls):
            path: dict[int, Stall] = {}
            block = start
            while block in stalls:
                path[block] = stalls.pop(block)
                block = path[block].blocker
            if block in path:
                cycles.append(list(path.values())[list(path).index(block) :])
        return cycles

    def every_cycle(self) -> Iterator[list[Stall]]:
        """The cycles now, and those that would follow if their full FIFOs had no bound."""
        while not self.finished:
            full = []
            for cycle in self.cycles():
                yield cycle
                full += [stall.block for stall in cycle if stall.need == NEEDS_ROOM]
            if not full:
                return
            for block in full:
                self._capacity[block], self._state[block] = sys.maxsize, RUNNABLE
            self._advance(full)

    def _stall(self, block: int) -> Stall:
        need, awaited = self._state[block], NOBODY
        if need == NEEDS_FLAG:
            awaited = self._wait_target[self._next_wait[block]]
            blocker = int(self._operations.block[awaited])
        else:
            blocker = (self._upstream if need == NEEDS_DATA else self._downstream)[block]
        return Stall(block, self._position[block], need, blocker, awaited)

    def _advance(self, runnable: list[int]) -> None:
        """Runs each block as far as it goes; a block that it unblocks joins the list."""
        flows, pieces_left, ended = self._flows, self._pieces_left, self._ended
        position, ends, next_wait = self._position, self._end, self._next_wait
        wait_owner, wait_target, sleepers = self._wait_owner, self._wait_target, self._sleepers
        upstream, downstream, state = self._upstream, self._downstream, self._state
        in_flight, capacity, order = self._in_flight, self._capacity, self.order
        for block in runnable:
            op, end, wait = position[block], ends[block], next_wait[block]
            source, sink, need = upstream[block], downstream[block], FINISHED
            while op < end:
                if wait_owner[wait] == op:
                    if ended[wait_target[wait]]:
                        wait += 1
                        continue
                    sleepers.setdefault(wait_target[wait], []).append(block)
                    need = NEEDS_FLAG
                    break
                flow = flows[op]
                if flow:
                    pieces = left = pieces_left[op]
                    if flow != _SENDS and in_flight[source] < pieces:
                        pieces = in_flight[source]
                        if flow == _RECEIVES and state[source] == NEEDS_ROOM:
                            # A plain send and receive that have met run to their end together.
                            theirs = position[source]
                            if flows[theirs] == _SENDS and pieces + pieces_left[theirs] == left:
                                pieces = in_flight[source] = left
                                position[source], ended[theirs] = theirs + 1, True
                                order.append(theirs)
                                runnable += sleepers.pop(theirs, ())
                        if not pieces:
                            need = NEEDS_DATA
                            break
                    if flow != _RECEIVES:
                        room = capacity[block] - in_flight[block]
                        if room < pieces:
                            pieces = room
                            if not pieces:
                                need = NEEDS_ROOM
                                break
                        in_flight[block] += pieces
                        if state[sink] == NEEDS_DATA:
                            state[sink] = RUNNABLE
                            runnable.append(sink)
                    if flow != _SENDS:
                        in_flight[source] -= pieces
                        if state[source] == NEEDS_ROOM:
                            state[source] = RUNNABLE
                            runnable.append(source)
                    if pieces < left:
                        pieces_left[op] = left - pieces
                        continue
                ended[op] = True
                order.append(op)
                if op in sleepers:
                    runnable += sleepers.pop(op)
                op += 1
            position[block], next_wait[block], state[block] = op, wait, need


def largest_size(schedule: Schedule, target: MscclTarget) -> int:
    """The largest call whose loop iterations the runtime can count."""
    return MAX_ITERATIONS * target.piece_bytes[schedule.protocol] * schedule.chunks_per_loop


def first_hang(
    schedule: Schedule,
    operations: Operations,
    connections: Connections,
    target: MscclTarget,
    sizes: tuple[int, int],
    finishing: set[tuple[int, ...]],
) -> tuple[int, Run] | None:
    """Finds the smallest call in the range `sizes` that hangs, if any does.

    Returns the largest safe size below it (0 if there is none), and the stuck run.
    Smaller calls pack more chunks into a piece, and so fill fewer slots. `finishing` remembers the
    packings that do not hang, which are the same on every target.
    """
    payload = packed_bytes(schedule, target)
    per_loop = schedule.chunks_per_loop
    tightest, loosest = (
        cut_into_pieces(schedule, target, chunk_bytes).chunks_per_piece
        for chunk_bytes in (-(-sizes[0] // per_loop), sizes[1] // per_loop)
    )
    counts = sorted(set(operations.count.tolist()))
    for per_piece in range(max(tightest, loosest), loosest - 1, -1):
        pieces = tuple(-(-count // per_piece) for count in counts)
        if pieces not in finishing:
            run = Run(schedule, operations, connections, per_piece)
            if not run.finished:
                safe = payload // (per_piece + 1) * per_loop if per_piece < tightest else 0
                return safe, run
            finishing.add(pieces)
    return None
