"""Reads and compiles MSCCL XML."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from msl.backends.backend import Backend, Environment
from msl.backends.executable import Executable
from msl.backends.findings import Hazard
from msl.backends.msccl.compiler.aliasing import also_holds_in_place, for_inplace_too
from msl.backends.msccl.compiler.header import Request, request_for
from msl.backends.msccl.compiler.limits import Unfit, check_hard_limits
from msl.backends.msccl.compiler.scheduler import schedule_trace
from msl.backends.msccl.executable import MscclExecutable
from msl.backends.msccl.hazards import file_hazards, network_hang, protocol_hazards, runtime_hazards
from msl.backends.msccl.note import custom_call_warnings
from msl.backends.msccl.targets import TARGETS, MscclTarget
from msl.backends.msccl.verifier.verify import Verifier
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError, bad_call, warning
from msl.ir import Schedule, Trace
from msl.ir.trace import PROTOCOLS
from msl.topology import Topology

_MAX_LL_BYTES = 1 << 20
"""Up to this bound LL stands in for a protocol that cannot be used; above it Simple does."""


class MscclBackend(Backend):
    """The back end of the three runtimes that load MSCCL XML."""

    targets = TARGETS
    suffix = ".xml"
    tuned_protocols = PROTOCOLS

    def recognizes(self, start: str) -> bool:
        return start.startswith("<")

    def read(
        self, data: bytes, file: str, targets: Sequence[str], max_bytes: int | None = None
    ) -> Iterator[Executable]:
        from msl.backends.msccl.xml.reader import read_xml

        document = read_xml(data, file)
        verifier = Verifier(document.schedule)
        for name in targets:
            yield MscclExecutable(
                file, TARGETS[name], verifier, document=document, max_bytes=max_bytes
            )

    def lift(self, data: bytes, file: str, options: CompileOptions) -> tuple[Trace, CompileOptions]:
        from msl.backends.msccl.repair import lift_document
        from msl.backends.msccl.xml.reader import read_xml

        return lift_document(read_xml(data, file, for_repair=True), options)

    def check_early(self, trace: Trace, options: CompileOptions) -> None:
        _check_options(options)
        target = TARGETS[options.target]
        check_hard_limits(trace, target.with_max_channels(options.max_channels))
        _check_network_hang(trace, target)

    def compile(self, trace: Trace, options: CompileOptions) -> Executable:
        _check_options(options)
        request = request_for(options)
        target = request.target
        _check_network_hang(trace, target)
        schedule, scheduling_warnings = _schedule_with_safe_protocol(trace, request)
        hazards = file_hazards(schedule, trace.collective, target, trace.topology)
        warnings = (
            *trace.warnings,
            *scheduling_warnings,
            *custom_call_warnings(trace, schedule, target),
            *(hazard.diagnostic for hazard in hazards if hazard.diagnostic.severity == "warning"),
        )
        return MscclExecutable(schedule.name, target, Verifier(schedule), warnings)

    def runtime_hazards(self, target: str, topology: Topology | None) -> list[Diagnostic]:
        return runtime_hazards(TARGETS[target], topology)

    def protocol_hazards(
        self, target: str, protocol: str, collective: str, topology: Topology | None
    ) -> list[Hazard]:
        return list(protocol_hazards(protocol, collective, TARGETS[target], topology))

    def environment(self, target: str, files: Sequence[str]) -> Environment:
        from msl.backends.msccl import deployment

        return deployment.environment(TARGETS[target], files)

    def environment_script(self, manifest: dict[str, Any]) -> str:
        from msl.backends.msccl import deployment

        return deployment.environment_script(manifest)

    def with_size_range(
        self, target: str, data: bytes, min_bytes: int | None, max_bytes: int | None
    ) -> bytes:
        from msl.backends.msccl import deployment

        return deployment.with_size_range(TARGETS[target], data, min_bytes, max_bytes)


def _check_options(options: CompileOptions) -> None:
    for flag, is_given in (
        ("--zero-copy", options.zero_copy),
        ("--switch", options.switch),
        ("--gpus-per-node", options.gpus_per_node is not None),
    ):
        if is_given:
            message = f"{flag} is for --target mscclpp, and means nothing to {options.target}"
            raise bad_call("unsupported", message)


def _check_network_hang(trace: Trace, target: MscclTarget) -> None:
    """Raises MslError if the topology has several nodes, and the protocol hangs across them."""
    if trace.topology and (trace.topology.node_count or 1) > 1:
        name = trace.collective.name
        for hazard in protocol_hazards(trace.protocol, name, target, trace.topology):
            if hazard.diagnostic.code == "hangs-across-nodes":
                raise MslError(hazard.diagnostic._replace(severity="error", site=trace.site))


def _schedule_with_safe_protocol(
    trace: Trace, request: Request
) -> tuple[Schedule, list[Diagnostic]]:
    """Schedules `trace`, with another protocol if the target gets its own wrong."""
    if trace.protocol != request.target.alignment_bound_protocol or request.keep_protocol:
        return _schedule_placements(trace, request)
    *preferred, last = _other_protocols(trace, request)
    for protocol in preferred:
        with suppress(Unfit):
            return _schedule_with(protocol, trace, request)
    return _schedule_with(last, trace, request)


def _other_protocols(trace: Trace, request: Request) -> list[str]:
    """The protocols that may stand in for the trace's, best first."""
    is_one_node = trace.topology is not None and trace.topology.node_count == 1
    if network_hang("Simple", trace.collective.name) and not is_one_node:
        return ["LL"]
    if request.max_bytes is not None and request.max_bytes <= _MAX_LL_BYTES:
        return ["LL", "Simple"]
    return ["Simple", "LL"]


def _schedule_with(
    protocol: str, trace: Trace, request: Request
) -> tuple[Schedule, list[Diagnostic]]:
    schedule, warnings = _schedule_placements(replace(trace, protocol=protocol), request)
    if trace.protocol_is_default:
        return schedule, warnings
    message = (
        f"{request.target.name} returns wrong data with {trace.protocol} at some sizes, "
        f"so the file uses {protocol}"
    )
    remedy = "--keep-protocol keeps it, for jobs whose chunks are all a multiple of 16 bytes"
    return schedule, [warning("protocol-changed", message, trace.site, remedy), *warnings]


def _schedule_placements(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """Schedules `trace` for both in-place and out-of-place calls if it can serve both."""
    if request.target.both_placements and not request.one_placement and also_holds_in_place(trace):
        try:
            return schedule_trace(for_inplace_too(trace), request)
        except Unfit as failure:
            schedule, warnings = schedule_trace(trace, request)
            message = "the program is also right in place, but the file cannot serve such calls"
            return schedule, [
                *warnings,
                warning("one-placement", message, trace.site, failure.cause),
            ]
    return schedule_trace(trace, request)
