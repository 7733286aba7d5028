"""The ready-made programs and routines that MSCCLang scripts import."""

from itertools import permutations, product

from msl.lang import Buffer, chunk
from msl.support.units import checked_integer


def allreduce_ring(size: int, channels: int) -> None:
    """An in-place ring for `size` chunks; chunk i takes channel and threadblock `i % channels`."""
    channels = checked_integer(channels, "channels", minimum=1)
    for index in range(size):
        channel = index % channels
        ranks = [(index + hop) % size for hop in range(size)]
        total = chunk(index, Buffer.input, index)
        for rank in ranks[1:]:
            total = chunk(rank, Buffer.input, index).reduce(total, channel, channel, channel)
        for rank in ranks[:-1]:
            total = total.copy(rank, sendtb=channel, recvtb=channel, ch=channel)


def allreduce_allpairs(size: int) -> None:
    """In place, for `size` squared chunks: rank q collects block q, sums it and sends it back."""
    pairs = list(permutations(range(size), 2))
    collected = {}
    for owner, peer in pairs:
        block = chunk(peer, Buffer.input, owner * size, size)
        collected[owner, peer] = block.copy(owner, "scratch", sendtb=owner, recvtb=peer)
    for (owner, _), block in collected.items():
        for shard, addend in enumerate(block.split(size)):
            chunk(owner, Buffer.input, owner * size + shard).reduce(addend, sendtb=shard)
    for owner, peer in pairs:
        chunk(owner, Buffer.input, owner * size, size).copy(peer, sendtb=peer, recvtb=owner)


def alltoall_hierarchical(num_nodes: int, gpus_per_node: int) -> None:
    """Data for a remote GPU gathers on the local GPU in the same position, and crosses as one."""
    gpus = range(gpus_per_node)
    for here, there in permutations(range(num_nodes), 2):
        first, staging = here * gpus_per_node, ("to node", there)
        for position in gpus:
            target = there * gpus_per_node + position
            for gpu in gpus:
                chunk(first + gpu, Buffer.input, target).copy(first + position, staging, gpu)
            chunk(first + position, staging, 0, gpus_per_node).copy(target, Buffer.output, first)
    _exchange_within_nodes(num_nodes, gpus_per_node, 1)


def alltoall_three_step(
    num_nodes: int, gpus_per_node: int, instances: int = 1, ib_connections: int = 1
) -> None:
    """For each pair of nodes one GPU gathers and sends across, and its partner scatters.

    `instances` is the collective's chunk factor; a crossing is cut into `ib_connections` parts.
    """

    def gateway(node: int, towards: int) -> int:
        among_others = towards - 1 if towards > node else towards
        return node * gpus_per_node + among_others % gpus_per_node

    gpus, per_node = range(gpus_per_node), gpus_per_node * instances
    for here, there in permutations(range(num_nodes), 2):
        sender, receiver, staging = gateway(here, there), gateway(there, here), (here, there)
        for gpu in gpus:
            outbound = chunk(here * gpus_per_node + gpu, Buffer.input, there * per_node, per_node)
            outbound.copy(sender, staging)
        parts = chunk(sender, staging, 0, gpus_per_node * per_node).split(ib_connections)
        for connection, part in enumerate(parts):
            part.copy(receiver, staging, ch=connection)
        for block in chunk(receiver, staging, 0, gpus_per_node * per_node).split(gpus_per_node**2):
            block.copy(block.get_dst_rank(), Buffer.output, block.get_dst_index())
    _exchange_within_nodes(num_nodes, gpus_per_node, instances)


def _exchange_within_nodes(num_nodes: int, gpus_per_node: int, chunk_factor: int) -> None:
    for first in range(0, num_nodes * gpus_per_node, gpus_per_node):
        for src, dst in product(range(first, first + gpus_per_node), repeat=2):
            block = chunk(src, Buffer.input, dst * chunk_factor, chunk_factor)
            block.copy(dst, Buffer.output, src * chunk_factor)


def allgather_ring_inplace(
    gpus: int, gpu_offset: int = 0, index_offset: int = 0, ch: int = 0
) -> None:
    """Passes input 0 of the ring's j-th rank round, into every output at `index_offset + j`."""
    for start in range(gpus):
        first, *others = _ring_from(start, gpus, gpu_offset)
        moving = chunk(first, Buffer.input, 0)
        for rank in others:
            moving = moving.copy(rank, Buffer.output, index_offset + start, ch=ch)


def allreduce_ring_inplace(
    gpus: int, gpu_offset: int = 0, index_offset: int = 0, ch: int = 0
) -> None:
    """Sums input `index_offset + j` round the ring from its j-th rank, and passes the sum round."""
    for start in range(gpus):
        ranks = _ring_from(start, gpus, gpu_offset)
        total = chunk(ranks[0], Buffer.input, index_offset + start)
        for rank in ranks[1:]:
            total = chunk(rank, Buffer.input, index_offset + start).reduce(total, ch=ch)
        for rank in ranks[:-1]:
            total = total.copy(rank, ch=ch)


def _ring_from(start: int, gpus: int, gpu_offset: int) -> list[int]:
    return [gpu_offset + (start + hop) % gpus for hop in range(gpus)]
