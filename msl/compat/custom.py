"""Collectives that a script defines by subclassing: their buffers, and their own result check.

`init_buffers` and `get_buffer_index` are read into memory to trace on. Each rank gets a main store,
which holds its starting data, and a separate output. The output is empty where the script makes one
buffer part of the other. Values name positions in the main store rather than the script's chunks,
which need not be distinct and which the runtime never sees.
"""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from itertools import zip_longest
from typing import NamedTuple

from msl.compat import collectives, inplace, recognition
from msl.compat.collectives import Chunk, HasBuffers, Windows
from msl.compat.collectives import Collective as ScriptCollective
from msl.compat.errors import raising_site
from msl.diagnostics import ArgumentError, Diagnostic, MslError, Site, bad_call, plural, warning
from msl.ir import values
from msl.ir.alltoallv import alltoallv_counts
from msl.ir.collectives import OUTPUT, Collective
from msl.ir.custom import Tabulated
from msl.ir.trace import Moves
from msl.ir.values import Contents
from msl.lang import checker
from msl.lang.memory import CALLER_BUFFERS, Buffer, ProgramMemory, Store

_MAX_LINES = 5
_MAX_LINE_LENGTH = 200

Chunks = list[Chunk | None]


class _RankStore(NamedTuple):
    """One rank's main store, and where its other buffer lies."""

    main: Chunks
    main_name: Buffer = Buffer.input
    output_size: int = 0
    inner: tuple[int, int] | None = None
    """The offset and length of the other buffer, if it is one stretch of the main store."""
    aliased: bool = True


class _BufferLayout:
    """The layout of a custom collective: where its data starts, and which buffers overlap."""

    def __init__(self, collective: ScriptCollective) -> None:
        buffers = collective.init_buffers()
        if not isinstance(buffers, Sequence) or len(buffers) != collective.num_ranks:
            expected = plural(collective.num_ranks, "dict")
            raise _misdeclared(collective, f"must return a list of {expected}, one for each rank")
        pairs = [_lists(collective, rank, of_rank) for rank, of_rank in enumerate(buffers)]
        # In place, outputs that start as copies of the inputs can only mean that they are them.
        are_same = collective.inplace and all(inputs == outputs for inputs, outputs in pairs)
        self._ranks = [
            _RankStore(list(inputs), inner=(0, len(inputs)))
            if are_same or (inputs is outputs and inputs)
            else _two_lists(collective, rank, inputs, outputs)
            for rank, (inputs, outputs) in enumerate(pairs)
        ]
        self.inplace = bool(collective.inplace) or any(rank.aliased for rank in self._ranks)
        self.starts: list[Contents] = [
            [
                value if chunk else None
                for chunk, value in zip(main, values.inputs(rank, 0, len(main)), strict=True)
            ]
            for rank, (main, *_) in enumerate(self._ranks)
        ]
        self.stores: list[tuple[Store, Store]] = []
        """Each rank's main store and separate output, once `arrange` has run."""
        self.windows: Windows = {}

    def for_tracing(self) -> Tabulated:
        """A collective with these stores, which demands nothing."""
        ends: list[Contents] = [[None] * rank.output_size for rank in self._ranks]
        return Tabulated(self.starts, ends, inplace=False)

    def arrange(self, memory: ProgramMemory) -> None:
        """Points the buffers' names at the right stores of a memory made from `for_tracing`."""
        self.windows = memory.windows
        for rank, windows in zip(self._ranks, memory.windows.values(), strict=True):
            whole, separate = windows[Buffer.input], windows[Buffer.output]
            main = whole[0]
            main.name = rank.main_name
            other = Buffer.output if rank.main_name is Buffer.input else Buffer.input
            windows[rank.main_name] = whole
            windows[other] = (main, *rank.inner) if rank.inner else separate
            self.stores.append((main, separate[0]))

    def chunk_at(self, rank: int, position: int) -> Chunk:
        chunk = self._ranks[rank].main[position]
        assert chunk is not None
        return chunk


def _lists(collective: ScriptCollective, rank: int, buffers: object) -> tuple[Chunks, Chunks]:
    if not isinstance(buffers, Mapping):
        raise _misdeclared(collective, f"must give a dict of buffers for rank {rank}")
    for name, chunks in buffers.items():
        if not isinstance(chunks, Sequence) or not all(isinstance(c, Chunk | None) for c in chunks):
            raise _misdeclared(collective, f"must fill the lists of rank {rank} with Chunk or None")
        if name not in CALLER_BUFFERS and any(chunks):
            raise _starts_outside_input(collective, rank, f"scratch {name!r}")
    return buffers.get(Buffer.input, []), buffers.get(Buffer.output, [])


