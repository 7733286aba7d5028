"""Runs a file on given or seeded inputs, and compares the result with the exact one."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

from msl.diagnostics import Diagnostic, Site, bad_call
from msl.emulator import calls
from msl.emulator.array_files import with_files_read
from msl.emulator.calls import PreparedFile
from msl.emulator.contract import Contract, Inputs, list_spans
from msl.emulator.diagnosis.compare import Comparison
from msl.emulator.diagnosis.error_bounds import Rules
from msl.emulator.diagnosis.verdict import (
    Verdict,
    compare_observed,
    evidence_lines,
    slack_of,
    verdict_on,
)
from msl.emulator.interpreter import KernelCall, run_listing
from msl.emulator.numerics import Array, ArrayLike, ElementType, element_type, operator_named
from msl.emulator.samples import sample_input
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.loader.sources import Source, load_executable
from msl.support.arguments import Arguments, Size, as_size, public_call
from msl.support.units import checked_integer


@dataclass(frozen=True, kw_only=True, eq=False)
class Emulation:
    """One call of a schedule. A rank's input or output is empty where its caller passes none."""

    name: str
    target: str
    collective: str
    protocol: str
    dtype: str
    op: str
    size: int
    """In bytes, as nccl-tests prints it."""
    inplace: bool
    inputs: list[Array] = field(repr=False)
    outputs: list[Array] = field(repr=False)
    max_ulps: float
    """The largest distance of an output from the exact result."""
    ranks_agree: bool
    """Whether outputs that stand for the same value have the same bits."""
    diagnostics: tuple[Diagnostic, ...]
    _contract: Contract = field(repr=False)
    _given: Inputs = field(repr=False)
    _clamps: bool = field(repr=False)
    _drops_nan: bool = field(default=False, repr=False)

    @property
    def ok(self) -> bool:
        """Whether the result is right, and the verifier has found no fault either."""
        return all(diagnostic.severity != "error" for diagnostic in self.diagnostics)

    def diagnose(
        self,
        observed: ArrayLike,
        *,
        terms: int | None = None,
        magnitudes: ArrayLike | None = None,
        accumulator: object = None,
        tolerance: ArrayLike | None = None,
    ) -> Verdict:
        """The verdict on a result of the same call; the options are those of `diagnose`."""
        rules = Rules(
            self.op, self._clamps, inputs_are_rounded=terms is not None, drops_nan=self._drops_nan
        )
        slack = slack_of(self._given, tolerance, terms, magnitudes, accumulator)
        return compare_observed(self._contract, self._given, observed, self.outputs, rules, slack)


@public_call
def emulate(
    source: Source,
    inputs: Iterable[ArrayLike] | None = None,
    *,
    target: str | None = None,
    arguments: Arguments = (),
    op: str = "sum",
    inplace: bool | None = None,
    dtype: object = None,
    size: Size | None = None,
    count: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    clamp_half: bool | None = None,
) -> Emulation:
    """Runs a file, a script, a library name or a program on `inputs`, which has each rank's array.

    Without inputs it makes seeded ones of `dtype` (float32), for a call of `size` bytes or of the
    API's `count`. `threads` and `clamp_half` say where a runtime departs from its defaults.
    Raises MslError if the call hangs, or has no defined result as in a race.
    """
    if sum(given is not None for given in (inputs, size, count)) > 1:
        raise bad_call("bad-argument", "give only one of inputs, a size and a count")
    executable, op = load_executable(source, target, arguments), operator_named(op)
    file = PreparedFile(executable, inplace)
    contract = file.contract
    notes: list[Diagnostic] = []
    if inputs is None:
        kind = element_type("float32" if dtype is None else dtype)
        seed = checked_integer(seed, "the seed", minimum=0)
        size, notes = calls.runnable_size(executable, kind, _wanted_size(file, kind, size, count))
        inputs = _seeded_inputs(file, kind, size, op, seed)
    given = file.checked_inputs(
        with_files_read(inputs, has_every_rank=True), None if dtype is None else element_type(dtype)
    )
    kind, chunk_bytes = given.arrays[0].dtype, given.chunk_bytes
    size = chunk_bytes * contract.chunks_per_loop
    call = file.call(kind, chunk_bytes, op, threads, clamp_half)
    outputs = run_listing(file.listing(chunk_bytes), call, given)
    spans = list_spans(contract, chunk_bytes, kind.itemsize)
    rules = _rules_of(call)
    comparison = Comparison(spans, given.arrays, outputs, rules._replace(searches=False))
    notes += calls.selection_notes(executable, kind, size, file.inplace)
    notes += executable.kernel.corruption_warnings(chunk_bytes)
    if target is None:  # the target is a guess, and the job may run on any that loads the file
        for other in executable.on_other_targets():
            if all(fault.code != "load" for fault in other.faults):
                notes += other.kernel.corruption_warnings(chunk_bytes)
    return Emulation(
        name=executable.name,
        target=executable.target.name,
        collective=contract.name,
        protocol=executable.resources.protocol,
        dtype=kind.name,
        op=op,
        size=size,
        inplace=file.inplace,
        inputs=[given.shaped(array) for array in given.arrays],
        outputs=outputs,
        max_ulps=comparison.max_ulps,
        ranks_agree=comparison.ranks_agree,
        diagnostics=(*notes, *file.diagnostics(), *_wrong_numbers(comparison, executable.site)),
        _contract=contract,
        _given=given,
        _clamps=rules.clamps,
        _drops_nan=rules.drops_nan,
    )


def _rules_of(call: KernelCall) -> Rules:
    """What the kernel's own clamp does is not held against a file."""
    if call.clamp_limit is None:
        return Rules(call.op)
    is_finite = math.isfinite(call.clamp_limit)
    return Rules(call.op, clamps=is_finite, drops_nan=not is_finite)


def _wanted_size(
    file: PreparedFile, dtype: ElementType, size: Size | None, count: int | None
) -> int:
    """The bytes of a call that is given by `size`, by `count` or by neither."""
    if count is None:
        return calls.admitted_size(file.executable, dtype) if size is None else as_size(size)
    signature = file.executable.signature
    blocks = signature.ranks if signature.collective in COUNTED_FOR_ALL_RANKS else 1
    return checked_integer(count, "the count", minimum=1) * dtype.itemsize * blocks


def _seeded_inputs(
    file: PreparedFile, dtype: ElementType, size: int, op: str, seed: int
) -> list[Array]:
    contract = file.contract
    chunk_bytes = size // contract.chunks_per_loop
    calls.check_fits_in_memory(file.default_listing.chunks_held * chunk_bytes)
    file.call(dtype, chunk_bytes, op)  # fails now, rather than after the inputs are made
    return [
        sample_input(seed, rank, contract.ranks, chunks * chunk_bytes // dtype.itemsize, dtype, op)
        for rank, chunks in enumerate(contract.input_chunks)
    ]


def _wrong_numbers(comparison: Comparison, site: Site | None) -> list[Diagnostic]:
    if not comparison.wrong:
        return []
    message = f"{comparison.wrong:,} of {comparison.elements:,} elements are wrong beyond rounding"
    evidence = tuple(evidence_lines(verdict_on(comparison, None, identical=False)))
    return [Diagnostic("wrong-result", message, site, evidence, quotes_source=False)]
