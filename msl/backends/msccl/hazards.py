"""The hazards of the MSCCL runtimes: what can go wrong that verifying a file cannot rule out.

This is the one list of them. Commands differ only in what they do with it: `compile`, `simulate`
and `view` print the warnings, `verify` lists all, and `tune` and `plan` avoid the unsafe ones.
"""

from collections.abc import Iterator
from itertools import permutations

import numpy as np

from msl.backends.findings import Hazard, Place
from msl.backends.msccl.execution import largest_size
from msl.backends.msccl.targets import (
    MAX_SIGNED_COUNT,
    TARGETS,
    MscclTarget,
    collective_name,
    cut_into_pieces,
    is_simple_chain,
    placements,
)
from msl.backends.target import compute_capability
from msl.diagnostics import Diagnostic, Site, plural, warning
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH, Collective
from msl.ir.schedule import ADD, NOBODY, READS_SRC, WRITES_DST, Schedule
from msl.support.units import format_size
from msl.topology import Topology
from msl.topology.physical import MachineTopology
from msl.topology.topology import resident_threadblocks

_LARGE_SCRATCH_BYTES = 4 << 30
_MAX_DEPLOYED_SCRATCH_BYTES = 1 << 30
"""The maximum that a bundle may make a runtime allocate before any call."""

_LL128_SLICE_BYTES = 1792
_LL128_FIRST_PASS_BYTES = 1024
"""A warp moves a slice in two passes, and RCCL's unaligned path is right only in the first."""
_LAST_LL128_CAPABILITY = 80
"""A runtime that gates protocols turns LL128 off on later GPUs."""


def file_hazards(
    schedule: Schedule,
    collective: Collective | None,
    target: MscclTarget,
    topology: Topology | None,
) -> list[Hazard]:
    """Every hazard of one file. Without `topology`, none that depends on a machine is unsafe."""
    hazards = [
        *_ignored_arguments(schedule, collective, target),
        *protocol_hazards(schedule.protocol, schedule.coll, target, topology),
        *_unaligned_sums(schedule, target),
        *_resource_hazards(schedule, target, topology),
        *_selection_hazards(schedule, target),
        *_assumptions(schedule, collective, target),
    ]
    if topology:
        hazards += _ll128_over_pcie(schedule, topology)
        hazards += map(Hazard, _wrong_gpu(target, topology))
    return [_placed_at(_with_corrupted_sizes(h, schedule, target), schedule.site) for h in hazards]


def runtime_hazards(target: MscclTarget, topology: Topology | None) -> list[Diagnostic]:
    """The hazards of deploying any file on `target`. Only the wrong GPU is a warning."""
    found = list(_wrong_gpu(target, topology)) if topology else []
    message = "an average never selects a file, and several calls in one group rarely do"
    found.append(_note("never-selected", message))
    if target.shares_scratch:
        message = (
            f"{target.name} shares scratch memory and flags between communicators, so calls "
            "that run files at the same time, on two streams or groups, can hang or get wrong data"
        )
        found.append(_note("shared-scratch", message))
    if target.loads_once_per_thread:
        message = (
            f"{target.name} loads files once for each thread, so a thread that calls "
            "ncclCommInitRank again, with another rank number, lacks the files that its peers "
            "run, and hangs"
        )
        found.append(_note("second-communicator", message))
    if target.unloads_on_destroy:
        message = f"on {target.name}, destroying any communicator turns files off for the process"
        found.append(_note("destroyed-communicator", message))
    if target.clamps_half:
        message = (
            f"{target.name} clamps float16 sums, and turns a NaN into -65504, "
            "which hides an overflow from loss scaling"
        )
        found.append(_note("clamped-half", message))
    return found


def default_target(topology: Topology) -> MscclTarget | None:
    """The first runtime that runs on the machine's GPUs; None if none does."""
    return next((target for target in TARGETS.values() if target.runs_on(topology)), None)


