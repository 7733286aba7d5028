"""Which names each `msccl` module holds, and where they are defined."""

from importlib import import_module

from msl.compat import unsupported

Sources = list[tuple[str, str]]
"""Pairs of a module and names in it, separated by spaces. No names stands for the module itself."""


def _own(module: str, names: str) -> Sources:
    return [(f"msl.compat.{module}", names)]


def _topologies(names: str) -> Sources:
    return _own("topologies", f"Topology {names}")


_CHUNKS = _own("collectives", "Chunk ReduceChunk")
_TYPES = [
    ("msl.lang", "Buffer"),
    *_own("program", "Instruction ReplicationPolicy ThreadblockPolicy"),
    *_own("program", "ChunkRef"),
    *_own("unsupported", "ChannelType"),
]
_IR = _TYPES + _own("program", "ir_to_xml")
# msccl-tools defines no `__all__`, so scripts can use these without importing them.
_LEAKED = [
    ("sys", ""),
    ("functools", ""),
    ("heapq", ""),
    ("collections", "defaultdict"),
    ("dataclasses", "dataclass field"),
    ("enum", "Enum"),
]
_LANGUAGE = [
    *_IR,
    *_CHUNKS,
    *_LEAKED,
    ("msl.lang", "Ref"),
    *_own("program", "Check MSCCLProgram XML chunk"),
    *_own("unsupported", "Json MSCCLPPProgram Print create_scratch"),
]
_COLLECTIVES = _LANGUAGE + _own(
    "collectives", "AllGather AllReduce AllToAll Broadcast Collective ReduceScatter SendRecv"
)
_TOPOLOGY_MODULES = {
    "msccl.topologies.topology": _topologies(""),
    "msccl.topologies.generic": _topologies("fully_connected hub_and_spoke line ring star"),
    "msccl.topologies.nvidia": _topologies("dgx1 dgx_a100 nvlink_only"),
    "msccl.topologies.amd": _topologies("amd4 amd8"),
    "msccl.topologies.distributed": _topologies(
        "distributed_fully_connected distributed_hub_and_spoke"
    ),
    "msccl.topologies.transformers": _topologies("binarize_topology reverse_topology"),
}
_TOPOLOGIES = [source for sources in _TOPOLOGY_MODULES.values() for source in sources]
_EVERYTHING = _COLLECTIVES + _TOPOLOGIES

MODULES: dict[str, Sources] = {
    "msccl": _own("unsupported", "Collective init print_plans tabulate_plans"),
    "msccl.language": _LANGUAGE,
    "msccl.language.chunk": _CHUNKS,
    "msccl.language.collectives": _COLLECTIVES,
    "msccl.language.ir": _IR,
    "msccl.language.routines": _EVERYTHING
    + _own("ready_made", "allgather_ring_inplace allreduce_ring_inplace"),
    "msccl.language.types": _TYPES,
    "msccl.topologies": _TOPOLOGIES,
    **_TOPOLOGY_MODULES,
    "msccl.collectives": _own(
        "specifications",
        "Chunk Collective allgather allreduce alltoall broadcast build_collective gather "
        "multiroot_broadcast multiroot_gather multiroot_scatter reduce reduce_scatter scan scatter",
    ),
    "msccl.programs": [],
    "msccl.programs.allreduce_a100_ring": _EVERYTHING + _own("ready_made", "allreduce_ring"),
    "msccl.programs.allreduce_allpairs": _EVERYTHING + _own("ready_made", "allreduce_allpairs"),
    "msccl.programs.alltoall_a100_8kp1": _EVERYTHING + _own("ready_made", "alltoall_three_step"),
    "msccl.programs.alltoall_a100_yifan": _EVERYTHING + _own("ready_made", "alltoall_hierarchical"),
}


def namespace(module: str) -> dict[str, object]:
    """The contents of one `msccl` module."""
    if module not in MODULES:
        raise unsupported.missing_module(module)
    found: dict[str, object] = {}
    for home, names in MODULES[module]:
        source = import_module(home)
        found |= {name: getattr(source, name) for name in names.split()} or {home: source}
    found["__all__"] = sorted(found)
    if module == "msccl.language":
        # Left out of `__all__`: a star-import would overwrite a script's own `rank`.
        found["rank"] = unsupported.rank
    return found
