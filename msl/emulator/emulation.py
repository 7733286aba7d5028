"""Runs a file on given or seeded inputs, and compares the result with the exact one."""

import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np

from msl.backends.msccl.targets import collective_name, why_not_selected
from msl.diagnostics import Diagnostic, bad_call, plural
from msl.emulator.contract import Contract, Inputs, checked_inputs, list_spans
from msl.emulator.diagnosis.compare import Comparison
from msl.emulator.diagnosis.error_bounds import Rules
from msl.emulator.diagnosis.verdict import Verdict, judge_observed, slack_of, verdict_on
from msl.emulator.interpreter import (
    chosen_placement,
    corruption_warnings,
    counts_bytes,
    list_instructions,
    make_call,
    run_listing,
    standing_faults,
)
from msl.emulator.numerics import (
    Array,
    ArrayLike,
    ElementType,
    element_type,
    grid_of,
    is_float,
    operator_named,
)
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.loader.sources import Loaded, Source, load_schedule
from msl.support.units import checked_integer, format_size

_DEFAULT_BYTES = 1 << 20
_DEFAULT_BYTES_IN_ALL = 64 << 20


def sample_input(
    seed: int, rank: int, ranks: int, elements: int, dtype: ElementType, op: str
) -> Array:
    """Floats use every bit, but neither overflow nor cancel, so that ulps mean something."""
    random = np.random.default_rng([seed, rank + 1])
    if not is_float(dtype):
        values: Array = np.frombuffer(random.bytes(elements * dtype.itemsize), dtype).copy()
        values |= dtype.type(op == "prod")  # even factors would soon give 0
        return values
    kind = np.float64 if dtype.itemsize == 8 else np.float32
    spread = min(1, 8 / ranks) if op == "prod" else 1
    values = 1 + (random.random(elements, kind) - kind(0.5)) * kind(spread)
    signs = np.random.default_rng([seed, 0]) if op == "sum" else random
    values *= signs.integers(0, 2, elements, dtype=np.int8) * 2 - 1
    return values.astype(dtype, copy=False)


