"""Every library algorithm at a number of ranks, over a spread of protocols and targets."""

import inspect
from itertools import cycle

from msl import compile_program
from msl.library.names import library_algorithm, library_names

NAMES = library_names()
_VARIANTS = [
    ("Simple", "msccl", True),
    ("LL", "azure", False),
    ("Simple", "rccl", False),
    ("LL128", "msccl", False),
    ("Simple", "azure", True),
]


def compiled(name, ranks, protocol="Simple", target="msccl", **options):
    algorithm = library_algorithm(name)
    by_nodes = "gpus_per_node" in inspect.signature(algorithm).parameters
    size = (2, ranks // 2) if by_nodes else (ranks,)
    target = "msccl" if name.startswith("sendrecv") else target
    return compile_program(algorithm(*size, protocol=protocol, **options), target=target)


def whole_library(ranks):
    variants = cycle(_VARIANTS[ranks % 5 :] + _VARIANTS[: ranks % 5])
    return {
        name: compiled(name, ranks, protocol, target, inplace=inplace)
        for name, (protocol, target, inplace) in zip(NAMES, variants, strict=False)
    }
