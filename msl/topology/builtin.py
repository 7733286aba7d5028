"""The built-in machines, read from the files in `msl.topologies`."""

import os
from importlib import import_module

from msl.diagnostics import wrong_type
from msl.support.arguments import public_call
from msl.support.outputs import record_input
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.topology import Topology

_FOLDER = import_module("msl.topologies").__path__[0]


@public_call
def dgx1() -> Topology:
    """The NVLinks of a DGX-1 with V100s, numbered as `nvidia-smi` numbers its GPUs."""
    return without_pcie(built_in_machine("dgx1"))


@public_call
def dgx_a100() -> Topology:
    """The 8 GPUs of a DGX A100, each with 12 NVLinks into the switch fabric."""
    return MachineTopology(built_in_machine("dgx_a100"))


@public_call
def amd4() -> Topology:
    """Four AMD GPUs in a square."""
    return without_pcie(built_in_machine("amd4"))


@public_call
def amd8() -> Topology:
    """Eight AMD GPUs, all linked, some pairs more strongly."""
    return without_pcie(built_in_machine("amd8"))


def machine_names() -> list[str]:
    """The names of the built-in machines."""
    files = os.listdir(_FOLDER)
    return sorted(file.removesuffix(".toml") for file in files if file.endswith(".toml"))


def built_in_machine(name: str) -> MachineSpec:
    """The description in the built-in machine file `name`."""
    from msl.topology.machine_file import read_machine_file

    path = os.path.join(_FOLDER, f"{name}.toml")
    record_input(path)
    with open(path, encoding="utf-8") as file:
        return read_machine_file(file.read(), path, name)


def without_pcie(machine: MachineSpec) -> Topology:
    """The machine's NVLinks or xGMI links alone."""
    return MachineTopology(machine.with_origin("pcie_bandwidth", "source", "left out", 0.0))


@public_call
def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    """A link of k wherever the text has `NVk`. Without text, it runs `nvidia-smi topo -m`."""
    from msl.topology.nvidia_smi import read_nvidia_smi, run_nvidia_smi  # late, for start-up

    if not isinstance(nvidia_smi_topo, str | None):
        advice = "load_topology reads a file of it"
        raise wrong_type("nvidia_smi_topo", "the text of the table", nvidia_smi_topo, advice)
    text = run_nvidia_smi() if nvidia_smi_topo is None else nvidia_smi_topo
    return without_pcie(read_nvidia_smi(text, None, "NVLinkOnly"))
