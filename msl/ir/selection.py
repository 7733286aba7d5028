"""Which calls a runtime gives to a file, and how it cuts such a call into pieces."""

from typing import NamedTuple

from msl.ir.schedule import Schedule
from msl.ir.targets import MAX_COUNT, TARGETS, Target, is_simple_chain
from msl.support.units import format_size

COUNTED_FOR_ALL_RANKS = "allgather", "reduce_scatter", "alltoall"
"""Collectives whose size is the call's `count` times the number of ranks."""

MAX_SIGNED_COUNT = (1 << 31) - 1


class Pieces(NamedTuple):
    """Every threadblock repeats its program `iterations` times, each on a part of every chunk."""

    iterations: int
    chunk_bytes: int
    """A chunk's bytes in each iteration but the last."""
    last_chunk_bytes: int
    chunks_per_piece: int


def cut_into_pieces(schedule: Schedule, target: Target, chunk_bytes: int) -> Pieces:
    payload = target.piece_bytes[schedule.protocol]
    iterations = max(1, -(-chunk_bytes // payload))
    last = chunk_bytes - (iterations - 1) * payload
    per_piece = min(MAX_COUNT, max(1, packed_bytes(schedule, target) // max(1, chunk_bytes)))
    return Pieces(iterations, min(chunk_bytes, payload), last, per_piece)


def packed_bytes(schedule: Schedule, target: Target) -> int:
    """The bytes up to which several chunks travel as one piece."""
    payload = target.piece_bytes[schedule.protocol]
    return payload // 4 if is_simple_chain(schedule.protocol, schedule.coll) else payload


def collective_name(coll: str) -> str:
    """The collective that `coll` stands for on any runtime; `custom` if its result is not known."""
    names = (target.collective_named(coll) for target in TARGETS.values())
    return "sendrecv" if coll == "recv" else next(filter(None, names), "custom")


def blocks_in_size(collective: str, ranks: int) -> int:
    """nccl-tests' size over the runtime's, which for these two goes by one rank's block."""
    return ranks if collective in ("gather", "scatter") else 1


def placements(schedule: Schedule, target: Target) -> list[bool]:
    """For each kind of call that selects the file, whether it is in place."""
    if schedule.coll == "alltoall" and not target.inplace_alltoall:
        return [False]
    if collective_name(schedule.coll) == "sendrecv":
        return [False]
    if not target.both_placements or schedule.inplace == schedule.outofplace is False:
        return [schedule.inplace]
    return [False] * schedule.outofplace + [True] * schedule.inplace


def why_not_selected(
    schedule: Schedule, target: Target, size: int, element_bytes: int, inplace: bool | None = None
) -> str | None:
    """Why a call of the file's own collective and ranks would not select it; None if it would.

    `size` is in bytes, as nccl-tests prints it; but for gather and scatter, one rank's block.
    Without `inplace`, placement is not looked at.
    """
    largest = target.largest_size(schedule.max_bytes)
    if size < schedule.min_bytes:
        return f"below the file's least size, {format_size(schedule.min_bytes)}"
    if largest is not None and size > largest:
        return f"above the file's largest size, {format_size(max(0, largest))}"
    in_bytes = collective_name(schedule.coll) in target.counted_in_bytes
    unit, noun = (1, "bytes") if in_bytes else (element_bytes, "elements")
    if size % (unit * schedule.chunks_per_loop):
        return f"its {noun} do not divide into {schedule.chunks_per_loop} chunks"
    if target.has_32_bit_count and _as_int32(size // unit) % schedule.chunks_per_loop:
        return f"{target.name} counts its {noun} in 32 bits, and that count does not divide"
    if inplace is not None and inplace not in placements(schedule, target):
        return f"the file does not serve calls {'in' if inplace else 'out of'} place"
    return None


def _as_int32(count: int) -> int:
    return (count + (1 << 31)) % (1 << 32) - (1 << 31)
