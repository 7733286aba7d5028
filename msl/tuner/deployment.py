"""Rules out the files that have an unsafe hazard on the machine that they are tuned for."""

from collections.abc import Iterable, Sequence

from msl.backends.msccl.hazards import Hazard, file_hazards, largest_safe_size, protocol_hazards
from msl.backends.msccl.targets import PROTOCOLS, resident_threadblocks
from msl.ir.schedule import NOBODY, Schedule
from msl.tuner.calls import Calls

__all__ = [
    "largest_admissible",
    "protocol_hazard",
    "resident_threadblocks",
    "safe_protocols",
    "scratch_bytes",
    "why_unsafe",
]

largest_admissible = largest_safe_size


def safe_protocols(calls: Calls, wanted: Sequence[str]) -> list[str]:
    """Those of `wanted` that some file for these calls may use."""
    return [p for p in PROTOCOLS if p in wanted and not protocol_hazard(p, calls)]


def protocol_hazard(protocol: str, calls: Calls) -> str | None:
    return _first_unsafe(protocol_hazards(protocol, calls.collective, calls.target, calls.topology))


def why_unsafe(schedule: Schedule, calls: Calls) -> str | None:
    """Why the file could hang or corrupt data on this machine; None if it is fit for it."""
    topology = calls.topology
    if hazard := _first_unsafe(file_hazards(schedule, None, calls.target, topology)):
        return hazard
    sends = schedule.blocks.send_peer != NOBODY
    ends = schedule.blocks.rank[sends].tolist(), schedule.blocks.send_peer[sends].tolist()
    for src, dst in sorted(set(zip(*ends, strict=True))):
        if not topology.link(src, dst):
            return f"{topology.name} has no link from rank {src} to rank {dst}"
    return None


def scratch_bytes(schedule: Schedule, size: int) -> int:
    return -(-size // schedule.chunks_per_loop) * int(schedule.gpus.scratch_chunks.max())


def _first_unsafe(hazards: Iterable[Hazard]) -> str | None:
    return next((hazard.diagnostic.message for hazard in hazards if hazard.is_unsafe), None)
