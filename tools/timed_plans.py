"""The published times of MSCCL++, each with a plan that does what was timed.

The executor's own series are given the vendor's file, or a plan of its shape where none was
published. A hand-written kernel is given a plan that moves the data as the kernel does.
"""

import csv
import json
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from msl.backends.executable import Executable
from msl.backends.target import CompileOptions
from msl.lang.program import trace_of
from msl.loader.scripts import load_for_compile
from msl.pipeline import compile_trace, executable_of, read_executables
from msl.simulator.one_sided import OneSidedModel, one_sided_model
from msl.topology import Topology, load_topology
from msl.topology.subsets import Parts
from tools.plan_corpus import read_plan_file

GPUS = 8
KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30

_Json = dict[str, Any]


class Series(NamedTuple):
    """The rows of timings.csv whose source and algorithm end as given, within a range of sizes."""

    machine: str
    ranks: int
    source: str
    algorithm: str
    plan: str
    smallest: int = 0
    largest: int = 4 * GIB
    collective: str = "allreduce"


class TimedCall(NamedTuple):
    """One published time. `series` names its source and algorithm, and `shape` its kind of plan."""

    source: str
    series: str
    shape: str
    is_executor: bool
    model: OneSidedModel
    size: int
    time_us: float


_HIERARCHICAL, _RESULTS = "default hierarchical packets", "docs/dsl/results.md"
_SMALL, _LARGE = "default_allreduce_2nodes_1K_64K", "default_allreduce_2nodes_128K_2M"
_SWITCH = "single_allreduce_nvls_zero_copy_8"
_V4, _V5 = "perf_ndmv4.jsonl", "perf_ndmv5.jsonl"
FITTED = (
    Series("dgx_h100", 16, "pull/677", _HIERARCHICAL, _SMALL, largest=64 * KIB),
    Series("dgx_h100", 16, "pull/677", _HIERARCHICAL, _LARGE, 128 * KIB),
    Series("dgx_h100", 16, _RESULTS, _HIERARCHICAL, _SMALL, largest=64 * KIB),
    Series("dgx_h100", 16, _RESULTS, _HIERARCHICAL, _LARGE, 128 * KIB),
    Series("dgx_h100", 32, "pull/794", "57 blocks", "hierarchical, 57"),
    Series("dgx_h100", 32, "pull/794", "29 blocks", "hierarchical, 29"),
    Series("dgx_h100", 8, _RESULTS, "NVLS zero-copy", _SWITCH),
    Series("dgx_h100", 8, "pull/647", "new small-message kernel", "one-shot"),
    Series("dgx_h100", 8, _V5, "kernel 6", "two-shot"),
    # Its small sizes were not timed in a graph.
    Series("dgx_h100", 8, "pull/338", "allreduce6, fp16", _SWITCH, 16 * MIB),
    Series("dgx_a100", 8, _V4, "kernel 6", "two-shot"),
    Series("dgx_a100", 8, _V4, "kernel 5", "zero-copy"),
    Series("dgx_a100", 8, "README.md", "best kernel", "zero-copy", 16 * MIB),
    Series("mi300x", 8, "pull/736", "default, half", "one-shot", largest=4 * KIB),
    Series("mi300x", 8, "pull/736", "default, half", "two-shot", 32 * KIB, MIB),
    Series("mi300x", 8, "pull/736", "default, half", "zero-copy", 8 * MIB),
)
CHECKED = (
    Series("dgx_h100", 8, "pull/507", "zero-copy at large sizes", _SWITCH, 128 * KIB),
    Series("dgx_h100", 8, "pull/507", "through scratch at large sizes", "staged switch", 2 * MIB),
    Series("dgx_h100", 8, "pull/22734", "in a graph", "two-shot", 32 * KIB, MIB),
    Series("dgx_h100", 16, _V5, "kernel 2", "hierarchical, 8"),
    Series("dgx_h100", 16, _V5, "kernel 0", "alltoall", collective="alltoall"),
    Series("dgx_a100", 8, "pull/169", "kernel 6", "two-shot"),
    Series("dgx_a100", 8, "pull/169", "kernel 5", "zero-copy"),
    Series("dgx_a100", 8, _V4, "kernel 1", "allgather", collective="allgather"),
    Series("dgx_a100", 8, _V4, "kernel 1", "alltoall", collective="alltoall"),
    Series("dgx_a100", 16, _V4, "kernel 2", "hierarchical, 8"),
    Series("dgx_a100", 16, _V4, "kernel 0", "alltoall", collective="alltoall"),
    Series("gb200_nvl72", 4, "pull/747", "rsag_zero_copy", "zero-copy"),
)
"""Hand-written kernels that no fit sees: their GPUs are not stated, their shapes are only roughly
known, or their machine borrows its constants."""


