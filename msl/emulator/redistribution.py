"""Changes the placement along one mesh dimension, in one group."""

import numpy as np

from msl.emulator.arithmetic import Array, is_float
from msl.emulator.group import ProcessGroup
from msl.emulator.mesh_collectives import gathered, reduced, reduced_pieces
from msl.emulator.placements import Partial, Placement, Shape, Shard, shard_length


def replaced(
    group: ProcessGroup, arrays: list[Array], whole: Shape, before: Placement, after: Placement
) -> list[Array]:
    """The members' new arrays. `whole` is the shape of what the group holds between them."""
    members = group.size()
    if isinstance(after, Shard):
        pieces = _sharded(group, arrays, whole, before, after.dim)
        axis, length = after.dim, whole[after.dim]
        return [_cut(p, axis, shard_length(length, members, i)) for i, p in enumerate(pieces)]
    if isinstance(before, Partial):
        arrays = reduced(group, arrays, before.op)
    elif isinstance(before, Shard):
        axis, length = before.dim, whole[before.dim]
        shards = [_padded(array, axis, -(-length // members)) for array in arrays]
        arrays = [_cut(array, axis, length) for array in gathered(group, shards, axis)]
    if isinstance(after, Partial):
        return [arrays[0].copy(), *(_neutral(array, after.op) for array in arrays[1:])]
    return arrays


def _sharded(
    group: ProcessGroup, arrays: list[Array], whole: Shape, before: Placement, axis: int
) -> list[Array]:
    """Equal pieces along `axis`, with their padding."""
    members = group.size()
    length = -(-whole[axis] // members) * members
    if isinstance(before, Partial):
        return reduced_pieces(group, [_padded(a, axis, length) for a in arrays], before.op, axis)
    if not isinstance(before, Shard):
        return np.split(_padded(arrays[0], axis, length), members, axis)
    old = before.dim
    even = [_padded(_padded(a, old, -(-whole[old] // members)), axis, length) for a in arrays]
    rows: list[list[Array]] = []
    group.all_to_all(rows, [np.split(array, members, axis) for array in even])
    return [_cut(np.concatenate(row, old), old, whole[old]) for row in rows]


def _padded(array: Array, axis: int, length: int) -> Array:
    if array.shape[axis] == length:
        return array
    missing = (*array.shape[:axis], length - array.shape[axis], *array.shape[axis + 1 :])
    return np.concatenate([array, np.zeros(missing, array.dtype)], axis)


def _cut(array: Array, axis: int, length: int) -> Array:
    return array[(slice(None),) * axis + (slice(length),)].copy()


def _neutral(array: Array, op: str) -> Array:
    """What the other members hold, so that reducing by `op` gives the first member's array."""
    if op == "sum":  # adding +0 would turn -0 into +0
        return np.full_like(array, -0.0 if is_float(array.dtype) else 0)
    return np.ones_like(array) if op == "prod" else array.copy()
