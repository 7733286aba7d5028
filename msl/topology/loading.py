"""Turns what a user calls a machine into a topology: a name, a generator call or a file."""

import os
import re

from msl.diagnostics import Site, bad_call
from msl.support.inputs import read_text
from msl.topology.links import Topology
from msl.topology.machine import Machine, bad_topology, printable
from msl.topology.machines import built_in_machine, machine_names
from msl.topology.physical import MachineTopology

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
        from msl.topology.calls import called_generator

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

    from msl.topology.calls import GENERATORS

    calls = [f"{name}(...)" for name in GENERATORS]
    close = get_close_matches(text[:200].lower(), machine_names() + calls, 1)
    return [
        *(f"did you mean {name}?" for name in close),
        f"the machines are {', '.join(machine_names())}",
        "a generator call looks like 'fully_connected(4)'",
    ]


def _read(file: str) -> Machine:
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
    from msl.topology.smi_table import has_gpu_rows

    if re.search(r"<system[\s/>]", text):
        return False
    return has_gpu_rows(re.sub(r"""(?m)#.*|=[ \t]*+["'{].*""", "", text))