def timed_calls(folder: Path, machine: str, among: Iterable[Series]) -> list[TimedCall]:
    """The times of `machine` in `folder`, which holds timings.csv and the vendor's plans."""
    with (folder / "timings.csv").open(encoding="utf-8", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["implementation"] != "nccl"]
    return [
        TimedCall(
            series.source,
            f"{series.source}, {series.collective}, {series.ranks} ranks, {row['algorithm']}",
            "across nodes" if series.ranks > GPUS else series.plan,
            row["implementation"] == "plan",
            _model(folder, series.plan, machine, series.ranks),
            int(row["size_bytes"]),
            float(row["time_us"]),
        )
        for series in among
        if series.machine == machine
        for row in rows
        if row["source"].endswith(series.source)
        and row["algorithm"].endswith(series.algorithm)
        and (row["collective"], row["ranks"]) == (series.collective, str(series.ranks))
        and series.smallest <= int(row["size_bytes"]) <= series.largest
    ]


@cache
def _model(folder: Path, plan: str, machine: str, ranks: int) -> OneSidedModel:
    nodes = max(1, ranks // GPUS)
    topology = load_topology(machine, nodes)
    if ranks < topology.ranks:
        topology = Parts(topology).of([range(ranks)])[0].topology
    makers: dict[str, Callable[[], Executable]] = {
        "hierarchical, 57": partial(hierarchical, nodes, 8),
        "hierarchical, 29": partial(hierarchical, nodes, 4),
        "hierarchical, 8": partial(hierarchical, nodes, 1),
        "two-shot": partial(two_shot, 8),
        "one-shot": partial(one_shot, 28),
        "zero-copy": partial(plain, "allreduce_allpairs", 64, topology),
        "staged switch": partial(plain, "allreduce_allpairs", 8, topology, staged_switch=True),
        "allgather": partial(plain, "allgather_allpairs", 32, topology),
        "alltoall": partial(plain, "alltoall_direct", 4, topology),
    }
    if plan in makers:
        executable = makers[plan]()
    else:
        executable = _read(read_plan_file(folder / f"{plan}.json.xz"), plan)
    model = one_sided_model(executable, topology)
    assert model
    return model


def plain(name: str, instances: int, topology: Topology, staged_switch: bool = False) -> Executable:
    """An algorithm of the library, zero-copy by default, in enough threadblocks to fill links."""
    options = CompileOptions(
        "mscclpp", max_bytes=GIB, zero_copy=not staged_switch, switch=staged_switch
    )
    return compiled(name, "Simple", instances, options, topology)


def compiled(
    name: str, protocol: str, instances: int, options: CompileOptions, topology: Topology
) -> Executable:
    arguments = [f"--protocol={protocol}", f"--instances={instances}"]
    program = load_for_compile(name, arguments, lambda: options, topology=topology)
    return executable_of(compile_trace(trace_of(program), options))


def one_shot(threadblocks: int) -> Executable:
    """Every rank sends its whole buffer to each peer as packets, and sums what it receives."""

    def blocks_of(rank: "_Rank") -> Iterable[list[_Json]]:
        sources = [_input(0) for _ in rank.peers]
        slots = [rank.remote(peer, rank.number) for peer in rank.peers]
        received = [_input(0), *map(_scratch, rank.peers)]
        for number in range(threadblocks):
            yield [
                _operation("ppkt", sources, slots, number, threadblocks),
                _operation("repkt", received, [_input(0)], number, threadblocks),
            ]

    return _packet_plan(1, 1, GPUS, blocks_of)


def two_shot(per_peer: int) -> Executable:
    """`per_peer` threadblocks exchange packets with each peer, and all sum the rank's share."""

    def blocks_of(rank: "_Rank") -> Iterable[list[_Json]]:
        own, count = rank.number, per_peer * len(rank.peers)
        received = [_input(own), *map(_scratch, rank.peers)]
        results = [_input(own), *(rank.remote(peer, GPUS + own) for peer in rank.peers)]
        for number in range(count):
            peer, part = rank.peers[number // per_peer], (number % per_peer, per_peer)
            yield [
                _operation("ppkt", [_input(peer)], [rank.remote(peer, own)], *part),
                _operation("respkt", received, results, number, count),
                _operation("upkt", [_scratch(GPUS + peer)], [_input(peer)], *part),
            ]

    return _packet_plan(1, GPUS, 2 * GPUS, blocks_of)


def hierarchical(nodes: int, per_peer: int) -> Executable:
    """The shape of the vendor's allreduce: sums in each node, and then all pairs across nodes."""
    node_sums, results = GPUS, GPUS + nodes  # where their slots in scratch begin

    def blocks_of(rank: "_Rank") -> Iterable[list[_Json]]:
        node, own = divmod(rank.number, GPUS)
        count = per_peer * len(rank.peers)
        barrier = {"name": "barrier", "barrier_id": 0, "num_threadblocks": count + 1}
        slots = [rank.remote(twin, node_sums + node) for twin in rank.twins]
        across = _operation("ppkt", [_scratch(own) for _ in slots], slots, 0, 1)
        yield [barrier, across | {"channel_type": "port", "channel_ids": list(range(nodes - 1))}]
        from_peers = [_input(own), *(_scratch(peer % GPUS) for peer in rank.peers)]
        from_nodes = [_input(own), *(_scratch(node_sums + twin // GPUS) for twin in rank.twins)]
        total = _scratch(results + own)
        for number in range(count):
            peer, part = rank.peers[number // per_peer], (number % per_peer, per_peer)
            place = peer % GPUS
            yield [
                _operation("ppkt", [_input(place)], [rank.remote(peer, own)], *part),
                _operation("recpkt", from_peers, [_input(own), _scratch(own)], number, count),
                barrier,
                _operation("recpkt", from_nodes, [_input(own), total], number, count),
                _operation("rppkt", [total], [rank.remote(peer, results + own)], *part),
                _operation("upkt", [_scratch(results + place)], [_input(place)], *part),
            ]

    return _packet_plan(nodes, GPUS, results + GPUS, blocks_of)


class _Rank:
    """A rank with its `peers` in the node, and its `twins` at the same place in other nodes."""

    def __init__(self, number: int, nodes: int) -> None:
        self.number = number
        first = number - number % GPUS
        self.peers = [peer for peer in range(first, first + GPUS) if peer != number]
        self.twins = [twin for twin in range(number % GPUS, nodes * GPUS, GPUS) if twin != number]

    def remote(self, peer: int, slot: int) -> _Json:
        table = self.peers if peer in self.peers else self.twins
        return {"buffer_id": table.index(peer), "index": slot, "size": 1}

    def tables(self, blocks: Iterable[list[_Json]]) -> _Json:
        """Every threadblock lists all the rank's channels and remote buffers."""
        reached = [*self.peers, *self.twins]
        kinds = {"memory": self.peers, "port": self.twins}
        in_each_block = {
            "channels": [{"channel_type": "port", "channel_ids": list(range(len(self.twins)))}],
            "remote_buffer_refs": [
                {"access_channel_type": kind, "remote_buffer_ids": list(map(reached.index, ranks))}
                for kind, ranks in kinds.items()
            ],
        }
        return {
            "channels": [{"channel_type": "port", "connected_to": self.twins}],
            "remote_buffers": [
                {"rank": rank, "type": "s", "access_channel_types": [kind]}
                for kind, ranks in kinds.items()
                for rank in ranks
            ],
            "threadblocks": [{"id": n, "ops": ops} | in_each_block for n, ops in enumerate(blocks)],
        }


def _packet_plan(
    nodes: int, chunks: int, slots: int, blocks_of: Callable[[_Rank], Iterable[list[_Json]]]
) -> Executable:
    sizes = {"input_chunks": chunks, "output_chunks": chunks, "scratch_chunks": slots}
    ranks = [_Rank(number, nodes) for number in range(nodes * GPUS)]
    document = {
        "name": "timed",
        "collective": "allreduce",
        "protocol": "LL",
        "inplace": True,
        "reuse_resources": True,
        "use_double_scratch_buffer": True,
        "max_message_size": chunks * MIB,
        "gpus": [{"id": rank.number} | sizes | rank.tables(blocks_of(rank)) for rank in ranks],
    }
    return _read(json.dumps(document).encode(), "timed")


def _operation(
    name: str, sources: Sequence[_Json], destinations: Sequence[_Json], part: int, parts: int
) -> _Json:
    return {
        "name": name,
        "channel_type": "memory",
        "src_buff": sources,
        "dst_buff": destinations,
        "tbg_info": {"tb_id": part, "tbg_size": parts},
    }


def _input(index: int) -> _Json:
    return {"type": "i", "index": index, "size": 1}


def _scratch(index: int) -> _Json:
    return {"type": "s", "index": index, "size": 1}


def _read(data: bytes, name: str) -> Executable:
    return next(iter(read_executables(data, name, ["mscclpp"])))
