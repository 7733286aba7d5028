"""Fits the built-in stock curves and network profiles to the stock libraries' published times."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from msl.calibration.fitting import fit_fields, rounded
from msl.simulator.baseline import baseline
from msl.simulator.costs import network_profile
from msl.simulator.curves import curve_time
from msl.simulator.stock import StockModel
from msl.topology.physical import MachineTopology
from msl.topology.timings import ROUGHLY_FITTED, UNCALIBRATED, NetworkCosts, StockCurve
from tools.measured import MeasuredPoint, StockSeries, report

CURVE_MACHINES = "dgx_a100", "dgx_h100", "dgx_b200", "gb200_nvl72"
PRIOR = NetworkCosts(
    status=UNCALIBRATED,
    source="",
    latency=5.0,
    message=0.5,
    efficiency=0.9,
    alltoall_efficiency=0.85,
    connection_rate=50.0,
    cross_rail_rate=50.0,
    ring_step=1.0,
    ramp=2.0,
    eager_bytes=0.0,
    rendezvous=0.0,
    alltoall_peer=5.0,
)
"""Round guesses. Only programs show the costs of a message and of a connection."""

PROFILE_NAMES = {
    "infiniband": "InfiniBand",
    "roce": "RoCE",
    "efa": "EFA with H100s",
    "efa_first_generation": "EFA with A100s",
    "slingshot": "Slingshot 11",
    "mi300x": "RoCE with MI300Xs",
}
"""RCCL's hops between nodes take far longer than NCCL's, so MI300X has costs of its own."""
_TIMED_WITH_PROGRAMS = "efa", "slingshot"
_HOST_BOUND_FACTOR = 6
"""Where one thread drives all GPUs, times up to this many times the shortest show the host."""
_SMALL_BYTES = 16 << 10
_CURVE_TOLERANCE = 0.03
_PULL = 0.1


def fit_curves(all_series: Iterable[StockSeries], machine: str) -> tuple[StockCurve, ...]:
    """For each collective, a curve of few corners near the median of one node's series."""
    by_collective: dict[str, list[StockSeries]] = defaultdict(list)
    for series in all_series:
        if (series.machine, series.nodes) == (machine, 1):
            by_collective[series.collective].append(series)
    curves = []
    for collective, group in by_collective.items():
        at_size: dict[int, list[float]] = defaultdict(list)
        for size, time in (point for series in group for point in _library_times(series)):
            at_size[size].append(time)
        times = _rising([(size, median(at_size[size])) for size in sorted(at_size)])
        source = "stock NCCL, fitted to published times"
        ranks = group[0].topology().ranks
        curves.append(StockCurve(collective, 1, ranks, source, False, _corners(times)))
    return tuple(curves)


def fit_profiles(all_series: Sequence[StockSeries]) -> dict[str, NetworkCosts]:
    """The costs of each kind of network that has a series."""
    groups = {name: [s for s in all_series if profile_of(s) == name] for name in PROFILE_NAMES}
    return {name: _fit_profile(name, group) for name, group in groups.items() if group}


def profile_of(series: StockSeries) -> str | None:
    if series.nodes == 1:
        return None
    if series.machine == "mi300x":
        return "mi300x"
    if series.network == "efa" and series.topology().architecture == "sm_80":
        return "efa_first_generation"
    return series.network


def predicted_baseline(series: StockSeries) -> dict[MeasuredPoint, float]:
    """What msl gives for a series, with the constants that it has stored."""
    topology = series.topology()
    return {
        point: baseline(series.collective, topology, point.size, "msccl").time_us
        for point in _points(series)
    }


def report_stored(all_series: Sequence[StockSeries]) -> None:
    """The error of each series that msl can describe, and of those on one node and across nodes."""
    groups: dict[str, dict[MeasuredPoint, float]] = defaultdict(dict)
    for series in all_series:
        if series.topology().node_count == series.nodes:
            report(f"  {series.name}", predicted := predicted_baseline(series))
            if series.nodes > 1:
                group = "across nodes" if profile_of(series) else "on a network without a profile"
            else:
                group = "on one node, one thread" if series.is_host_bound else "on one node"
            groups[group] |= predicted
    for group, predicted in groups.items():
        report(f"baseline {group}, as stored", predicted)


