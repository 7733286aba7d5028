"""What a collective takes and must give, and users' arrays checked against it."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

import numpy as np

from msl.diagnostics import bad_call, plural
from msl.emulator.numerics import TYPES, Array, ArrayLike, ElementType, as_array, element_type
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, Collective
from msl.ir.custom import Tabulated
from msl.ir.values import Contents, Value, origin, sum_of, terms

_MAX_TERMS = 1 << 14

Start = tuple[int, int]
"""A rank, and an element of its input or output."""


class Contract(NamedTuple):
    """What each rank passes to a collective and must get back, in chunks."""

    name: str
    root: int | None
    chunks_per_loop: int
    input_chunks: list[int]
    """For each rank; 0 where its caller passes no input."""
    outputs: list[Contents]
    """What each rank must end with; empty where its caller passes no output."""

    @property
    def ranks(self) -> int:
        return len(self.outputs)


def contract_of(collective: Collective, computed: list[Contents] | None = None) -> Contract:
    """A collective that asks for nothing, as in `custom` XML, is held to what is `computed`."""
    ranks = range(collective.ranks)
    inputs = [collective.size(r, INPUT) if collective.provides(r, INPUT) else 0 for r in ranks]
    outputs = [collective.ends_with(r) if collective.provides(r, OUTPUT) else [] for r in ranks]
    if computed and collective.name == "custom" and not any(map(any, outputs)):
        outputs = computed
    if isinstance(collective, Tabulated):
        outputs = _by_position(outputs, [collective.starts_with(rank) for rank in ranks])
    return Contract(collective.name, collective.root, collective.chunks_per_loop, inputs, outputs)


def _by_position(outputs: list[Contents], starts: list[Contents]) -> list[Contents]:
    """Names each term by where it lies in a rank's input, which may have room before it."""
    moved = {
        term: (rank, position)
        for rank, contents in enumerate(starts)
        for position, value in enumerate(contents)
        if (term := origin(value)) and term != (rank, position)
    }

    @cache
    def renamed(value: Value | None) -> Value | None:
        if value is None:
            return None
        return sum_of(moved.get(term, term) for term in terms(value).elements())

    return [list(map(renamed, contents)) for contents in outputs] if moved else outputs


def per_rank(
    values: Iterable[ArrayLike], what: str, dtype: ElementType | None = None
) -> list[Array | None]:
    """An array for each rank, in this machine's byte order; None where a rank has none."""
    try:
        given = list(values)
    except TypeError:
        raise bad_call("bad-argument", f"give a list with the {what} of each rank") from None
    arrays = [
        None if value is None else as_array(value, f"the {what} of rank {rank}")
        for rank, value in enumerate(given)
    ]
    return [
        a if a is None else converted(a, dtype or element_type(a.dtype), f"the {what} of rank {r}")
        for r, a in enumerate(arrays)
    ]


def converted(array: Array, dtype: ElementType, what: str) -> Array:
    """`array` in another type, if that changes no value."""
    if array.dtype == dtype:
        return array
    if array.dtype.kind in "iuf" or array.dtype.name in TYPES:
        with np.errstate(all="ignore"):
            result = array.astype(dtype)
            same = (result.astype(array.dtype) == array) & ((result < 0) == (array < 0))
            if (same | ((array != array) & (result != result))).all():
                return result
    problem = f"{what} is {array.dtype.name}, with values that {dtype.name} cannot hold"
    raise bad_call("bad-argument", f"{problem}; convert it first")


class Inputs(NamedTuple):
    """The checked inputs of all ranks."""

    arrays: list[Array]
    """Flat, and empty where a rank has none."""
    chunk_bytes: int
    shape: tuple[int, ...]
    """That of the first rank that has one."""

    def shaped(self, flat: Array) -> Array:
        """In the inputs' shape, if it is of their size."""
        return flat.reshape(self.shape) if flat.size == np.prod(self.shape) else flat


def checked_inputs(
    contract: Contract,
    values: Iterable[ArrayLike],
    in_bytes: bool,
    dtype: ElementType | None = None,
) -> Inputs:
    """The arrays as Inputs, converted to `dtype`. With `in_bytes`, chunks may split elements."""
    arrays = per_rank(values, "input", dtype)
    if len(arrays) != contract.ranks:
        problem = f"{plural(len(arrays), 'input')} for {plural(contract.ranks, 'rank')}"
        raise bad_call("bad-argument", f"got {problem}; give one for each rank")
    used: dict[int, Array] = {}
    for rank, (array, chunks) in enumerate(zip(arrays, contract.input_chunks, strict=True)):
        if chunks and array is None:
            raise bad_call("bad-argument", f"rank {rank} needs an input for this {contract.name}")
        if chunks and array is not None:
            used[rank] = array
    if not used:
        raise bad_call("bad-argument", "no rank of this collective has an input")
    first, model = next(iter(used.items()))
    chunk_bytes = bytes_per_chunk(
        model.nbytes, model.dtype, first, contract.input_chunks[first], in_bytes
    )
    for rank, array in used.items():
        elements = chunk_bytes * contract.input_chunks[rank] // model.itemsize
        if (array.dtype, array.size) != (model.dtype, elements):
            found = f"the input of rank {rank} is {array.size:,} of {array.dtype.name}"
            needed = f"that of rank {first} calls for {elements:,} of {model.dtype.name}"
            raise bad_call("bad-argument", f"{found}, but {needed}")
    nothing = model.ravel()[:0]
    flat = [used[rank].ravel() if rank in used else nothing for rank in range(contract.ranks)]
    return Inputs(flat, chunk_bytes, model.shape)


def bytes_per_chunk(size: int, dtype: ElementType, rank: int, chunks: int, in_bytes: bool) -> int:
    """The size of a chunk of a rank's input, which has `size` bytes in `chunks` chunks."""
    if size % (chunks if in_bytes else chunks * dtype.itemsize):
        elements = plural(size // dtype.itemsize, "element")
        problem = f"the input of rank {rank}, {elements}, does not divide into {chunks} chunks"
        raise bad_call("bad-size", problem, "the runtime gives such a call to NCCL instead")
    return size // chunks


class ReducedSpan(NamedTuple):
    """A range of `length` elements that is the same reduction of inputs throughout."""

    length: int
    terms: list[Start]
    places: list[Start]
    """Every output that must hold the reduction of `terms`."""


def list_spans(contract: Contract, chunk_bytes: int, element_bytes: int) -> list[ReducedSpan]:
    """The outputs as spans. Consecutive chunks that sum consecutive inputs form one span."""

    def elements(chunks: int) -> int:
        return chunks * chunk_bytes // element_bytes

    places: dict[tuple[values.Value, int], list[Start]] = defaultdict(list)
    for rank, contents in enumerate(contract.outputs):
        first = 0
        for index, value in enumerate([*contents[1:], None], 1):
            head = contents[first] if contents else None
            if not (isinstance(head, int) and value == head + index - first):
                if head is not None:
                    places[head, index - first].append((rank, elements(first)))
                first = index
    spans = []
    for (value, chunks), starts in places.items():
        terms = values.terms(value)
        if terms.total() > _MAX_TERMS:
            raise bad_call("limit", f"an output is a sum of over {_MAX_TERMS:,} inputs")
        sources = [(rank, elements(index)) for rank, index in sorted(terms.elements())]
        spans.append(ReducedSpan(elements(chunks), sources, starts))
    return spans
