"""The program that a script builds, and the references to chunks that it copies and reduces."""

import struct
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import repeat
from sys import _getframe
from types import TracebackType
from typing import Any, NoReturn, Self, SupportsIndex

from msl.diagnostics import (
    ContextError,
    Diagnostic,
    MslError,
    Site,
    bad_call,
    plural,
    script_site,
    spans,
    wrong_type,
)
from msl.ir import values
from msl.ir.collectives import OUTPUT, Collective, check_buffer_size
from msl.ir.trace import PROTOCOLS, UNSET, DefaultProtocol, Moves, Sites, Trace
from msl.ir.values import add
from msl.lang import checker
from msl.lang.memory import CALLER_BUFFERS, Buffer, ProgramMemory, Store, address_name, unwritten
from msl.lang.recording import Recording, pack_row
from msl.lang.staging import stage_borrowed_chunks
from msl.support.units import MAX_MOVED_CHUNKS, checked_integer
from msl.topology.topology import MachineLike, Topology, routing_advice

MAX_STATEMENTS = 1 << 23
"""Twice the steps of the largest file that loads, so a runaway loop stops before memory ends."""

MAX_REDUCED_CHUNKS = 4095 * 71
"""What one rank could reduce in an MSCCL XML file, with 4,095 steps of 71 chunks."""

current_program: ContextVar["Program | None"] = ContextVar("current_program", default=None)
_finished: ContextVar["list[Program] | None"] = ContextVar("finished_programs", default=None)
_INPUT, _OUTPUT = CALLER_BUFFERS
_FEWER_CHUNKS = "use fewer, larger chunks"
_blank = object.__new__
"""The two hot paths fill in a Ref themselves, which takes half as long as calling the class."""
open_program = current_program.get

Statements = int | tuple[int, ...] | None
"""What `after=` waits for. A statement is one call of `copy` or `reduce`, numbered from 0.

This is the statement that returned a reference or, if that moved nothing, the statements that it
came after. It is None for a bare address.
"""


