"""msl's topologies, with the methods and argument names that MSCCLang gives them."""

from collections.abc import Iterator

from msl import topology as native
from msl.topology import Switch
from msl.topology.topology import share_hardware, wiring_of

_DGX1_GPU_OF_RANK = 0, 3, 1, 2, 4, 7, 5, 6


class Topology(native.Topology):
    """A Topology with MSCCLang's methods, in whose names a "node" is a rank."""

    def num_nodes(self) -> int:
        return self.ranks

    def nodes(self) -> range:
        return range(self.ranks)

    def bandwidth_constraints(self) -> Iterator[Switch]:
        """Each link as a switch of its own, and then the switches."""
        for dst in self.nodes():
            for src in self.sources(dst):
                yield Switch([src], [dst], self.link(src, dst), f"{src}->{dst}")
        yield from self.switches


def fully_connected(num_nodes: int) -> Topology:
    return _adopted(native.fully_connected(num_nodes))


def ring(num_nodes: int) -> Topology:
    return _adopted(native.ring(num_nodes))


def line(num_nodes: int) -> Topology:
    return _adopted(native.line(num_nodes))


def star(num_nodes: int, non_blocking: bool = True) -> Topology:
    return _adopted(native.star(num_nodes, non_blocking))


def hub_and_spoke(num_nodes: int) -> Topology:
    return _adopted(native.hub_and_spoke(num_nodes))


def dgx1() -> Topology:
    """A DGX-1 as msccl-tools numbers it, which is not how the machine numbers its GPUs."""
    machine = native.dgx1()
    links = [[machine.link(src, dst) for src in _DGX1_GPU_OF_RANK] for dst in _DGX1_GPU_OF_RANK]
    return Topology(machine.name, links, node_count=machine.node_count)


def dgx_a100() -> Topology:
    return _adopted(native.dgx_a100())


def amd4() -> Topology:
    return _adopted(native.amd4())


def amd8() -> Topology:
    return _adopted(native.amd8())


def nvlink_only(nvidia_smi_topo: str | None = None) -> Topology:
    return _adopted(native.nvlink_only(nvidia_smi_topo))


def distributed_fully_connected(
    local_topology: native.Topology, num_copies: int, remote_bw: float
) -> Topology:
    return _adopted(native.distributed_fully_connected(local_topology, num_copies, remote_bw))


def distributed_hub_and_spoke(
    local_topology: native.Topology, num_copies: int, remote_bw: float
) -> Topology:
    return _adopted(native.distributed_hub_and_spoke(local_topology, num_copies, remote_bw))


def reverse_topology(topology: native.Topology) -> Topology:
    return _adopted(native.reverse_topology(topology))


def binarize_topology(topology: native.Topology) -> Topology:
    return _adopted(native.binarize_topology(topology))


def _adopted(topology: native.Topology) -> Topology:
    adopted = Topology(
        topology.name, topology.links, topology.switches, node_count=topology.node_count
    )
    share_hardware(adopted, topology, wiring_of(topology))
    return adopted
