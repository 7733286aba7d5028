"""A mesh of ranks, with a process group for each line along each of its dimensions."""

import math
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from copy import copy
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from msl.diagnostics import bad_call, spans
from msl.emulator.cluster import Machines, checked_ranks, current_rank, world
from msl.emulator.group import ProcessGroup
from msl.emulator.runtime import Schedules
from msl.nccl.settings import check_size
from msl.parallel import NamedSharding
from msl.support.units import whole_number

Dim = int | str
"""A dimension of a mesh, by place or by name."""

_entered: ContextVar[tuple["DeviceMesh", ...]] = ContextVar("meshes", default=())


class DeviceMesh:
    """`mesh` is an array of global ranks, or a NamedSharding. `device_type` is only a label.

    The options are those of `init_process_group`, and default to what it was given.
    In a `with` block the mesh is the default for functions that take one.
    """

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
        self.mesh_dim_names = (names,) if isinstance(names, str) else names and tuple(names)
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
                self._groups[tuple(row)] = ProcessGroup._of(row, self._cluster)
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
        submesh, names = copy(self), self.mesh_dim_names  # it shares this mesh's groups
        submesh._arrange(layout, names and [names[axis] for axis in axes])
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


def init_device_mesh(
    device_type: str,
    mesh_shape: Sequence[int],
    mesh_dim_names: Sequence[str] | None = None,
    **options: Any,
) -> DeviceMesh:
    """A mesh of ranks 0, 1, 2 and so on in C order. `options` are those of `DeviceMesh`."""
    sizes = [whole_number(size, "each size in mesh_shape", 1) for size in np.ravel(mesh_shape)]
    check_size(math.prod(sizes))
    ranks = np.arange(math.prod(sizes)).reshape(sizes)
    return DeviceMesh(device_type, ranks, mesh_dim_names, **options)


def default_mesh() -> DeviceMesh | None:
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
