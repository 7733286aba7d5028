"""For `mslc compile`: builds a script's program with another protocol and instance count."""

import shlex

from msl import Program, algorithm, load_program


@algorithm
def vary(script: str, protocol: str | None = None, instances: int | None = None) -> Program:
    """`script` is a path and its arguments, quoted as for a shell."""
    path, *arguments = shlex.split(script)
    program = load_program(path, arguments)
    program.protocol = protocol or program.protocol
    program.instances = instances or program.instances
    return program
