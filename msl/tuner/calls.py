"""The calls to tune for: their runtime, collective, placement and sampled sizes."""

from collections.abc import Iterator, Sequence
from math import gcd, lcm
from typing import NamedTuple

from msl.activation import PLAN_TARGET
from msl.backends.registry import DEFAULT_TARGETS, default_target, tunable_target
from msl.backends.target import Target
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import (
    ArgumentError,
    Site,
    bad_call,
    file_error_at,
    plural,
)
from msl.ir.collectives import (
    COLLECTIVES,
    COUNTED_FOR_ALL_RANKS,
    Rooted,
    blocks_in_size,
    collective_called,
)
from msl.support.units import checked_integer, format_size
from msl.topology import Topology

IN_PLACE, OUT_OF_PLACE, EITHER = "in-place", "out-of-place", "either"
"""The placements of a file. `EITHER` serves both in-place and out-of-place calls."""

ELEMENT_BYTES = 1, 2, 4, 8
MAX_BYTES = 1 << 40
_DEFAULT_MAX_BYTES = 1 << 30
_MAX_SIZES = 100

PLAN_ALIGNMENT = 16
"""The bytes that each chunk of a plan is a multiple of."""
_PLAN_COLLECTIVES = "allreduce", "allgather", "reduce_scatter", "alltoall"


class Demand(NamedTuple):
    """The calls in a job's log that have one size and one size of element."""

    size: int
    element_bytes: int
    calls: int
    sample: int
    """The sampled size that stands for them."""


class Calls(NamedTuple):
    """One kind of call on one machine, at the sizes that it is tuned for.

    `sizes` are in rising order, and are bytes as a file's range counts them.
    """

    collective: str
    topology: Topology
    target: Target
    placement: str
    sizes: tuple[int, ...]
    element_bytes: int = 4
    root: int | None = None
    reach: int = 0
    """The size up to which a file's range may run, where that is above all of `sizes`."""
    max_channels: int | None = None
    """The channels that the job's communicators have, if fewer than the target allows."""
    multiple_bytes: int = 0
    """What the size of every call is a multiple of, if a file must serve all such calls."""
    demands: tuple[Demand, ...] = ()
    """The logged calls that `sizes` stand for, in rising order of size."""
    allows_zero_copy: bool = False
    allows_switch: bool = True
    group_of: int | None = None
    """The ranks of the whole machine, if `topology` is the part that one group runs on."""
    other_parts: tuple[Topology, ...] = ()
    """The parts of other groups, where they differ. Those groups select the same files."""

    @property
    def for_plans(self) -> bool:
        return loads_plans(self.target)

    def chunk_unit(self, element_bytes: int) -> int:
        """The bytes that a chunk must be a multiple of, in a call with such elements."""
        if self.for_plans:
            return PLAN_ALIGNMENT
        return 1 if self.collective in self.target.counted_in_bytes else element_bytes

    def element_bytes_at(self, size: int) -> int:
        """The size of an element; of logged calls, the smallest that any of this size has."""
        logged = (demand.element_bytes for demand in self.demands if demand.size == size)
        return min(logged, default=self.element_bytes)

    def divides(self, size: int, chunks: int) -> bool:
        """Whether a call of `size` can select a file of that many chunks.

        With `multiple_bytes`, every other multiple of that must be able to select it too.
        """
        unit = self.chunk_unit(self.element_bytes_at(size))
        return gcd(size, self.multiple_bytes) % (unit * chunks) == 0

    def selecting(self, sample: int, chunks: int) -> int:
        """How many of the logged calls that `sample` stands for divide into that many chunks."""
        return sum(
            demand.calls
            for demand in self.demands
            if demand.sample == sample
            and demand.size % (self.chunk_unit(demand.element_bytes) * chunks) == 0
        )

    def printed(self, size: int) -> int:
        """The size as nccl-tests and the simulator count it: with all blocks of a gather."""
        return size * blocks_in_size(self.collective, self.topology.ranks)

    def __str__(self) -> str:
        placement = "" if self.placement == EITHER else f", {self.placement.replace('-', ' ')}"
        part = f"{self.topology.ranks} of the {self.group_of} GPUs of " if self.group_of else ""
        return f"{self.collective} on {part}{self.topology.name}{placement}"


def loads_plans(target: Target) -> bool:
    """Whether its files are MSCCL++ plans, which the job's own code selects."""
    return target.name == PLAN_TARGET


