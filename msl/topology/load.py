"""Finds the topology that a name, a generator call or a file stands for."""

import ast
import inspect
import os
import re
from collections.abc import Callable

from msl.diagnostics import ArgumentError, Site, bad_call
from msl.support.inputs import read_text
from msl.topology import builtin, generators
from msl.topology.builtin import built_in_machine, machine_names
from msl.topology.machine import MachineSpec, bad_topology, printable
from msl.topology.physical import MachineTopology
from msl.topology.topology import Topology

MachineLike = Topology | str | os.PathLike[str]


def load_topology(machine: str | os.PathLike[str], nodes: int | None = None) -> Topology:
    """A built-in machine, a generator call such as `ring(4)`, or a file, joined `nodes` times.

    A file is a machine file, the text of `nvidia-smi topo -m`, or NCCL or RCCL topology XML;
    `-` is standard input. The result's `warnings` say what it left to be assumed.
    """
    if not isinstance(machine, str | os.PathLike):
        raise bad_call("bad-argument", f"machine must be a name or a path, not {machine!r}")
    text = os.fspath(machine)
    if isinstance(machine, str) and (name := built_in_name(text)):
        topology: Topology = MachineTopology(built_in_machine(name))
    elif text == "-" or os.path.exists(text):
        topology = MachineTopology(_read(text), text)
    elif re.match(r"\s*\w+\s*\(", text):
        topology = called_generator(text)
    else:
        raise bad_topology(f"{text[:200]!r} is no machine and no file", None, *_advice(text))
    return topology if nodes is None else topology.joined(nodes)


def as_topology(machine: MachineLike) -> Topology:
    """For calls that take a topology, or whatever `load_topology` does."""
    if not isinstance(machine, Topology | str | os.PathLike):
        raise bad_call("bad-argument", f"topology must be a Topology or a name, not {machine!r}")
    return machine if isinstance(machine, Topology) else load_topology(machine)


def built_in_name(text: str) -> str | None:
    names = machine_names()
    if text in names:
        return text
    loose = {name.replace("_", ""): name for name in names}
    return None if os.path.isfile(text) else loose.get(re.sub("[-_ ]", "", text.lower()))


def _advice(text: str) -> list[str]:
    from difflib import get_close_matches

    calls = [f"{name}(...)" for name in GENERATORS]
    close = get_close_matches(text[:200].lower(), machine_names() + calls, 1)
    return [
        *(f"did you mean {name}?" for name in close),
        f"the machines are {', '.join(machine_names())}",
        "a generator call looks like 'fully_connected(4)'",
    ]


def _read(file: str) -> MachineSpec:
    text = read_text(file, "a topology file", bad_topology)
    stem = "stdin" if file == "-" else os.path.splitext(os.path.basename(file))[0]
    name = printable(stem)[:100]
    is_table = _is_table(text)
    has_keys = re.search(r"""(?m)^[ \t]*+["']?(version|gpus|name)["']?[ \t]*=""", text)
    if has_keys and not is_table and not re.match(r"\s*<", text):
        from msl.topology.machine_file import read_machine_file

        return read_machine_file(text, file, name)
    if not is_table and (re.match(r"\s*<", text) or "<system" in text):
        from msl.topology.nccl_xml import read_nccl_xml

        return read_nccl_xml(text, file, name)
    if re.search(r"GPU\d", text):
        from msl.topology.nvidia_smi import read_nvidia_smi

        return read_nvidia_smi(text, file, name)
    formats = "a machine file, the text of `nvidia-smi topo -m`, or NCCL or RCCL topology XML"
    problem = "this file describes no machine" if text.strip() else "this file is empty"
    raise bad_topology(problem, Site(file), f"give {formats}")


def _is_table(text: str) -> bool:
    """Rows decide, as a prompt can look like XML or TOML; but those two may quote a table."""
    from msl.topology.nvidia_smi import has_gpu_rows

    if re.search(r"<system[\s/>]", text):
        return False
    return has_gpu_rows(re.sub(r"""(?m)#.*|=[ \t]*+["'{].*""", "", text))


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
    builtin.dgx1,
    builtin.dgx_a100,
    builtin.amd4,
    builtin.amd8,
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
    if isinstance(node, ast.Name) and node.id in builtin.machine_names():
        return MachineTopology(builtin.built_in_machine(node.id))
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
