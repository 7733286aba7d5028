"""What a plan asks of the program that hands it to MSCCL++'s executor."""

from collections import Counter

from msl.backends.executable import Launch, Signature
from msl.backends.mscclpp import limits
from msl.backends.mscclpp.plan import PORT, REMOTE, ExecutionPlan
from msl.ir.collectives import SCRATCH


def plan_launch(plan: ExecutionPlan, signature: Signature) -> Launch:
    multiple = signature.chunks * plan.alignment
    groups = {group.ranks for gpu in plan.gpus for group in gpu.switch_groups}
    switch_pairs = {(ranks[0], rank) for ranks in groups for rank in ranks[1:]}
    on_ports = [operation for operation in plan.operations if operation.channel_type == PORT]
    channels, regions = proxy_use(plan)
    multicasts = any(operation.name in ("gstore", "gstorepkt") for operation in plan.operations)
    return Launch(
        name=plan.name,
        # Releases up to 0.10.0 cut a span wrongly if one of its slices is empty.
        min_bytes=max(signature.min_bytes, plan.units_to_fill_slices * multiple),
        size_multiple=multiple,
        scratch_bytes=_scratch_bytes(plan, signature),
        uses_packets=plan.uses_packets,
        double_scratch=plan.double_scratch,
        uses_switch=bool(groups),
        needs_newer_release=multicasts or any(operation.name == "pwsf" for operation in on_ports),
        local_pairs=frozenset(plan.memory_peers | switch_pairs),
        proxy_channels=channels,
        proxy_regions=regions,
        max_proxy_channels=limits.MAX_PORT_CHANNELS,
        max_proxy_regions=limits.MAX_PROXY_REGIONS,
    )


def _scratch_bytes(plan: ExecutionPlan, signature: Signature) -> int:
    if plan.reuse_resources:
        return limits.SHARED_SCRATCH_BYTES
    chunk_bytes = (signature.max_bytes or 0) // signature.chunks
    copies = (2 if plan.protocol == "LL" else 1) * (2 if plan.double_scratch else 1)
    return copies * chunk_bytes * max(gpu.chunks[SCRATCH] for gpu in plan.gpus)


def proxy_use(plan: ExecutionPlan) -> tuple[int, int]:
    """The port channels and the memory regions that one context takes, on the busiest rank."""
    on_ports = [operation for operation in plan.operations if operation.channel_type == PORT]
    channel_ends = {
        (rank, peer, counter.number)
        for operation in on_ports
        for counter in operation.counters
        for rank, peer in ((counter.sender, counter.receiver), (counter.receiver, counter.sender))
    }
    remote_buffers = {
        (operation.rank, span.ranks, span.buffer)
        for operation in on_ports
        for span in operation.destinations
        if span.place == REMOTE
    }
    channels = Counter(rank for rank, _, _ in channel_ends)
    regions = Counter(rank for rank, _, _ in remote_buffers)
    buffers = max(regions.values(), default=0)
    return max(channels.values(), default=0), limits.CONTEXT_REGIONS + buffers
