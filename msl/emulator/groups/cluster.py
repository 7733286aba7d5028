"""What the groups of a job share: its machines, settings and loaded files, and the acting rank."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from msl.activation import MANIFEST, SCHEDULES, read_manifest
from msl.backends.executable import Executable
from msl.backends.msccl.targets import target_named
from msl.diagnostics import MslError, bad_call, plural, spans, wrong_type
from msl.emulator.calls import PreparedFile
from msl.loader.sources import Source, load_executable
from msl.nccl.communicator import Communicator
from msl.nccl.graphs import Nodes, equal_nodes
from msl.nccl.machine import Machine, with_node_ranks
from msl.nccl.settings import check_size, integer_setting
from msl.nccl.tuning import protocol_is_enabled
from msl.support.arguments import as_list
from msl.support.units import checked_integer
from msl.topology import Topology
from msl.topology.load import MachineLike, as_topology

Schedules = Source | Iterable[Source]
Machines = Machine | MachineLike | Callable[[list[int]], Machine | MachineLike]
"""The machine of all the ranks, or a function from a group's global ranks to its machine."""

_LL128_BY_DEFAULT = 70, 80
"""The compute capabilities on which a runtime that gates protocols trusts LL128."""


class CallRequest(NamedTuple):
    """A call as the runtime's selector sees it. `size` is in bytes, as nccl-tests prints it."""

    collective: str
    size: int
    element_bytes: int
    inplace: bool
    op: str = "sum"


class LoadedRuntime:
    """An MSCCL runtime with its loaded files.

    Giving it `schedules` stands for setting the variables that load and enable them.
    """

    def __init__(self, schedules: Schedules, target: str | None) -> None:
        sources: list[Source] = []
        self.env: dict[str, str] = {}
        """What a bundle sets besides its paths."""
        for source in as_list(schedules):
            if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
                sources.append(source)
            elif (Path(source) / MANIFEST).exists():
                manifest = read_manifest(Path(source))
                target, environment = target or manifest.get("target"), manifest["environment"]
                self.env |= environment["values"]
                for part in next(iter(environment["paths"].values()), ()):
                    sources += (
                        _files_in(Path(source)) if part == SCHEDULES else [Path(source, part)]
                    )
            else:
                sources += _files_in(Path(source))
        self.files: list[Executable] = []
        for source in sources:
            self.files.append(load_executable(source, target))
            target = self.files[0].target.name
        self.target = target_named(target or "msccl")
        self._prepared: dict[tuple[Executable, bool], PreparedFile] = {}
        self._drop_bad_files()
        are_paths = all(isinstance(source, str | os.PathLike) for source in sources)
        if are_paths and self.target.reads_folder:
            self.files.sort(key=lambda file: os.fsencode(os.path.basename(file.name)))

    def loaded_by(self, ranks: int) -> list[Executable]:
        """The files of a communicator of `ranks` ranks, first choice first."""
        fitting = [file for file in self.files if file.signature.ranks == ranks]
        maximum = self.target.max_files
        if ignored := ", ".join(file.name for file in fitting[maximum:]):
            problem = (
                f"{self.target.name} loads {plural(maximum, 'file')} at most, so not {ignored}"
            )
            warnings.warn(problem, stacklevel=2)
        return fitting[:maximum]

    def select(
        self, files: list[Executable], request: CallRequest, communicator: Communicator
    ) -> tuple[Executable | None, list[str]]:
        """The file that runs the call, if any, and why each earlier one of its kind does not."""
        matches, reasons = [], []
        for file in files:
            if self.target.collective_named(file.signature.runtime_call) != request.collective:
                continue
            if not (reason := self._why_not_selected(file, request, communicator)):
                matches.append(file)
            elif not matches:
                reasons.append(f"{file.name}: {reason}")
        if len(matches) > 1 and not self.target.has_file_order:
            problem = f"both {matches[0].name} and {matches[1].name} match this call"
            reason = f"{self.target.name} takes them in the disk's own order; keep ranges disjoint"
            raise bad_call("ambiguous-schedules", problem, reason)
        return (matches[0] if matches else None), reasons

    def prepared(self, file: Executable, inplace: bool) -> PreparedFile:
        """One of the files, which is prepared only once for all the calls of all groups."""
        if (file, inplace) not in self._prepared:
            self._prepared[file, inplace] = PreparedFile(file, inplace)
        return self._prepared[file, inplace]

    def _why_not_selected(
        self, file: Executable, request: CallRequest, communicator: Communicator
    ) -> str | None:
        collective, size, element_bytes, inplace, op = request
        target, settings, machine = self.target, communicator.settings, communicator.machine
        if target.switch and not integer_setting(communicator.env, target.switch, 1):
            return f"{target.switch} is 0"
        is_listed = settings.algorithms is None or "MSCCL" in settings.algorithms
        if target.needs_nccl_algo and collective == "allreduce" and not is_listed:
            return "NCCL_ALGO does not list MSCCL"
        if target.gates_protocols and collective != "alltoall":
            protocol = file.resources.protocol
            is_enabled = protocol_is_enabled(machine, settings, collective, "Ring", protocol)
            if protocol == "LL128" and settings.protocols is None:
                is_enabled = is_enabled and machine.cc in _LL128_BY_DEFAULT
            if not is_enabled:
                return f"{protocol} is not enabled; list it in NCCL_PROTO"
        if op == "avg":
            return "a file never runs an average"
        return file.why_not_selected(size, element_bytes, inplace)

    def _drop_bad_files(self) -> None:
        """A runtime that is given a list goes on without a bad file, and the others stop."""
        kept = []
        for file in self.files:
            faults = [fault.diagnostic for fault in file.faults if fault.code == "load"]
            if not faults:
                kept.append(file)
            elif not self.target.reads_folder:
                problem = f"{self.target.name} goes on without {file.name}: {faults[0].message}"
                warnings.warn(problem, stacklevel=2)
            else:
                raise MslError(*faults)
        self.files = kept