def _two_lists(
    collective: ScriptCollective, rank: int, inputs: Chunks, outputs: Chunks
) -> _RankStore:
    """Returns the layout of a rank whose input and output are two lists, which may still alias."""

    def lands_in(buffer: Buffer, length: int, other: Buffer) -> dict[int, int]:
        indices = range(max(length, 1))
        meanings = (collective.get_buffer_index(rank, buffer, index) for index in indices)
        return {index: position for index, (name, position) in enumerate(meanings) if name is other}

    if positions := lands_in(Buffer.input, len(inputs), Buffer.output):
        main = list(outputs)
        for index, chunk in enumerate(inputs):
            if not 0 <= positions.get(index, -1) < len(main):
                problem = f"get_buffer_index() puts only part of rank {rank}'s input in its output"
                raise bad_call("bad-collective", f"{type(collective).__name__}.{problem}")
            main[positions[index]] = main[positions[index]] or chunk
        return _RankStore(
            main, Buffer.output, inner=_contiguous_range(positions, len(inputs), len(main))
        )

    positions = lands_in(Buffer.output, len(outputs), Buffer.input)
    if inner := _contiguous_range(positions, len(outputs), len(inputs)):
        return _RankStore(list(inputs), inner=inner)
    for index, chunk in enumerate(outputs):
        if chunk and index not in positions:
            raise _starts_outside_input(collective, rank, f"output[{index}]")
    return _RankStore(list(inputs), output_size=len(outputs), aliased=bool(positions))


def _contiguous_range(positions: dict[int, int], length: int, room: int) -> tuple[int, int] | None:
    """The start and length of `positions`, if they are consecutive and lie within `room`."""
    start = positions.get(0, -1)
    consecutive = all(positions.get(index) == start + index for index in range(length))
    return (start, length) if consecutive and 0 <= start <= room - length else None


def _starts_outside_input(collective: ScriptCollective, rank: int, place: str) -> ArgumentError:
    problem = f"puts a chunk in rank {rank} {place}, but a caller passes data only in the input"
    return _misdeclared(collective, problem)


def _misdeclared(collective: ScriptCollective, problem: str) -> ArgumentError:
    return bad_call("bad-collective", f"{type(collective).__name__}.init_buffers() {problem}")


class _CheckResult(NamedTuple):
    """What a script's `check` returned and printed. One that raises has failed, at `raised_at`."""

    passed: bool | None
    printed: str
    raised_at: Site | None = None

    def error(self, collective_name: str, site: Site | None) -> Diagnostic:
        lines = [line for line in self.printed.splitlines() if line.strip()]
        shown = [
            line if len(line) <= _MAX_LINE_LENGTH else f"{line[:_MAX_LINE_LENGTH]}..."
            for line in lines[:_MAX_LINES]
        ]
        if len(lines) > len(shown):
            shown.append(f"and {plural(len(lines) - len(shown), 'more line')}")
        message = f"the result fails {collective_name}.check()"
        return Diagnostic("wrong-result", message, self.raised_at or site, tuple(shown))


def _run_check(check: Callable[[], object]) -> _CheckResult:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            result = check()
        return _CheckResult(None if result is None else bool(result), printed.getvalue())
    except Exception as error:
        # Checks fail by `assert`, and by reading the fields of a slot that is empty or a sum.
        cause = f"it raised {type(error).__name__}: {error}".removesuffix(": ")
        return _CheckResult(
            False, f"{cause}\n{printed.getvalue()}", raising_site(error.__traceback__)
        )


class _CheckedPrefix(NamedTuple):
    """The result of `check` after the program's first `statements` copies and reduces."""

    statements: int
    check: _CheckResult
    result_in_input: bool
    """In place, whether a separate output was only staging space."""


