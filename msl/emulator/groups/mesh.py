"""A mesh of ranks, and the collectives that run on every group along one of its dimensions.

Lists are indexed by global rank, and the items of ranks outside the mesh pass through unchanged. No
input is changed.
"""

import math
from collections.abc import Callable, Mapping, MutableSequence, Sequence
from contextvars import ContextVar
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from msl.diagnostics import bad_call, spans
from msl.emulator.groups.buffers import ResultSlots, blocks_in, copy_list_into, numbers_in, separate
from msl.emulator.groups.cluster import Machines, Schedules, checked_ranks, current_rank, world
from msl.emulator.groups.process_group import ProcessGroup, TreeStructure, group_in
from msl.emulator.numerics import Array, ArrayLike, kind_of, like
from msl.nccl.settings import check_size
from msl.parallel import NamedSharding
from msl.support.arguments import check_iterable, public_call
from msl.support.units import checked_integer

Dim = int | str
"""A dimension of a mesh, by place or by name."""

_entered: ContextVar[tuple["DeviceMesh", ...]] = ContextVar("meshes", default=())


class DeviceMesh:
    """An array of global ranks, with a process group for each line along each dimension.

    `mesh` is the array, or a NamedSharding. `device_type` is only a label. The options are those of
    `init_process_group`, and default to what it was given. In a `with` block, the mesh is the
    default for functions that take one.
    """

    @public_call
    def __init__(
        self,
        device_type: str,
        mesh: ArrayLike | NamedSharding,
        mesh_dim_names: Sequence[str] | None = None,
        *,
        machine: Machines | None = None,
        env: Mapping[str, object] | None = None,
        schedules: Schedules | None = None,
        target: str | None = None,
    ) -> None:
        if isinstance(mesh, NamedSharding):
            mesh_dim_names, mesh = mesh_dim_names or mesh.names, mesh.layout
        self.device_type = device_type
        self._arrange(mesh, mesh_dim_names)
        world.check_holds(self._ranks)
        self._cluster = world.cluster.with_options(self._ranks, machine, env, schedules, target)
        self._groups: dict[tuple[int, ...], ProcessGroup] = {}

    def _arrange(self, layout: ArrayLike, names: Sequence[str] | None) -> None:
        if isinstance(names, str):
            names = (names,)
        check_iterable(names or (), "mesh_dim_names")
        self.mesh_dim_names = tuple(names) if names else names
        try:
            unnamed = map(str, range(np.ndim(layout)))
            self.sharding = NamedSharding(layout, self.mesh_dim_names or unnamed)
        except ValueError as error:
            raise bad_call("bad-argument", f"this is no mesh of ranks: {error}") from None
        if not self.ndim or len(set(self.sharding.names)) < self.ndim:
            raise bad_call("bad-argument", "a mesh has one dimension or more, with distinct names")
        self._ranks = checked_ranks(self.mesh.ravel())
        self._coordinates = dict(zip(self._ranks, np.ndindex(self.shape), strict=True))

    @property
    def mesh(self) -> NDArray[np.int64]:
        return self.sharding.layout

    @property
    def ndim(self) -> int:
        return self.sharding.ndim

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.sharding.shape.values())

    def size(self, dim: Dim | None = None) -> int:
        return self.sharding.size if dim is None else self.shape[self._axis(dim)]

    def get_coordinate(self) -> list[int] | None:
        """Where the rank being impersonated is; None if it is not in the mesh."""
        place = self._coordinates.get(current_rank())
        return None if place is None else list(place)

    def get_dim_groups(self, dim: Dim) -> list[ProcessGroup]:
        """All the groups along `dim`. Their members are in the mesh's order."""
        rows = self.mesh.swapaxes(-1, self._axis(dim)).reshape(-1, self.size(dim)).tolist()
        for row in rows:
            if tuple(row) not in self._groups:
                self._groups[tuple(row)] = group_in(self._cluster, row)
        return [self._groups[tuple(row)] for row in rows]

    def get_submesh(self, dims: Sequence[Dim]) -> "DeviceMesh":
        """The mesh over `dims`, in that order, that holds the rank being impersonated."""
        axes = [self._axis(dim) for dim in (dims if isinstance(dims, list | tuple) else [dims])]
        if not axes or len(set(axes)) < len(axes):
            raise bad_call("bad-argument", f"name one dimension or more, each once, not {dims!r}")
        if (place := self.get_coordinate()) is None:
            problem = f"rank {current_rank()} is not in this mesh, of ranks {spans(self._ranks)}"
            raise bad_call("bad-argument", problem, "choose a rank with set_rank")
        fixed = [axis for axis in range(self.ndim) if axis not in axes]
        layout = self.mesh.transpose(fixed + axes)[tuple(place[axis] for axis in fixed)]
        submesh = copy(self)  # it shares this mesh's groups
        names = self.mesh_dim_names
        submesh._arrange(layout, [names[axis] for axis in axes] if names else names)
        return submesh

    def __getitem__(self, dims: Dim | tuple[Dim, ...]) -> "DeviceMesh":
        return self.get_submesh(dims if isinstance(dims, tuple) else [dims])

    def _axis(self, dim: Any) -> int:
        names = self.mesh_dim_names or ()
        if isinstance(dim, str) and dim in names:
            return names.index(dim)
        if isinstance(dim, int | np.integer) and -self.ndim <= dim < self.ndim:
            return int(dim) % self.ndim
        choices = ", ".join([*names, spans(range(self.ndim))])
        raise bad_call("bad-argument", f"the mesh has no dimension {dim!r}; use {choices}")

    def __enter__(self) -> Self:
        _entered.set((*_entered.get(), self))
        return self

    def __exit__(self, *_: object) -> None:
        _entered.set(_entered.get()[:-1])

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeviceMesh):
            return NotImplemented
        return self.device_type == other.device_type and self.sharding == other.sharding

    def __hash__(self) -> int:
        return hash((self.shape, *self._ranks))

    def __repr__(self) -> str:
        names = f", mesh_dim_names={self.mesh_dim_names}" if self.mesh_dim_names else ""
        return f"DeviceMesh({self.device_type!r}, {self.mesh.tolist()}{names})"


