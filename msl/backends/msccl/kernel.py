"""How the kernels of the MSCCL runtimes group sums, and at which sizes they hang or corrupt."""

from collections.abc import Sequence

from msl.backends.findings import Finding
from msl.backends.kernel import LARGEST_FLOAT16, Kernel, Stretch
from msl.backends.msccl.hazards import corrupts_call
from msl.backends.msccl.targets import (
    MAX_FOLDED_OPERANDS,
    MscclTarget,
    collective_name,
    cut_into_pieces,
)
from msl.backends.msccl.verifier.verify import Verifier
from msl.diagnostics import Diagnostic, MslError, warning


class MscclKernel(Kernel):
    """The kernel that runs the verifier's schedule on `target`, where it has `faults`."""

    def __init__(self, verifier: Verifier, target: MscclTarget, faults: Sequence[Finding]) -> None:
        self._verifier, self._schedule, self._target = verifier, verifier.schedule, target
        self._safe_sizes = [fault.safe_bytes for fault in faults if fault.safe_bytes]
        self.clamp_limits = {"float16": LARGEST_FLOAT16} if target.clamps_half else {}
        self.counts_bytes = collective_name(self._schedule.coll) in target.counted_in_bytes

    def stretches(
        self, row_bytes: int, element_bytes: int, threads: int | None
    ) -> tuple[Stretch, ...]:
        """One stretch for all the full loop iterations, and one for the last iteration."""
        schedule, target = self._schedule, self._target
        if schedule.protocol != target.destination_last_protocol:
            return super().stretches(row_bytes, element_bytes, threads)
        threads = threads or target.block_threads(schedule.protocol, schedule.threads)
        pieces = cut_into_pieces(schedule, target, row_bytes)
        last = row_bytes - pieces.last_chunk_bytes
        parts = (0, last, pieces.chunk_bytes), (last, row_bytes, pieces.last_chunk_bytes)
        return tuple(
            Stretch(
                start // element_bytes,
                stop // element_bytes,
                rows_per_piece=pieces.chunks_per_piece,
                # A piece is large if it has an element for every thread.
                min_rows_in_large_piece=-(-threads // (iteration_bytes // element_bytes)),
                max_operands_in_large_piece=MAX_FOLDED_OPERANDS,
            )
            for start, stop, iteration_bytes in parts
            if start < stop
        )

    def check_finishes(self, chunk_bytes: int) -> None:
        size = chunk_bytes * self._schedule.chunks_per_loop
        safe_sizes = [safe for safe in self._safe_sizes if safe < size]
        if hang := self._verifier.hang_at(self._target, size, safe_sizes):
            raise MslError(hang.diagnostic)

    def corruption_warnings(self, chunk_bytes: int) -> list[Diagnostic]:
        schedule, target = self._schedule, self._target
        if not corrupts_call(schedule, target, chunk_bytes):
            return []
        message = (
            f"{target.name} would return wrong data for this call: its {schedule.protocol} kernel "
            f"mishandles chunks of {chunk_bytes:,} bytes, and the result here is that of a sound "
            "kernel"
        )
        remedy = f"use a size that is a multiple of {16 * schedule.chunks_per_loop:,} bytes"
        diagnostic = warning("wrong-at-this-size", message, schedule.site, remedy)
        return [diagnostic._replace(quotes_source=False)]
