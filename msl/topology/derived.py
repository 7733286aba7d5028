"""The generators that start from a machine, as they are public: the machine may be a name.

They are apart from `generators` because a name can itself be a call of a generator.
"""

from collections.abc import Callable
from functools import wraps
from inspect import signature
from typing import Any

from msl.support.arguments import public_call
from msl.topology import generators
from msl.topology.load import as_topology
from msl.topology.topology import Topology


def _taking_a_name(generator: Callable[..., Topology]) -> Callable[..., Topology]:
    first = next(iter(signature(generator).parameters))
    checked = public_call(generator)

    @wraps(generator)
    def generate(*args: Any, **kwargs: Any) -> Topology:
        if args:
            args = as_topology(args[0]), *args[1:]
        elif first in kwargs:
            kwargs[first] = as_topology(kwargs[first])
        return checked(*args, **kwargs)

    generate.__module__ = __name__  # where pickle looks for it
    return generate


binarize_topology = _taking_a_name(generators.binarize_topology)
distributed_fully_connected = _taking_a_name(generators.distributed_fully_connected)
distributed_hub_and_spoke = _taking_a_name(generators.distributed_hub_and_spoke)
reverse_topology = _taking_a_name(generators.reverse_topology)
routed = _taking_a_name(generators.routed)
