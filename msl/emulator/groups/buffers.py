"""A collective's per-rank arguments: reading them as arrays, and filling them with results."""

from collections.abc import Iterable, MutableSequence, Sequence
from typing import Any

import numpy as np

from msl.diagnostics import bad_call, plural
from msl.emulator.numerics import Array, ArrayLike, as_array, is_array, like


def entries(values: Any, count: int, name: str) -> list[Any]:
    """Returns the argument `name` as a list, and checks that it has an item for each rank."""
    try:
        listed = list(values)
    except TypeError:
        raise bad_call("bad-argument", f"{name} must be a list, not {values!r:.60}") from None
    if len(listed) != count:
        problem = f"{name} has {plural(len(listed), 'item')}; give one for each of {count} ranks"
        raise bad_call("bad-argument", problem)
    return listed


def numbers_in(value: ArrayLike, name: str) -> Array:
    array = as_array(value, name)
    if array.dtype.kind in "OSU":
        raise bad_call("bad-argument", f"{name} must be an array of numbers, not {value!r:.60}")
    return array


def arrays_in(values: Any, count: int, name: str) -> list[Array]:
    return [numbers_in(v, f"{name}[{i}]") for i, v in enumerate(entries(values, count, name))]


def check_alike(arrays: Sequence[Array], name: str, sizes: bool = True) -> None:
    """Checks that the arrays have one type and, with `sizes`, one size. `name` has a `{}`."""
    model = arrays[0]
    for index, array in enumerate(arrays):
        _check_like(array, name.format(index), model, name.format(0), sizes)


def _check_like(array: Array, name: str, model: Array, model_name: str, sizes: bool) -> None:
    has_type = array.dtype == model.dtype or array.dtype.name == model.dtype.name
    if not has_type or (sizes and array.size != model.size):
        found, wanted = (f"{each.size:,} of {each.dtype.name}" for each in (array, model))
        raise bad_call("bad-argument", f"{name} is {found}, but {model_name} is {wanted}")


def flat(array: Array) -> Array:
    """Returns the array in one dimension and in native byte order, copying only if it must."""
    native = array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))
    return native.ravel()


def address(value: ArrayLike) -> int | None:
    """The address of an array's data, or None if `value` is empty or no array."""
    if not is_array(value):
        return None
    array = as_array(value)
    return array.ctypes.data if array.size else None


def separate(out: Any, places: Iterable[int] | None = None) -> None:
    """Puts a copy wherever `out` or one of its rows repeats an array or a list, as `[x] * n` does.

    Otherwise one result would overwrite another. `places` are those of `out` that will be filled.
    """
    seen: set[tuple[bool, int]] = set()

    def own(items: Any, index: int) -> Any:
        item = items[index]
        is_row = isinstance(item, list | tuple)
        if (identity := id(item) if is_row else address(item)) is None:
            return item
        if (is_row, identity) not in seen:
            seen.add((is_row, identity))
            return item
        if not isinstance(items, MutableSequence):
            raise bad_call("bad-argument", "out repeats an array, so it must be made of lists")
        items[index] = list(item) if is_row else like(as_array(item).copy(), item)
        return own(items, index)  # a copy of its row would repeat the new item

    if isinstance(out, Sequence) or (is_array(out) and out.ndim):
        for place in range(len(out)) if places is None else places:
            if isinstance(row := own(out, place), list | tuple):
                for index in range(len(row)):
                    own(row, index)


def output_list(out: Any, given: Any) -> Any:
    """Returns `out`, or a new list if `out` is the list of inputs, which cannot take results."""
    return [] if out is given and isinstance(out, MutableSequence) else out


def copy_list_into(filled: Any, out: Any) -> None:
    """Gives the caller's list `out` the results, if they were collected in another list."""
    if filled is not out and isinstance(out, MutableSequence):
        out[:] = filled


