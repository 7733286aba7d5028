"""Collectives given as tables of chunks rather than by a rule."""

import copy
from collections.abc import Iterable, Mapping, Sequence, Sized
from functools import cached_property
from typing import Self

from msl.diagnostics import bad_call, plural
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, Collective, check_buffer_size
from msl.ir.values import Contents, Term, Value
from msl.support.units import checked_integer, rank_count


class Tabulated(Collective):
    """A collective that lists what every rank's input and output hold.

    It takes its name and the shape of its buffers from `like`. Without one it is named `custom`,
    and in place both of its buffers start at one address.
    """

    def __init__(
        self,
        starts: list[Contents],
        ends: list[Contents],
        inplace: bool,
        like: Collective | None = None,
    ) -> None:
        self._starts, self._ends, self._like = starts, ends, like
        self.name = like.name if like else "custom"
        self.root = like.root if like else None
        super().__init__(len(starts), like.chunk_factor if like else 1, inplace)

    def size(self, rank: int, buffer: int) -> int:
        return len((self._starts if buffer == INPUT else self._ends)[rank])

    def provides(self, rank: int, buffer: int) -> bool:
        return self._like is None or self._like.provides(rank, buffer)

    def starts_with(self, rank: int) -> Contents:
        return list(self._starts[rank])

    def ends_with(self, rank: int) -> Contents:
        return list(self._ends[rank])

    def destination(self, rank: int, index: int) -> tuple[int, int]:
        places = self._destinations.get((rank, index), [(-1, -1)])
        ranks, indices = zip(*places, strict=True)
        return _sole_value(ranks), _sole_value(indices)

    @cached_property
    def _destinations(self) -> dict[Term, list[Term]]:
        found: dict[Term, list[Term]] = {}
        for rank, output in enumerate(self._ends):
            for index, value in enumerate(output):
                for term in values.terms(value) if value else ():
                    found.setdefault(term, []).append((rank, index))
        return found

    @property
    def largest_buffer(self) -> int:
        return max(1, *map(len, self._starts + self._ends))

    @property
    def chunks_per_loop(self) -> int:
        return self._like.chunks_per_loop if self._like else self.largest_buffer

    @property
    def storage(self) -> int:
        return self._like.storage if self._like else INPUT

    def window(self, rank: int, buffer: int) -> tuple[int, int]:
        return self._like.window(rank, buffer) if self._like else super().window(rank, buffer)

    def replicated(self, instances: int) -> Self:
        if instances == 1:
            return self
        result = super().replicated(instances)
        vars(result).pop("_destinations", None)
        result._starts, result._ends = (
            [
                [values.renumbered(value, instances, n) for value in row for n in range(instances)]
                for row in table
            ]
            for table in (self._starts, self._ends)
        )
        result._like = self._like.replicated(instances) if self._like else None
        return result

    def placed(self, inplace: bool) -> Self:
        result = copy.copy(self)
        result.inplace = inplace
        result._like = self._like.placed(inplace) if self._like else None
        return result

    def __repr__(self) -> str:
        return f"<{self.name} collective: {plural(self.ranks, 'rank')}, inplace={self.inplace}>"


class Custom(Tabulated):
    """A collective declared as data.

    `inputs[r]` is the number of chunks that rank r starts with. `outputs[r][i]` is what its
    output chunk i must end with: an input chunk `(rank, index)`, a list of them to be summed, or
    None for anything.
    """

    def __init__(
        self,
        inputs: Sequence[int],
        outputs: Sequence[Sequence[Term | Iterable[Term] | None]],
        inplace: bool = False,
    ) -> None:
        require_list(inputs, "inputs")
        require_list(outputs, "outputs")
        for rank, output in enumerate(outputs):
            require_list(output, f"outputs[{rank}]")
        self.ranks = rank_count(len(inputs))
        if len(outputs) != self.ranks:
            problem = f"`inputs` lists {plural(self.ranks, 'rank')} and `outputs` {len(outputs)}"
            raise bad_call("bad-argument", problem)
        sizes = [checked_integer(size, "a number of input chunks", minimum=0) for size in inputs]
        check_buffer_size(self.ranks, max(*sizes, *map(len, outputs)))
        starts = [values.inputs(rank, 0, size) for rank, size in enumerate(sizes)]
        ends = [
            [self._value(entry, sizes, f"outputs[{r}][{i}]") for i, entry in enumerate(output)]
            for r, output in enumerate(outputs)
        ]
        super().__init__(starts, ends, inplace)

    def _value(self, entry: object, sizes: list[int], place: str) -> Value | None:
        if entry is None:
            return None
        items = list(entry) if isinstance(entry, Iterable) else []
        pairs = items if items and isinstance(items[0], Iterable) else [items]
        chunks = []
        for pair in pairs:
            if not _is_list(pair) or len(pair) != 2:
                form = "(rank, index), a list of such pairs, or None"
                raise bad_call("bad-argument", f"{place} must be {form}, not {entry!r}")
            rank = self._rank(pair[0], f"a source of {place}")
            index = checked_integer(pair[1], f"an index in {place}")
            if not 0 <= index < sizes[rank]:
                problem = f"{place} names input[{index}] of rank {rank}"
                raise bad_call("bad-index", f"{problem}, which has {plural(sizes[rank], 'chunk')}")
            chunks.append((rank, index))
        return values.sum_of(chunks)


def _sole_value(numbers: Sequence[int]) -> int:
    """The value that all of `numbers` have, or -1 if they differ."""
    return numbers[0] if len(set(numbers)) == 1 else -1


def _is_list(value: object) -> bool:
    """Whether `value` is indexed by position, as a list, a tuple or an array is."""
    indexed = isinstance(value, Sized) and hasattr(value, "__getitem__")
    is_scalar = getattr(value, "ndim", None) == 0
    return indexed and not is_scalar and not isinstance(value, Mapping | str)


def require_list(value: object, name: str) -> None:
    if not _is_list(value):
        raise bad_call("bad-argument", f"`{name}` must be a list, not {value!r}")


def as_custom(collective: Collective) -> Collective:
    """Returns `collective` as a `custom` call sees it, where in place input[j] is output[j]."""
    if collective.name == "custom":
        return collective

    def table(buffer: int) -> list[Contents]:
        contents = collective.starts_with if buffer == INPUT else collective.ends_with
        return [
            [*[None] * collective.window(rank, buffer)[1], *contents(rank)]
            for rank in range(collective.ranks)
        ]

    return Tabulated(table(INPUT), table(OUTPUT), collective.inplace)
