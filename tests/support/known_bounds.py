"""Machines whose optimal throughput is known."""

from fractions import Fraction as F
from typing import NamedTuple

from msl.topology import Topology, load_topology
from msl.topology.builtin import built_in_machine
from msl.topology.machine import MachineSpec, Nic
from msl.topology.physical import MachineTopology


class Known(NamedTuple):
    """GB/s: of each rank's allgather shard, of allreduce, and of each pair in alltoall."""

    shard: F
    allreduce: F
    pair: F


KNOWN = {
    "boxes*2": Known(F(1), F(4), F(1, 4)),
    "dgx1*1": Known(F(150, 7), F(600, 7), F(75, 8)),
    "dgx2*1": Known(F(10), F(80), F(10)),
    "dgx_a100*1": Known(F(300, 7), F(1200, 7), F(300, 7)),
    "dgx_a100*2": Known(F(65, 3), F(520, 3), F(25, 8)),
    "dgx_a100*4": Known(F(25, 3), F(400, 3), F(25, 24)),
    "dgx_h100*2": Known(F(100, 3), F(800, 3), F(25, 4)),
    "dgx_h100*4": Known(F(500, 31), F(8000, 31), F(25, 12)),
    "mi300x*1": Known(F(64), F(256), F(64)),
    "mi250*1": Known(F(150, 7), F(1200, 7), F(75, 16)),
    "mi250*2": Known(F(166, 15), F(2656, 15), F(1)),
}


def known_machine(key: str) -> Topology:
    name, _, nodes = key.partition("*")
    if name == "boxes":
        box = MachineSpec("Box", 4, fabric="nvlink", switch_links=(1,) * 4, link_bandwidth=10)
        return _with_private_nics(box, 1).joined(int(nodes))
    if name == "mi250":
        return _with_private_nics(built_in_machine(name), 16).joined(int(nodes))
    return load_topology(name, int(nodes))


def _with_private_nics(machine: MachineSpec, bandwidth: float) -> Topology:
    nics = tuple(Nic(f"NIC {gpu}", (gpu,)) for gpu in range(machine.gpus))
    return MachineTopology(machine._replace(nics=nics, nic_bandwidth=bandwidth))
