"""The runtime's execution model: threadblocks that pass pieces through bounded FIFOs."""

import sys
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property
from operator import le
from typing import NamedTuple

import numpy as np

from msl.backends.msccl.targets import (
    MAX_ITERATIONS,
    PIECES_IN_FLIGHT,
    MscclTarget,
    cut_into_pieces,
    packed_bytes,
)
from msl.ir.columns import Flags, Ints, distinct, filled, grouped, ints, offsets, totals
from msl.ir.operations import Operations
from msl.ir.schedule import NOBODY, RECEIVES, SENDS, Schedule
from msl.support.records import Record

RUNNABLE, NEEDS_DATA, NEEDS_ROOM, NEEDS_FLAG, FINISHED = range(5)
_RECEIVES, _SENDS = 1, 2
_IS_RECEIVING, _IS_SENDING = np.arange(4) & _RECEIVES > 0, np.arange(4) & _SENDS > 0

# The cost of a wave, in the time that one threadblock takes for one turn on its own.
_WAVE_COST = 64
_BLOCKS_PER_TURN = 32
"""A wave looks at this many unfinished threadblocks in the time of one turn."""
_MIN_WAVE_OPERATIONS = 4096
_WAVE_PATIENCE = 0.25
"""Waves stop once they have lost this many turns for each operation of the schedule."""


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


class _Code(Record):
    """What the threadblocks are to do. Waits are sorted by their owner, and end with a dummy."""

    flows: Ints
    """Whether each operation receives, sends, does both or does neither."""
    pieces: Ints
    end: Ints
    """For each threadblock, the operation after its last."""
    wait_owner: Ints
    wait_target: Ints
    wait_block: Ints
    upstream: Ints
    downstream: Ints


