"""What the stock library is predicted to take, where no schedule is loaded."""

from math import inf

from msl.backends.msccl.targets import Target, target_named
from msl.nccl.estimate import estimate
from msl.simulator.costs import costs_of
from msl.simulator.plain import estimated_plain, simulated_plain
from msl.simulator.results import Baseline
from msl.topology import Topology
from msl.topology.machine import Segment

NO_BASELINE = Baseline(inf, "none")
_MOST_RANKS_SIMULATED = 64


def baseline(collective: str, topology: Topology, size: int, target: Target | str) -> Baseline:
    """A measured curve, NCCL's tuning model, or else a plain algorithm under the simulator."""
    if known := _stock(collective, topology, size):
        return known
    runtime = target_named(target) if isinstance(target, str) else target
    is_small = topology.ranks <= _MOST_RANKS_SIMULATED
    simulated = simulated_plain(collective, topology, size, runtime) if is_small else None
    return simulated or estimated_plain(collective, topology, size) or NO_BASELINE


def quick_baseline(
    collective: str, topology: Topology, size: int, target: Target | str
) -> Baseline:
    """As `baseline`, but a plain algorithm is estimated from its link loads. Any target will do."""
    known = _stock(collective, topology, size)
    return known or estimated_plain(collective, topology, size) or NO_BASELINE


def curve_time(curve: tuple[Segment, ...], size: int) -> float:
    _, latency, rate = next(segment for segment in reversed(curve) if segment.start <= size)
    return latency + size / rate / 1e3


def _stock(collective: str, topology: Topology, size: int) -> Baseline | None:
    costs = costs_of(topology)
    if collective in costs.stock and topology.node_count == 1 and topology.ranks == costs.ranks:
        name = f"stock {costs.runtime.upper()}, fitted to measured times"
        return Baseline(curve_time(costs.stock[collective], size), name)
    model = estimate(collective, topology, size)
    return model and Baseline(model.time_us, model.label)
