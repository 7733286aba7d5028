"""A language and a verifying compiler for GPU collective algorithms."""

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from msl.activation import activate
    from msl.backends.findings import Finding
    from msl.diagnostics import Diagnostic, MslError
    from msl.ir import (
        AllGather,
        AllReduce,
        AllToAll,
        Broadcast,
        Custom,
        Gather,
        Reduce,
        ReduceScatter,
        Scatter,
        SendRecv,
    )
    from msl.ir.alltoallv import AllToAllV
    from msl.lang import Buffer, Program, Ref, chunk
    from msl.lang.algorithm import algorithm
    from msl.loader.scripts import load_program
    from msl.pipeline import Compiled, Report, compile_program, repair_file, verify_file
    from msl.topology import (
        Topology,
        amd4,
        amd8,
        binarize_topology,
        dgx1,
        dgx_a100,
        distributed_fully_connected,
        distributed_hub_and_spoke,
        fully_connected,
        hub_and_spoke,
        hypercube,
        line,
        load_topology,
        mesh_2d,
        nvlink_only,
        reverse_topology,
        ring,
        routed,
        star,
        torus,
    )

__version__ = "0.1.0"


class _CheckoutFinder:
    """Finds msl.algorithms and msl.topologies, which in a checkout lie beside this package."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name not in ("msl.algorithms", "msl.topologies"):
            return None
        return PathFinder.find_spec(name, [os.path.dirname(__path__[0])])


if not os.path.isdir(os.path.join(__path__[0], "topologies")):
    sys.meta_path.insert(0, _CheckoutFinder)

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "AllToAllV",
    "Broadcast",
    "Buffer",
    "Compiled",
    "Custom",
    "Diagnostic",
    "Finding",
    "Gather",
    "MslError",
    "Program",
    "Reduce",
    "ReduceScatter",
    "Ref",
    "Report",
    "Scatter",
    "SendRecv",
    "Topology",
    "activate",
    "algorithm",
    "amd4",
    "amd8",
    "binarize_topology",
    "chunk",
    "compile_program",
    "dgx1",
    "dgx_a100",
    "distributed_fully_connected",
    "distributed_hub_and_spoke",
    "fully_connected",
    "hub_and_spoke",
    "hypercube",
    "line",
    "load_program",
    "load_topology",
    "mesh_2d",
    "nvlink_only",
    "repair_file",
    "reverse_topology",
    "ring",
    "routed",
    "star",
    "torus",
    "verify_file",
]

_HOMES = "diagnostics", "topology", "ir", "lang", "pipeline", "loader.scripts"
"""The modules that are searched, in this order, for a name in `__all__`."""
# The other names are found without importing these, and `activate` without the compiler.
_OWN_HOMES = {"activate": ("activation",), "AllToAllV": ("ir.alltoallv",)}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        # Names load on first use, so that the command line decides when NumPy is imported.
        if name in __all__:
            for home in _OWN_HOMES.get(name, _HOMES):
                module = import_module(f"msl.{home}")
                if hasattr(module, name):
                    return globals().setdefault(name, getattr(module, name))
        raise AttributeError(f"module 'msl' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
