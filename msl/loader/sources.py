"""Turns whatever a user calls a schedule into one: XML, a script, a library name or an object."""

import os
from collections.abc import Sequence
from contextlib import suppress
from contextvars import copy_context
from typing import NamedTuple

from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.hazards import MACHINE_HAZARDS, Hazard, file_hazards
from msl.backends.msccl.targets import TARGETS, Target, target_named
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.findings import Finding
from msl.backends.msccl.verifier.verify import Verifier
from msl.diagnostics import Diagnostic, MslError, bad_call
from msl.ir.schedule import Schedule
from msl.lang import Program
from msl.lang.program import trace_of
from msl.loader.flags import offered_topology
from msl.loader.scripts import load_program
from msl.pipeline import Compiled, command_options, compile_trace, judge_document
from msl.support.inputs import display_name, is_schedule
from msl.topology import Topology

Source = str | os.PathLike[str] | Program | Compiled


class Loaded(NamedTuple):
    """A schedule under the name that the user knows it by, and the verdict on it for `target`."""

    name: str
    schedule: Schedule
    target: Target
    verifier: Verifier
    findings: tuple[Finding, ...]
    warnings: tuple[Diagnostic, ...] = ()
    """The compiler's, for a schedule that it made."""

    @property
    def faults(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.is_fault)

    def hazards(self, topology: Topology | None) -> list[Hazard]:
        collective = self.verifier.collective(self.target)
        return file_hazards(self.schedule, collective, self.target, topology)

    def diagnostics(self, topology: Topology | None) -> tuple[Diagnostic, ...]:
        """Every warning and note but the faults, as they hold on `topology`; warnings first."""
        hazards = [] if self.verifier.fatal else [h.diagnostic for h in self.hazards(topology)]
        # What the compiler or the verifier said of a hazard is outdated by knowing the machine.
        outdated = {hazard.code for hazard in hazards} | (MACHINE_HAZARDS if topology else set())
        earlier = [*self.warnings, *(f.diagnostic for f in self.findings if not f.is_fault)]
        if topology is None:
            known = {diagnostic.code for diagnostic in self.warnings}
            hazards = [hazard for hazard in hazards if hazard.code not in known]
            outdated -= known
        kept = [diagnostic for diagnostic in earlier if diagnostic.code not in outdated]
        return tuple(sorted([*kept, *hazards], key=lambda found: found.severity != "warning"))

    def execution(self) -> Execution:
        """One way in which the schedule runs to its end; raises MslError if there is none."""
        if self.verifier.execution is None:
            raise MslError(*(finding.diagnostic for finding in self.faults))
        return self.verifier.execution


def load_schedule(
    source: Source,
    target: str | None = None,
    arguments: Sequence[str] = (),
    *,
    preferred: str | None = None,
    topology: Topology | None = None,
) -> Loaded:
    """Reads XML, or compiles a program. A script or library name is given `arguments`.

    Without `target`, XML is taken for the first runtime on which it has the fewest faults, and
    `preferred` comes first. An algorithm that takes a topology is given `topology`.
    """
    if isinstance(source, Compiled):
        return _judged(source._schedule.name, source, target)
    if isinstance(source, Program):
        return _compile(source.name, source, target, preferred)
    if not isinstance(source, str | os.PathLike):
        expected = "a path, a library name, a Program or a compiled file"
        raise bad_call("bad-argument", f"a schedule must be {expected}, not {source!r}")
    path = os.fspath(source)
    if is_schedule(path):
        if arguments:
            raise bad_call("bad-argument", f"XML takes no arguments, but got {' '.join(arguments)}")
        return _read(path, [target] if target else sorted(TARGETS, key=lambda t: t != preferred))
    request = Request(target_named(target or preferred or "msccl"))
    context = copy_context()
    context.run(command_options.set, (request, True))
    context.run(offered_topology.set, topology)
    program = context.run(load_program, path, arguments)
    return _compile(path, program, target, preferred)


def _compile(name: str, program: Program, target: str | None, preferred: str | None) -> Loaded:
    """For `target`; without one, for `preferred` if that can run the program."""
    trace = trace_of(program)
    if target is None and preferred and preferred != "msccl":
        with suppress(MslError):
            return _judged(name, compile_trace(trace, Request(target_named(preferred))), None)
    return _judged(name, compile_trace(trace, Request(target_named(target or "msccl"))), None)


def _judged(name: str, compiled: Compiled, target: str | None) -> Loaded:
    runtime, verifier = target_named(target or compiled.target), Verifier(compiled._schedule)
    faults = () if runtime.name in compiled.accepted_by else tuple(verifier.faults(runtime))
    return Loaded(name, compiled._schedule, runtime, verifier, faults, compiled.warnings)


def _read(path: str, names: list[str]) -> Loaded:
    from msl.backends.msccl.xml.reader import read_file

    targets = [target_named(name) for name in names]
    document = read_file(path)
    verifier, verdicts = Verifier(document.schedule), []
    for runtime in targets:
        findings = judge_document(document, verifier, runtime, None)
        verdicts.append(Loaded(display_name(path), document.schedule, runtime, verifier, findings))
        if not verdicts[-1].faults:
            break
    return min(verdicts, key=_faultiness)


def _faultiness(loaded: Loaded) -> tuple[int, int]:
    return sum(fault.code == "load" for fault in loaded.faults), len(loaded.faults)