class Ref:
    """The address of `size` consecutive chunks. It reads what they hold when it is used."""

    __slots__ = "_program", "_statement", "_store", "index", "size"

    def __init__(
        self, program: "Program", store: Store, index: int, size: int, statement: Statements = None
    ) -> None:
        self._program = program
        self._store = store
        self.index = index
        self.size = size
        self._statement = statement

    @property
    def rank(self) -> int:
        return self._store.rank

    @property
    def buffer(self) -> Hashable:
        """The buffer's name; in place, that of the larger of input and output."""
        return self._store.name

    def copy(
        self,
        dst: int,
        buffer: Hashable = None,
        index: int | None = None,
        sendtb: int | None = None,
        recvtb: int | None = None,
        ch: int | None = None,
        after: "Ref | Iterable[Ref] | None" = None,
    ) -> "Ref":
        """Copies the range to rank `dst`, and returns the destination.

        `buffer` and `index` default to the source's; a named scratch buffer without an index is
        appended to. `sendtb`, `recvtb` and `ch` pick threadblocks and the channel. `after` names
        results of earlier copies or reduces that must come first on the ranks they share.

            chunk(0, Buffer.input, 2).copy(1, "staging").copy(3, Buffer.output, 0)
        """
        program = self._program
        store, start = program._destination(self, dst, buffer, index)
        return program._move(False, self, store, start, sendtb, recvtb, ch, after)

    def reduce(
        self,
        other_chunkref: "Ref",
        sendtb: int | None = None,
        recvtb: int | None = None,
        ch: int | None = None,
        after: "Ref | Iterable[Ref] | None" = None,
    ) -> "Ref":
        """Adds another range, local or remote, into this one, and returns this range.

        The other range keeps its value and must be as long. The hints are those of `copy`.

            chunk(1, Buffer.input, 0).reduce(chunk(0, Buffer.input, 0))
        """
        other = other_chunkref
        program = self._program
        if type(other) is not Ref or other._program is not program:
            raise program._not_a_ref(other, "reduce")
        if other.size != self.size:
            raise bad_call(
                "size-mismatch",
                f"cannot reduce {plural(other.size, 'chunk')} into {plural(self.size, 'chunk')}",
                f"expected: {plural(self.size, 'chunk')}, as in {self}",
                f"found:    {plural(other.size, 'chunk')}, in {other}",
            )
        return program._move(True, other, self._store, self.index, sendtb, recvtb, ch, after)

    def split(self, num: int) -> "list[Ref]":
        """The range as `num` equal consecutive parts."""
        size, rest = divmod(self.size, checked_integer(num, "the number of parts", minimum=1))
        if rest:
            problem = f"{self} has {plural(self.size, 'chunk')}"
            raise bad_call("size-mismatch", f"{problem}, which do not split into {num} equal parts")
        starts = range(self.index, self.index + self.size, size)
        return [Ref(self._program, self._store, start, size, self._statement) for start in starts]

    def __getitem__(self, key: SupportsIndex | slice) -> "Ref":
        """The chunk at a position of the range, or the consecutive chunks of a slice.

        Negative positions count from the end. Unlike a list's, a slice must lie within the range.
        """
        if not isinstance(key, slice):
            start = self._position(checked_integer(key, "a position"), 0)
            stop = start + 1
        elif key.step is None or checked_integer(key.step, "a slice's step") == 1:
            start = self._position(key.start, 0)
            stop = self._position(key.stop, self.size)
        else:
            raise bad_call("bad-index", f"a range is consecutive, so a step cannot be {key.step}")
        if not 0 <= start < stop <= self.size:
            written = str(key)
            if isinstance(key, slice):
                written = ":".join("" if end is None else str(end) for end in (key.start, key.stop))
            problem = f"[{written}] must select some of the {plural(self.size, 'chunk')} of {self}"
            raise bad_call("bad-index", f"{problem}, and no others")
        return Ref(self._program, self._store, self.index + start, stop - start, self._statement)

    # Python would otherwise iterate by indexing, and a range would pass for a list of ranges.
    __iter__ = None

    def _position(self, given: object, default: int) -> int:
        position = default if given is None else checked_integer(given, "a position")
        return position + self.size if position < 0 else position

    def group(self, other: "Ref") -> "Ref":
        """The smallest range that covers both, gaps included."""
        if type(other) is not Ref or other._program is not self._program:
            raise self._program._not_a_ref(other, "group")
        if other._store is not self._store:
            problem = f"cannot group {self} with {other}: they must share a rank and a buffer"
            raise bad_call("bad-argument", problem)
        start = min(self.index, other.index)
        end = max(self.index + self.size, other.index + other.size)
        return Ref(self._program, self._store, start, end - start)

    def get_origin_rank(self, index: int = 0) -> int:
        """The rank on which the chunk now at position `index` of the range started."""
        return self._route(index)[0]

    def get_origin_index(self, index: int = 0) -> int:
        """The input index at which that chunk started."""
        return self._route(index)[1]

    def get_dst_rank(self, index: int = 0) -> int:
        """The rank that the chunk is bound for; -1 if there are several."""
        return self._route(index)[2]

    def get_dst_index(self, index: int = 0) -> int:
        """The output index that the chunk is bound for."""
        return self._route(index)[3]

    def print_chunk_info(self, index: int = 0) -> None:
        """Prints what the chunk at position `index` of the range holds."""
        print(values.describe(self._value(index)))

    def _value(self, index: int) -> values.Value | None:
        held = self._store.values
        position = self.index + (
            index if type(index) is int else checked_integer(index, "a position")
        )
        if position < 0:
            raise bad_call("bad-index", f"position {index} of {self} is before the buffer's start")
        return held[position] if position < len(held) else None

    def _route(self, index: int) -> tuple[int, int, int, int]:
        value = self._value(index)
        if origin := values.origin(value):
            return self._program._route(origin[0], origin[1])
        if value is None:
            raise unwritten(self._store, self.index + index, 1)
        problem = f"{self} holds a sum, which has no single origin or destination"
        raise bad_call("bad-argument", problem, f"found: {values.describe(value)}")

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Ref):
            return NotImplemented
        return self._store is other._store and (self.index, self.size) == (other.index, other.size)

    def __hash__(self) -> int:
        return hash((self._store.number, self.index, self.size))

    def __repr__(self) -> str:
        return f"rank {self.rank} {address_name(self.buffer, self.index, self.size)}"


