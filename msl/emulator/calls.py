"""Prepares calls of a file: which sizes, types and operators it can run, and with what result."""

import math
import os
from collections.abc import Iterable

from msl.backends.executable import Executable
from msl.backends.kernel import LARGEST_FLOAT16, Kernel
from msl.diagnostics import Diagnostic, bad_call, plural
from msl.emulator.contract import Inputs, checked_inputs, contract_of
from msl.emulator.interpreter import KernelCall, Listing, listing_of, run_listing
from msl.emulator.numerics import Array, ArrayLike, ElementType, element_type, operator_named
from msl.support.units import checked_integer, format_size

_DEFAULT_BYTES = 1 << 20
_DEFAULT_BYTES_ON_ALL_RANKS = 64 << 20
_MAX_CACHED_LISTINGS = 8


class PreparedFile:
    """A file that is ready for any number of calls, all in place or all out of place.

    By default they are of the first kind that the file serves. Raises MslError if such calls have
    no defined result, as in a race; a file with other faults is run as it stands.
    """

    def __init__(self, executable: Executable, inplace: bool | None = None) -> None:
        if inplace and executable.signature.collective == "sendrecv":
            raise bad_call("bad-argument", "a send or a receive is never in place")
        self.executable = executable
        self.inplace = executable.signature.inplace[0] if inplace is None else bool(inplace)
        self._result = executable.defined_result(self.inplace)
        dataflow = executable.dataflow(self.inplace)
        assert dataflow.collective, "a file whose result is defined has a collective"
        self.contract = contract_of(dataflow.collective, self._result.outputs)
        self.default_listing = listing_of(dataflow, self.contract)
        self._listings: dict[int, Listing] = {}

    def listing(self, chunk_bytes: int) -> Listing:
        """The instructions of a call with chunks of this size."""
        if not (self.executable.kernel.depends_on_size and chunk_bytes):
            return self.default_listing
        if chunk_bytes not in self._listings:
            if len(self._listings) == _MAX_CACHED_LISTINGS:
                del self._listings[next(iter(self._listings))]
            dataflow = self.executable.dataflow(self.inplace, chunk_bytes)
            self._listings[chunk_bytes] = listing_of(dataflow, self.contract)
        return self._listings[chunk_bytes]

    def checked_inputs(
        self, inputs: Iterable[ArrayLike], dtype: ElementType | None = None
    ) -> Inputs:
        """A user's array for each rank, converted to `dtype` if that is given."""
        return checked_inputs(self.contract, inputs, self.executable.kernel.counts_bytes, dtype)

    def call(
        self,
        dtype: ElementType,
        chunk_bytes: int,
        op: str,
        threads: int | None = None,
        clamp_half: bool | None = None,
    ) -> KernelCall:
        """Raises MslError if the target cannot run such a call, or hangs in it.

        `threads` and `clamp_half` replace the target's own settings.
        """
        kernel, op = self.executable.kernel, operator_named(op)
        _check_supported(kernel, self.executable.target.name, dtype, op, chunk_bytes)
        kernel.check_finishes(chunk_bytes)
        if threads is not None:
            threads = checked_integer(threads, "threads", minimum=1)
        kernel_type = element_type("int8") if kernel.counts_bytes else dtype
        row_bytes = chunk_bytes // self.listing(chunk_bytes).rows_per_chunk
        stretches = kernel.stretches(row_bytes, kernel_type.itemsize, threads)
        limit = kernel.clamp_limits.get(kernel_type.name)
        if clamp_half is not None and kernel_type.name == "float16":
            limit = LARGEST_FLOAT16 if clamp_half else None
        return KernelCall(
            op, dtype, kernel_type, chunk_bytes, stretches, limit if op == "sum" else None
        )

    def execute(self, inputs: Iterable[ArrayLike], op: str = "sum") -> list[Array]:
        """Each rank's output, which is empty where it has none. `inputs` are left as they are.

        An output has the input's shape if it has its size, and is otherwise flat.
        """
        given = self.checked_inputs(inputs)
        call = self.call(given.arrays[0].dtype, given.chunk_bytes, op)
        return run_listing(self.listing(given.chunk_bytes), call, given)

    def diagnostics(self) -> list[Diagnostic]:
        """The compiler's warnings and the file's faults. A hang at other sizes is a warning."""
        # The file's own finding comes first and is kept, as it may say which calls it is about.
        faults: dict[tuple[str, str], Diagnostic] = {}
        for finding in *self.executable.faults, *self._result.faults:
            diagnostic = finding.diagnostic
            if diagnostic.code == "deadlock":
                diagnostic = diagnostic._replace(severity="warning")
            faults.setdefault((diagnostic.code, diagnostic.message), diagnostic)
        return [*self.executable.warnings, *self._result.warnings, *faults.values()]


