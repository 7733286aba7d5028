"""What the groups of a job share: its machines, settings and schedules, and the acting rank."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from msl.diagnostics import bad_call, plural, spans
from msl.emulator.runtime import Runtime, Schedules
from msl.nccl.machine import Machine, Nodes, Path, equal_nodes
from msl.nccl.settings import check_size
from msl.support.units import whole_number

Machines = Machine | Callable[[list[int]], Machine]
"""That of all the ranks, or a function that gives that of any group from its global ranks."""


@dataclass(frozen=True)
class Cluster:
    """`machine`, if it is not a function, is that of `machine_ranks`."""

    machine: Machines | None = None
    machine_ranks: tuple[int, ...] = ()
    env: Mapping[str, object] = field(default_factory=dict)
    runtime: Runtime | None = None
    ranks_per_node: int = 8
    graph_dumps: Path = "."

    def with_options(
        self,
        ranks: Sequence[int],
        machine: Machines | None,
        env: Mapping[str, object] | None,
        schedules: Schedules | None,
        target: str | None,
    ) -> "Cluster":
        """Each option that is given for `ranks` replaces this cluster's."""
        cluster = self
        if machine is not None:
            given = machine if callable(machine) else _checked(machine, ranks)
            cluster = replace(cluster, machine=given, machine_ranks=tuple(sorted(ranks)))
        if env is not None:
            if not isinstance(env, Mapping):
                raise bad_call("bad-argument", f"env must be a dict of variables, not {env!r:.60}")
            cluster = replace(cluster, env=dict(env))
        if schedules is not None:
            cluster = replace(cluster, runtime=Runtime(schedules, target))
        elif target is not None:
            raise bad_call("bad-argument", "target is the runtime for schedules; give those too")
        return cluster

    def machine_of(self, ranks: Sequence[int], nodes: Nodes | None = None) -> Machine:
        """The given machine, or else the group's dump, or else the default.

        `nodes` lists each node's ranks within the group, where the caller knows them.
        """
        if callable(self.machine):
            return _on_nodes(_checked(self.machine(list(ranks)), ranks), nodes)
        if self.machine and sorted(ranks) == list(self.machine_ranks):
            return _on_nodes(self.machine, nodes)
        spread = nodes or self._nodes_of(ranks)
        dump = os.path.join(self.graph_dumps, f"ncclgraph_{'_'.join(map(str, ranks))}.xml")
        if os.path.isfile(dump):
            return _on_nodes(self._dumped(dump, ranks, spread), nodes)
        if len(set(map(len, spread))) > 1:
            spread = nodes or equal_nodes(1, len(ranks))
        return _on_nodes(Machine.default(len(ranks), nodes=len(spread)), spread)

    def _nodes_of(self, ranks: Sequence[int]) -> Nodes:
        hosts = self.machine.node_ranks if isinstance(self.machine, Machine) else ()
        host_of = {self.machine_ranks[r]: host for host, held in enumerate(hosts) for r in held}
        nodes: dict[tuple[bool, int], list[int]] = {}
        for member, rank in sorted(enumerate(ranks), key=lambda pair: pair[1]):
            host = rank in host_of, host_of.get(rank, rank // self.ranks_per_node)
            nodes.setdefault(host, []).append(member)
        return tuple(map(tuple, nodes.values()))

    def _dumped(self, dump: str, ranks: Sequence[int], spread: Nodes) -> Machine:
        hardware: dict[str, Any] = {}
        if isinstance(self.machine, Machine):
            hardware = {"cc": self.machine.cc, "cpu": self.machine.cpu}
        node = Machine.from_graph_dump(dump, **hardware)
        if len(ranks) % node.ranks:
            problem = f"{dump} is of a node of {node.ranks} GPUs, but names {len(ranks)} ranks"
            raise bad_call("bad-graph-dump", problem)
        fits = all(len(members) == node.ranks for members in spread)
        return node._holding(spread if fits else equal_nodes(len(ranks) // node.ranks, node.ranks))


def _checked(machine: object, ranks: Sequence[int]) -> Machine:
    if not isinstance(machine, Machine):
        advice = "make one with Machine.from_dict, from_graph_dump, from_log or from_topology"
        raise bad_call("bad-argument", f"expected a Machine, not {machine!r:.60}", advice)
    if machine.ranks != len(ranks):
        problem = f"the machine has {plural(machine.ranks, 'rank')}, not the {len(ranks)}"
        raise bad_call("bad-argument", f"{problem} of ranks {spans(ranks)}")
    return machine


def _on_nodes(machine: Machine, nodes: Nodes | None) -> Machine:
    if nodes is None:
        return machine
    sizes = [len(members) for members in nodes]
    if machine.logged_channels:  # its channels are in ranks already, and cannot be moved
        if sorted(map(sorted, nodes)) == sorted(map(list, machine.node_ranks)):
            return machine
    elif sizes == [len(members) for members in machine.node_ranks]:
        return machine._holding(nodes)
    problem = f"tree_structure, with nodes of {sizes!r:.60} ranks, does not fit {machine!r}"
    raise bad_call("bad-argument", problem)


def checked_ranks(ranks: Any) -> list[int]:
    try:
        check_size(len(ranks))
    except TypeError:
        raise bad_call("bad-argument", f"ranks must be a list, not {ranks!r:.60}") from None
    listed = [whole_number(rank, "a rank", least=0) for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise bad_call("bad-argument", f"give one rank or more, each once, not {listed!r:.100}")
    return listed


@dataclass
class World:
    """`size` is None until `init_process_group`."""

    size: int | None = None
    cluster: Cluster = field(default_factory=Cluster)
    rank: int = 0

    def check_holds(self, ranks: Sequence[int]) -> None:
        if self.size is not None and max(ranks) >= self.size:
            problem = f"rank {max(ranks)} is out of range in a world of {plural(self.size, 'rank')}"
            raise bad_call("bad-argument", problem)


world = World()
_acting = threading.local()


def current_rank() -> int:
    rank: int | None = getattr(_acting, "rank", None)
    return world.rank if rank is None else rank


@contextmanager
def acting_as(rank: int) -> Iterator[None]:
    """For the calling thread alone."""
    before, _acting.rank = getattr(_acting, "rank", None), rank
    try:
        yield
    finally:
        _acting.rank = before