def orderless_input(
    seed: int, rank: int, ranks: int, elements: int, dtype: ElementType, op: str
) -> Array:
    """Values that every order of a reduction turns into the same bits."""
    if not is_float(dtype) or op in ("min", "max"):
        return sample_input(seed, rank, ranks, elements, dtype, op)
    random, whole = np.random.default_rng([seed, rank + 1]), 1 << grid_of(dtype).precision
    values: Array
    if op == "sum":
        most = min(max(1, whole // ranks), 1 << 14)
        values, neutral, takers = random.integers(1, most + 1, elements, dtype=np.int16), 0, whole
    else:
        values, neutral, takers = np.where(random.random(elements) < 0.5, 0.5, 2), 1, 14
    values = values * (random.integers(0, 2, elements, dtype=np.int8) * 2 - 1)
    if ranks > takers:  # more would round or overflow, so they take turns
        values[(np.arange(elements) + rank) % ranks >= takers] = neutral
    result: Array = values.astype(dtype)
    return result


def size_step(loaded: Loaded, dtype: ElementType) -> int:
    """Calls that are a multiple of this many bytes have whole elements in every chunk."""
    return loaded.schedule.chunks_per_loop * dtype.itemsize


def admitted_size(loaded: Loaded, dtype: ElementType, wanted: int | None = None) -> int:
    """The size nearest to `wanted` that the file admits, or failing that one that can be run."""
    schedule, step = loaded.schedule, size_step(loaded, dtype)
    if wanted is None:
        wanted = min(_DEFAULT_BYTES, _DEFAULT_BYTES_IN_ALL // schedule.ranks)
    largest = loaded.target.largest_size(schedule.max_bytes)
    most = wanted if largest is None or largest < 1 else min(wanted, largest)
    return step * max(1, most // step, -(-schedule.min_bytes // step))


def runnable_size(
    loaded: Loaded, dtype: ElementType, size: int, in_bytes: bool
) -> tuple[int, list[Diagnostic]]:
    """`size`, or with a note the next below it that divides into the file's chunks."""
    schedule, size = loaded.schedule, checked_integer(size, "the size", minimum=1)
    step = size_step(loaded, dtype)
    if in_bytes:
        blocks = schedule.ranks if schedule.coll == "allgather" else 1
        step = math.lcm(schedule.chunks_per_loop, blocks * dtype.itemsize)
    if (rounded := step * max(1, size // step)) == size:
        return size, []
    chunks = f"{plural(schedule.chunks_per_loop, 'chunk')} of {dtype.name}"
    words = f"{format_size(size)} does not divide into {chunks}, so it would not select the file"
    return rounded, [_note(f"{words}; using {format_size(rounded)}")]


def selection_notes(
    loaded: Loaded, dtype: ElementType, size: int, inplace: bool
) -> list[Diagnostic]:
    reason = why_not_selected(loaded.schedule, loaded.target, size, dtype.itemsize, inplace)
    call = f"{loaded.target.name} would not select the file for this call of {format_size(size)}"
    return [_note(f"{call}: {reason}")] if reason else []


def _note(message: str) -> Diagnostic:
    return Diagnostic("not-selected", message, severity="note")


def refuse_beyond_memory(needed: int) -> None:
    """Zeroed pages are handed out lazily, so the kernel would end the process without a word."""
    if hasattr(os, "sysconf") and "SC_PHYS_PAGES" in os.sysconf_names:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if needed > memory:
            sizes = f"{needed / 2**30:,.1f} GiB, and this machine has {memory / 2**30:,.1f}"
            raise bad_call("limit", f"the buffers of all ranks need {sizes}; use a smaller size")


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
        rules = Rules(self.op, self._clamps, inputs_are_rounded=terms is not None)
        slack = slack_of(self._given, tolerance, terms, magnitudes, accumulator)
        return judge_observed(self._contract, self._given, observed, self.outputs, rules, slack)


def emulate(
    source: Source,
    inputs: Iterable[ArrayLike] | None = None,
    *,
    target: str | None = None,
    arguments: Sequence[str] = (),
    op: str = "sum",
    inplace: bool | None = None,
    dtype: object = None,
    size: int | None = None,
    count: int | None = None,
    seed: int = 0,
    threads: int | None = None,
    clamp_half: bool | None = None,
) -> Emulation:
    """Runs XML, a script, a library name or a program on `inputs`, which has an array a rank.

    Without inputs it makes seeded ones of `dtype` (float32), for a call of `size` bytes or of the
    API's `count`. `threads` and `clamp_half` say where a runtime departs from its defaults.
    Raises MslError if the call hangs, or has no defined result as in a race.
    """
    if sum(given is not None for given in (inputs, size, count)) > 1:
        raise bad_call("bad-argument", "give only one of inputs, a size and a count")
    loaded, op = load_schedule(source, target, arguments), operator_named(op)
    listing = list_instructions(loaded, chosen_placement(loaded, inplace))
    contract, in_bytes = listing.contract, counts_bytes(loaded)
    notes: list[Diagnostic] = []
    if inputs is None:
        kind = element_type("float32" if dtype is None else dtype)
        seed = checked_integer(seed, "the seed", minimum=0)
        if count is not None:
            size = (
                checked_integer(count, "the count", minimum=1)
                * kind.itemsize
                * count_factor(loaded)
            )
        size = admitted_size(loaded, kind) if size is None else size
        size, notes = runnable_size(loaded, kind, size, in_bytes)
        chunk_bytes = size // contract.chunks_per_loop
        refuse_beyond_memory(listing.chunks_held * chunk_bytes)
        inputs = [
            sample_input(seed, rank, contract.ranks, n * chunk_bytes // kind.itemsize, kind, op)
            for rank, n in enumerate(contract.input_chunks)
        ]
    given = checked_inputs(
        contract, inputs, in_bytes, None if dtype is None else element_type(dtype)
    )
    kind, size = given.arrays[0].dtype, given.chunk_bytes * contract.chunks_per_loop
    call = make_call(loaded, kind, given.chunk_bytes, op, threads, clamp_half)
    outputs = run_listing(listing, call, given)
    spans = list_spans(contract, given.chunk_bytes, kind.itemsize)
    comparison = Comparison(spans, given.arrays, outputs, Rules(op, call.clamps, searches=False))
    notes += selection_notes(loaded, kind, size, listing.inplace)
    notes += corruption_warnings(loaded, given.chunk_bytes)
    return Emulation(
        name=loaded.name,
        target=loaded.target.name,
        collective=contract.name,
        protocol=loaded.schedule.protocol,
        dtype=kind.name,
        op=op,
        size=size,
        inplace=listing.inplace,
        inputs=[given.shaped(array) for array in given.arrays],
        outputs=outputs,
        max_ulps=comparison.max_ulps,
        ranks_agree=comparison.ranks_agree,
        diagnostics=(
            *notes,
            *standing_faults(loaded, listing.inplace),
            *_wrong_numbers(loaded, comparison),
        ),
        _contract=contract,
        _given=given,
        _clamps=call.clamps,
    )


def count_factor(loaded: Loaded) -> int:
    """A call's elements, over the `count` that it is given."""
    for_all = collective_name(loaded.schedule.coll) in COUNTED_FOR_ALL_RANKS
    return loaded.schedule.ranks if for_all else 1


def _wrong_numbers(loaded: Loaded, comparison: Comparison) -> list[Diagnostic]:
    if not comparison.wrong:
        return []
    message = f"{comparison.wrong:,} of {comparison.elements:,} elements are wrong beyond rounding"
    evidence = tuple(verdict_on(comparison, None, identical=False)._evidence())
    return [
        Diagnostic("wrong-result", message, loaded.schedule.site, evidence, quotes_source=False)
    ]