@public_call
def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    mesh_dim_names: Sequence[str] | None = None,
    **options: Any,
) -> DeviceMesh:
    """A mesh of ranks 0, 1, 2 and so on in C order. `options` are those of `DeviceMesh`."""
    sizes = [checked_integer(size, "each size in mesh_shape", 1) for size in np.ravel(mesh_shape)]
    check_size(math.prod(sizes))
    ranks = np.arange(math.prod(sizes)).reshape(sizes)
    return DeviceMesh(device_type, ranks, mesh_dim_names, **options)


def ranks_of(mesh: DeviceMesh) -> Sequence[int]:
    """The mesh's global ranks, in C order."""
    return mesh._ranks


def coordinates_of(mesh: DeviceMesh) -> Mapping[int, tuple[int, ...]]:
    """The coordinates of each of the mesh's global ranks."""
    return mesh._coordinates


def default_mesh() -> DeviceMesh | None:
    """The mesh of the innermost `with mesh:` block, if there is one."""
    return next(reversed(_entered.get()), None)


def chosen_mesh(mesh: DeviceMesh | None) -> DeviceMesh:
    mesh = default_mesh() if mesh is None else mesh
    if not isinstance(mesh, DeviceMesh):
        wanted = "a DeviceMesh, which may be left out inside `with mesh:`"
        raise bad_call("bad-argument", f"mesh must be {wanted}, not {mesh!r:.60}")
    return mesh


def by_rank(values: Any, mesh: DeviceMesh, name: str) -> list[Any]:
    """A new list of `values`, which are indexed by global rank."""
    needed = max(mesh._ranks) + 1
    try:
        if len(values) >= needed and not isinstance(values, Mapping):
            return list(values)
    except TypeError:
        pass
    problem = f"{name} must be a list indexed by global rank, and so have {needed} items or more"
    raise bad_call("bad-argument", problem)


@public_call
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


@public_call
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


@public_call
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


@public_call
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


@public_call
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
    copy_list_into(rows, out)


@public_call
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
        ResultSlots(filled, pieces, "out for member {}").fill(pieces, kind_of(given[first]))
        for rank, result in zip(group.ranks, filled, strict=True):
            results[rank] = result
    copy_list_into(results, out)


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
    """Calls `run` with each group along `mesh_dim` and its arrays. Returns the results by rank."""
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
    if not -ndim <= checked_integer(axis, name) < ndim:
        raise bad_call("bad-argument", f"{name} is {axis}, but the arrays are {ndim}-dimensional")
    return axis % ndim
