"""Meshes of ranks with named axes, the groups along those axes, and one rank's view of them."""

from msl.parallel.sharding import REPLICATED_AXES, NamedSharding
from msl.parallel.state import ParallelConfig, ParallelState

__all__ = ["REPLICATED_AXES", "NamedSharding", "ParallelConfig", "ParallelState"]
