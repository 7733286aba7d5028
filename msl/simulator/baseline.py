"""The baseline: what the stock library is predicted to take when no file is loaded."""

from collections.abc import Callable
from functools import partial
from math import inf

from msl.backends.registry import target_named
from msl.backends.target import Target
from msl.simulator.costs import costs_of
from msl.simulator.curves import from_curve, stock_curve
from msl.simulator.results import Baseline
from msl.simulator.stock import across_nodes, within_node
from msl.simulator.textbook import estimated, point_to_point, simulated
from msl.topology import Topology

__all__ = ["NO_BASELINE", "baseline", "point_to_point", "quick_baseline"]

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


def _best_known(
    collective: str, topology: Topology, size: int, textbook: Callable[[int], Baseline | None]
) -> Baseline:
    def modelled(size: int) -> Baseline:
        model = across_nodes if (topology.node_count or 1) > 1 else within_node
        return model(collective, topology, size) or textbook(size) or NO_BASELINE

    curve = stock_curve(collective, topology)
    found = from_curve(curve, size, modelled) if curve else modelled(size)
    return found._replace(caveat=costs_of(topology).caveat)
