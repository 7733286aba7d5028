"""The mesh model: an array of ranks with a name for each axis."""

import math
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from msl.diagnostics import bad_mesh
from msl.support.arguments import check_iterable

REPLICATED_AXES = ("tensor_parallel", "context_parallel", "pipeline_parallel")
"""Ranks that differ only along these axes are given the same data."""


class NamedSharding:
    """Distinct rank ids in an array, and a name for each of its axes, outermost first.

    NamedSharding([[0, 1], [2, 3]], ["node", "gpu"]).groups("node") == [[0, 2], [1, 3]]
    """

    def __init__(self, layout: ArrayLike, names: Iterable[str]) -> None:
        self._layout = _rank_array(layout)
        check_iterable(names, "names")
        self._names = list(names)
        if self.ndim != len(self._names):
            raise bad_mesh(
                f"Number of dimensions in layout ({self.ndim}) must match "
                f"the number of names ({len(self._names)})."
            )
        ranks, counts = np.unique(self._layout, return_counts=True)
        if repeated := ranks[counts > 1].tolist():
            raise bad_mesh(f"Duplicate ranks found in layout: {repeated}")
        self._axis_of = {name: axis for axis, name in enumerate(self._names)}

    @classmethod
    def from_sizes(
        cls, sizes: Mapping[str, int], order: str | Sequence[str], rank_offset: int = 0
    ) -> Self:
        """Consecutive ranks from `rank_offset`. `order`, such as "tp-dp-pp", is fastest first.

        It may also be a sequence of names.
        An axis of size 1 may be missing from `order`, and then becomes an outermost one.
        """
        sizes = {name: checked_size(size, f"the size of {name!r}") for name, size in sizes.items()}
        if isinstance(order, str):
            named = order.split("-") if order else []
        elif isinstance(order, Sequence) and all(isinstance(name, str) for name in order):
            named = list(order)
        else:
            raise bad_mesh(f"order must be like 'tp-dp' or ['tp', 'dp'], not {order!r}")
        for name in named:
            if name not in sizes:
                raise bad_mesh(f"order {order!r} names {name!r}, which has no size")
            if named.count(name) > 1:
                raise bad_mesh(f"order {order!r} names {name!r} more than once")
        omitted = [name for name in sizes if name not in named]
        for name in omitted:
            if sizes[name] > 1:
                raise bad_mesh(f"order {order!r} leaves out {name!r}, of size {sizes[name]}")
        names = [*omitted, *reversed(named)]
        ranks = rank_offset + np.arange(math.prod(sizes.values()))
        return cls(ranks.reshape([sizes[name] for name in names]), names)

    @property
    def shape(self) -> dict[str, int]:
        return dict(zip(self._names, self._layout.shape, strict=True))

    @property
    def ndim(self) -> int:
        return self._layout.ndim

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def names(self) -> list[str]:
        return list(self._names)

    @property
    def layout(self) -> NDArray[np.int64]:
        return self._layout.copy()

    def groups(self, *axes: str) -> list[list[int]]:
        """The groups in which just `axes` vary. Groups and members come in layout order.

        As in Megatron, "dp-cp" means both axes, unless an axis has that name.
        """
        varying = sorted({self.get_axis_index(name) for axis in axes for name in self._split(axis)})
        fixed = [axis for axis in range(self.ndim) if axis not in varying]
        if not self.size:
            return []
        members = math.prod(self._layout.shape[axis] for axis in varying)
        rows: list[list[int]] = (
            self._layout.transpose(fixed + varying).reshape(-1, members).tolist()
        )
        return rows

    def get_worker_coords(self, worker_id: int) -> dict[str, int]:
        """Where a rank is on each axis."""
        places = np.argwhere(self._layout == worker_id)
        if not len(places):
            raise bad_mesh(f"Worker ID {worker_id} not found in sharding layout.")
        return dict(zip(self._names, places[0].tolist(), strict=True))

    def get_ranks(self, /, **index: int) -> "NamedSharding | int":
        """The sharding that is left when the named axes are fixed; the rank, if all are."""
        selector = self._selector(index)
        rest = [name for name, at in zip(self._names, selector, strict=True) if at == slice(None)]
        selected = self._layout[selector]
        return NamedSharding(selected, rest) if rest else int(selected)

    def get_ranks_by_coord(self, /, **coords: int) -> list[int]:
        """The sorted ranks at these coordinates: none, if one is out of range."""
        for name in coords:
            self.get_axis_index(name)  # a misspelt axis is an error even where no rank matches
        try:
            return sorted(np.ravel(self._layout[self._selector(coords)]).tolist())
        except IndexError:
            return []

    def get_axis_index(self, name: str) -> int:
        if name not in self._axis_of:
            raise bad_mesh(f"Invalid axis name: '{name}'. Valid names are: {self._names}")
        return self._axis_of[name]

    def get_axis_size(self, name: str) -> int:
        return self.shape[name]

    @staticmethod
    def is_axis_zero(coords: Mapping[str, int], axes: Iterable[str]) -> bool:
        """Whether `coords` is first along all of `axes`. An axis that it lacks counts as 0."""
        return all(coords.get(axis, 0) == 0 for axis in axes)

    def _split(self, axis: str) -> list[str]:
        return axis.split("-") if isinstance(axis, str) and axis not in self._axis_of else [axis]

    def _selector(self, index: Mapping[str, int]) -> tuple[int | slice, ...]:
        selector: list[int | slice] = [slice(None)] * self.ndim
        for name, at in index.items():
            axis = self.get_axis_index(name)
            size = self._layout.shape[axis]
            if not _is_integer(at):
                raise bad_mesh(f"The index for axis '{name}' must be an integer, not {at!r}")
            if not 0 <= at < size:
                raise IndexError(f"Index {at} is out of bounds for axis '{name}' with size {size}")
            selector[axis] = int(at)
        return tuple(selector)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, NamedSharding):
            return NotImplemented
        return self._names == other._names and np.array_equal(self._layout, other._layout)

    def __repr__(self) -> str:
        shape, names = self._layout.shape, self._names
        return f"NamedSharding(shape={shape}, names={names}, layout={self._layout})"


def checked_size(size: object, what: str) -> int:
    if not isinstance(size, Integral) or int(size) < 1:
        raise bad_mesh(f"{what} must be an integer of at least 1, not {size!r}")
    return int(size)


def _rank_array(layout: ArrayLike) -> NDArray[np.int64]:
    try:
        array = np.array(layout)
    except ValueError as error:
        raise bad_mesh(f"Could not create NumPy array from layout: {error}") from None
    if array.dtype.kind != "i" and not all(map(_is_integer, array.flat)):
        raise bad_mesh("Layout must contain only integer rank IDs.")
    return array.astype(np.int64)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Real) and abs(float(value)) < 2**63 and float(value).is_integer()