def largest_safe_size(schedule: Schedule, target: MscclTarget) -> int:
    """The largest size that a tuned file's range may reach."""
    largest = largest_size(schedule, target)
    if target.scratch_follows_max_bytes and (scratch := int(schedule.gpus.scratch_chunks.max())):
        largest = min(largest, _MAX_DEPLOYED_SCRATCH_BYTES // scratch * schedule.chunks_per_loop)
    if _count_can_wrap(schedule, target):
        largest = min(largest, MAX_SIGNED_COUNT)
    return largest


def network_hang(protocol: str, coll: str) -> str | None:
    """Why such a file hangs once its data leaves a node; None if it does not."""
    if is_simple_chain(protocol, coll):
        return f"a {coll} with protocol Simple hangs across nodes"
    return None


def protocol_hazards(
    protocol: str, coll: str, target: MscclTarget, topology: Topology | None
) -> Iterator[Hazard]:
    """The hazards of any file with this protocol and collective."""
    nodes = topology.node_count if topology else None
    if nodes != 1 and (message := network_hang(protocol, coll)):
        remedy = "keep it to one node, or use LL or LL128"
        if nodes:
            message, remedy = f"{message}, and the topology has {nodes}", "use LL or LL128"
        elif topology:
            message += ", and the topology does not say how many it has"
        yield Hazard(warning("hangs-across-nodes", message, None, remedy), topology is not None)
    if protocol == target.alignment_bound_protocol:
        message = (
            f"{target.name} returns wrong data with {protocol} at some sizes whose chunks are "
            "no multiple of 16 bytes"
        )
        yield Hazard(warning("wrong-at-some-sizes", message), True)
    elif protocol == "LL128" and topology:
        yield from _ll128_on_machine(target, topology)


def corrupts_call(schedule: Schedule, target: MscclTarget, chunk_bytes: int) -> bool:
    """Whether the kernel's unaligned path spoils a call with chunks of `chunk_bytes`."""
    if schedule.protocol != target.alignment_bound_protocol:
        return False
    return _corrupts(schedule, target, _operand_shapes(schedule), chunk_bytes)


def _operand_shapes(schedule: Schedule) -> list[tuple[int, int]]:
    """The distinct (offset modulo 4, count) of the operands that go through the protocol."""
    steps = schedule.steps
    shapes: set[tuple[int, int]] = set()
    for used, offset in (READS_SRC, steps.src_offset), (WRITES_DST, steps.dst_offset):
        rows = used[steps.type] & (steps.type != ADD)  # a local sum has a loop of its own
        keys = np.unique(steps.count[rows].astype(np.int64) * 4 + offset[rows] % 4)
        shapes.update((key % 4, key // 4) for key in keys.tolist())
    return sorted(shapes)


def _corrupts(
    schedule: Schedule, target: MscclTarget, shapes: list[tuple[int, int]], chunk_bytes: int
) -> bool:
    pieces = cut_into_pieces(schedule, target, chunk_bytes)
    for offset, count in shapes:
        for first in range(0, count, pieces.chunks_per_piece):
            chunks = min(pieces.chunks_per_piece, count - first)
            is_aligned = (offset + first) * chunk_bytes % 4 == 0
            lengths = chunks * pieces.chunk_bytes, chunks * pieces.last_chunk_bytes
            if any(_corrupts_piece(length, is_aligned) for length in lengths):
                return True
    return False


def _corrupts_piece(length: int, is_aligned: bool) -> bool:
    if not is_aligned:
        return length > _LL128_FIRST_PASS_BYTES
    return length % 16 != 0 and length % _LL128_SLICE_BYTES > _LL128_FIRST_PASS_BYTES


def _first_corrupted_sizes(schedule: Schedule, target: MscclTarget, wanted: int = 3) -> list[int]:
    """The smallest sizes in the file's range, of 4-byte elements, that get wrong data."""
    chunks = schedule.chunks_per_loop
    largest = target.largest_size(schedule.max_bytes)
    first = max(1, -(-schedule.min_bytes // (4 * chunks)))
    shapes = _operand_shapes(schedule)
    sizes: list[int] = []
    for elements in range(first, first + _LL128_SLICE_BYTES // 4):
        size = 4 * elements * chunks
        if len(sizes) == wanted or (largest is not None and size > largest):
            break
        if _corrupts(schedule, target, shapes, 4 * elements):
            sizes.append(size)
    return sizes


def _unaligned_sums(schedule: Schedule, target: MscclTarget) -> Iterator[Hazard]:
    has_local_sums = bool((schedule.steps.type == ADD).any())
    if schedule.protocol == "LL128" and has_local_sums and not target.alignment_bound_protocol:
        message = (
            "an LL128 local sum on chunks that are no multiple of 16 bytes "
            "assumes that each warp stays converged"
        )
        yield Hazard(_note("converged-warps", message))


def _with_corrupted_sizes(hazard: Hazard, schedule: Schedule, target: MscclTarget) -> Hazard:
    """Adds the file's own sizes to the warning about its protocol."""
    if hazard.diagnostic.code != "wrong-at-some-sizes":
        return hazard
    safe_unit = 16 * schedule.chunks_per_loop
    details = [
        f"a size that is a multiple of {safe_unit:,} bytes is safe, in buffers aligned to 16 bytes",
        f"a piece is wrong if it is over {_LL128_FIRST_PASS_BYTES:,} bytes and not aligned to 4, "
        f"or if it is no multiple of 16 and ends over {_LL128_FIRST_PASS_BYTES:,} bytes into "
        f"a slice of {_LL128_SLICE_BYTES:,}",
    ]
    if sizes := _first_corrupted_sizes(schedule, target):
        listed = ", ".join(f"{size:,}" for size in sizes)
        details.insert(0, f"with 4-byte elements, the first wrong sizes are {listed} bytes")
    return hazard._replace(diagnostic=hazard.diagnostic._replace(details=tuple(details)))


def _ll128_on_machine(target: MscclTarget, topology: Topology) -> Iterator[Hazard]:
    if not _stores_128_bytes_at_once(topology):
        message = "LL128 is safe only over NVLink, and NICs on their GPUs' own PCIe switches"
        # Of a generated topology nothing is known, so there it is no more than an assumption.
        describe = warning if isinstance(topology, MachineTopology) else _note
        yield Hazard(describe("unsafe-protocol", message), True)
    elif target.gates_protocols and (compute_capability(topology) or 0) > _LAST_LL128_CAPABILITY:
        # NCCL_PROTO would turn it on, but also for every other communicator of the job, unchecked.
        message = f"{target.name} turns LL128 off on GPUs after the A100"
        yield Hazard(_note("unsafe-protocol", message), True)


def _stores_128_bytes_at_once(topology: Topology) -> bool:
    """NCCL's own test for LL128, as far as a machine's description can answer it."""
    if not isinstance(topology, MachineTopology) or topology.machine.fabric != "nvlink":
        return False
    machine = topology.machine
    if machine.nodes == 1:
        return any(topology.is_fast(*pair) for pair in permutations(range(machine.gpus), 2))
    switches = [set(gpus) for gpus in machine.pcie_switches]
    return all(any(switch >= set(nic.gpus) for switch in switches) for nic in machine.nics)


def _ll128_over_pcie(schedule: Schedule, topology: Topology) -> Iterator[Hazard]:
    """A hazard for the first pair of ranks within a node that LL128 would join over PCIe."""
    if schedule.protocol != "LL128" or not _stores_128_bytes_at_once(topology):
        return
    blocks = schedule.blocks
    node_size = topology.ranks // (topology.node_count or 1)
    local = (blocks.send_peer != NOBODY) & (
        blocks.rank // node_size == blocks.send_peer // node_size
    )
    pairs = zip(blocks.rank[local].tolist(), blocks.send_peer[local].tolist(), strict=True)
    for src, dst in sorted(set(pairs)):
        if topology.link(src, dst) and not topology.is_fast(src, dst):
            message = f"LL128 is not safe over PCIe, as from rank {src} to rank {dst}"
            yield Hazard(warning("unsafe-protocol", message), True)
            return


def _wrong_gpu(target: MscclTarget, topology: Topology) -> Iterator[Diagnostic]:
    if not target.runs_on(topology):
        message = (
            f"the {target.name} runtime has no kernels for the GPUs of {topology.name} "
            f"({topology.architecture}), so it cannot run a file there"
        )
        other = default_target(topology)
        remedy = f"use --target {other.name}" if other else "no runtime of MSCCL XML has any"
        yield warning("wrong-gpu", message, None, remedy)


def _ignored_arguments(
    schedule: Schedule, collective: Collective | None, target: MscclTarget
) -> Iterator[Hazard]:
    """The hazards of selecting a file without looking at the call's root or peer.

    Each rank also decides from its own pointers alone whether the call is in place.
    """
    admitted = placements(schedule, target)
    placement = "in or out of place"
    if len(admitted) == 1:
        placement = "in place" if admitted[0] else "out of place"
    if collective and collective.root is not None:
        message = (
            f"the runtime ignores the root: this file is good only for {collective.name} calls "
            f"with root {collective.root} that are {placement} on every rank"
        )
        details = ["a call with another root also selects it, and gets wrong data"]
        yield Hazard(warning("fixed-root", message, None, *details, *_disagreement(admitted)))
        if len(admitted) == 1:
            message = f"every rank must call {placement}; ranks that disagree hang"
            yield Hazard(_note("one-placement", message))
    elif len(admitted) == 1 and schedule.inplace and (schedule.outofplace or not admitted[0]):
        yield Hazard(_note("one-placement", f"only calls {placement} select the file"))
    if collective and collective.name == "sendrecv":
        yield Hazard(_fixed_peers(schedule, collective, placement))


def _disagreement(admitted: list[bool]) -> list[str]:
    if len(admitted) > 1:
        return []
    return ["ranks that disagree on placement hang: some run the file and some do not"]


def _fixed_peers(schedule: Schedule, collective: Collective, placement: str) -> Diagnostic:
    senders = [rank for rank in range(collective.ranks) if collective.provides(rank, INPUT)]
    pairs = [f"{rank} to {collective.destination(rank, 0)[0]}" for rank in senders[:4]]
    if len(senders) > len(pairs):
        pairs.append("...")
    message = (
        "the runtime ignores peers: this file is good only for sending from rank "
        f"{', '.join(pairs)}, {placement}"
    )
    if schedule.coll == "custom":
        return warning("fixed-peers", message)
    other = "without" if schedule.coll == "recv" else "with"
    return warning(
        "fixed-peers",
        message,
        None,
        f"every {schedule.coll} call in its size range selects it, whatever its peer",
        f"the other rank's call needs its own file: compile again {other} --recv-side",
    )


def _resource_hazards(
    schedule: Schedule, target: MscclTarget, topology: Topology | None
) -> Iterator[Hazard]:
    blocks = np.diff(schedule.first_blocks())
    resident = resident_threadblocks(topology)
    if blocks.max() > resident:
        gpu = "this machine's" if topology and topology.multiprocessors else "an A100"
        message = (
            f"rank {blocks.argmax()} has {blocks.max()} threadblocks, which must all be resident; "
            f"a GPU with fewer multiprocessors may hang ({gpu} has {resident})"
        )
        places = (Place(int(blocks.argmax())),)
        yield Hazard(warning("resident-threadblocks", message), topology is not None, places)
    if target.scratch_follows_max_bytes:
        bound = (target.largest_size(schedule.max_bytes) or 0) + 1
        size = bound // schedule.chunks_per_loop * int(schedule.gpus.scratch_chunks.max())
        if size > _LARGE_SCRATCH_BYTES:
            message = (
                f"{target.name} will allocate {size / (1 << 30):,.1f} GiB of scratch on a GPU "
                "as soon as it starts"
            )
            remedy = "lower --max-bytes to allocate less"
            yield Hazard(warning("large-scratch", message, None, remedy))
    if target.channels < schedule.channels <= target.max_channels:
        yield Hazard(_note("channels", f"only some GPUs have more than {target.channels} channels"))


def _selection_hazards(schedule: Schedule, target: MscclTarget) -> Iterator[Hazard]:
    if schedule.coll in target.uncalled:
        message = f"{target.name} has no {schedule.coll} call that would select this file"
        remedy = "run it with mscclLoadAlgo and mscclRunAlgo"
        yield Hazard(warning("never-selected", message, None, remedy))
    elif reason := target.why_frameworks_skip(collective_name(schedule.coll)):
        yield Hazard(_note("never-selected", reason))
    largest = target.largest_size(schedule.max_bytes) or 0
    if _count_can_wrap(schedule, target) and largest > MAX_SIGNED_COUNT:
        message = (
            f"{target.name} tests divisibility in 32 bits, so from {format_size(1 << 31)} it can "
            f"skip a call that divides into {plural(schedule.chunks_per_loop, 'chunk')}, "
            "or select one that does not and leave its last elements wrong"
        )
        remedy = "keep --max-bytes below 2GiB, or make the number of chunks a power of two"
        yield Hazard(warning("count-overflow", message, None, remedy))


def _count_can_wrap(schedule: Schedule, target: MscclTarget) -> bool:
    """Whether a count that wraps at 32 bits can change whether a call divides into the chunks.

    Wrapping changes a count by a multiple of 2^32, which any power of two divides.
    """
    return target.has_32_bit_count and schedule.chunks_per_loop.bit_count() > 1


def _assumptions(
    schedule: Schedule, collective: Collective | None, target: MscclTarget
) -> Iterator[Hazard]:
    """Notes on what the verifier had to assume about the file or the runtime."""
    if collective and collective.name == "custom" and schedule.collective is None:
        message = f"the file does not say what this {schedule.coll} collective should compute"
        yield Hazard(_note("unknown-result", f"{message}, so its result is not checked"))
    steps = schedule.steps
    waits = steps.wait_id >= 0
    relaxed = steps.publishes & (steps.dst_buffer == SCRATCH)
    relaxed |= waits & (steps.src_buffer != OUTPUT)
    if target.fences_follow_operands and relaxed.any():
        message = "some waits use relaxed flags; it is assumed that they order memory"
        yield Hazard(_note("fences", message))
    elif waits.any():
        message = "that the runtime's memory fences order each wait is assumed, not proved"
        yield Hazard(_note("fences", message))


def _note(code: str, message: str) -> Diagnostic:
    return Diagnostic(code, message, severity="note", quotes_source=False)


def _placed_at(hazard: Hazard, site: Site | None) -> Hazard:
    return hazard._replace(diagnostic=hazard.diagnostic._replace(site=site))
