"""Tells rounding order from a bug, given the ranks' inputs and a result that was observed."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from msl.diagnostics import bad_call, plural
from msl.emulator.arithmetic import OPERATORS, Array, differing, operator_named
from msl.emulator.arrays import ArrayLike
from msl.emulator.bounds import Rules, has_one_result
from msl.emulator.comparison import Comparison, WrongElement
from msl.emulator.contract import Contract, Inputs, checked_inputs, contract_of, per_rank
from msl.emulator.observations import results_per_rank, slack_of
from msl.emulator.spans import Span, list_spans
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.support.console import table_text


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """What an observed result is. Counts are over all the ranks that were observed."""

    kind: Literal["identical", "rounding", "error"]
    elements: int
    differing: int | None
    """Elements with other bits than the emulation's; None without an emulation."""
    wrong: int
    """Elements that no order of the reduction could give."""
    max_ulps: float
    """The largest distance from the exact result."""
    first_wrong: tuple[WrongElement, ...]
    cause: str | None
    missing_rank: int | None
    doubled_rank: int | None

    def __str__(self) -> str:
        every = plural(self.elements, "element")
        if self.kind == "identical":
            other = "the only right result" if self.differing is None else "the emulation"
            return f"identical: the same bits as {other}, in {every}"
        if self.kind == "rounding":
            found = f"the result, of {every}, is"
            if self.differing is not None:
                found = f"{self.differing:,} of {every} differ from the emulation, but all are"
            line = f"rounding: {found} within what some order of the reduction could give"
            return line + f"\nbut taken together, they look as if {self.cause}" * bool(self.cause)
        lines = [f"error: no order of the reduction could give {self.wrong:,} of {every}"]
        if self.differing == 0:
            lines.append("the emulation has the same bits, so the fault is in what was emulated")
        return "\n".join([*lines, *self._evidence()])

    def _evidence(self) -> list[str]:
        """The likely cause and the first wrong elements, as lines of text."""
        rows = [
            (str(rank), str(list(position)), *_told_apart(found, exact))
            for rank, position, found, exact in self.first_wrong
        ]
        table = table_text([("rank", "element", "found", "exact"), *rows], "><>>").split("\n")
        return [f"likely cause: {self.cause}"] * bool(self.cause) + table * bool(rows)


def _told_apart(found: float, exact: float) -> tuple[str, str]:
    short = f"{found:.6g}", f"{exact:.6g}"
    return (str(found), str(exact)) if isinstance(found, int) or short[0] == short[1] else short


def diagnose(
    inputs: Iterable[ArrayLike],
    observed: ArrayLike,
    *,
    emulated: ArrayLike | None = None,
    op: str = "sum",
    collective: str = "allreduce",
    root: int = 0,
    terms: int | None = None,
    magnitudes: ArrayLike | None = None,
    accumulator: object = None,
    tolerance: ArrayLike | None = None,
) -> Verdict:
    """Judges `observed` as the result of `collective` on `inputs`, which has an array a rank.

    `observed` and `emulated` are each a list by rank, with None for ranks to leave out, or one
    array. If the inputs are parts of a longer sum that `observed` took in another way, as in a
    matrix product, give its number of `terms`, the sum of their `magnitudes` for each element, and
    the `accumulator` type if that is not float32 (float64 for float64). `tolerance` is any further
    absolute error to allow.
    """
    arrays = per_rank(inputs, "input")
    if not (kind := collective_called(str(collective))):
        raise bad_call("bad-argument", f"{collective!r} is none of {', '.join(COLLECTIVES)}")
    ranks = len(arrays)
    contract = contract_of(kind(ranks, root=root) if issubclass(kind, Rooted) else kind(ranks))
    given = checked_inputs(contract, arrays, in_bytes=False)
    rules = Rules(operator_named(op, (*OPERATORS, "avg")), inputs_are_rounded=terms is not None)
    if emulated is not None:
        emulated = results_per_rank(emulated, "the emulated result", contract, given)
    slack = slack_of(given, tolerance, terms, magnitudes, accumulator)
    return judge_observed(contract, given, observed, emulated, rules, slack)


def judge_observed(
    contract: Contract,
    inputs: Inputs,
    observed: ArrayLike,
    emulated: Sequence[Array | None] | None,
    rules: Rules,
    slack: Array | None,
) -> Verdict:
    if rules.inputs_are_rounded and rules.op != "sum":
        raise bad_call("bad-argument", f"`terms` and `magnitudes` are for sums, not {rules.op}")
    results = results_per_rank(observed, "the observed result", contract, inputs)
    spans = list_spans(contract, inputs.chunk_bytes, inputs.arrays[0].itemsize)
    differences = None if emulated is None else _count_differences(spans, results, emulated)
    if differences == 0:  # what was emulated may have been a runtime that clamps
        rules = rules._replace(searches=False, clamps=inputs.arrays[0].dtype == np.float16)
    comparison = Comparison(spans, inputs.arrays, results, rules, slack)
    only_copies = all(len(span.terms) == 1 for span in spans)
    is_unique = only_copies or has_one_result(rules.op, inputs.arrays[0])
    identical = is_unique and comparison.is_exact if differences is None else not differences
    return verdict_on(comparison, differences, identical)


def verdict_on(comparison: Comparison, differences: int | None, identical: bool) -> Verdict:
    cause = comparison.cause() if comparison.wrong or identical else comparison.trend()
    return Verdict(
        kind="error" if comparison.wrong else "identical" if identical else "rounding",
        elements=comparison.elements,
        differing=differences,
        wrong=comparison.wrong,
        max_ulps=comparison.max_ulps,
        first_wrong=tuple(comparison.first),
        cause=cause.words if cause else None,
        missing_rank=cause.missing_rank if cause else None,
        doubled_rank=cause.doubled_rank if cause else None,
    )


def _count_differences(
    spans: list[Span], results: Sequence[Array | None], emulated: Sequence[Array | None]
) -> int:
    """A rank that was not emulated is compared with one that should hold the same."""
    seen, ours = (
        {rank: array.ravel() for rank, array in enumerate(arrays) if array is not None}
        for arrays in (results, emulated)
    )
    count = 0
    for length, _, places in spans:
        known = {p: ours[p[0]][p[1] : p[1] + length] for p in places if p[0] in ours}
        for rank, start in (place for place in places if place[0] in seen):
            if not known:
                raise bad_call("bad-argument", f"rank {rank} is observed, but not emulated")
            model = known.get((rank, start), next(iter(known.values())))
            count += int(np.count_nonzero(differing(seen[rank][start : start + length], model)))
    return count