def why_not_tuned(collective: str, target: Target) -> str | None:
    """Why no file of this collective would be used on the target; None if one would."""
    if loads_plans(target) and collective not in _PLAN_COLLECTIVES:
        return f"plans are tuned for {', '.join(_PLAN_COLLECTIVES)}, and not for {collective}"
    if not target.selects(collective):
        return f"the {target.name} runtime never selects a file for {collective}"
    return None


def target_to_tune(name: str | None, topology: Topology) -> Target | None:
    """The target of that name, or else the machine's default; None if it has none."""
    return default_target(topology) if name is None else tunable_target(name)


def no_runtime_error(topology: Topology, remedy: str, site: Site | None = None) -> ArgumentError:
    """The error that a bundle is wanted for a machine that has no default target."""
    problem = (
        f"none of {', '.join(DEFAULT_TARGETS)} runs on the GPUs of {topology.name}, "
        "so nothing there could load a file"
    )
    return file_error_at("wrong-gpu", problem, site, remedy)


def served(placement: str) -> list[bool]:
    """For each kind of call that a file of this placement serves, whether it is in place."""
    return {IN_PLACE: [True], OUT_OF_PLACE: [False], EITHER: [False, True]}[placement]


def _size_unit(collective: str, ranks: int, element_bytes: int, multiple_of: int | None) -> int:
    """The number of bytes that the size of every such call is a multiple of."""
    shares = ranks if collective in COUNTED_FOR_ALL_RANKS else 1
    return element_bytes * lcm(shares, multiple_of or 1)


def common_sizes(unit: int, minimum: int, maximum: int) -> tuple[int, ...]:
    """The sizes in a range that are `unit` times a power of two.

    If there is none, the largest multiple of `unit` in the range stands in.
    """
    doubling = (unit << shift for shift in range(maximum.bit_length()))
    sizes = tuple(size for size in doubling if minimum <= size <= maximum)
    largest = maximum // unit * unit
    if sizes or largest < max(1, minimum):
        return sizes
    return (largest,)


def size_range(
    sizes: Sequence[int] | None, min_bytes: int | None, max_bytes: int | None
) -> tuple[int, int]:
    """The minimum and the maximum size that the bundle may claim."""
    if sizes is not None and not 0 < len(sizes) <= _MAX_SIZES:
        raise bad_call("bad-argument", f"give 1 to {_MAX_SIZES} sizes, not {len(sizes):,}")
    listed = [checked_integer(size, "a size", minimum=1) for size in sizes or ()]
    minimum = min(listed, default=0)
    maximum = max(listed, default=_DEFAULT_MAX_BYTES)
    minimum = minimum if min_bytes is None else checked_integer(min_bytes, "min_bytes", minimum=0)
    maximum = maximum if max_bytes is None else checked_integer(max_bytes, "max_bytes", minimum=1)
    span = f"{format_size(minimum)} to {format_size(maximum)}"
    if minimum > maximum:
        raise bad_call("bad-size-range", f"no size lies from {span}", "raise --max-bytes")
    if maximum > MAX_BYTES:
        raise bad_call(
            "limit", f"sizes go up to {format_size(MAX_BYTES)}, not {format_size(maximum)}"
        )
    if outside := [size for size in listed if not minimum <= size <= maximum]:
        raise bad_call("bad-size-range", f"the size {format_size(outside[0])} is outside {span}")
    return minimum, maximum


def calls_to_tune(
    collectives: Sequence[str],
    topology: Topology,
    target: Target,
    sizes: Sequence[int] | None,
    bounds: tuple[int, int],
    placement: str | None,
    element_bytes: int,
    root: int | None,
    multiple_of: int | None = None,
) -> Iterator[Calls]:
    """One Calls for each collective and placement. Raises MslError if one cannot be tuned."""
    names = checked_collectives(collectives, topology, target, element_bytes, root)
    for name in names:
        own_root = root if is_rooted(name) else None
        unit = _size_unit(name, topology.ranks, element_bytes, multiple_of)
        samples = _samples(name, topology, target, sizes, bounds, element_bytes, multiple_of)
        for each in placements(name, target, placement):
            calls = Calls(name, topology, target, each, samples, element_bytes, own_root, bounds[1])
            yield calls._replace(multiple_bytes=unit) if multiple_of else calls


def check_element_bytes(element_bytes: int) -> None:
    if element_bytes not in ELEMENT_BYTES:
        raise bad_call("bad-argument", f"element_bytes must be 1, 2, 4 or 8, not {element_bytes!r}")


def is_rooted(collective: str) -> bool:
    return issubclass(COLLECTIVES[collective], Rooted)


