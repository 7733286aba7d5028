"""Reads a generator call such as `torus(4, 4)`, without evaluating any of it as Python."""

import ast
import inspect
from collections.abc import Callable

from msl.diagnostics import ArgumentError
from msl.topology import generators, machines
from msl.topology.links import Topology
from msl.topology.machine import bad_topology
from msl.topology.physical import MachineTopology

_LONGEST_CALL = 200

_FUNCTIONS: tuple[Callable[..., Topology], ...] = (
    generators.fully_connected,
    generators.hub_and_spoke,
    generators.ring,
    generators.line,
    generators.star,
    generators.torus,
    generators.mesh_2d,
    generators.hypercube,
    generators.distributed_fully_connected,
    generators.distributed_hub_and_spoke,
    generators.reverse_topology,
    generators.binarize_topology,
    machines.dgx1,
    machines.dgx_a100,
    machines.amd4,
    machines.amd8,
)
GENERATORS = {function.__name__: function for function in _FUNCTIONS}


def called_generator(text: str) -> Topology:
    if len(text) > _LONGEST_CALL:
        raise bad_topology(f"a generator call has at most {_LONGEST_CALL} characters", None)
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise _refused(text, "write one such as 'torus(4, 4)'") from None
    return _topology(call, text)


def _topology(node: ast.expr, text: str) -> Topology:
    if isinstance(node, ast.Name) and node.id in machines.machine_names():
        return MachineTopology(machines.built_in_machine(node.id))
    if not isinstance(node, ast.Call) or (name := ast.unparse(node.func)) not in GENERATORS:
        known = f"the generators are {', '.join(GENERATORS)}"
        raise _refused(text, f"{ast.unparse(node)} is no machine and no generator", known)
    signature = inspect.signature(GENERATORS[name])
    try:
        given = signature.bind(*node.args, **{k.arg or "**": k.value for k in node.keywords})
    except TypeError as error:
        raise _refused(text, f"{name}({', '.join(signature.parameters)}): {error}") from None
    for key, value in given.arguments.items():
        if signature.parameters[key].annotation is Topology:
            given.arguments[key] = _topology(value, text)
        elif isinstance(value, tuple):
            given.arguments[key] = tuple(_number(each, text) for each in value)
        else:
            given.arguments[key] = _number(value, text)
    return GENERATORS[name](*given.args, **given.kwargs)


def _number(node: ast.expr, text: str) -> float:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_number(node.operand, text)
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value < 1e18:
        return node.value
    raise _refused(text, f"{ast.unparse(node)} is not a plain number")


def _refused(text: str, cause: str, *details: str) -> ArgumentError:
    return bad_topology(f"cannot read the generator call {text!r}: {cause}", None, *details)
