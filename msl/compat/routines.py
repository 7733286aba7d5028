"""`msccl.language.routines`: rings over some of the open program's ranks."""

from msl.lang import Buffer, chunk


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
