"""One call of a schedule: its type, operator and size, and how the target's kernel treats it."""

from typing import NamedTuple

from msl.backends.msccl.execution import connect, largest_size
from msl.backends.msccl.hazards import corrupts_call
from msl.backends.msccl.targets import MAX_ITERATIONS, collective_name, cut_into_pieces, placements
from msl.backends.msccl.verifier.deadlock import deadlock
from msl.diagnostics import Diagnostic, MslError, bad_call, warning
from msl.emulator.arithmetic import ElementType, element_type, operator_named
from msl.emulator.instructions import defined_data
from msl.emulator.kernel import Stretch
from msl.loader.sources import Loaded
from msl.support.units import format_size, whole_number


class Call(NamedTuple):
    op: str
    dtype: ElementType
    kernel_type: ElementType
    """What the kernel takes the elements for, which is bytes in some collectives."""
    chunk_bytes: int
    stretches: tuple[Stretch, ...]
    clamps: bool

    @property
    def chunk_elements(self) -> int:
        """In the kernel's type."""
        return self.chunk_bytes // self.kernel_type.itemsize


def counts_bytes(loaded: Loaded) -> bool:
    return collective_name(loaded.schedule.coll) in loaded.target.counted_in_bytes


def chosen_placement(loaded: Loaded, inplace: bool | None) -> bool:
    """By default, the first placement that the file serves."""
    if inplace and collective_name(loaded.schedule.coll) == "sendrecv":
        raise bad_call("bad-argument", "a send or a receive is never in place")
    return placements(loaded.schedule, loaded.target)[0] if inplace is None else bool(inplace)


def make_call(
    loaded: Loaded,
    dtype: ElementType,
    chunk_bytes: int,
    op: str,
    threads: int | None = None,
    clamp_half: bool | None = None,
) -> Call:
    """Raises MslError if the call hangs. `threads` and `clamp_half` replace the target's own."""
    schedule, target, op = loaded.schedule, loaded.target, operator_named(op)
    _refuse_hang(loaded, chunk_bytes * schedule.chunks_per_loop)
    if threads is None:
        threads = target.block_threads(schedule.protocol, schedule.threads)
    threads = whole_number(threads, "threads", least=1)
    kernel_type = element_type("int8") if counts_bytes(loaded) else dtype
    pieces, width = cut_into_pieces(schedule, target, chunk_bytes), kernel_type.itemsize
    regroups = schedule.protocol == target.destination_last_protocol

    def stretch(start: int, stop: int, iteration_bytes: int) -> Stretch:
        least = -(-threads // (iteration_bytes // width)) if regroups else None
        return Stretch(start // width, stop // width, pieces.chunks_per_piece, least)

    last = chunk_bytes - pieces.last_chunk_bytes
    parts = (0, last, pieces.chunk_bytes), (last, chunk_bytes, pieces.last_chunk_bytes)
    stretches = tuple(stretch(*part) for part in parts if part[0] < part[1])
    clamps = target.clamps_half if clamp_half is None else bool(clamp_half)
    clamps = clamps and op == "sum" and kernel_type.name == "float16"
    return Call(op, dtype, kernel_type, chunk_bytes, stretches, clamps)


def corruption_warnings(loaded: Loaded, chunk_bytes: int) -> list[Diagnostic]:
    """A warning if the real kernel would spoil this call, which the emulation does not imitate."""
    schedule, target = loaded.schedule, loaded.target
    if not corrupts_call(schedule, target, chunk_bytes):
        return []
    message = (
        f"{target.name} would return wrong data for this call: its {schedule.protocol} kernel "
        f"mishandles chunks of {chunk_bytes:,} bytes, and the result here is that of a sound kernel"
    )
    remedy = f"use a size that is a multiple of {16 * schedule.chunks_per_loop:,} bytes"
    return [
        warning("wrong-at-this-size", message, schedule.site, remedy)._replace(quotes_source=False)
    ]


def standing_faults(loaded: Loaded, inplace: bool) -> list[Diagnostic]:
    """What is wrong with a file whose call can still be run. A hang at other sizes is a warning."""
    found = [*loaded.faults, *defined_data(loaded, inplace).wrong]
    # A file's own findings may add which placement they are about.
    distinct = {(f.code, f.diagnostic.message): f.diagnostic for f in reversed(found)}
    faults = [
        diagnostic._replace(severity="warning") if diagnostic.code == "deadlock" else diagnostic
        for diagnostic in reversed(distinct.values())
    ]
    return [*loaded.warnings, *faults]


def _refuse_hang(loaded: Loaded, size: int) -> None:
    schedule, operations = loaded.schedule, loaded.execution().operations
    hangs = f"a call of {format_size(size)} hangs"
    if size > largest_size(schedule, loaded.target) and len(operations.wait_owner):
        reason = f"it needs over {MAX_ITERATIONS:,} loop iterations"
        raise MslError(Diagnostic("deadlock", f"{hangs}: {reason}", schedule.site))
    sizes = size, size
    for found in deadlock(schedule, operations, connect(schedule), loaded.target, sizes, set()):
        known = (fault.safe_bytes for fault in loaded.faults if fault.safe_bytes)
        details = [f"largest safe size: {safe} bytes" for safe in known if safe < size]
        details += found.diagnostic.details[1:]
        raise MslError(found.diagnostic._replace(message=hangs, details=tuple(details)))
