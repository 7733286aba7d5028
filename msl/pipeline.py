"""The one driver: the stages that take a program to verified XML."""

from dataclasses import dataclass
from functools import cached_property

from msl import advice
from msl.compiler import schedule_trace
from msl.compiler.header import Request
from msl.diagnostics import Diagnostic, MslError, bad_call
from msl.ir import Schedule, Trace
from msl.ir.targets import target_named
from msl.lang import Program
from msl.quantities import whole_number
from msl.verifier import Finding, verify
from msl.xml import to_xml


@dataclass(eq=False, repr=False)
class Compiled:
    """A verified file for `target`, with the warnings that go with it."""

    target: str
    warnings: tuple[Diagnostic, ...]
    accepted_by: tuple[str, ...]
    """The targets on which this very file is sound."""
    _schedule: Schedule

    @cached_property
    def xml(self) -> str:
        return to_xml(self._schedule)

    @property
    def note(self) -> str:
        """What was written, and when the runtime will select it."""
        return self._note(None)

    def _note(self, path: str | None) -> str:
        target = target_named(self.target)
        return advice.selection_note(self._schedule, target, self.accepted_by, path)


def compile_program(
    program: Program,
    *,
    target: str = "msccl",
    min_bytes: int = 0,
    max_bytes: int | None = None,
    check_result: bool = True,
    recv_side: bool = False,
) -> Compiled:
    """Checks, schedules and verifies `program`; raises MslError if any of that fails.

    Both size bounds are inclusive. `max_bytes` defaults to 128 MiB, or to less if a manual
    placement would hang before that. `check_result=False` lets a partial program through.
    `recv_side` gives the `recv` file of a send/recv instead of its `send` file.
    """
    if not isinstance(program, Program):
        raise bad_call("bad-argument", f"compile_program takes a Program, not {program!r}")
    request = make_request(target, min_bytes, max_bytes, recv_side)
    return compile_trace(program._trace(check_result), request)


def make_request(target: str, min_bytes: int, max_bytes: int | None, recv_side: bool) -> Request:
    low = whole_number(min_bytes, "min_bytes", least=0)
    high = None if max_bytes is None else whole_number(max_bytes, "max_bytes", least=1)
    return Request(target_named(target), low, high, recv_side)


def compile_trace(trace: Trace, request: Request) -> Compiled:
    target = request.target
    warnings = [*trace.warnings, *advice.network_hazard(trace)]
    schedule, placing = schedule_trace(trace, request)
    if findings := verify(schedule, target):
        raise _compiler_bug(trace, findings)
    warnings += [*placing, *advice.hazards(trace, schedule, target)]
    return Compiled(target.name, tuple(warnings), (target.name,), schedule)


def _compiler_bug(trace: Trace, findings: list[Finding]) -> MslError:
    message = "the verifier rejected the schedule that msl made, so nothing was written"
    advise = "this is a bug in the compiler, not in the program; please report it with the script"
    bug = Diagnostic("compiler-bug", message, trace.site, (advise,))
    return MslError(bug, *(finding.diagnostic for finding in findings))
