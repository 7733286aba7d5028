"""Meshes of ranks with named axes, one rank's view of them, and expert-parallel checks."""

from msl.parallel.experts import ConstraintResult, EpConstraints, StageExperts
from msl.parallel.sharding import REPLICATED_AXES, NamedSharding
from msl.parallel.state import ParallelConfig, ParallelState

__all__ = [
    "REPLICATED_AXES",
    "ConstraintResult",
    "EpConstraints",
    "NamedSharding",
    "ParallelConfig",
    "ParallelState",
    "StageExperts",
]