def _check_supported(
    kernel: Kernel, target: str, dtype: ElementType, op: str, chunk_bytes: int
) -> None:
    for noun, name, known in ("type", dtype.name, kernel.types), ("operator", op, kernel.operators):
        if known is not None and name not in known:
            problem = f"{target} does not run the {noun} {name}; use {', '.join(known)}"
            raise bad_call("unsupported", problem)
    if chunk_bytes % kernel.chunk_alignment:
        expected = f"{target} needs chunks that are a multiple of {kernel.chunk_alignment} bytes"
        raise bad_call("bad-size", f"{expected}, but this call's have {chunk_bytes:,}")


def _size_multiple(executable: Executable, dtype: ElementType) -> int:
    """Calls that are a multiple of this many bytes have aligned chunks of whole elements."""
    return executable.signature.chunks * math.lcm(dtype.itemsize, executable.kernel.chunk_alignment)


def admitted_size(executable: Executable, dtype: ElementType, wanted: int | None = None) -> int:
    """The size nearest to `wanted` that the file admits, or failing that one that can be run."""
    signature, multiple = executable.signature, _size_multiple(executable, dtype)
    if wanted is None:
        wanted = min(_DEFAULT_BYTES, _DEFAULT_BYTES_ON_ALL_RANKS // signature.ranks)
    if signature.max_bytes is not None and signature.max_bytes > 0:
        wanted = min(wanted, signature.max_bytes)
    return multiple * max(1, wanted // multiple, -(-signature.min_bytes // multiple))


def runnable_size(
    executable: Executable, dtype: ElementType, size: int
) -> tuple[int, list[Diagnostic]]:
    """`size`, or with a note the next size below it that divides into the file's chunks."""
    signature, kernel = executable.signature, executable.kernel
    size = checked_integer(size, "the size", minimum=1)
    multiple = _size_multiple(executable, dtype)
    if kernel.counts_bytes:
        blocks = signature.ranks if signature.collective == "allgather" else 1
        multiple = math.lcm(signature.chunks * kernel.chunk_alignment, blocks * dtype.itemsize)
    if (rounded := multiple * max(1, size // multiple)) == size:
        return size, []
    chunks = f"{plural(signature.chunks, 'chunk')} of {dtype.name}"
    if kernel.chunk_alignment > 1:
        chunks += f", each a multiple of {kernel.chunk_alignment} bytes"
    problem = f"{format_size(size)} does not divide into {chunks}, so it would not select the file"
    return rounded, [_not_selected(f"{problem}; using {format_size(rounded)}")]


def selection_notes(
    executable: Executable, dtype: ElementType, size: int, inplace: bool
) -> list[Diagnostic]:
    """A note if the runtime would not give this call to the file."""
    if not (reason := executable.why_not_selected(size, dtype.itemsize, inplace)):
        return []
    target, call = executable.target.name, f"this call of {format_size(size)}"
    return [_not_selected(f"{target} would not select the file for {call}: {reason}")]


def _not_selected(message: str) -> Diagnostic:
    return Diagnostic("not-selected", message, severity="note")


def check_fits_in_memory(needed: int) -> None:
    """Raises MslError if this machine has fewer than `needed` bytes.

    Zeroed pages are handed out lazily, so the system would otherwise kill the process later.
    """
    if hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            sizes = f"{needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f}"
            raise bad_call("limit", f"the buffers of all ranks need {sizes}; use a smaller size")