class ResultSlots:
    """The destinations of some results: the arrays in a list, or its items that are None.

    They are checked on creation, so that a call that fails has written nothing.
    """

    def __init__(self, out: Any, models: Sequence[Array], name: str) -> None:
        """`models` have the results' shapes and types. `name` has a `{}` for an item's index."""
        self._out, self._models = out, models
        self._is_list = isinstance(out, MutableSequence)
        self.given = [None] * len(models) if self._is_list and not out else out
        self.given = entries(self.given, len(models), name.removesuffix("[{}]"))
        self.arrays = [self._target(index, name.format(index)) for index in range(len(models))]

    def _target(self, index: int, name: str) -> Array | None:
        value, model = self.given[index], self._models[index]
        if self._is_list and (value is None or isinstance(value, np.generic)):
            return None
        if not is_array(value):
            wanted = "an array to fill, or None in a list"
            raise bad_call("bad-argument", f"{name} must be {wanted}, not {value!r:.60}")
        array = as_array(value, name)
        if not array.flags.writeable:
            raise bad_call("bad-argument", f"{name} is read-only, so it cannot take the result")
        _check_like(array, name, model, "the result", sizes=True)
        return array

    def fill(self, results: Sequence[Array], kind: ArrayLike) -> None:
        """Stores the results. Any new array is a torch tensor if `kind` is one."""
        if self._is_list and not self._out:
            self._out.extend(self.given)
        for index, (array, result) in enumerate(zip(self.arrays, results, strict=True)):
            if array is None:
                self._out[index] = like(result.reshape(self._models[index].shape).copy(), kind)
            else:
                array[...] = result.reshape(array.shape)


class ResultRows:
    """The destinations of a list of results for each rank.

    A rank's row is either `ResultSlots`, or one array that holds its results end to end.
    """

    def __init__(self, out: Any, models: Sequence[Sequence[Array]]) -> None:
        separate(out)
        self._out = out
        is_empty = isinstance(out, MutableSequence) and not out
        rows = [None] * len(models) if is_empty else entries(out, len(models), "out")
        if not isinstance(out, MutableSequence) and any(row is None for row in rows):
            raise bad_call("bad-argument", "out must be a list if it holds None")
        self._rows: list[Any] = [[] if row is None else row for row in rows]
        self._joined = list(map(is_array, self._rows))
        self.slots = [self._slots(rank, wanted) for rank, wanted in enumerate(models)]

    def _slots(self, rank: int, models: Sequence[Array]) -> ResultSlots:
        if not self._joined[rank]:
            return ResultSlots(self._rows[rank], models, f"out[{rank}][{{}}]")
        whole = np.broadcast_to(np.zeros((), models[0].dtype), sum(m.size for m in models))
        return ResultSlots([self._rows[rank]], [whole], f"out[{rank}]")

    def address(self, rank: int, offset: int, index: int) -> int | None:
        """Where result `index` of `rank` goes, which is `offset` bytes after the first."""
        if not self._joined[rank]:
            return address(self.slots[rank].arrays[index])
        start = address(self._rows[rank])
        return None if start is None else start + offset

    def fill(self, results: Sequence[Sequence[Array]], kind: ArrayLike) -> None:
        for slots, is_joined, row in zip(self.slots, self._joined, results, strict=True):
            slots.fill([np.concatenate([flat(part) for part in row])] if is_joined else row, kind)
        copy_list_into(self._rows, self._out)


def blocks_in(row: Any, count: int, name: str) -> list[Array]:
    """One rank's `count` blocks, from a list of them or from one array, cut equally in C order."""
    if not is_array(row):
        return arrays_in(row, count, name)
    whole = numbers_in(row, name)
    if whole.size % count:
        problem = f"the {whole.size:,} elements of {name} do not divide into {count} blocks"
        raise bad_call("bad-argument", problem)
    if whole.ndim > 1 and len(whole) == count:
        return list(whole)
    return np.split(whole if whole.ndim and len(whole) % count == 0 else whole.ravel(), count)
