"""Which ranks can send to which, and over what: Topology, generators, machines and importers."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from msl.topology.topology import Device, Switch, Topology

if TYPE_CHECKING:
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

_NAMES_IN = {
    "builtin": "amd4 amd8 dgx1 dgx_a100 machine_names nvlink_only",
    "derived": "binarize_topology distributed_fully_connected distributed_hub_and_spoke "
    "reverse_topology routed",
    "generators": "fully_connected hub_and_spoke hypercube line mesh_2d ring star torus",
    "load": "load_topology",
    "rings": "disjoint_rings",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Names load on first use, as most scripts need no real machine and no search for rings.
        for home, names in _NAMES_IN.items():
            if name in names.split():
                module = import_module(f"{__name__}.{home}")
                return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
