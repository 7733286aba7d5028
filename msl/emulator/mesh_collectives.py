"""Collectives that run on every group along one dimension of a mesh.

Lists are indexed by global rank, and the items of ranks outside the mesh pass through unchanged.
No input is changed.
"""

from collections.abc import Callable, MutableSequence, Sequence
from typing import Any

import numpy as np

from msl.diagnostics import bad_call
from msl.emulator.arithmetic import Array
from msl.emulator.arrays import ArrayLike, kind_of, like
from msl.emulator.buffers import Slots, blocks_in, hand_back, numbers_in, separate
from msl.emulator.group import ProcessGroup, TreeStructure
from msl.emulator.mesh import DeviceMesh, Dim, by_rank, chosen_mesh
from msl.support.units import whole_number


def mesh_all_reduce(
    tensors: Sequence[ArrayLike],
    mesh: DeviceMesh | None = None,
    reduce_op: object = "sum",
    mesh_dim: Dim = 0,
    tree_structure: TreeStructure | None = None,
) -> list[Any]:
    """Each rank's reduction over its group."""

    def run(group: ProcessGroup, arrays: list[Array]) -> list[Array]:
        return reduced(group, arrays, reduce_op, tree_structure)

    return on_groups(run, tensors, mesh, mesh_dim)


def mesh_all_gather(
    tensors: Sequence[ArrayLike],
    mesh: DeviceMesh | None = None,
    scatter_dim: int = 0,
    mesh_dim: Dim = 0,
) -> list[Any]:
    """The arrays of each rank's group, joined along `scatter_dim`."""

    def run(group: ProcessGroup, arrays: list[Array]) -> list[Array]:
        axis = checked_axis(scatter_dim, arrays[0].ndim, "scatter_dim")
        return gathered(group, arrays, axis)

    return on_groups(run, tensors, mesh, mesh_dim)


def mesh_reduce_scatter(
    tensors: Sequence[ArrayLike],
    mesh: DeviceMesh | None = None,
    reduce_op: object = "sum",
    scatter_dim: int = 0,
    mesh_dim: Dim = 0,
) -> list[Any]:
    """For member `i` of a group, the reduction of the `i`th of equal pieces along `scatter_dim`."""

    def run(group: ProcessGroup, arrays: list[Array]) -> list[Array]:
        axis = checked_axis(scatter_dim, arrays[0].ndim, "scatter_dim")
        if (length := arrays[0].shape[axis]) % group.size():
            problem = f"dimension {axis}, of {length}, does not divide into {group.size()} pieces"
            raise bad_call("bad-argument", problem, "a DTensor's shards may be uneven")
        return reduced_pieces(group, arrays, reduce_op, axis)

    return on_groups(run, tensors, mesh, mesh_dim)


def mesh_broadcast(
    tensors: Sequence[ArrayLike], mesh: DeviceMesh | None = None, mesh_dim: Dim = 0
) -> list[Any]:
    """For each rank, a copy of the array of its group's first member."""
    mesh = chosen_mesh(mesh)
    results = by_rank(tensors, mesh, "tensors")
    for group in mesh.get_dim_groups(mesh_dim):
        first = group.ranks[0]
        array = numbers_in(tensors[first], f"tensors[{first}]")
        for rank in group.ranks:
            results[rank] = like(array.copy(), tensors[first])
    return results


def mesh_all_to_all(
    out: Any, lists: Any, mesh: DeviceMesh | None = None, mesh_dim: Dim = 0
) -> None:
    """Fills the list in `out` of member `i` with item `i` of each member's list."""
    mesh = chosen_mesh(mesh)
    rows, given = _outputs(out, mesh), by_rank(lists, mesh, "lists")
    for group in mesh.get_dim_groups(mesh_dim):
        filled = [rows[rank] for rank in group.ranks]
        group.all_to_all(filled, [given[rank] for rank in group.ranks])
        for rank, row in zip(group.ranks, filled, strict=True):
            rows[rank] = row
    hand_back(rows, out)


def mesh_scatter(out: Any, lists: Any, mesh: DeviceMesh | None = None, mesh_dim: Dim = 0) -> None:
    """Fills `out` of member `i` with item `i` of the first member's list. Others need no list."""
    mesh = chosen_mesh(mesh)
    results, given = _outputs(out, mesh), by_rank(lists, mesh, "lists")
    if out is lists and isinstance(out, MutableSequence):  # its items do not fit the results
        results = [None if rank in mesh._coordinates else row for rank, row in enumerate(given)]
    for group in mesh.get_dim_groups(mesh_dim):
        first = group.ranks[0]
        pieces = [
            piece.copy() for piece in blocks_in(given[first], group.size(), f"lists[{first}]")
        ]
        filled = [results[rank] for rank in group.ranks]
        Slots(filled, pieces, "out for member {}").fill(pieces, kind_of(given[first]))
        for rank, result in zip(group.ranks, filled, strict=True):
            results[rank] = result
    hand_back(results, out)


def _outputs(out: Any, mesh: DeviceMesh) -> list[Any]:
    is_list = isinstance(out, MutableSequence)
    if is_list and not out:
        return [None] * (max(mesh._ranks) + 1)
    items = by_rank(out, mesh, "out")
    if not is_list and any(items[rank] is None or np.isscalar(items[rank]) for rank in mesh._ranks):
        raise bad_call("bad-argument", "out must be a list, or hold an array to fill for each rank")
    separate(out, mesh._ranks)
    return list(out)


def on_groups(
    run: Callable[[ProcessGroup, list[Array]], list[Array]],
    tensors: Sequence[ArrayLike],
    mesh: DeviceMesh | None,
    mesh_dim: Dim,
    same_shapes: bool = True,
) -> list[Any]:
    mesh = chosen_mesh(mesh)
    results = by_rank(tensors, mesh, "tensors")
    for group in mesh.get_dim_groups(mesh_dim):
        ranks = group.ranks
        arrays = [numbers_in(results[rank], f"tensors[{rank}]") for rank in ranks]
        for rank, array in zip(ranks, arrays, strict=True):
            if same_shapes and (array.shape, array.dtype) != (arrays[0].shape, arrays[0].dtype):
                found, wanted = (
                    f"{each.dtype} of shape {each.shape}" for each in (array, arrays[0])
                )
                problem = f"tensors[{rank}] is {found}, but tensors[{ranks[0]}] is {wanted}"
                raise bad_call("bad-argument", problem)
        for rank, result in zip(ranks, run(group, arrays), strict=True):
            results[rank] = like(result, results[rank])
    return results


def reduced(
    group: ProcessGroup, arrays: list[Array], op: object, tree: TreeStructure | None = None
) -> list[Array]:
    copies = [array.copy() for array in arrays]
    group.all_reduce(copies, op, tree)
    return copies


def gathered(group: ProcessGroup, arrays: list[Array], axis: int) -> list[Array]:
    rows = [np.empty((group.size(), *array.shape), array.dtype) for array in arrays]
    group.all_gather(rows, arrays)
    return [np.concatenate(list(row), axis) for row in rows]


def reduced_pieces(group: ProcessGroup, arrays: list[Array], op: object, axis: int) -> list[Array]:
    results: list[Array] = []
    group.reduce_scatter(results, [np.split(array, group.size(), axis) for array in arrays], op)
    return results


def checked_axis(axis: int, ndim: int, name: str) -> int:
    if not -ndim <= whole_number(axis, name) < ndim:
        raise bad_call("bad-argument", f"{name} is {axis}, but the arrays are {ndim}-dimensional")
    return axis % ndim