class CustomCollective:
    """A script's collective, as one program uses it."""

    def __init__(self, collective: ScriptCollective) -> None:
        self.layout = _BufferLayout(collective)
        self._script = collective
        self._name = type(collective).__name__
        self._latest: _CheckedPrefix | None = None

    def passes(self, program: HasBuffers, statements: int) -> bool | None:
        """Whether the script's `check` passes, after that many copies and reduces."""
        return self._outcome(program, statements).check.passed

    def postcondition(
        self,
        program: HasBuffers,
        statements: int,
        site: Site | None,
        moves: Moves,
        check_result: bool,
    ) -> tuple[Moves, Collective, list[Diagnostic]]:
        """Returns the moves for a real call, the collective that they compute, and any warnings."""
        _, check, result_in_input = self._outcome(program, statements)
        layout = self.layout
        warnings = []
        if check.passed is False:
            error = check.error(self._name, site)._replace(notes=self._hidden_state())
            if check_result:
                raise MslError(error)
            warnings.append(checker.partial_warning([error])._replace(details=error.details))

        ends = [self._result(main, output, result_in_input) for main, output in layout.stores]
        computed = Tabulated(layout.starts, ends, layout.inplace)
        if layout.inplace:
            warnings += self._inplace_warnings(result_in_input, site)
            if result_in_input:
                moves = inplace.output_into_scratch(moves, computed.ranks)
            else:
                moves = inplace.output_into_input(moves, computed.ranks, computed.largest_buffer)

        kind = recognition.kind_named(self._script.name)
        if kind and (known := recognition.recognize(kind, computed, moves, self._script.root)):
            if known.inplace and known.storage == OUTPUT:
                moves = inplace.input_renamed_output(moves)
            return moves, known, warnings
        is_alltoallv = self._script.name == "alltoallv" and alltoallv_counts(ends, layout.inplace)
        if self._script.name != "custom" and not is_alltoallv:
            is_known = kind or self._script.name == "alltoallv"
            why = (
                "its result is not that collective's" if is_known else "no runtime knows that name"
            )
            message = f"{self._name} is named {self._script.name!r}, but {why}"
            warnings.append(
                warning("custom-name", message, site, "it is compiled as a custom collective")
            )
        if check.passed is None:
            message = f"the result is not checked: {self._name}.check() is missing or returns None"
            warnings.append(warning("unchecked-result", message, site))
        return moves, computed, warnings

    def _outcome(self, program: HasBuffers, statements: int) -> _CheckedPrefix:
        """Runs `check`, unless the program has made no move since it last ran."""
        if self._latest is None or self._latest.statements != statements:
            outcome = _CheckedPrefix(statements, self._check(program, result_in_input=False), False)
            if outcome.check.passed is False and self._writes_separate_output_in_place():
                check = self._check(program, result_in_input=True)
                if check.passed is not False:
                    outcome = _CheckedPrefix(statements, check, True)
            if outcome.check.passed is not False:
                sys.stderr.write(outcome.check.printed)
            self._latest = outcome
        return self._latest

    def _check(self, program: HasBuffers, result_in_input: bool) -> _CheckResult:
        """Runs the script's `check` on the buffers as a real call would leave them."""
        seen: dict[Store, Contents] = {}
        for (main, output), start in zip(self.layout.stores, self.layout.starts, strict=True):
            result = self._result(main, output, result_in_input)
            if self.layout.inplace:
                seen[main] = result[: len(main.values)]
                seen[output] = [
                    final if written else None
                    for written, final in zip(output.values, result, strict=False)
                ]
            else:
                seen[main] = start
        stand_ins = {store: store.holding(held) for store, held in seen.items()}
        windows = {
            rank: {name: (stand_ins.get(s, s), at, size) for name, (s, at, size) in named.items()}
            for rank, named in self.layout.windows.items()
        }
        live = program.buffers
        program.buffers = collectives.view(windows, self.layout.chunk_at)
        try:
            return _run_check(lambda: self._script.check(program))
        finally:
            program.buffers = live

    def _result(self, main: Store, output: Store, result_in_input: bool) -> Contents:
        """What a caller finds in a rank's output."""
        if not self.layout.inplace:
            return list(output.values)
        pairs = zip_longest(main.values, output.values)
        return [kept if result_in_input else written or kept for kept, written in pairs]

    def _writes_separate_output_in_place(self) -> bool:
        return self.layout.inplace and any(any(output.values) for _, output in self.layout.stores)

    def _hidden_state(self) -> tuple[tuple[None, str], ...]:
        """Notes on how the buffers that `check` saw differ from those that the script wrote."""
        if self._writes_separate_output_in_place():
            return ((None, "in place, input[j] is output[j], so check() saw one value in both"),)
        pairs = zip(self.layout.stores, self.layout.starts, strict=True)
        if not self.layout.inplace and any(main.values != start for (main, _), start in pairs):
            return ((None, "out of place, the input is left alone, so check() saw it unchanged"),)
        return ()

    def _inplace_warnings(self, result_in_input: bool, site: Site | None) -> list[Diagnostic]:
        if not self._script.inplace:
            message = f"{self._name} has inplace=False, but its input and output share storage"
            return [warning("inplace-buffers", message, site, "the file is for in-place calls")]
        if not self._writes_separate_output_in_place():
            return []
        remedy = "the output waits in scratch wherever it would overwrite input that is still used"
        if result_in_input:
            remedy = "the result is in the input, so the output is kept in scratch"
        message = f"{self._name} has inplace=True, but init_buffers() gives it a separate output"
        return [warning("inplace-buffers", message, site, "in place, i[j] is o[j]", remedy)]
