"""A program's XML, for scripts that ask for it themselves."""

import sys
from typing import NoReturn

from msl.compat import unsupported
from msl.diagnostics import bad_call
from msl.lang.program import Program, is_collecting


class Lowered:
    """What `lower()` returns. It is good for `ir_to_xml` alone."""

    def __init__(self, xml: str) -> None:
        self.xml = xml

    @property
    def gpus(self) -> NoReturn:
        raise unsupported.refusal("lower().gpus", unsupported.INTERNALS)


def compiled_xml(program: Program) -> str:
    from msl.pipeline import command_options, compile_trace

    request, check_result = command_options.get()
    compiled = compile_trace(program._trace(check_result), request)
    if not is_collecting():  # mslc reports them when it compiles the program itself
        for warning in compiled.warnings:
            print(warning, file=sys.stderr)
    return compiled.xml


def ir_to_xml(program: Lowered, *arguments: object, **options: object) -> str:
    """The text of a lowered program. The options of msccl-tools are accepted and change nothing."""
    if not isinstance(program, Lowered):
        raise bad_call("bad-argument", f"ir_to_xml takes what lower() returned, not {program!r}")
    return program.xml
