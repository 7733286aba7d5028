"""Recognizes a script's custom collective as a standard one, which an ordinary call can select."""

from collections.abc import Iterator

import numpy as np

from msl.compat.inplace import chunk_uses
from msl.ir import collectives, values
from msl.ir.collectives import INPUT, OUTPUT, Collective, Rooted
from msl.ir.trace import Moves
from msl.ir.values import Value

_KINDS: dict[str, type[Collective]] = {
    "allgather": collectives.AllGather,
    "allreduce": collectives.AllReduce,
    "alltoall": collectives.AllToAll,
    "broadcast": collectives.Broadcast,
    "gather": collectives.Gather,
    "reduce": collectives.Reduce,
    "reducescatter": collectives.ReduceScatter,
    "scatter": collectives.Scatter,
    "sendrecv": collectives.SendRecv,
}


def kind_named(name: object) -> type[Collective] | None:
    return _KINDS.get(str(name).lower().replace("_", "").replace("-", ""))


def recognize(
    kind: type[Collective], computed: Collective, moves: Moves, likely_root: object
) -> Collective | None:
    """Returns the collective of this kind that has the result `computed`, if there is one."""
    first_read, first_write, _ = chunk_uses(moves, INPUT, computed.ranks, computed.largest_buffer)
    needed = (first_read <= first_write) & (first_read < len(moves))
    needs = [np.flatnonzero(row).tolist() for row in needed]
    for candidate in _candidates(kind, computed, likely_root):
        if all(_agrees(candidate, computed, rank, needs[rank]) for rank in range(computed.ranks)):
            return candidate
    return None


def _candidates(
    kind: type[Collective], computed: Collective, likely_root: object
) -> Iterator[Collective]:
    ranks = computed.ranks
    chunk_factor, rest = divmod(computed.largest_buffer, kind(ranks).largest_buffer)
    if rest:
        return
    if not issubclass(kind, Rooted):
        yield kind(ranks, chunk_factor, computed.inplace)
        return
    for root in sorted(range(ranks), key=lambda rank: rank != likely_root):
        yield kind(ranks, chunk_factor, computed.inplace, root)


def _agrees(candidate: Collective, computed: Collective, rank: int, needs: list[int]) -> bool:
    """Whether a caller on `rank` passes the chunks in `needs`, and gets the result it expects."""
    if not computed.inplace and any(
        computed.size(rank, buffer) > candidate.size(rank, buffer) for buffer in (INPUT, OUTPUT)
    ):
        return False
    start = candidate.window(rank, INPUT)[1]
    passed = {start + index for index, value in enumerate(candidate.starts_with(rank)) if value}
    found = dict(enumerate(computed.ends_with(rank), -candidate.window(rank, OUTPUT)[1]))
    return passed.issuperset(needs) and all(
        found.get(index) == _by_position(candidate, expected)
        for index, expected in enumerate(candidate.ends_with(rank))
        if expected
    )


def _by_position(candidate: Collective, value: Value) -> Value | None:
    """Renumbers an input chunk by its position in the traced buffer.

    The two differ for an in-place gather, whose input starts part of the way into that buffer.
    """
    origin = values.origin(value)
    return values.renumbered(value, 1, candidate.window(origin[0], INPUT)[1]) if origin else value
