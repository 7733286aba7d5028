"""Finds the topology that a name, a generator call or a file stands for."""

import ast
import inspect
import os
import re
from collections.abc import Callable

from msl.diagnostics import ArgumentError, bad_call
from msl.support.arguments import as_path, public_call
from msl.topology import builtin, generators
from msl.topology.builtin import built_in_machine, machine_names
from msl.topology.machine import ERROR_CODE, bad_topology
from msl.topology.physical import MachineTopology
from msl.topology.topology import MachineLike as MachineLike
from msl.topology.topology import Topology

_MAX_CALL_LENGTH = 200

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
    generators.routed,
    builtin.dgx1,
    builtin.dgx_a100,
    builtin.amd4,
    builtin.amd8,
)
_GENERATORS = {function.__name__: function for function in _FUNCTIONS}


@public_call
def load_topology(
    machine: MachineLike,
    nodes: int | None = None,
    *,
    nodes_per_leaf: int | None = None,
    oversubscription: float | None = None,
) -> Topology:
    """A built-in machine, a call such as `ring(4)`, a file or a Topology, joined `nodes` times.

    A file is a machine file, the text of `nvidia-smi topo -m` or `rocm-smi --showtopo`, or NCCL or
    RCCL topology XML; `-` is standard input. The result's `warnings` say what it left to be
    assumed. `nodes_per_leaf` and `oversubscription` taper the network between the nodes.
    """
    return as_topology(machine, nodes).tapered(nodes_per_leaf, oversubscription)


def as_topology(machine: MachineLike, nodes: int | None = None) -> Topology:
    """The Topology that `machine` is or names, joined `nodes` times."""
    topology = machine if isinstance(machine, Topology) else _named(machine)
    return topology if nodes is None else topology.joined(nodes)


def _named(machine: str | os.PathLike[str]) -> Topology:
    text = as_path(machine, "a machine", "a name, a path or a Topology")
    if isinstance(machine, str) and (name := built_in_name(text)):
        return MachineTopology(built_in_machine(name))
    if text == "-" or os.path.exists(text):
        from msl.topology.formats import read_machine  # late, as most commands read no such file

        return MachineTopology(read_machine(text), text)
    if re.match(r"\s*\w+\s*\(", text):
        return _call_generator(text)
    raise bad_call(ERROR_CODE, f"{text[:200]!r} is no machine and no file", *_advice(text))


def built_in_name(text: str) -> str | None:
    """The built-in machine that `text` names, if any.

    Case, dashes, spaces and underscores are ignored, unless a file has exactly that name.
    """
    names = machine_names()
    if text in names:
        return text
    loose = {name.replace("_", ""): name for name in names}
    return None if os.path.isfile(text) else loose.get(re.sub("[-_ ]", "", text.lower()))


def _advice(text: str) -> list[str]:
    from difflib import get_close_matches

    calls = [f"{name}(...)" for name in _GENERATORS]
    close = get_close_matches(text[:200].lower(), machine_names() + calls, 1)
    return [
        *(f"did you mean {name}?" for name in close),
        f"the machines are {', '.join(machine_names())}",
        "a generator call looks like 'fully_connected(4)'",
    ]


def _call_generator(text: str) -> Topology:
    """Evaluates a call such as `torus(4, 4)` from its syntax tree, without running any code."""
    if len(text) > _MAX_CALL_LENGTH:
        raise bad_topology(f"a generator call has at most {_MAX_CALL_LENGTH} characters")
    try:
        call = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise _bad_generator_call(text, "write one such as 'torus(4, 4)'") from None
    return _evaluate_topology(call, text)


def _evaluate_topology(node: ast.expr, text: str) -> Topology:
    if isinstance(node, ast.Name) and (machine := built_in_name(node.id)):
        return MachineTopology(built_in_machine(machine))
    if not isinstance(node, ast.Call) or (name := ast.unparse(node.func)) not in _GENERATORS:
        known = f"the generators are {', '.join(_GENERATORS)}"
        raise _bad_generator_call(
            text, f"{ast.unparse(node)} is no machine and no generator", known
        )
    signature = inspect.signature(_GENERATORS[name])
    try:
        given = signature.bind(*node.args, **{k.arg or "**": k.value for k in node.keywords})
    except TypeError as error:
        raise _bad_generator_call(
            text, f"{name}({', '.join(signature.parameters)}): {error}"
        ) from None
    for key, value in given.arguments.items():
        if signature.parameters[key].annotation is Topology:
            given.arguments[key] = _evaluate_topology(value, text)
        elif isinstance(value, tuple):
            given.arguments[key] = tuple(_evaluate_number(each, text) for each in value)
        else:
            given.arguments[key] = _evaluate_number(value, text)
    return _GENERATORS[name](*given.args, **given.kwargs)


def _evaluate_number(node: ast.expr, text: str) -> float:
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -_evaluate_number(node.operand, text)
    if isinstance(node, ast.Constant) and isinstance(node.value, int | float) and node.value < 1e18:
        return node.value
    raise _bad_generator_call(text, f"{ast.unparse(node)} is not a plain number")


def _bad_generator_call(text: str, cause: str, *details: str) -> ArgumentError:
    inner = re.fullmatch(r"""\s*routed\s*\([\s"']*(.*?)[\s"']*\)\s*""", text)
    if inner and os.path.isfile(inner[1]):
        cause = "a call cannot name a file"
        details = ("write `routed = true` in the machine file, which `mslc topo -o` can make",)
    return bad_call(ERROR_CODE, f"cannot read the generator call {text!r}: {cause}", *details)
