"""How a tensor lies along one dimension of a mesh, and the steps from one layout to another."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msl.emulator.arithmetic import operator_named
from msl.emulator.group import GROUP_OPERATORS
from msl.support.units import whole_number


@dataclass(frozen=True)
class Replicate:
    """Every member holds the whole."""


@dataclass(frozen=True)
class Shard:
    """Members hold consecutive pieces along `dim`, of `ceil(length / members)` while it lasts."""

    dim: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", whole_number(self.dim, "a Shard's dim"))


@dataclass(frozen=True)
class Partial:
    """The whole is the reduction by `op` of what the members hold."""

    op: str = "sum"

    def __post_init__(self) -> None:
        object.__setattr__(self, "op", operator_named(self.op, GROUP_OPERATORS))


Placement = Replicate | Shard | Partial
Shape = tuple[int, ...]


def shard_length(length: int, members: int, member: int) -> int:
    full = -(-length // members)
    return min(length, (member + 1) * full) - min(length, member * full)


def local_shape(
    shape: Shape, placements: Sequence[Placement], mesh_shape: Shape, coordinate: Shape
) -> Shape:
    """A later mesh dimension cuts the piece that an earlier one has left."""
    lengths = list(shape)
    for placement, members, member in zip(placements, mesh_shape, coordinate, strict=True):
        if isinstance(placement, Shard):
            lengths[placement.dim] = shard_length(lengths[placement.dim], members, member)
    return tuple(lengths)


def steps_between(
    current: Sequence[Placement], wanted: Sequence[Placement]
) -> Iterator[tuple[int, Placement]]:
    """Mesh dimensions and their next placements, last dimension first.

    A placement that rests on one that changes in an earlier dimension cannot be made or kept until
    that has changed. It is replicated on the way back, and made on a second pass, first to last.
    """
    disturbed: list[Placement] = []
    postponed: list[int] = []
    for dim, (before, after) in enumerate(zip(current, wanted, strict=True)):
        if any(_rests_on(after, earlier) for earlier in disturbed):
            postponed.append(dim)
        if before != after or dim in postponed:
            disturbed += before, after
    for dim in reversed(range(len(wanted))):
        step = Replicate() if dim in postponed else wanted[dim]
        if step != current[dim]:
            yield dim, step
    for dim in postponed:
        yield dim, wanted[dim]


def _rests_on(later: Placement, earlier: Placement) -> bool:
    """Shards of one axis nest, and reductions by different operators do not commute."""
    if isinstance(later, Partial):
        return isinstance(earlier, Partial) and earlier != later
    return isinstance(later, Shard) and earlier == later
