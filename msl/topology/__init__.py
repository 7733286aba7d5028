"""Which ranks can send to which, and over what: Topology, generators, machines and importers."""

from msl.topology.builtin import amd4, amd8, dgx1, dgx_a100, machine_names, nvlink_only
from msl.topology.derived import (
    binarize_topology,
    distributed_fully_connected,
    distributed_hub_and_spoke,
    reverse_topology,
    routed,
)
from msl.topology.generators import (
    fully_connected,
    hub_and_spoke,
    hypercube,
    line,
    mesh_2d,
    ring,
    star,
    torus,
)
from msl.topology.load import load_topology
from msl.topology.rings import disjoint_rings
from msl.topology.topology import Device, Switch, Topology

__all__ = [
    "Device",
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
    "load_topology",
    "machine_names",
    "mesh_2d",
    "nvlink_only",
    "reverse_topology",
    "ring",
    "routed",
    "star",
    "torus",
]