def checked_collectives(
    collectives: Sequence[str],
    topology: Topology,
    target: Target,
    element_bytes: int,
    root: int | None,
) -> list[str]:
    """The collectives by their own names. Raises MslError if one cannot be tuned."""
    names = list(dict.fromkeys(_selectable_collective(name, target) for name in collectives))
    rooted = [name for name in names if is_rooted(name)]
    if not names:
        raise bad_call("bad-argument", "name at least one collective")
    if topology.ranks == 1:
        raise bad_call("bad-argument", f"{topology.name} has one rank, so there is nothing to tune")
    check_element_bytes(element_bytes)
    if rooted and root is None:
        problem = f"the runtime ignores the root, so a {rooted[0]} file corrupts calls with another"
        remedy = "if every such call of this size and rank count has one root, give it with --root"
        raise bad_call("fixed-root", problem, remedy)
    if root is not None and not rooted:
        raise bad_call("bad-argument", f"a root was given, but {names[0]} has none")
    for name in names:
        own_root = root if name in rooted else None
        lower_bound(name, topology, root=own_root or 0)  # rejects a disconnected machine
    return names


def _selectable_collective(name: str, target: Target) -> str:
    if not (kind := isinstance(name, str) and collective_called(name)):
        raise bad_call("bad-argument", f"{name!r} is none of {', '.join(COLLECTIVES)}")
    if problem := why_not_tuned(kind.name, target):
        able = [other.name for other in DEFAULT_TARGETS.values() if other.selects(kind.name)]
        raise bad_call("unsupported", problem, f"use --target {' or '.join(able)}")
    return kind.name


def _samples(
    name: str,
    topology: Topology,
    target: Target,
    sizes: Sequence[int] | None,
    bounds: tuple[int, int],
    element_bytes: int,
    multiple_of: int | None,
) -> tuple[int, ...]:
    """The sizes at which candidates are compared.

    Common sizes fill what `sizes` leave of the range, so that no file reaches far untested.
    """
    ranks = topology.ranks
    unit = _size_unit(name, ranks, element_bytes, multiple_of)
    samples = common_sizes(unit, *bounds)
    if name == "allreduce" and ranks.bit_count() > 1 and lacks_links(topology) and not multiple_of:
        # Only rings and packed trees fit such a machine, and they give each rank a share.
        samples = common_sizes(unit * ranks, *bounds) or samples
    if loads_plans(target):
        smallest = _size_unit(name, ranks, PLAN_ALIGNMENT, None)
        samples = tuple(size for size in samples if size >= smallest) or samples
    if sizes is not None:
        beyond = (size for size in samples if not min(sizes) <= size <= max(sizes))
        samples = tuple(sorted({*map(int, sizes), *beyond}))
    if samples and not any(size % unit for size in samples):
        return samples
    odd = next((f"of {size} bytes" for size in samples if size % unit), "in that range")
    given = f"elements of {plural(element_bytes, 'byte')}"
    given += f" and --multiple-of {multiple_of}" if multiple_of else ""
    rule = f"with {given}, its sizes are multiples of {unit}"
    raise bad_call("bad-size-range", f"no {name} on {ranks} ranks is {odd}", rule)


def lacks_links(topology: Topology) -> bool:
    """Whether the first or the last rank lacks a link to another. Testing all pairs is slow."""
    ranks = range(topology.ranks)
    return not all(topology.link(a, b) for a in (0, ranks[-1]) for b in ranks if a != b)


def placements(name: str, target: Target, wanted: str | None) -> list[str]:
    """The placements to tune, given the one that the user asked for, if any."""
    if wanted not in (None, IN_PLACE, OUT_OF_PLACE):
        problem = f"placement must be {IN_PLACE} or {OUT_OF_PLACE}, not {wanted!r}"
        raise bad_call("bad-argument", problem)
    # The ranks of a rooted call often differ in placement, and all must select the same file.
    if is_rooted(name) and target.both_placements:
        return [EITHER]
    if name == "alltoall" and wanted == IN_PLACE and not target.inplace_alltoall:
        raise bad_call("unsupported", f"{target.name} refuses an alltoall in place")
    if wanted:
        return [wanted]
    # In place, a reduce-scatter plan overwrites its whole input, unlike the stock library.
    overwrites_input = name == "reduce_scatter" and loads_plans(target)
    return [OUT_OF_PLACE] if name == "alltoall" or overwrites_input else [IN_PLACE, OUT_OF_PLACE]