class Run:
    """A run of one loop iteration, as far as it gets, with up to `chunks_per_piece` in a piece.

    No action ever disables another, so one run decides for every interleaving. Connections must
    be matched, and every wait must have a target.

    While many threadblocks can move, they all take a turn at once, which is a *wave*. Otherwise
    each runs on its own for as long as it can.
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
        self.chunks_per_piece = chunks_per_piece
        self._operations = operations
        self._code = _Code(
            (RECEIVES * _RECEIVES + SENDS * _SENDS)[operations.type] * moves_data,
            -(-operations.count // chunks_per_piece),
            bounds[1:],
            np.append(operations.wait_owner, NOBODY),
            operations.wait_target,
            operations.block[operations.wait_target],
            *connections,
        )
        self._position: list[int] = bounds[:-1].tolist()
        self._next_wait: list[int] = np.searchsorted(operations.wait_owner, bounds[:-1]).tolist()
        self._pieces_done = [0] * blocks  # of the block's current operation
        self._in_flight = [0] * blocks  # indexed by the sending block, as is capacity
        self._capacity = [PIECES_IN_FLIGHT[schedule.protocol]] * blocks
        self._state = [RUNNABLE] * blocks
        self._sleepers: dict[int, list[int]] = {}
        self._batches: list[Ints] = []
        self._ended = 0
        is_wide = blocks >= _WAVE_COST and len(operations) >= _MIN_WAVE_OPERATIONS
        self._patience = self._full_patience = is_wide * len(operations) * _WAVE_PATIENCE
        runnable = self._advance_in_waves(list(range(blocks)))
        self.waves = self._batches.copy()
        """The start of `order`, in groups of operations of which none must follow another."""
        self._advance_in_turn(runnable)

    @property
    def order(self) -> Ints:
        """The operations that have ended, in an order in which they can end."""
        return np.concatenate([filled(0, 0), *self._batches])

    @property
    def finished(self) -> bool:
        return self._ended == len(self._operations)

    def cycles(self) -> list[list[Stall]]:
        """The cycles of threadblocks that block each other now."""
        need = ints(self._state)
        awaited_block = np.append(self._code.wait_block, NOBODY)[self._next_wait]
        peer = np.where(need == NEEDS_DATA, self._code.upstream, self._code.downstream)
        blocker: list[int] = np.where(need == NEEDS_FLAG, awaited_block, peer).tolist()
        unseen: list[bool] = (need != FINISHED).tolist()
        cycles = []
        for block in np.flatnonzero(need != FINISHED).tolist():
            path = []
            while block != NOBODY and unseen[block]:
                unseen[block] = False
                path.append(block)
                block = blocker[block]
            if block in path:
                cycles.append([self._stall(b, blocker[b]) for b in path[path.index(block) :]])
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
            is_wide = len(full) >= _WAVE_COST
            self._advance_in_turn(self._advance_in_waves(full) if is_wide else full)

    def _stall(self, block: int, blocker: int) -> Stall:
        need, awaited = self._state[block], NOBODY
        if need == NEEDS_FLAG:
            awaited = int(self._code.wait_target[self._next_wait[block]])
        return Stall(block, self._position[block], need, blocker, awaited)

    def _record(self, ended: Ints) -> None:
        if len(ended):
            self._batches.append(ended)
            self._ended += len(ended)

    def _advance_in_waves(self, runnable: list[int]) -> list[int]:
        """Runs waves for as long as that pays, and returns the blocks that may be runnable then."""
        if self._patience <= 0:
            return runnable
        code, capacity = self._code, ints(self._capacity)
        progress = self._position, self._next_wait, self._pieces_done, self._in_flight
        position, next_wait, done, in_flight = map(ints, progress)
        unfinished = np.flatnonzero(position < code.end)
        has_single_pieces = code.pieces.max(initial=0) <= 1
        while len(unfinished) and self._patience > 0:
            ready = unfinished
            if len(code.wait_target):
                ready = unfinished[self._pass_waits(unfinished, position, next_wait)]
            if has_single_pieces:
                turns = self._run_single_pieces(ready, position, in_flight, capacity)
            else:
                turns = self._run_wave(ready, position, done, in_flight, capacity)
            gain = turns - _WAVE_COST - len(unfinished) / _BLOCKS_PER_TURN
            self._patience = min(self._patience + gain, self._full_patience)
            if not turns:
                break
            unfinished = unfinished[position[unfinished] < code.end[unfinished]]
        self._position, self._next_wait = position.tolist(), next_wait.tolist()
        self._pieces_done, self._in_flight = done.tolist(), in_flight.tolist()
        self._state = np.where(position < code.end, RUNNABLE, FINISHED).tolist()
        self._sleepers.clear()
        return list(unfinished.tolist())

    def _pass_waits(self, blocks: Ints, position: Ints, next_wait: Ints) -> Flags:
        """Moves `next_wait` past the released waits; returns whether each block is then free."""
        code = self._code
        is_free: Flags = code.wait_owner[next_wait[blocks]] != position[blocks]
        rows = np.flatnonzero(~is_free)
        while len(rows):
            wait = next_wait[blocks[rows]]
            rows = rows[code.wait_target[wait] < position[code.wait_block[wait]]]
            passing = blocks[rows]
            next_wait[passing] += 1
            has_more = code.wait_owner[next_wait[passing]] == position[passing]
            is_free[rows] = ~has_more
            rows = rows[has_more]
        return is_free

    def _run_single_pieces(
        self, ready: Ints, position: Ints, in_flight: Ints, capacity: Ints
    ) -> int:
        """`_run_wave` for a schedule in which every message is one piece, and so moves whole."""
        op, source, own = position[ready], self._code.upstream[ready], in_flight[ready]
        flow = self._code.flows[op]
        receives, sends = _IS_RECEIVING[flow], _IS_SENDING[flow]
        moves = (in_flight[source] >= receives) & (own + sends <= capacity[ready])
        in_flight[ready] = own + sends * moves
        in_flight[source[receives & moves]] -= 1
        position[ready] = op + moves
        ended = op[moves]
        self._record(ended)
        return len(ended)

    def _run_wave(
        self, ready: Ints, position: Ints, done: Ints, in_flight: Ints, capacity: Ints
    ) -> int:
        """Moves the pieces that each of `ready` can move now, and returns how many blocks moved."""
        code, op = self._code, position[ready]
        flow, left, source = code.flows[op], code.pieces[op] - done[ready], code.upstream[ready]
        receives, sends = flow & _RECEIVES > 0, flow & _SENDS > 0
        pieces = np.where(receives, np.minimum(left, in_flight[source]), left)
        pieces = np.where(sends, np.minimum(pieces, capacity[ready] - in_flight[ready]), pieces)

        # A plain send and receive that have met run to their end together.
        receivers = np.flatnonzero((flow == _RECEIVES) & (pieces > 0) & (pieces < left))
        if len(receivers):
            sender = source[receivers]
            senders = np.minimum(np.searchsorted(ready, sender), len(ready) - 1)
            have_met = (ready[senders] == sender) & (flow[senders] == _SENDS)
            have_met &= in_flight[sender] + left[senders] == left[receivers]
            receivers = receivers[have_met]
            for rows in senders[have_met], receivers:
                pieces[rows] = left[rows]

        in_flight[ready] += pieces * sends
        in_flight[source[receives]] -= pieces[receives]
        ends = pieces == left
        done[ready] = np.where(ends, 0, done[ready] + pieces)
        position[ready] = op + ends
        turns = int(np.count_nonzero(ends | (pieces > 0)))
        ends[receivers] = False
        self._record(op[ends])
        self._record(op[receivers])
        return turns

    @cached_property
    def _code_as_lists(self) -> list[list[int]]:
        return [column.tolist() for column in vars(self._code).values()]

    def _advance_in_turn(self, runnable: list[int]) -> None:
        """Runs each block as far as it goes; a block that it unblocks joins the list."""
        if not runnable:
            return
        flows, all_pieces, ends, wait_owner, wait_target, wait_block, upstream, downstream = (
            self._code_as_lists
        )
        position, next_wait, pieces_done = self._position, self._next_wait, self._pieces_done
        in_flight, capacity = self._in_flight, self._capacity
        state, sleepers = self._state, self._sleepers
        order = []
        for block in runnable:
            op, end, wait = position[block], ends[block], next_wait[block]
            source, sink, need = upstream[block], downstream[block], FINISHED
            done = pieces_done[block]
            while op < end:
                if wait_owner[wait] == op:
                    if wait_target[wait] < position[wait_block[wait]]:
                        wait += 1
                        continue
                    sleepers.setdefault(wait_target[wait], []).append(block)
                    need = NEEDS_FLAG
                    break
                flow = flows[op]
                if flow:
                    pieces = left = all_pieces[op] - done
                    if flow != _SENDS and in_flight[source] < pieces:
                        pieces = in_flight[source]
                        if flow == _RECEIVES and state[source] == NEEDS_ROOM:
                            # A plain send and receive that have met run to their end together.
                            theirs = position[source]
                            to_send = all_pieces[theirs] - pieces_done[source]
                            if flows[theirs] == _SENDS and pieces + to_send == left:
                                pieces = in_flight[source] = left
                                position[source], pieces_done[source] = theirs + 1, 0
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
                        done += pieces
                        continue
                    done = 0
                order.append(op)
                if op in sleepers:
                    runnable += sleepers.pop(op)
                op = position[block] = op + 1
            next_wait[block], state[block], pieces_done[block] = wait, need, done
        self._record(ints(order))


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
    counts = operations.count[distinct(operations.count)].tolist()
    packings: dict[tuple[int, ...], int] = {}
    for per_piece in range(max(tightest, loosest), loosest - 1, -1):
        packings.setdefault(tuple(-(-count // per_piece) for count in counts), per_piece)
    stuck: dict[tuple[int, ...], Run] = {}

    def hangs(pieces: tuple[int, ...]) -> bool:
        if pieces not in finishing and pieces not in stuck:
            run = Run(schedule, operations, connections, packings[pieces])
            if run.finished:
                finishing.add(pieces)
            else:
                stuck[pieces] = run
        return pieces in stuck

    tightest_first = list(packings)
    if not ((SENDS & RECEIVES)[operations.type] & (operations.count > 1)).any():
        # A plain send ends once its unread messages fit the FIFO, which more pieces never help.
        most = tightest_first[-1]
        if any(all(map(le, most, pieces)) for pieces in finishing):
            return None
        if loosest > 1 and not hangs(most):  # callers have tried single chunks
            return None
        del tightest_first[: bisect_left(tightest_first, True, key=hangs)]
    if (pieces := next(filter(hangs, tightest_first), None)) is None:
        return None
    per_piece = packings[pieces]
    return payload // (per_piece + 1) * per_loop if per_piece < tightest else 0, stuck[pieces]