def cross_validate(all_series: Sequence[StockSeries]) -> None:
    """Predicts each source, and then each node count, from the others of its machine or network."""
    on_node: dict[MeasuredPoint, float] = {}
    for series in (s for s in all_series if s.nodes == 1 and s.machine in CURVE_MACHINES):
        curves = fit_curves([s for s in all_series if s.source != series.source], series.machine)
        for curve in (each for each in curves if each.collective == series.collective):
            covered = (point for point in _points(series) if point.size >= curve.times[0][0])
            on_node |= {point: curve_time(curve.times, point.size) for point in covered}
    report("baseline on one node, each source left out", on_node)
    for name in "source", "nodes":
        predicted: dict[MeasuredPoint, float] = {}
        for series in all_series:
            profile, left_out = profile_of(series), getattr(series, name)
            seen = [s for s in all_series if getattr(s, name) != left_out]
            seen = [s for s in seen if profile_of(s) == profile]
            # Without small sizes, the others say nothing of the network's latency.
            if profile and any(each.times[0][0] <= _SMALL_BYTES for each in seen):
                predicted |= _modelled(series, _model(series), _fit_profile(profile, seen))
        report(f"baseline across nodes, each {name.replace('nodes', 'count')} left out", predicted)


def _fit_profile(name: str, group: Sequence[StockSeries]) -> NetworkCosts:
    models = [_model(series) for series in group]

    def predict(network: NetworkCosts) -> list[float]:
        return [
            time
            for series, model in zip(group, models, strict=True)
            for time in _modelled(series, model, network).values()
        ]

    # What the programs determined is kept.
    start = network_profile(name) if name in _TIMED_WITH_PROGRAMS else PRIOR
    prior = start._replace(
        **{key: getattr(PRIOR, key) for key in StockModel.FITTED},
        status=ROUGHLY_FITTED if name in _TIMED_WITH_PROGRAMS else UNCALIBRATED,
        source=f"published times on {PROFILE_NAMES[name]}",
    )
    measured = [point.time_us for series in group for point in _points(series)]
    return fit_fields(predict, measured, prior, StockModel.FITTED, _PULL)


def _model(series: StockSeries) -> StockModel:
    return StockModel(MachineTopology(series.topology().machine._replace(nodes=2)), series.nodes)


def _modelled(
    series: StockSeries, model: StockModel, network: NetworkCosts
) -> dict[MeasuredPoint, float]:
    return {point: model.time(series.collective, point.size, network) for point in _points(series)}


def _points(series: StockSeries) -> list[MeasuredPoint]:
    return [MeasuredPoint(series.name, series.collective, "", *each) for each in series.times]


def _library_times(series: StockSeries) -> list[tuple[int, float]]:
    shortest = min(time for _, time in series.times)
    least = _HOST_BOUND_FACTOR * shortest if series.is_host_bound else 0
    return [(size, time) for size, time in series.times if time >= least]


def _rising(times: Sequence[tuple[int, float]]) -> list[tuple[int, float]]:
    """Noise only adds time, so no size is taken to be slower than a larger one."""
    return [(size, min(t for _, t in times[at:])) for at, (size, _) in enumerate(times)]


def _corners(times: Sequence[tuple[int, float]]) -> tuple[tuple[int, float], ...]:
    """Drops the entry that matters least, for as long as the curve stays near all of them."""

    def worst_error(curve: Sequence[tuple[int, float]]) -> float:
        return max(abs(curve_time(curve, size) / time - 1) for size, time in times)

    kept = list(times)
    while len(kept) > 2:
        best = min((kept[:at] + kept[at + 1 :] for at in range(1, len(kept) - 1)), key=worst_error)
        if worst_error(best) > _CURVE_TOLERANCE:
            break
        kept = best
    return tuple((size, rounded(time)) for size, time in kept)
