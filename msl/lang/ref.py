"""References to ranges of chunks: the objects that scripts copy and reduce."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

from msl.diagnostics import bad_call, plural
from msl.ir import values
from msl.lang.memory import Store, address_name, unwritten
from msl.support.units import whole_number

if TYPE_CHECKING:
    from msl.lang.program import Program

Statements = int | tuple[int, ...] | None
"""What `after=` waits for: the call that gave a reference, or, if that moved nothing, the calls
that it came after. None for a bare address."""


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
        other, program = other_chunkref, self._program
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
        size, rest = divmod(self.size, whole_number(num, "the number of parts", least=1))
        if rest:
            problem = f"{self} has {plural(self.size, 'chunk')}"
            raise bad_call("size-mismatch", f"{problem}, which do not split into {num} equal parts")
        starts = range(self.index, self.index + self.size, size)
        return [Ref(self._program, self._store, start, size, self._statement) for start in starts]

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
        held, position = self._store.values, self.index + whole_number(index, "a position")
        if position < 0:
            raise bad_call("bad-index", f"position {index} of {self} is before the buffer's start")
        return held[position] if position < len(held) else None

    def _route(self, index: int) -> tuple[int, int, int, int]:
        value = self._value(index)
        if origin := values.origin(value):
            return self._program._route(*origin)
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
