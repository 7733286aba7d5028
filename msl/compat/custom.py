"""Collectives that a script defines by subclassing: their buffers, and their own result check.

Reads a custom collective's `init_buffers` and `get_buffer_index` into memory to trace on.

Each rank gets a main store, which holds its starting data, and a separate output. The output is
empty where the script makes one buffer part of the other. Values name positions in the main store
rather than the script's chunks, which need not be distinct and which the runtime never sees.
"""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stderr, redirect_stdout
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from msl.compat import collectives, inplace
from msl.compat import inplace as recognition
from msl.compat.collectives import Chunk
from msl.compat.collectives import Collective as ScriptCollective
from msl.compat.errors import raising_site
from msl.diagnostics import ArgumentError, Diagnostic, MslError, Site, bad_call, plural, warning
from msl.ir import values
from msl.ir.collectives import OUTPUT, Collective
from msl.ir.custom import Tabulated
from msl.ir.trace import Moves
from msl.ir.values import Contents
from msl.lang import checker
from msl.lang.memory import CALLER_BUFFERS, Buffer, Memory, Store

Chunks = list[Chunk | None]


class _Rank(NamedTuple):
    main: Chunks
    main_name: Buffer = Buffer.input
    output_size: int = 0
    inner: tuple[int, int] | None = None
    """The offset and length of the other buffer, if it is one stretch of the main store."""
    aliased: bool = True


