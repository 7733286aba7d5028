"""A script's calls, packed as they are made and turned into columns afterwards."""

import struct
from bisect import bisect_left, bisect_right
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from io import BytesIO
from types import CodeType, FrameType

import numpy as np

from msl.diagnostics import Site, script_frame
from msl.ir.collectives import SCRATCH
from msl.ir.columns import Ints, filled, grouped, ints
from msl.ir.trace import UNSET, Moves, Sites
from msl.lang.memory import Store

_FIELDS = 11
_SRC_STORE, _DST_STORE, _STATEMENT = 1, 3, 9
pack_row = struct.Struct(f"{_FIELDS}q").pack
"""Packs one move: whether it reduces, the source store and index, the destination store and index,
the size, `sendtb`, `recvtb`, `ch`, the statement and the call's place."""

_CODE_SHIFT = 32
_NO_CALLER = -1
_RESUMABLE = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR


class Recording:
    """The moves that a program has made so far, as packed rows.

    The place of a call is kept as a code object and a bytecode offset, because asking a frame for
    its line is slow. Lines are looked up afterwards, once for each place.
    """

    def __init__(self) -> None:
        self.rows = BytesIO()
        self.statements = 0
        self.code: CodeType | None = None
        self.code_key = 0
        self.helper: FrameType | None = None
        """The last caller that was one of msl's own functions. Its script waits at one place."""
        self.helper_place = _NO_CALLER
        self._codes: list[CodeType] = []
        self._keys: dict[int, int] = {}

    def call_place(self, caller: FrameType) -> int:
        """Returns the place of the innermost script frame, and makes its code the current `code`.

        A later call from that code is at `code_key + f_lasti`, and one from `helper` is at
        `helper_place`, which callers can work out themselves.
        """
        frame = script_frame(caller)
        place = _NO_CALLER if frame is None else self._place_in(frame)
        if frame is not caller and not caller.f_code.co_flags & _RESUMABLE:
            self.helper, self.helper_place = caller, place
        return place

    def _place_in(self, frame: FrameType) -> int:
        self.code = frame.f_code
        if id(self.code) not in self._keys:
            self._keys[id(self.code)] = len(self._codes) << _CODE_SHIFT
            self._codes.append(self.code)
        self.code_key = self._keys[id(self.code)]
        return self.code_key + frame.f_lasti

    def stores_of(self, statement: int) -> tuple[int, int]:
        """The stores that the first move of `statement` reads and writes."""
        fields = self.rows.getbuffer().cast("q")
        statements = fields[_STATEMENT::_FIELDS]
        extra_moves = len(statements) - self.statements
        row = bisect_left(statements, statement, statement, statement + extra_moves)
        return fields[row * _FIELDS + _SRC_STORE], fields[row * _FIELDS + _DST_STORE]

    def _columns(self) -> Ints:
        return np.frombuffer(self.rows.getbuffer(), dtype=np.int64).reshape(-1, _FIELDS).T

    def _sites(self, statement: Ints, call: Ints) -> Sites:
        place, first = grouped(call)
        line_of_statement = filled(int(statement.max(initial=-1)) + 1, 0)
        line_of_statement[statement] = place
        tables = [list(code.co_lines()) for code in self._codes]
        lines: list[Site | None] = []
        for key in call[first].tolist():
            number, offset = divmod(key, 1 << _CODE_SHIFT)
            if key == _NO_CALLER:
                lines.append(None)
                continue
            entry = bisect_right(tables[number], offset, key=lambda span: span[0]) - 1
            lines.append(Site(self._codes[number].co_filename, tables[number][entry][2] or 0))
        return Sites(lines, line_of_statement)

    def freeze(
        self, stores: list[Store], unset_is_label: bool
    ) -> tuple[Moves, Sites, tuple[int, ...]]:
        """Returns the moves, their script lines, and the script's number for each label.

        Each rank's scratch stores are laid end to end, as one buffer.
        """
        reduces, src, src_index, dst, dst_index, count, sendtb, recvtb, channel, statement, call = (
            self._columns()
        )
        src, dst = src.copy(), dst.copy()  # as indices, contiguous columns are much faster
        rank, kind = ints([s.rank for s in stores]), ints([s.kind for s in stores])
        start = ints(_starts(stores))
        recvtb = np.where(rank[src] == rank[dst], sendtb, recvtb)
        given = np.concatenate([sendtb, recvtb])
        labelled = np.flatnonzero((given != UNSET) | unset_is_label)
        label = filled(len(given), UNSET)
        label[labelled], first = grouped(given[labelled])
        dst_buffer, dst_offset = kind[dst], start[dst] + dst_index
        moves = Moves(
            reduces=reduces.astype(bool),
            src_rank=rank[src],
            src_buffer=kind[src],
            src_offset=start[src] + src_index,
            dst_rank=rank[dst],
            dst_buffer=dst_buffer,
            dst_offset=dst_offset,
            base_buffer=dst_buffer,
            base_offset=dst_offset,
            count=count.copy(),
            send_label=label[: len(sendtb)],
            recv_label=label[len(sendtb) :],
            channel=channel.copy(),
            statement=statement.copy(),
        )
        return moves, self._sites(statement, call), tuple(given[labelled[first]].tolist())


def _starts(stores: list[Store]) -> list[int]:
    """The offset of each store in its buffer, which is 0 for all but scratch."""
    used: dict[int, int] = {}
    starts = []
    for store in stores:
        starts.append(used.get(store.rank, 0) if store.kind == SCRATCH else 0)
        if store.kind == SCRATCH:
            used[store.rank] = starts[-1] + len(store.values)
    return starts