def _files_in(folder: Path) -> list[Path]:
    folder = folder / SCHEDULES if (folder / SCHEDULES).is_dir() else folder
    if not (files := sorted(path for path in folder.iterdir() if path.is_file())):
        raise bad_call("no-input", f"there are no schedules in {folder}")
    return files


@dataclass(frozen=True)
class Cluster:
    """The machines, settings and runtime that a group is made with.

    If `machine` is not a function, it is the machine of `machine_ranks`.
    """

    machine: Machine | Callable[[list[int]], Machine | MachineLike] | None = None
    machine_ranks: tuple[int, ...] = ()
    env: Mapping[str, object] = field(default_factory=dict)
    runtime: LoadedRuntime | None = None
    ranks_per_node: int = 8
    graph_dumps: str | os.PathLike[str] = "."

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
            cluster = replace(cluster, runtime=LoadedRuntime(schedules, target))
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
        return with_node_ranks(
            node, spread if fits else equal_nodes(len(ranks) // node.ranks, node.ranks)
        )


def _checked(machine: object, ranks: Sequence[int]) -> Machine:
    """`machine` as a Machine of `ranks`. A single node is joined as often as they need."""
    if isinstance(machine, Topology | str | os.PathLike):
        topology = as_topology(machine)
        is_one_node = topology.node_count in (None, 1)
        nodes = max(1, len(ranks) // topology.ranks) if is_one_node else None
        machine = Machine.from_topology(topology, nodes=nodes)
    if not isinstance(machine, Machine):
        advice = "make one with Machine.from_dict, from_graph_dump, from_log or from_topology"
        raise wrong_type("machine", "a Machine, a name or a Topology", machine, advice)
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
        return with_node_ranks(machine, nodes)
    problem = f"tree_structure, with nodes of {sizes!r:.60} ranks, does not fit {machine!r}"
    raise bad_call("bad-argument", problem)


def checked_ranks(ranks: Any) -> list[int]:
    try:
        check_size(len(ranks))
    except TypeError:
        raise bad_call("bad-argument", f"ranks must be a list, not {ranks!r:.60}") from None
    listed = [checked_integer(rank, "a rank", minimum=0) for rank in ranks]
    if not listed or len(set(listed)) < len(listed):
        raise bad_call("bad-argument", f"give one rank or more, each once, not {listed!r:.100}")
    return listed


@dataclass
class World:
    """The emulated job. `size` is None until `init_process_group`."""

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
    """Makes `rank` the current rank, for the calling thread alone."""
    before = getattr(_acting, "rank", None)
    _acting.rank = rank
    try:
        yield
    finally:
        _acting.rank = before