class Layout:
    """Where the data of a custom collective starts, and which of its buffers are the same."""

    def __init__(self, collective: ScriptCollective) -> None:
        buffers = collective.init_buffers()
        if not isinstance(buffers, Sequence) or len(buffers) != collective.num_ranks:
            expected = plural(collective.num_ranks, "dict")
            raise _misdeclared(collective, f"must return a list of {expected}, one for each rank")
        pairs = [_lists(collective, rank, of_rank) for rank, of_rank in enumerate(buffers)]
        # In place, outputs that start as copies of the inputs can only mean that they are them.
        twins = collective.inplace and all(inputs == outputs for inputs, outputs in pairs)
        self._ranks = [
            _Rank(list(inputs), inner=(0, len(inputs)))
            if twins or (inputs is outputs and inputs)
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

    def for_tracing(self) -> Tabulated:
        """A collective with these stores, which demands nothing."""
        ends: list[Contents] = [[None] * rank.output_size for rank in self._ranks]
        return Tabulated(self.starts, ends, inplace=False)

    def arrange(self, memory: Memory) -> None:
        """Points the buffers' names at the right stores of a memory made from `for_tracing`."""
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


def _two_lists(collective: ScriptCollective, rank: int, inputs: Chunks, outputs: Chunks) -> _Rank:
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
        return _Rank(main, Buffer.output, inner=_stretch(positions, len(inputs), len(main)))

    positions = lands_in(Buffer.output, len(outputs), Buffer.input)
    if inner := _stretch(positions, len(outputs), len(inputs)):
        return _Rank(list(inputs), inner=inner)
    for index, chunk in enumerate(outputs):
        if chunk and index not in positions:
            raise _starts_outside_input(collective, rank, f"output[{index}]")
    return _Rank(list(inputs), output_size=len(outputs), aliased=bool(positions))


def _stretch(positions: dict[int, int], length: int, room: int) -> tuple[int, int] | None:
    start = positions.get(0, -1)
    consecutive = all(positions.get(index) == start + index for index in range(length))
    return (start, length) if consecutive and 0 <= start <= room - length else None


def _starts_outside_input(collective: ScriptCollective, rank: int, place: str) -> ArgumentError:
    problem = f"puts a chunk in rank {rank} {place}, but a caller passes data only in the input"
    return _misdeclared(collective, problem)


def _misdeclared(collective: ScriptCollective, problem: str) -> ArgumentError:
    return bad_call("bad-collective", f"{type(collective).__name__}.init_buffers() {problem}")


_MAX_LINES = 5
_LONGEST_LINE = 200


class Verdict(NamedTuple):
    """What a check returned and printed. One that raises has failed, at `raised_at`."""

    passed: bool | None
    printed: str
    raised_at: Site | None = None

    def error(self, collective_name: str, site: Site | None) -> Diagnostic:
        lines = [line for line in self.printed.splitlines() if line.strip()]
        shown = [
            line if len(line) <= _LONGEST_LINE else f"{line[:_LONGEST_LINE]}..."
            for line in lines[:_MAX_LINES]
        ]
        if len(lines) > len(shown):
            shown.append(f"and {plural(len(lines) - len(shown), 'more line')}")
        message = f"the result fails {collective_name}.check()"
        return Diagnostic("wrong-result", message, self.raised_at or site, tuple(shown))


def run_check(check: Callable[[], object]) -> Verdict:
    printed = io.StringIO()
    try:
        with redirect_stdout(printed), redirect_stderr(printed):
            result = check()
        return Verdict(None if result is None else bool(result), printed.getvalue())
    except Exception as error:
        # Checks fail by `assert`, and by reading the fields of a slot that is empty or a sum.
        cause = f"it raised {type(error).__name__}: {error}".removesuffix(": ")
        return Verdict(False, f"{cause}\n{printed.getvalue()}", raising_site(error.__traceback__))


if TYPE_CHECKING:
    from msl.compat.program import MSCCLProgram


class _Outcome(NamedTuple):
    statements: int
    verdict: Verdict
    result_in_input: bool
    """In place, whether a separate output was only staging space."""


class CustomCollective:
    """A script's collective, as one program uses it."""

    def __init__(self, collective: ScriptCollective) -> None:
        self.layout = Layout(collective)
        self._script = collective
        self._name = type(collective).__name__
        self._latest: _Outcome | None = None

    def passes(self, program: "MSCCLProgram") -> bool | None:
        return self._outcome(program).verdict.passed

    def promise(
        self, program: "MSCCLProgram", moves: Moves, check_result: bool
    ) -> tuple[Moves, Collective, list[Diagnostic]]:
        """The moves as a real call needs them, the collective that they compute, and warnings."""
        _, verdict, result_in_input = self._outcome(program)
        layout, site = self.layout, program._site
        warnings = []
        if verdict.passed is False:
            error = verdict.error(self._name, site)._replace(notes=self._hidden_state())
            if check_result:
                raise MslError(error)
            warnings.append(checker.partial_warning([error])._replace(details=error.details))

        ends = [self._result(main, output, result_in_input) for main, output in layout.stores]
        frozen = Tabulated(layout.starts, ends, layout.inplace)
        if layout.inplace:
            warnings += self._placement_warnings(result_in_input, site)
            if result_in_input:
                moves = inplace.output_into_scratch(moves, frozen.ranks)
            else:
                moves = inplace.output_into_input(moves, frozen.ranks, frozen.largest_buffer)

        kind = recognition.kind_named(self._script.name)
        if kind and (known := recognition.recognize(kind, frozen, moves, self._script.root)):
            if known.inplace and known.storage == OUTPUT:
                moves = inplace.input_renamed_output(moves)
            return moves, known, warnings
        if self._script.name != "custom":
            why = "its result is not that collective's" if kind else "no runtime knows that name"
            message = f"{self._name} is named {self._script.name!r}, but {why}"
            warnings.append(warning("custom-name", message, site, 'the file says coll="custom"'))
        if verdict.passed is None:
            message = f"nothing judged the result: {self._name}.check() is missing or returns None"
            warnings.append(warning("unchecked-result", message, site))
        return moves, frozen, warnings

    def _outcome(self, program: "MSCCLProgram") -> _Outcome:
        statements = len(program._statement_ranks)
        if self._latest is None or self._latest.statements != statements:
            outcome = _Outcome(statements, self._verdict(program, result_in_input=False), False)
            if outcome.verdict.passed is False and self._writes_separate_output_in_place():
                verdict = self._verdict(program, result_in_input=True)
                if verdict.passed is not False:
                    outcome = _Outcome(statements, verdict, True)
            if outcome.verdict.passed is not False:
                sys.stderr.write(outcome.verdict.printed)
            self._latest = outcome
        return self._latest

    def _verdict(self, program: "MSCCLProgram", result_in_input: bool) -> Verdict:
        """What `check` says of the buffers as a real call would leave them."""
        seen: dict[Store, Contents] = {}
        for (main, output), start in zip(self.layout.stores, self.layout.starts, strict=True):
            result = self._result(main, output, result_in_input)
            if self.layout.inplace:
                seen[main] = result[: len(main.values)]
                seen[output] = [a and b for a, b in zip(output.values, result, strict=False)]
            else:
                seen[main] = start
        stand_ins = {s: Store(s.number, s.rank, s.name, s.kind, held) for s, held in seen.items()}
        windows = {
            rank: {name: (stand_ins.get(s, s), at, size) for name, (s, at, size) in named.items()}
            for rank, named in program._windows.items()
        }
        live, program.buffers = program.buffers, collectives.view(windows, self.layout.chunk_at)
        try:
            return run_check(lambda: self._script.check(program))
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

    def _placement_warnings(self, result_in_input: bool, site: Site | None) -> list[Diagnostic]:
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
