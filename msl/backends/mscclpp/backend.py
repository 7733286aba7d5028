"""Reads and compiles MSCCL++ plans. The work is imported late, as most commands never need it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from msl.backends.backend import Backend, Environment
from msl.backends.executable import Executable
from msl.backends.target import CompileOptions, Target
from msl.diagnostics import Diagnostic, MslError, bad_call
from msl.ir.trace import Trace
from msl.support.garbage import collector_paused

MSCCLPP = Target(name="mscclpp", library="microsoft/mscclpp", architecture_family="")
"""It runs on NVIDIA's GPUs and on AMD's. The compiler fits a program to its limits by itself."""


class MscclppBackend(Backend):
    """The back end of MSCCL++'s executor, which loads JSON execution plans."""

    targets: Mapping[str, Target] = {MSCCLPP.name: MSCCLPP}
    suffix = ".json"
    tuned_protocols = "LL", "Simple"  # LL128 gives the same packets as LL

    def recognizes(self, start: str) -> bool:
        # A list is never a plan, but is best reported as JSON. A log line also begins with "[".
        return re.match(r'\{|\[\s*[\[\]{"]', start) is not None

    def read(
        self, data: bytes, file: str, targets: Sequence[str], max_bytes: int | None = None
    ) -> Iterator[Executable]:
        from msl.backends.mscclpp.executable import PlanExecutable

        yield PlanExecutable(file, MSCCLPP, data, max_bytes=max_bytes)

    def lift(self, data: bytes, file: str, options: CompileOptions) -> tuple[Trace, CompileOptions]:
        plan = next(self.read(data, file, [MSCCLPP.name]))
        message = "a plan cannot be compiled again; compile the script or the XML that it came from"
        remedy = "`mslc verify`, `emulate`, `run`, `view` and `export` take plans"
        raise MslError(Diagnostic("unsupported", message, plan.site, (remedy,)))

    def check_early(self, trace: Trace, options: CompileOptions) -> None:
        from msl.backends.mscclpp.compiler.size_limits import check_blocks

        for flag, is_given in (
            ("--recv-side", options.recv_side),
            ("--max-channels", options.max_channels is not None),
        ):
            if is_given:
                raise bad_call("unsupported", f"{flag} is for MSCCL XML, and not for a plan")
        check_blocks(trace)

    @collector_paused()
    def compile(self, trace: Trace, options: CompileOptions) -> Executable:
        from msl.backends.mscclpp.compiler.size_limits import check_length
        from msl.backends.mscclpp.compiler.stages import compile_plan
        from msl.backends.mscclpp.executable import PlanExecutable, PlanOrigin

        self.check_early(trace, options)
        compiled = compile_plan(trace, options)
        data = compiled.text.encode()
        check_length(trace, len(data))
        origin = PlanOrigin(trace, compiled.collective, compiled.statements, compiled.largest_size)
        executable = PlanExecutable(trace.name, MSCCLPP, data, origin=origin)
        hazards = (hazard.diagnostic for hazard in executable.hazards(trace.topology))
        executable.warnings = (
            *trace.warnings,
            *compiled.warnings,
            *(hazard for hazard in hazards if hazard.severity == "warning"),
        )
        return executable

    def environment(self, target: str, files: Sequence[str]) -> Environment:
        from msl.backends.mscclpp import deployment

        return deployment.ENVIRONMENT

    def environment_script(self, manifest: dict[str, Any]) -> str:
        from msl.backends.mscclpp import deployment

        return deployment.environment_script(manifest)
