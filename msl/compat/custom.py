"""Judges a program for a custom collective, and works out what its file promises."""

import sys
from itertools import zip_longest
from typing import TYPE_CHECKING, NamedTuple

from msl.compat import buffers, inplace, recognition
from msl.compat.collectives import Collective as ScriptCollective
from msl.compat.layout import Layout
from msl.compat.verdict import Verdict, run_check
from msl.diagnostics import Diagnostic, MslError, Site, warning
from msl.ir.collectives import OUTPUT, Collective
from msl.ir.custom import Tabulated
from msl.ir.trace import Moves
from msl.ir.values import Contents
from msl.lang import checker
from msl.lang.memory import Store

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
        live, program.buffers = program.buffers, buffers.view(windows, self.layout.chunk_at)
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
