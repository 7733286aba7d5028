"""A tensor that is spread over a mesh, and how it moves from one placement to another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from msl.diagnostics import bad_call, plural
from msl.emulator.groups.buffers import numbers_in
from msl.emulator.groups.cluster import current_rank
from msl.emulator.groups.mesh import (
    DeviceMesh,
    by_rank,
    checked_axis,
    chosen_mesh,
    coordinates_of,
    gathered,
    mesh_broadcast,
    on_groups,
    ranks_of,
    reduced,
    reduced_pieces,
)
from msl.emulator.groups.process_group import GROUP_OPERATORS, ProcessGroup
from msl.emulator.numerics import Array, ArrayLike, is_float, like, operator_named
from msl.support.arguments import public_call
from msl.support.units import checked_integer


@dataclass(frozen=True)
class Replicate:
    """The placement in which every member of a group holds the whole tensor."""


@dataclass(frozen=True)
class Shard:
    """The placement in which the members of a group hold consecutive pieces along `dim`.

    Each piece has length `ceil(length / members)`, except that the last ones may be short or empty.
    """

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", checked_integer(self.dim, "a Shard's dim"))


@dataclass(frozen=True)
class Partial:
    """The placement in which the tensor is the reduction by `op` of what the members hold."""

    op: str = "sum"

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", operator_named(self.op, GROUP_OPERATORS))


Placement = Replicate | Shard | Partial
Shape = tuple[int, ...]


def _shard_length(length: int, members: int, member: int) -> int:
    full = -(-length // members)
    return min(length, (member + 1) * full) - min(length, member * full)


def _local_shape(
    shape: Shape, placements: Sequence[Placement], mesh_shape: Shape, coordinate: Shape
) -> Shape:
    """The shape of one rank's part. A later mesh dimension cuts what an earlier one has left."""
    lengths = list(shape)
    for placement, members, member in zip(placements, mesh_shape, coordinate, strict=True):
        if isinstance(placement, Shard):
            lengths[placement.dim] = _shard_length(lengths[placement.dim], members, member)
    return tuple(lengths)


def _steps_between(
    current: Sequence[Placement], wanted: Sequence[Placement]
) -> Iterator[tuple[int, Placement]]:
    """Yields the mesh dimensions to change, last first, each with its next placement.

    A placement that depends on one that changes in an earlier dimension cannot be made or kept
    until that has changed. It is replicated on the first pass, and made on a second, first to last.
    """
    disturbed: list[Placement] = []
    postponed: list[int] = []
    for dim, (before, after) in enumerate(zip(current, wanted, strict=True)):
        if any(_depends_on(after, earlier) for earlier in disturbed):
            postponed.append(dim)
        if before != after or dim in postponed:
            disturbed += before, after
    for dim in reversed(range(len(wanted))):
        step = Replicate() if dim in postponed else wanted[dim]
        if step != current[dim]:
            yield dim, step
    for dim in postponed:
        yield dim, wanted[dim]


def _depends_on(later: Placement, earlier: Placement) -> bool:
    """Shards of one axis nest, and reductions by different operators do not commute."""
    if isinstance(later, Partial):
        return isinstance(earlier, Partial) and earlier != later
    return isinstance(later, Shard) and earlier == later


def _redistributed(
    group: ProcessGroup, arrays: list[Array], whole: Shape, before: Placement, after: Placement
) -> list[Array]:
    """The members' new arrays. `whole` is the shape of what the group holds between them."""
    members = group.size()
    if isinstance(after, Shard):
        pieces = _sharded(group, arrays, whole, before, after.dim)
        axis, length = after.dim, whole[after.dim]
        return [_cut(p, axis, _shard_length(length, members, i)) for i, p in enumerate(pieces)]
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


@dataclass(frozen=True, eq=False)
class DTensor:
    """A tensor that is spread over a mesh, made by `distribute_tensor` or `from_local`.

    `shape` is that of the whole tensor. `local_tensors` is indexed by global rank, and holds None
    for ranks outside the mesh.
    """

    shape: Shape
    placements: tuple[Placement, ...]
    mesh: DeviceMesh
    local_tensors: list[Any] = field(repr=False)

    @staticmethod
    def from_local(
        tensors: Sequence[ArrayLike],
        mesh: DeviceMesh | None = None,
        placements: Sequence[Placement] | None = None,
    ) -> "DTensor":
        """The tensor of which `tensors` are the ranks' parts. Nothing is copied or sent."""
        mesh = chosen_mesh(mesh)
        given = by_rank(tensors, mesh, "tensors")
        arrays = {rank: numbers_in(given[rank], f"tensors[{rank}]") for rank in ranks_of(mesh)}
        first, model = next(iter(arrays.items()))
        checked = _checked(placements, mesh, model.ndim)
        for rank, array in arrays.items():
            if (array.ndim, array.dtype) != (model.ndim, model.dtype):
                found, wanted = (f"{each.ndim}-dimensional {each.dtype}" for each in (array, model))
                problem = f"tensors[{rank}] is {found}, but tensors[{first}] is {wanted}"
                raise bad_call("bad-argument", problem)
        shape = tuple(_whole_length(arrays, mesh, checked, axis) for axis in range(model.ndim))
        _check_lengths(shape, checked)
        parts: list[Any] = [None] * len(given)
        for rank, array in arrays.items():
            expected = _local_shape(shape, checked, mesh.shape, coordinates_of(mesh)[rank])
            if array.shape != expected:
                problem = f"tensors[{rank}] has shape {array.shape}, not {expected}"
                reason = f"which is that rank's part of {shape} under {list(checked)}"
                raise bad_call("bad-argument", f"{problem}, {reason}")
            parts[rank] = like(array, given[rank])
        return DTensor(shape, checked, mesh, parts)

    def to_local(self, rank: int | None = None) -> Any:
        """The part that `rank` holds; by default, the rank being impersonated."""
        rank = current_rank() if rank is None else rank
        if rank not in coordinates_of(self.mesh):
            raise bad_call("bad-argument", f"rank {rank} is not in this tensor's mesh")
        return self.local_tensors[rank]

    def redistribute(self, placements: Sequence[Placement]) -> "DTensor":
        """The same tensor under other placements. Mesh dimensions are treated last to first."""
        wanted = _checked(placements, self.mesh, len(self.shape))
        _check_lengths(self.shape, wanted)
        tensor = self
        for dim, placement in _steps_between(self.placements, wanted):
            tensor = tensor._with_placement(dim, placement)
        return tensor

    def full_tensor(self) -> Any:
        """The whole tensor, as the mesh's first rank has it once it is replicated."""
        return self.redistribute([Replicate()] * self.mesh.ndim).to_local(ranks_of(self.mesh)[0])

    def _with_placement(self, dim: int, after: Placement) -> "DTensor":
        mesh, before = self.mesh, self.placements[dim]
        earlier, later = self.placements[:dim], self.placements[dim + 1 :]

        def run(group: ProcessGroup, arrays: list[Array]) -> list[Array]:
            place = coordinates_of(mesh)[group.ranks[0]]
            whole = _local_shape(self.shape, (*earlier, Replicate(), *later), mesh.shape, place)
            return _redistributed(group, arrays, whole, before, after)

        parts = on_groups(run, self.local_tensors, mesh, dim, same_shapes=False)
        return replace(self, placements=(*earlier, after, *later), local_tensors=parts)


