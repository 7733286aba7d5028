"""One kind of call, at the sizes that it is tuned for."""

from typing import NamedTuple

from msl.backends.registry import DEFAULT_TARGETS, default_target, tunable_target
from msl.backends.target import Target
from msl.diagnostics import ArgumentError, Diagnostic, Site
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS, blocks_in_size
from msl.topology import Topology

IN_PLACE, OUT_OF_PLACE, EITHER = "in-place", "out-of-place", "either"


class Calls(NamedTuple):
    """`sizes` rise, and are bytes as a file's range counts them. A rooted call has a `root`."""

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

    def divides(self, size: int, chunks: int) -> bool:
        """Whether a call of `size` can select a file of that many chunks."""
        unit = 1 if self.collective in self.target.counted_in_bytes else self.element_bytes
        return size % (unit * chunks) == 0

    def printed(self, size: int) -> int:
        """The size as nccl-tests and the simulator count it: with all blocks of a gather."""
        return size * blocks_in_size(self.collective, self.topology.ranks)

    def __str__(self) -> str:
        placement = "" if self.placement == EITHER else f", {self.placement.replace('-', ' ')}"
        return f"{self.collective} on {self.topology.name}{placement}"


def target_to_tune(name: str | None, topology: Topology) -> Target | None:
    """The target of that name, or else the machine's default; None if it has none."""
    return default_target(topology) if name is None else tunable_target(name)


def no_runtime_error(topology: Topology, remedy: str, site: Site | None = None) -> ArgumentError:
    """The error that a bundle is wanted for a machine that has no default target."""
    problem = (
        f"none of {', '.join(DEFAULT_TARGETS)} runs on the GPUs of {topology.name}, "
        "so nothing there could load a file"
    )
    return ArgumentError(Diagnostic("wrong-gpu", problem, site, (remedy,), quotes_source=False))


def served(placement: str) -> list[bool]:
    """For each kind of call that a file of this placement serves, whether it is in place."""
    return {IN_PLACE: [True], OUT_OF_PLACE: [False], EITHER: [False, True]}[placement]


def size_unit(collective: str, ranks: int, element_bytes: int) -> int:
    """What the size of every such call is a multiple of."""
    return element_bytes * (ranks if collective in COUNTED_FOR_ALL_RANKS else 1)


def common_sizes(unit: int, least: int, most: int) -> tuple[int, ...]:
    """Those whose count is a power of two, or if the range holds none, its largest size."""
    doubling = (unit << shift for shift in range(most.bit_length()))
    sizes = tuple(size for size in doubling if least <= size <= most)
    largest = most // unit * unit
    return sizes or ((largest,) if largest >= max(1, least) else ())
