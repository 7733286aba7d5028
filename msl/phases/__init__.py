"""Collectives over any groups of ranks and any chunk ranges, to build algorithms from."""

from msl.phases.rooted import broadcast, reduce
from msl.phases.symmetric import allgather, allreduce, reduce_scatter

__all__ = ["allgather", "allreduce", "broadcast", "reduce", "reduce_scatter"]