@public_call
def distribute_tensor(
    tensors: ArrayLike,
    mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] | None = None,
    *,
    broadcast: bool = False,
) -> DTensor:
    """Spreads one array, or a list with each rank's copy of it, first mesh dimension first.

    Shards come from each group's first member. With `broadcast`, replicas do so too.
    """
    mesh = chosen_mesh(mesh)
    copies = tensors if isinstance(tensors, list | tuple) else [tensors] * (max(ranks_of(mesh)) + 1)
    tensor = start = DTensor.from_local(copies, mesh)
    wanted = _checked(placements, mesh, len(tensor.shape))
    _check_lengths(tensor.shape, wanted)
    for dim, placement in enumerate(wanted):
        if broadcast and not isinstance(placement, Shard):
            tensor = replace(tensor, local_tensors=mesh_broadcast(tensor.local_tensors, mesh, dim))
        if placement != Replicate():
            tensor = tensor._with_placement(dim, placement)
    if tensor is start:  # ranks must not share memory, with each other or with the caller
        parts = on_groups(lambda _, all_: [a.copy() for a in all_], start.local_tensors, mesh, 0)
        return replace(start, local_tensors=parts)
    return tensor


@public_call
def redistribute_dtensor(
    dtensors: DTensor, mesh: DeviceMesh | None = None, placements: Sequence[Placement] | None = None
) -> DTensor:
    """`dtensors.redistribute(placements)`. `mesh`, if given, must be the tensor's own."""
    if not isinstance(dtensors, DTensor):
        raise bad_call("bad-argument", f"expected a DTensor, not {dtensors!r:.60}")
    if mesh is not None and mesh != dtensors.mesh:
        raise bad_call("bad-argument", f"the tensor cannot leave its mesh, {dtensors.mesh!r:.100}")
    return dtensors.redistribute(_checked(placements, dtensors.mesh, len(dtensors.shape)))


def _checked(placements: Any, mesh: DeviceMesh, ndim: int) -> tuple[Placement, ...]:
    if placements is None:
        return (Replicate(),) * mesh.ndim
    is_list = isinstance(placements, list | tuple) and len(placements) == mesh.ndim
    own = [_from_torch(placement) for placement in placements] if is_list else []
    if not is_list or not all(isinstance(placement, Placement) for placement in own):
        wanted = f"a list of {plural(mesh.ndim, 'placement')}, one for each mesh dimension"
        raise bad_call("bad-argument", f"expected {wanted}, not {placements!r:.100}")
    return tuple(
        Shard(checked_axis(each.dim, ndim, "a Shard's dim")) if isinstance(each, Shard) else each
        for each in own
    )


def _from_torch(placement: Any) -> Any:
    """msl's placement for one of torch's; anything else is returned as it is."""
    kind = type(placement)
    if not kind.__module__.startswith("torch.distributed."):
        return placement
    # By name, as torch has moved these classes, and its subclasses of them mean other layouts.
    if kind.__name__ == "Replicate":
        return Replicate()
    if kind.__name__ == "Shard":
        return Shard(placement.dim)
    if kind.__name__ == "Partial":
        return Partial(placement.reduce_op)
    problem = (
        f"of torch's placements, Replicate, Shard and Partial are emulated, not {kind.__name__}"
    )
    raise bad_call("not-emulated", problem)


def _check_lengths(shape: Shape, placements: Sequence[Placement]) -> None:
    for placement in placements:
        if isinstance(placement, Shard) and not shape[placement.dim]:
            raise bad_call("bad-argument", f"dimension {placement.dim} of {shape} is empty")


def _whole_length(
    arrays: dict[int, Array], mesh: DeviceMesh, placements: Sequence[Placement], axis: int
) -> int:
    along = tuple(slice(None) if each == Shard(axis) else slice(1) for each in placements)
    return sum(int(arrays[rank].shape[axis]) for rank in mesh.mesh[along].ravel().tolist())
