"""The baseline: what the stock library is predicted to take when no file is loaded."""

from collections.abc import Callable
from functools import partial
from math import inf

from msl.backends.registry import target_named
from msl.backends.target import Target
from msl.bounds.lower_bound import lower_bound
from msl.ir.alltoallv import Exchange
from msl.ir.collectives import COLLECTIVES
from msl.simulator.costs import costs_of
from msl.simulator.curves import from_curve, stock_curve
from msl.simulator.results import Baseline
from msl.simulator.stock import across_nodes, within_node
from msl.simulator.textbook import (
    estimated,
    estimated_exchange,
    even_size,
    point_to_point,
    simulated,
)
from msl.topology import Topology
from msl.topology.topology import tapered_network

__all__ = ["NO_BASELINE", "baseline", "exchange_baseline", "point_to_point", "quick_baseline"]

NO_BASELINE = Baseline(inf, "none")


def baseline(collective: str, topology: Topology, size: int, target: Target | str) -> Baseline:
    """Measured times, or else a model of the library, or else a simulated textbook algorithm."""
    runtime = target_named(target) if isinstance(target, str) else target

    def textbook(size: int) -> Baseline | None:
        found = simulated(collective, topology, size, runtime)
        return found or estimated(collective, topology, size)

    return _best_known(collective, topology, size, textbook)


def quick_baseline(
    collective: str, topology: Topology, size: int, target: Target | str
) -> Baseline:
    """As `baseline`, but the textbook algorithm is estimated from its link loads, on any target."""
    return _best_known(collective, topology, size, partial(estimated, collective, topology))


def exchange_baseline(
    exchange: Exchange, topology: Topology, size: int, target: Target | str
) -> Baseline:
    """For an uneven all-to-all, which the library makes from the same sends as an even one."""
    if (like := even_size(exchange, topology, size)) is None:
        direct = estimated_exchange(exchange, topology, size) or NO_BASELINE
        return direct._replace(caveat=costs_of(topology).caveat)
    even = baseline("alltoall", topology, like, target)
    name = f"an even alltoall with as busy a link ({even.name})"
    return Baseline(even.time_us, name, caveat=even.caveat)


def _best_known(
    collective: str, topology: Topology, size: int, textbook: Callable[[int], Baseline | None]
) -> Baseline:
    def modelled(size: int) -> Baseline:
        model = across_nodes if (topology.node_count or 1) > 1 else within_node
        return model(collective, topology, size) or textbook(size) or NO_BASELINE

    curve = stock_curve(collective, topology)
    found = from_curve(curve, size, modelled) if curve else modelled(size)
    if curve and collective in COLLECTIVES and tapered_network(topology):
        # A curve holds for a tapered network only if it can have been measured on that network.
        is_possible = found.time_us >= lower_bound(collective, topology).time_us(size)
        found = found if curve.is_local and is_possible else modelled(size)
    return found._replace(caveat=costs_of(topology).caveat)