class Program:
    """An algorithm for `collective` on `topology`, written inside its `with` block.

    `instances` cuts every chunk into that many slices, each with its own threadblocks and
    channels. `protocol` is Simple, LL or LL128. `fuse=False` keeps receives apart from the sends
    that forward them. `chain_reduces=False` lets each local reduce start as soon as its own data
    is there, instead of waiting to sum a whole run in one pass. `stage_input=True` says that writes
    to an out-of-place input are meant, so that they move to scratch without a warning.
    `spread=True` spends spare channels and threadblocks on transfers that would take turns.
    """

    _pinned = True
    """Whether `sendtb` and `recvtb` place steps, or only keep different ones from fusing."""
    _unset_is_label = False
    """Whether the steps without a label share one threadblock on each rank."""

    def __init__(
        self,
        name: str,
        topology: MachineLike,
        collective: Collective,
        instances: int = 1,
        protocol: str = "Simple",
        *,
        fuse: bool = True,
        chain_reduces: bool = True,
        stage_input: bool = False,
        spread: bool = False,
    ) -> None:
        order = "Program takes a name, a topology and a collective"
        if not isinstance(name, str):
            raise wrong_type("a program's name", "text", name, order)
        if not isinstance(collective, Collective):
            raise wrong_type("the collective", "one such as AllReduce(8)", collective, order)
        if not isinstance(topology, Topology):
            from msl.topology.load import as_topology  # late, for start-up

            topology = as_topology(topology)
        if collective.ranks != topology.ranks:
            raise bad_call(
                "rank-mismatch",
                f"the collective has {plural(collective.ranks, 'rank')}, "
                f"but the topology {topology.name} has {topology.ranks}",
            )
        if protocol not in PROTOCOLS:
            known = ", ".join(PROTOCOLS)
            raise bad_call("bad-argument", f"protocol must be one of {known}, not {protocol!r}")
        self.name = name
        self.topology = topology
        self.collective = self._collective = collective
        self.instances = checked_integer(instances, "instances", minimum=1)
        self.protocol = protocol
        check_buffer_size(collective.ranks, collective.largest_buffer * self.instances)
        self._fuse = bool(fuse)
        self._chain_reduces = bool(chain_reduces)
        self._stage_input = bool(stage_input)
        self._spread = bool(spread)
        self._site = script_site()
        self._memory = ProgramMemory(collective)
        self._windows = self._memory.windows
        self._recording = Recording()
        self._moved_chunks = 0
        self._self_copied_chunks = 0
        self._irregular_sums = [0] * collective.ranks
        self._after: list[tuple[int, int]] = []
        self._warnings: list[Diagnostic] = []
        self._gathers_in_place = collective.inplace and collective.storage == OUTPUT
        self._statement_limit = 0  # 0 while the block is not open

    def __enter__(self) -> Self:
        if (outer := current_program.get()) is not None:
            message = f"program {self.name!r} is opened inside program {outer.name!r}"
            raise ContextError(Diagnostic("nested-program", message, script_site()))
        current_program.set(self)
        self._statement_limit = MAX_STATEMENTS
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        current_program.set(None)
        self._recording.helper = None
        self._statement_limit = 0
        finished = _finished.get()
        ended_well = error is None or (isinstance(error, SystemExit) and not error.code)
        if ended_well and finished is not None and self not in finished:
            finished.append(self)

    def _trace(self, check_result: bool = True) -> Trace:
        """Returns the Trace. Without `check_result`, its own result becomes its postcondition."""
        moves, sites, label_names = self._recording.freeze(
            self._memory.stores, self._unset_is_label
        )
        if (moved := int(moves.count.sum()) * self.instances) > MAX_MOVED_CHUNKS:
            message = f"the program moves {moved:,} chunks, over the limit of {MAX_MOVED_CHUNKS:,}"
            raise MslError(Diagnostic("limit", message, self._site, (_FEWER_CHUNKS,)))
        moves, collective, result_warnings = self._postcondition(moves, sites, check_result)
        moves, staging_warnings = stage_borrowed_chunks(moves, sites, collective)
        if self._stage_input:
            staging_warnings = []
        return Trace(
            name=self.name,
            collective=collective,
            moves=moves,
            sites=sites,
            protocol=str(self.protocol),
            protocol_is_default=isinstance(self.protocol, DefaultProtocol),
            instances=self.instances,
            after=tuple(self._after),
            pinned=self._pinned,
            label_names=label_names,
            fuse=self._fuse,
            chain_reduces=self._chain_reduces,
            spread=self._spread,
            topology=self.topology,
            site=self._site,
            warnings=(*self._warnings, *result_warnings, *staging_warnings),
        )

    def _postcondition(
        self, moves: Moves, sites: Sites, check_result: bool
    ) -> tuple[Moves, Collective, list[Diagnostic]]:
        """Returns the moves to compile, the collective that they compute, and any warnings."""
        outputs = [self._memory.contents(rank, Buffer.output) for rank in self._windows]
        errors = checker.wrong_results(self._collective, outputs, moves, sites, self._site)
        if not errors:
            return moves, self._collective, []
        if check_result:
            raise MslError(*errors)
        return moves, checker.partial(self._collective, outputs), [checker.partial_warning(errors)]

    def _route(self, rank: int, index: int) -> tuple[int, int, int, int]:
        """The origin and the destination of an input chunk."""
        dst_rank, dst_index = self._collective.destination(rank, index)
        return rank, index, dst_rank, dst_index

    def _ref(self, rank: int, buffer: Hashable, index: int, size: int) -> Ref:
        try:
            store, offset, length = self._windows[rank][buffer]
            # One test for index >= 0 and size >= 1, in which `|` raises TypeError for a float.
            if index | size - 1 >= 0 and index + size <= length:
                ref = _blank(Ref)
                ref._program = self
                ref._store = store
                ref.index = offset + index
                ref.size = size
                ref._statement = None
                return ref
        except (KeyError, TypeError):
            pass
        raise self._memory.bad_address(rank, buffer, index, size)

    def _destination(
        self, source: Ref, rank: int, buffer: Hashable, index: int | None
    ) -> tuple[Store, int]:
        """Returns the store and offset that a copy writes, with the defaults of `Ref.copy`."""
        origin = source._store
        if buffer is None:
            buffer = origin.name
            if index is None or index == UNSET:
                index = source.index
        try:
            windows = self._windows[rank]
            store, offset, length = windows.get(buffer) or self._memory.open_scratch(rank, buffer)
            if buffer is _INPUT and self._gathers_in_place:
                offset = self._windows[origin.rank][buffer][1]  # the sender's block
            if index is None or index == UNSET:
                if buffer is not _INPUT and buffer is not _OUTPUT:
                    index = len(store.values)
                elif index is None:
                    index = source.index - (offset if store.kind == origin.kind else 0)
            # `|` raises TypeError for a float.
            if index | 0 >= 0 and index + source.size <= length:
                return store, offset + index
        except (KeyError, TypeError):
            pass
        raise self._memory.bad_address(rank, buffer, index or 0, source.size)

    def _move(
        self,
        reduces: bool,
        source: Ref,
        store: Store,
        start: int,
        sendtb: int | None,
        recvtb: int | None,
        ch: int | None,
        after: Ref | Iterable[Ref] | None,
    ) -> Ref:
        """Checks, records and executes one copy or reduce. Scripts spend their time here."""
        origin, first, size = source._store, source.index, source.size
        recording = self._recording
        statement = recording.statements
        if statement >= self._statement_limit:
            self._raise_cannot_move()
        # One chunk is the usual size, and is handled as a value, as slices take far longer.
        moved: Any
        if size > 1:
            moved = origin.read(first, size)
        elif first >= len(origin.values) or (moved := origin.values[first]) is None:
            raise unwritten(origin, first, size)
        if store.rank not in origin.receivers:
            self._check_link(origin.rank, store.rank)
        held = store.values
        if reduces:
            if size > 1:
                moved = values.add_ranges(store.read(start, size), moved)
            elif start >= len(held) or (moved := add(held[start], moved)) is None:
                raise unwritten(store, start, size)
            if type(moved[0] if size > 1 else moved) is not int:
                self._count_irregular_sums(store.rank, size)
        elif origin is store and first == start:
            return self._copy_onto_itself(source, after)
        frame = _getframe(2)  # the caller of `copy` or `reduce`
        if frame is recording.helper:
            call = recording.helper_place
        elif frame.f_code is recording.code:
            call = recording.code_key + frame.f_lasti
        else:
            call = recording.call_place(frame)
        if sendtb is None:
            sendtb = UNSET
        if recvtb is None:
            recvtb = UNSET
        if ch is None:
            ch = UNSET
        try:
            row = pack_row(
                reduces, origin.number, first, store.number, start, size,
                sendtb, recvtb, ch, statement, call,
            )  # fmt: skip
        except struct.error:
            self._raise_bad_hints(sendtb, recvtb, ch)
        if ch < UNSET:
            self._raise_bad_hints(sendtb, recvtb, ch)
        if after is not None:
            self._after += zip(self._awaited(after, {origin.rank, store.rank}), repeat(statement))
        # `instances` may still change, so `_trace` is left to multiply by it.
        self._moved_chunks += size
        if self._moved_chunks > MAX_MOVED_CHUNKS:
            problem = f"the program moves more chunks than the limit of {MAX_MOVED_CHUNKS:,}"
            raise bad_call("limit", problem, _FEWER_CHUNKS)
        if size > 1:
            if origin is store and 0 < abs(first - start) < size:
                # Threads of one step would race on a shifted overlap, so it goes through scratch.
                spare = self._memory.spare(store.rank, sendtb, size)
                rest = size, sendtb, recvtb, ch, statement, call
                row = pack_row(False, origin.number, first, spare.number, 0, *rest)
                row += pack_row(reduces, spare.number, 0, store.number, start, *rest)
            if start + size > len(held) + 1:  # one chunk more is simply appended below
                self._memory.grow(store, start + size)
            held[start : start + size] = moved
        elif start == len(held):
            held.append(moved)
        else:
            if start > len(held):
                self._memory.grow(store, start + 1)
            held[start] = moved
        recording.rows.write(row)
        recording.statements = statement + 1
        result = _blank(Ref)
        result._program = self
        result._store = store
        result.index = start
        result.size = size
        result._statement = statement
        return result

    def _count_irregular_sums(self, rank: int, chunks: int) -> None:
        """Sums that repeat an input or mix indices are slow to add, so they have a lower limit.

        An endless loop of reduces makes them, and would take minutes to pass MAX_MOVED_CHUNKS.
        """
        self._irregular_sums[rank] += chunks
        if self._irregular_sums[rank] > MAX_REDUCED_CHUNKS:
            problem = f"rank {rank} reduces over {MAX_REDUCED_CHUNKS:,} chunks"
            raise bad_call(
                "limit", f"{problem}, more than any runtime has steps for", _FEWER_CHUNKS
            )

    def _check_link(self, src: int, dst: int) -> None:
        if src != dst and not self.topology.link(src, dst):
            reachable = list(self.topology.destinations(src))
            raise bad_call(
                "no-link",
                f"there is no link from rank {src} to rank {dst} in {self.topology.name}",
                f"rank {src} can send to: {spans(reachable) or 'no rank'}",
                *routing_advice(self.topology),
            )
        self._memory.receivers[src].add(dst)

    def _copy_onto_itself(self, source: Ref, after: Ref | Iterable[Ref] | None) -> Ref:
        """Records no move. `after=` on the result waits for what the source came from."""
        self._self_copied_chunks += source.size
        if self._self_copied_chunks > MAX_MOVED_CHUNKS:
            problem = f"the program copies over {MAX_MOVED_CHUNKS:,} chunks onto themselves"
            raise bad_call("limit", problem)
        earlier = _as_tuple(source._statement)
        if after is not None:
            earlier += tuple(self._awaited(after, {source.rank}))
        return Ref(self, source._store, source.index, source.size, earlier)

    def _awaited(self, after: Ref | Iterable[Ref], ranks: set[int]) -> list[int]:
        """The statements that `after=` names, for a transfer between `ranks`."""
        statements: list[int] = []
        given = after if isinstance(after, Iterable) and not isinstance(after, str) else [after]
        for earlier in given:
            if type(earlier) is not Ref or earlier._program is not self:
                raise self._not_a_ref(earlier, "after=")
            if earlier._statement is None:
                problem = (
                    f"after= needs what a copy or reduce returned; {earlier} is only an address"
                )
                raise bad_call("bad-argument", problem)
            statements += _as_tuple(earlier._statement)
        for statement in statements:
            theirs = {self._memory.stores[n].rank for n in self._recording.stores_of(statement)}
            if not theirs & ranks:
                raise bad_call(
                    "bad-argument",
                    "after= orders two transfers on a rank that they share, but these share none",
                    f"the earlier one involves rank {spans(theirs)}, and this one {spans(ranks)}",
                )
        return statements

    def _not_a_ref(self, value: Any, use: str) -> MslError:
        if isinstance(value, Ref):
            return bad_call("bad-argument", f"{use} was given {value}, of another program")
        return bad_call("bad-argument", f"{use} takes a reference from chunk(), not {value!r}")

    def _raise_cannot_move(self) -> NoReturn:
        if self._statement_limit:
            raise bad_call("limit", f"the program has over {MAX_STATEMENTS:,} copies and reduces")
        message = f"this reference belongs to program {self.name!r}, whose block has ended"
        raise ContextError(Diagnostic("no-program", message, script_site()))

    def _raise_bad_hints(self, sendtb: object, recvtb: object, ch: object) -> NoReturn:
        checked_integer(sendtb, "sendtb")
        checked_integer(recvtb, "recvtb")
        if ch != UNSET:
            checked_integer(ch, "ch", minimum=0)
        raise bad_call("limit", "sendtb, recvtb and ch must each fit in 64 bits")

    def __repr__(self) -> str:
        return f"<Program {self.name!r}: {self._collective!r}>"


