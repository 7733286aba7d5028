"""All that NCCL knows of a communicator's hardware once its search is done."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from msl.diagnostics import bad_call
from msl.nccl.graphs import (
    DEFAULT_CC,
    BadField,
    NcclChannel,
    NcclGraph,
    NodeGraphs,
    Nodes,
    agreed,
    check_keys,
    checked_graph,
    default_graphs,
    equal_nodes,
)
from msl.nccl.search import search_graphs
from msl.nccl.settings import VERSION, check_version, version_assumption
from msl.support.arguments import public_call
from msl.support.units import checked_integer
from msl.topology import Topology
from msl.topology.load import as_topology

CPUS = "intel", "amd", "arm", "power"

Path = str | os.PathLike[str]


@dataclass(frozen=True, repr=False)
class Machine:
    """The ranks of one communicator as NCCL sees them. Make one with a class method.

    `source` says where the values came from, and what had to be assumed.
    """

    node_ranks: Nodes
    """GPU `d` of node `v` is rank `node_ranks[v][d]`."""
    cc: int
    """The compute capability, such as 80 for 8.0."""
    cpu: str
    graphs: tuple[NodeGraphs, ...]
    """The graphs of each node, or a single entry that stands for all nodes."""
    source: str = field(compare=False)
    logged_channels: tuple[NcclChannel, ...] = ()
    logged_settings: tuple[tuple[str, str], ...] = ()
    switch_algorithms: tuple[str, ...] = ()
    """NVLS and CollNet, where NCCL found them usable."""
    cuda: str | None = None

    def __post_init__(self) -> None:
        if checked_integer(self.cc, "cc", 1) < 30:
            raise bad_call("bad-argument", f"cc is {self.cc}; write 80 for compute capability 8.0")
        if self.cpu not in CPUS:
            raise bad_call("bad-argument", f"cpu is {self.cpu!r:.60}; use {', '.join(CPUS)}")

    @staticmethod
    @public_call
    def from_dict(description: Mapping[str, Any]) -> "Machine":
        """Equal nodes, from `nodes`, `ranks_per_node`, `cc`, `cpu`, `ring_graph` and `tree_graph`.

        Each graph has a dump's attributes, and `orderings`: the GPUs of each channel, in order.
        """
        required = ["nodes", "ranks_per_node", "cc", "ring_graph", "tree_graph"]
        place = "the machine"
        try:
            check_keys(description, required, ["cpu", "version", "cuda", "graph_file"])
            check_version(description.get("version", VERSION))
            size = checked_integer(description["ranks_per_node"], "ranks_per_node", 1)
            nodes = equal_nodes(checked_integer(description["nodes"], "nodes", 1), size)
            place = "ring_graph"
            ring = checked_graph(description[place], size, is_ring=True)
            place = "tree_graph"
            tree = checked_graph(description[place], size, is_ring=False)
        except BadField as bad:
            raise bad_call("bad-argument", f"in {place}, {bad}") from None
        cc, cpu = description["cc"], description.get("cpu", CPUS[0])
        cuda = str(description["cuda"]) if "cuda" in description else None
        return Machine(nodes, cc, cpu, (NodeGraphs(ring, tree),), "a dict", cuda=cuda)

    @staticmethod
    @public_call
    def from_graph_dump(
        files: Path | Sequence[Path],
        *,
        nodes: int | None = None,
        cc: int = DEFAULT_CC,
        cpu: str = CPUS[0],
        devices: Sequence[int] | None = None,
        version: str | None = None,
    ) -> "Machine":
        """From `NCCL_GRAPH_DUMP_FILE`: one file for `nodes` equal nodes, or a file for each node.

        `devices` are those of a node's ranks, in rank order; by default they rise with the rank.
        """
        from msl.nccl.dumps import LATER_RELEASES, read_dump

        if version is not None:
            check_version(version)
        if devices is not None:
            if not isinstance(devices, Iterable):
                raise bad_call("bad-argument", f"devices must be a list, not {devices!r:.60}")
            devices = [checked_integer(device, "a device", 0) for device in devices]
        paths = _paths(files)
        count = len(paths) if nodes is None else checked_integer(nodes, "nodes", 1)
        dumps = [read_dump(path, devices, version is not None) for path in paths]
        sizes = {len(dump.graphs.ring.orderings[0]) for dump in dumps}
        if len(paths) not in (1, count) or len(sizes) > 1:
            wanted = f"one dump, or one for each of the {count} nodes with equally many GPUs"
            raise bad_call("bad-argument", f"give {wanted}")
        source = f"graph dump {', '.join(paths)}, taken for cc {cc} and {cpu} CPUs"
        if any(dump.is_later for dump in dumps):
            source += f"; {version_assumption(LATER_RELEASES)}"
        return Machine(
            equal_nodes(count, sizes.pop()),
            cc,
            cpu,
            tuple(dump.graphs for dump in dumps),
            source,
            switch_algorithms=("NVLS",) if all(dump.has_nvls for dump in dumps) else (),
        )

    @staticmethod
    @public_call
    def from_log(
        files: Path | Sequence[Path],
        *,
        cc: int = DEFAULT_CC,
        cpu: str = CPUS[0],
        communicator: int | None = None,
        version: str | None = None,
    ) -> "Machine":
        """From what all ranks printed under `NCCL_DEBUG=INFO`, in one file or several.

        `communicator` picks one of several, counting from 1 in the order of their first lines.
        A log of a release that does not compute as 2.19.3 does needs `version="2.19.3"`.
        """
        from msl.nccl.logs import read_logs

        if version is not None:
            check_version(version)
        paths = _paths(files)
        log = read_logs(paths, communicator, version is not None)
        source = f"log {paths[0]}, taken for cc {cc} and {cpu} CPUs"
        if log.cpus - {cpu}:
            source += f", although it shows {' and '.join(sorted(log.cpus))} CPUs"
        return Machine(
            log.node_ranks,
            cc,
            cpu,
            (log.graphs,),
            "; ".join([source, *log.remarks]),
            logged_channels=log.channels,
            logged_settings=log.settings,
            switch_algorithms=("NVLS",) if log.has_nvls else (),
            cuda=log.cuda,
        )

    @staticmethod
    @public_call
    def from_topology(topology: Topology | Path, *, nodes: int | None = None) -> "Machine":
        """What NCCL's search would plausibly find on an NVIDIA machine. Its rings may differ."""
        topology = as_topology(topology, nodes)
        machine = searched_machine(topology)
        if machine is None:
            problem = f"{topology.name} is not a machine of NVIDIA GPUs that a ring can pass"
            raise bad_call("not-emulated", problem)
        return machine

    @staticmethod
    @public_call
    def default(ranks: int, *, nodes: int = 1) -> "Machine":
        """`ranks` A100s on NVSwitch, shared equally among `nodes` nodes with AMD CPUs.

        One node has 12 channels of 20 GB/s, all in rank order. Several have a channel of 24 GB/s
        for each GPU of a node, up to 8, which starts at that GPU and goes round in order.
        """
        size, left = divmod(checked_integer(ranks, "ranks", 1), checked_integer(nodes, "nodes", 1))
        if left:
            raise bad_call("bad-argument", f"{ranks} ranks do not divide into {nodes} equal nodes")
        node_ranks = equal_nodes(nodes, size)
        graphs = default_graphs(nodes, size)
        return Machine(node_ranks, DEFAULT_CC, "amd", (graphs,), "the default, A100s on NVSwitch")

    @cached_property
    def ranks(self) -> int:
        return sum(map(len, self.node_ranks))

    @property
    def nodes(self) -> int:
        return len(self.node_ranks)

    @cached_property
    def ring_graph(self) -> NcclGraph:
        return agreed([graphs.ring for graphs in self.graphs])

    @cached_property
    def tree_graph(self) -> NcclGraph:
        return agreed([graphs.tree for graphs in self.graphs])

    @property
    def search_channels(self) -> int:
        """The number of channels that the search found, before NCCL doubles them."""
        return min(len(self.ring_graph.orderings), len(self.tree_graph.orderings))

    @property
    def tree_depth(self) -> int:
        """NCCL's estimate of the depth of its trees, which sets their chunk size."""
        return self.ranks // self.nodes - 2 + self.nodes.bit_length()

    def __repr__(self) -> str:
        sizes = [len(node) for node in self.node_ranks]
        shape = f"{self.nodes}x{sizes[0]}" if len(set(sizes)) == 1 else "+".join(map(str, sizes))
        return f"<Machine of {shape} GPUs, from {self.source}>"


def searched_machine(topology: Topology) -> Machine | None:
    """What `Machine.from_topology` returns, or None where that raises an error."""
    found = search_graphs(topology)
    if found is None:
        return None
    return Machine(found.node_ranks, found.cc, found.cpu, (found.graphs,), found.source)


def with_node_ranks(machine: Machine, node_ranks: Sequence[Sequence[int]]) -> Machine:
    """A machine of the same equal nodes, with the ranks spread over them in another way."""
    return replace(machine, node_ranks=tuple(sorted(map(tuple, node_ranks), key=min)))


def _paths(files: Path | Sequence[Path]) -> list[str]:
    listed = list(files) if isinstance(files, list | tuple) else [files]
    paths = [os.fspath(file) for file in listed if isinstance(file, str | os.PathLike)]
    if not paths or len(paths) < len(listed):
        raise bad_call("bad-argument", f"expected a path or a list of paths, not {files!r:.60}")
    return paths
