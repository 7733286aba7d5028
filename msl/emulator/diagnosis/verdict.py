"""Tells rounding order from a bug, given the ranks' inputs and an observed result."""

import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from msl.diagnostics import ArgumentError, bad_call, plural
from msl.emulator.array_files import with_files_read
from msl.emulator.contract import (
    Contract,
    Inputs,
    ReducedSpan,
    checked_inputs,
    contract_of,
    converted,
    list_spans,
    per_rank,
)
from msl.emulator.diagnosis.compare import Comparison, WrongElement
from msl.emulator.diagnosis.error_bounds import Rules, has_one_result
from msl.emulator.numerics import (
    OPERATORS,
    Array,
    ArrayLike,
    as_array,
    differing,
    element_type,
    grid_of,
    is_float,
    operator_named,
)
from msl.ir.collectives import COLLECTIVES, Rooted, collective_called
from msl.support.arguments import public_call
from msl.support.console import table_text
from msl.support.units import checked_integer


def _results_per_rank(
    given: ArrayLike, what: str, contract: Contract, inputs: Inputs
) -> list[Array | None]:
    """Each rank's result, given a list by rank, one result for all, or all in one array."""
    given, dtype, ranks = with_files_read(given), inputs.arrays[0].dtype, contract.ranks
    sizes = [len(output) * inputs.chunk_bytes // dtype.itemsize for output in contract.outputs]
    if isinstance(given, list | tuple) and not all(map(np.isscalar, given)):
        parts = list(given)
    else:
        parts = _shared_out(as_array(given, what), what, contract, sizes)
    if len(parts) != ranks:
        problem = f"{what} lists {plural(len(parts), 'rank')}, but there are {ranks}"
        raise bad_call("bad-argument", f"{problem}; write None for a rank to leave out")
    results: list[Array | None] = [None] * ranks
    for rank, (part, size) in enumerate(zip(parts, sizes, strict=True)):
        if part is not None and contract.outputs[rank]:
            name = f"{what} of rank {rank}"
            results[rank] = array = converted(as_array(part, name), dtype, name)
            if array.size != size:
                raise bad_call("bad-argument", f"{name} has {array.size:,} elements, not {size:,}")
    if all(result is None for result in results):
        raise bad_call("bad-argument", f"{what} has no rank with an output")
    return results


def _shared_out(array: Array, what: str, contract: Contract, sizes: list[int]) -> list[ArrayLike]:
    first = next((rank for rank, output in enumerate(contract.outputs) if output), 0)
    all_alike = all(output in ([], contract.outputs[first]) for output in contract.outputs)
    if all_alike and array.size == sizes[first]:
        return [array if rank == first else None for rank in range(contract.ranks)]
    if array.shape[:1] == (contract.ranks,) and array[0].size == max(sizes):
        return list(array)
    if array.size == sum(sizes):
        return list(np.split(array.ravel(), np.cumsum(sizes)[:-1]))
    whole = f"the {sum(sizes):,} of all ranks"
    expected = (
        f"neither the {sizes[first]:,} of one rank nor {whole}" if all_alike else f"not {whole}"
    )
    raise bad_call("bad-argument", f"{what} has {array.size:,} elements, which is {expected}")


def slack_of(
    inputs: Inputs,
    tolerance: ArrayLike | None,
    terms: int | None,
    magnitudes: ArrayLike | None,
    accumulator: object,
) -> Array | None:
    """The error that each position of the inputs may have, besides that of the reduction."""
    if (terms is None) != (magnitudes is None) or (terms is None and accumulator is not None):
        raise bad_call(
            "bad-argument", "`terms` and `magnitudes` go together, as does `accumulator`"
        )
    slack = None if tolerance is None else _sizes(tolerance, "`tolerance`", inputs)
    if terms is None:
        return slack
    dtype, count = inputs.arrays[0].dtype, checked_integer(terms, "`terms`", minimum=1)
    default = "float64" if dtype.name == "float64" else "float32"
    wide = element_type(default if accumulator is None else accumulator)
    if not (is_float(dtype) and is_float(wide)):
        raise bad_call("bad-argument", "`magnitudes` is for floats, as integer sums are exact")
    grid = grid_of(wide)
    # Both sides round each product and each partial sum; so did whoever summed the magnitudes.
    growth = grid.growth(count)
    maximum = _sizes(magnitudes, "`magnitudes`", inputs) * (
        1 + growth + 2 * grid_of(dtype).roundoff
    )
    result: Array = 2 * (growth * maximum + count * grid.smallest) + (0 if slack is None else slack)
    return result


def _sizes(given: ArrayLike, what: str, inputs: Inputs) -> Array:
    array = as_array(with_files_read(given), what)
    if len({len(flat) for flat in inputs.arrays} - {0}) > 1:
        raise bad_call("bad-argument", f"{what} needs inputs that are all of one size")
    try:
        if array.size == np.prod(inputs.shape) and array.ndim == 1:
            array = array.reshape(inputs.shape)
        sizes = np.broadcast_to(array.astype(np.float64), inputs.shape).ravel()
    except (TypeError, ValueError):
        problem = f"{what} must be a number, or numbers in the inputs' shape {inputs.shape}"
        raise bad_call("bad-argument", problem) from None
    if not (np.isfinite(sizes) & (sizes >= 0)).all():
        raise bad_call("bad-argument", f"{what} must be finite and not negative")
    return sizes


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """The diagnosis of an observed result. Counts are over all the ranks that were observed."""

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
    scale: float | None = None
    """The factor by which the result is off as a whole, which makes it an error in itself."""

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
            if self.cause:
                return f"{line}\nbut taken together, they look as if {self.cause}"
            return line
        lines = [f"error: no order of the reduction could give {self.wrong:,} of {every}"]
        if not self.wrong:
            lines = [f"error: rounding could give any one of the {every}, but not their trend"]
        if self.differing == 0:
            lines.append("the emulation has the same bits, so the fault is in what was emulated")
        return "\n".join([*lines, *evidence_lines(self)])


def evidence_lines(verdict: Verdict) -> list[str]:
    """The likely cause and the first wrong elements, as lines of text."""
    lines = [f"likely cause: {verdict.cause}"] if verdict.cause else []
    rows = [
        (str(rank), str(list(position)), *_told_apart(found, exact))
        for rank, position, found, exact in verdict.first_wrong
    ]
    if rows:
        lines += table_text([("rank", "element", "found", "exact"), *rows], "><>>").split("\n")
    return lines


def _told_apart(found: float, exact: float) -> tuple[str, str]:
    short = f"{found:.6g}", f"{exact:.6g}"
    return (str(found), str(exact)) if isinstance(found, int) or short[0] == short[1] else short


@public_call
def diagnose(
    inputs: Iterable[ArrayLike] | os.PathLike[str],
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
    """Compares `observed` with the result of `collective` on `inputs`, an array for each rank.

    `observed` and `emulated` are each a list by rank, with None for ranks to leave out, or one
    array. If the inputs are parts of a longer sum that `observed` took in another way, as in a
    matrix product, give its number of `terms`, the sum of their `magnitudes` for each element, and
    the `accumulator` type if that is not float32 (float64 for float64). `tolerance` is any further
    absolute error to allow. The path of a `.pt` or `.npy` file may stand for any of the arrays.
    """
    arrays = per_rank(with_files_read(inputs, has_every_rank=True), "input")
    if not (kind := collective_called(str(collective))):
        raise bad_call("bad-argument", f"{collective!r} is none of {', '.join(COLLECTIVES)}")
    ranks = len(arrays)
    contract = contract_of(kind(ranks, root=root) if issubclass(kind, Rooted) else kind(ranks))
    given = checked_inputs(contract, arrays, in_bytes=False)
    rules = Rules(operator_named(op, (*OPERATORS, "avg")), inputs_are_rounded=terms is not None)
    if emulated is not None:
        emulated = _results_per_rank(emulated, "the emulated result", contract, given)
    slack = slack_of(given, tolerance, terms, magnitudes, accumulator)
    observed = with_files_read(observed)
    verdict = compare_observed(contract, given, observed, emulated, rules, slack)
    is_unexplained = verdict.kind == "error" and not verdict.cause
    if is_unexplained and (narrow := _narrow_type(contract, given, observed, rules)):
        cause = (
            f"the reduction was in {narrow}, in which this is only rounding; "
            f"if that was meant, give the arrays as {narrow}"
        )
        return replace(verdict, cause=cause)
    return verdict


def _narrow_type(
    contract: Contract, inputs: Inputs, observed: ArrayLike, rules: Rules
) -> str | None:
    """A 16-bit type that holds every value, and in which the result is right.

    NumPy has no bfloat16, so tensors are often widened before they are saved.
    """
    if inputs.arrays[0].dtype.name not in ("float32", "float64"):
        return None
    for name in "bfloat16", "float16":
        with suppress(ArgumentError):  # some value does not fit
            arrays = [converted(flat, element_type(name), "an input") for flat in inputs.arrays]
            chunk_bytes = inputs.chunk_bytes * arrays[0].itemsize // inputs.arrays[0].itemsize
            narrowed = inputs._replace(arrays=arrays, chunk_bytes=chunk_bytes)
            verdict = compare_observed(contract, narrowed, observed, None, rules, None)
            if verdict.kind != "error" and not verdict.cause:
                return name
    return None


def compare_observed(
    contract: Contract,
    inputs: Inputs,
    observed: ArrayLike,
    emulated: Sequence[Array | None] | None,
    rules: Rules,
    slack: Array | None,
) -> Verdict:
    """The verdict on `observed`, against the exact result and, if it is given, `emulated`."""
    if rules.inputs_are_rounded and rules.op != "sum":
        raise bad_call("bad-argument", f"`terms` and `magnitudes` are for sums, not {rules.op}")
    results = _results_per_rank(observed, "the observed result", contract, inputs)
    spans = list_spans(contract, inputs.chunk_bytes, inputs.arrays[0].itemsize)
    differences = None if emulated is None else _count_differences(spans, results, emulated)
    if differences == 0:  # what was emulated may have been a runtime that clamps
        may_clamp = rules.clamps or inputs.arrays[0].dtype == np.float16
        rules = rules._replace(searches=False, clamps=may_clamp)
    comparison = Comparison(spans, inputs.arrays, results, rules, slack)
    only_copies = all(len(span.terms) == 1 for span in spans)
    is_unique = only_copies or has_one_result(rules.op, inputs.arrays[0])
    identical = is_unique and comparison.is_exact if differences is None else not differences
    return verdict_on(comparison, differences, identical)


def verdict_on(comparison: Comparison, differences: int | None, identical: bool) -> Verdict:
    cause = comparison.cause() if comparison.wrong or not identical else None
    scale = cause.scale if cause else None
    if_right: Literal["identical", "rounding"] = "identical" if identical else "rounding"
    return Verdict(
        kind="error" if comparison.wrong or scale is not None else if_right,
        elements=comparison.elements,
        differing=differences,
        wrong=comparison.wrong,
        max_ulps=comparison.max_ulps,
        first_wrong=tuple(comparison.first),
        cause=cause.words if cause else None,
        missing_rank=cause.missing_rank if cause else None,
        doubled_rank=cause.doubled_rank if cause else None,
        scale=scale,
    )


def _count_differences(
    spans: list[ReducedSpan], results: Sequence[Array | None], emulated: Sequence[Array | None]
) -> int:
    """Counts the elements of `results` with other bits than in `emulated`.

    A rank that was not emulated is compared with one that should hold the same.
    """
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
