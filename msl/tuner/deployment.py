"""What a machine and a runtime allow of a file, beyond what the verifier can see in it."""

from collections.abc import Sequence
from itertools import permutations

from msl.ir.execution import largest_size
from msl.ir.schedule import NOBODY, Schedule
from msl.ir.targets import PROTOCOLS, RESIDENT_THREADBLOCKS, Target, is_simple_chain
from msl.topology import Topology
from msl.topology.physical import MachineTopology
from msl.tuner.calls import Calls

STARTUP_SCRATCH_BYTES = 1 << 30
"""The most that a bundle may make a runtime allocate before any call."""


def resident_threadblocks(topology: Topology) -> int:
    return topology.multiprocessors or RESIDENT_THREADBLOCKS


def safe_protocols(calls: Calls, wanted: Sequence[str]) -> list[str]:
    """Those of `wanted` that some file for these calls may use."""
    return [p for p in PROTOCOLS if p in wanted and not protocol_hazard(p, calls)]


def why_unsafe(schedule: Schedule, calls: Calls) -> str | None:
    """Why the file could hang or corrupt data on this machine; None if it is fit for it."""
    topology = calls.topology
    blocks, resident = schedule.most_blocks(), resident_threadblocks(topology)
    if blocks > resident:
        return f"it has {blocks} threadblocks on a rank, and only {resident} can be resident"
    if hazard := protocol_hazard(schedule.protocol, calls):
        return hazard
    sends = schedule.blocks.send_peer != NOBODY
    ends = schedule.blocks.rank[sends].tolist(), schedule.blocks.send_peer[sends].tolist()
    node_size = topology.ranks // (topology.node_count or 1)
    for src, dst in sorted(set(zip(*ends, strict=True))):
        if not topology.link(src, dst):
            return f"{topology.name} has no link from rank {src} to rank {dst}"
        is_local = src // node_size == dst // node_size
        if schedule.protocol == "LL128" and is_local and not topology.is_fast(src, dst):
            return f"LL128 is not safe over PCIe, as from rank {src} to rank {dst}"
    return None


def scratch_bytes(schedule: Schedule, size: int) -> int:
    return -(-size // schedule.chunks_per_loop) * int(schedule.gpus.scratch_chunks.max())


def largest_admissible(schedule: Schedule, target: Target) -> int:
    """The largest size that a file's range may reach."""
    most, scratch = largest_size(schedule, target), int(schedule.gpus.scratch_chunks.max())
    if target.scratch_follows_max_bytes and scratch:
        return min(most, STARTUP_SCRATCH_BYTES // scratch * schedule.chunks_per_loop)
    return most


def protocol_hazard(protocol: str, calls: Calls) -> str | None:
    collective, topology, target = calls.collective, calls.topology, calls.target
    if is_simple_chain(protocol, collective) and topology.node_count != 1:
        return f"a Simple {collective} hangs across nodes"
    if protocol == "LL128" and not _stores_128_bytes_at_once(topology):
        return "LL128 is safe only over NVLink, and NICs on their GPUs' own PCIe switches"
    # NCCL_PROTO would turn it on, but also for every other communicator of the job, unchecked.
    is_newer = resident_threadblocks(topology) > RESIDENT_THREADBLOCKS
    if protocol == "LL128" and target.gates_protocols and is_newer:
        return f"{target.name} turns LL128 off on GPUs after the A100"
    return None


def _stores_128_bytes_at_once(topology: Topology) -> bool:
    """NCCL's own test for LL128, as far as a machine's description can answer it."""
    if not isinstance(topology, MachineTopology) or topology.machine.fabric != "nvlink":
        return False
    machine = topology.machine
    if machine.nodes == 1:
        return any(topology.is_fast(*pair) for pair in permutations(range(machine.gpus), 2))
    switches = [set(gpus) for gpus in machine.pcie_switches]
    return all(any(switch >= set(nic.gpus) for switch in switches) for nic in machine.nics)
