"""Which ranks can send to which: the Topology class and its generators."""

from msl.topology.generators import (
    binarize_topology,
    distributed_fully_connected,
    distributed_hub_and_spoke,
    fully_connected,
    hub_and_spoke,
    hypercube,
    line,
    mesh_2d,
    reverse_topology,
    ring,
    star,
    torus,
)
from msl.topology.links import Switch, Topology
from msl.topology.machines import amd4, amd8, dgx1, dgx_a100
from msl.topology.nvidia_smi import nvlink_only
from msl.topology.rings import disjoint_rings

__all__ = [
    "Switch",
    "Topology",
    "amd4",
    "amd8",
    "binarize_topology",
    "dgx1",
    "dgx_a100",
    "disjoint_rings",
    "distributed_fully_connected",
    "distributed_hub_and_spoke",
    "fully_connected",
    "hub_and_spoke",
    "hypercube",
    "line",
    "mesh_2d",
    "nvlink_only",
    "reverse_topology",
    "ring",
    "star",
    "torus",
]
