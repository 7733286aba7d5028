"""Results and tolerances as users give them, checked against the inputs that they belong to."""

import numpy as np

from msl.diagnostics import bad_call, plural
from msl.emulator.arithmetic import Array, element_type, is_float
from msl.emulator.arrays import ArrayLike, as_array
from msl.emulator.contract import Contract, Inputs, converted
from msl.emulator.floats import grid_of
from msl.support.units import whole_number


def results_per_rank(
    given: ArrayLike, what: str, contract: Contract, inputs: Inputs
) -> list[Array | None]:
    """From a list by rank, one result that stands for every rank, or all results in one array."""
    dtype, ranks = inputs.arrays[0].dtype, contract.ranks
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
    dtype, count = inputs.arrays[0].dtype, whole_number(terms, "`terms`", least=1)
    default = "float64" if dtype.name == "float64" else "float32"
    wide = element_type(default if accumulator is None else accumulator)
    if not (is_float(dtype) and is_float(wide)):
        raise bad_call("bad-argument", "`magnitudes` is for floats, as integer sums are exact")
    grid = grid_of(wide)
    # Both sides round each product and each partial sum; so did whoever summed the magnitudes.
    growth = grid.growth(count)
    most = _sizes(magnitudes, "`magnitudes`", inputs) * (1 + growth + 2 * grid_of(dtype).roundoff)
    result: Array = 2 * (growth * most + count * grid.smallest) + (0 if slack is None else slack)
    return result


def _sizes(given: ArrayLike, what: str, inputs: Inputs) -> Array:
    array = as_array(given, what)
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
