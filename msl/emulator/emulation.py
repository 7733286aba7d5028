"""Runs a schedule on real numbers, and holds the result against the exact one."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msl.backends.msccl.targets import COUNTED_FOR_ALL_RANKS, collective_name
from msl.diagnostics import Diagnostic, bad_call
from msl.emulator import samples
from msl.emulator.arithmetic import Array, element_type, operator_named
from msl.emulator.arrays import ArrayLike
from msl.emulator.bounds import Rules
from msl.emulator.calls import (
    chosen_placement,
    corruption_warnings,
    counts_bytes,
    make_call,
    standing_faults,
)
from msl.emulator.comparison import Comparison
from msl.emulator.contract import Contract, Inputs, checked_inputs
from msl.emulator.instructions import list_instructions
from msl.emulator.observations import slack_of
from msl.emulator.schedules import run_listing
from msl.emulator.spans import list_spans
from msl.emulator.verdict import Verdict, judge_observed, verdict_on
from msl.loader.sources import Loaded, Source, load_schedule
from msl.support.units import whole_number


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
        seed = whole_number(seed, "the seed", least=0)
        if count is not None:
            size = whole_number(count, "the count", least=1) * kind.itemsize * count_factor(loaded)
        size = samples.admitted_size(loaded, kind) if size is None else size
        size, notes = samples.runnable_size(loaded, kind, size, in_bytes)
        chunk_bytes = size // contract.chunks_per_loop
        samples.refuse_beyond_memory(listing.chunks_held * chunk_bytes)
        inputs = [
            samples.sample_input(
                seed, rank, contract.ranks, n * chunk_bytes // kind.itemsize, kind, op
            )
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
    notes += samples.selection_notes(loaded, kind, size, listing.inplace)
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