def _as_tuple(statements: Statements) -> tuple[int, ...]:
    if statements is None:
        return ()
    return (statements,) if isinstance(statements, int) else statements


def chunk(rank: int, buffer: Hashable, index: int, size: int = 1) -> Ref:
    """A reference to `size` chunks from `index` in a buffer of `rank`, in the open program.

    `buffer` is `Buffer.input`, `Buffer.output` or the name of a scratch buffer that an earlier
    copy made. A rank or range that does not exist is an error.
    """
    program = open_program()
    if program is None:
        raise outside_program("chunk()")
    return program._ref(rank, buffer, index, size)


def trace_of(program: Program, check_result: bool = True) -> Trace:
    """The program's checked Trace. Raises MslError if it does not compute its collective."""
    return program._trace(check_result)


def site_of(program: Program) -> Site | None:
    """The script line that created the program."""
    return program._site


def add_warning(program: Program, warning: Diagnostic) -> None:
    """Makes every compile of the program report `warning`."""
    program._warnings.append(warning)


def store_of(ref: Ref) -> Store:
    """The store that a reference points into."""
    return ref._store


def outside_program(call: str) -> ContextError:
    """The error for a call that needs an open program."""
    message = f"{call} is called outside the `with` block of a program"
    return ContextError(Diagnostic("no-program", message, script_site()))


@contextmanager
def collecting_programs() -> Iterator[list[Program]]:
    """Yields a list that gains each program whose block ends well inside this context."""
    programs: list[Program] = []
    token = _finished.set(programs)
    try:
        yield programs
    finally:
        _finished.reset(token)


def is_collecting() -> bool:
    """Whether a loader is running the script, and will compile its programs afterwards."""
    return _finished.get() is not None
