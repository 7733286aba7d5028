"""Makes a machine's baseline the stock library's measured times, and fits its network to them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from math import inf, log

from msl.backends.registry import default_target
from msl.bounds.lower_bound import lower_bound
from msl.calibration.cleaning import clean_series
from msl.calibration.fitting import fit_fields
from msl.calibration.placing import ERROR_CODE, PlacedRun, with_timings
from msl.calibration.results import Fit, median_error, size_list
from msl.diagnostics import Diagnostic, file_error_at, plural, printable, warning
from msl.ir.collectives import COLLECTIVES
from msl.simulator.baseline import baseline
from msl.simulator.costs import network_of
from msl.simulator.curves import curve_time, stock_curve
from msl.simulator.stock import StockModel
from msl.support.units import format_number, format_size
from msl.topology import Topology
from msl.topology.physical import MachineTopology
from msl.topology.timings import ROUGHLY_FITTED, UNCALIBRATED, NetworkCosts, StockCurve, Timings

_NETWORK_PULL = 0.02
_MAX_LATENCY_BOUND_BYTES = 1 << 20
"""Up to this size, latency is most of the time of a call across nodes."""
_WITH_EARLIER = ", and otherwise at other sizes"
_MAX_SIZES = 256
"""The sizes that a curve keeps of a run with fine steps."""
_NOT_DEFINED_IN_PLACE = "alltoall", "sendrecv"
_DOUBTFUL_SPEED, _IMPOSSIBLE_SPEED = 1.1, 1.5
"""From these multiples of what the machine's links allow, a time is a warning, and an error."""

_Point = tuple[int, float]


def fit_stock(
    whole: MachineTopology, runs: Sequence[PlacedRun], found: list[Diagnostic]
) -> tuple[Timings, list[Fit]]:
    """The machine's timings, with a curve for each collective and number of GPUs in `runs`."""
    series: dict[tuple[str, MachineTopology], list[PlacedRun]] = defaultdict(list)
    for run in runs:
        series[run.collective, run.topology].append(run)
    timings = whole.machine.timings
    fits = []
    for (collective, topology), own in series.items():
        times = _believed_times(own, found)
        _check_speed(own[0], times, found)
        curve = _curve(own, times, found)
        timings = timings._replace(stock=_with_curve(timings.stock, curve, found))
        sizes, measured = zip(*times, strict=True)
        before, after = (
            median_error((stock_time(collective, machine, size) for size in sizes), measured)
            for machine in (topology, with_timings(topology, timings))
        )
        nodes = topology.machine.nodes
        subject = f"stock {collective} on {topology.ranks} ranks"
        subject += f" in {nodes} nodes" if nodes > 1 else ""
        fits.append(Fit(subject, len(times), before, after, _error_between(times)))
    if any(run.topology.machine.nodes > 1 for run in runs):
        model = StockAcrossNodes(with_timings(whole, timings))
        if model.measured:
            network, fit = _fit_network(model, network_of(whole))
            if not model.shows_latency:
                message = (
                    "no small size was timed across nodes, so the network's latency is a guess"
                )
                found.append(warning("doubtful-log", message, None, "measure from -b 8 up"))
            return timings._replace(network_costs=network), [*fits, fit]
    return timings, fits


def _fit_network(model: "StockAcrossNodes", prior: NetworkCosts) -> tuple[NetworkCosts, Fit]:
    """The fitted costs, or the prior ones if those are no worse."""

    def error(network: NetworkCosts) -> float:
        return median_error(model.predict(network), model.measured) or 0.0

    fitted = fit_fields(model.predict, model.measured, prior, StockModel.FITTED, _NETWORK_PULL)
    best, count = min(prior, fitted, key=error), len(model.measured)
    fit = Fit("stock model for other node counts", count, error(prior), error(best))
    # No file was timed with these costs. What varies most between sites is the latency.
    is_founded = model.shows_latency or prior.status != UNCALIBRATED
    source = f"{plural(count, 'stock timing')} on this cluster"
    return best._replace(status=ROUGHLY_FITTED if is_founded else UNCALIBRATED, source=source), fit


def stock_time(collective: str, topology: Topology, size: int) -> float:
    """The baseline, as `simulate` and `tune` have it on the machine's usual runtime."""
    return baseline(collective, topology, size, default_target(topology) or "msccl").time_us


def measured_stock_time(collective: str, topology: Topology, size: int) -> float | None:
    """The time that was measured on this cluster at `size`, or on both sides of it."""
    curve = stock_curve(collective, topology)
    if curve and curve.is_local and curve.times[0][0] <= size <= curve.times[-1][0]:
        return curve_time(curve.times, size)
    return None


class StockAcrossNodes:
    """The times that a machine holds for full nodes of this cluster, and the model of them."""

    def __init__(self, whole: MachineTopology) -> None:
        self._calls: list[tuple[StockModel, str, int]] = []
        self.measured: list[float] = []
        machine = whole.machine
        for curve in machine.timings.stock:
            is_across = curve.nodes > 1 and curve.ranks == curve.nodes * machine.gpus
            if curve.is_local and is_across and curve.collective in StockModel.COLLECTIVES:
                model = StockModel(whole, curve.nodes)
                if model.time(curve.collective, 1, network_of(whole)) < inf:
                    self._calls += ((model, curve.collective, size) for size, _ in curve.times)
                    self.measured += (time for _, time in curve.times)

    @property
    def shows_latency(self) -> bool:
        return any(size <= _MAX_LATENCY_BOUND_BYTES for _, _, size in self._calls)

    def predict(self, network: NetworkCosts) -> list[float]:
        return [model.time(collective, size, network) for model, collective, size in self._calls]


def _believed_times(runs: Sequence[PlacedRun], found: list[Diagnostic]) -> tuple[_Point, ...]:
    collective, first = runs[0].collective, runs[0].run
    rows = [(each.run, row) for each in runs for row in each.run.rows]
    # Of a run with every operator, the sums stand for the collective.
    rows = [(run, row) for run, row in rows if row.op == "sum"] or rows
    timings = [
        (row.size, timing.time_us)
        for run, row in rows
        for inplace, timing in row.timings.items()
        if not (inplace and row.out_of_place and collective in _NOT_DEFINED_IN_PLACE)
        and row.is_usable(timing)
        and not run.is_wrong(timing)
    ]
    kept = _spread({size for size, _ in timings})
    series = clean_series(timing for timing in timings if timing[0] in kept)
    if not series.times:
        cause = "every row has 0 bytes, no time, or a nonzero #wrong"
        raise first.error(f"this {collective} has no time that can be used: {cause}")
    for sizes, what in (series.cold, "a cold start"), (series.stalled, "a stall"):
        if sizes:
            message = f"stock {collective} at {size_list(sizes)} looks like {what}, and is left out"
            found.append(Diagnostic("time-left-out", message, first.site, severity="note"))
    return series.times


def _spread(sizes: Iterable[int]) -> set[int]:
    """At most _MAX_SIZES of them, spaced evenly in the logarithm, with both ends."""
    rising = sorted(sizes)
    if len(rising) <= _MAX_SIZES:
        return set(rising)
    step = log(rising[-1] / rising[0]) / (_MAX_SIZES - 2)
    return {rising[0], *{int(log(size / rising[0]) / step): size for size in rising}.values()}


def _check_speed(run: PlacedRun, times: Sequence[_Point], found: list[Diagnostic]) -> None:
    """A call that beats the lower bound shows that the machine's figures are too low."""
    if run.collective not in COLLECTIVES:
        return
    size, time = times[-1]
    bound = lower_bound(run.collective, run.topology, pcie=True).time_us(size)
    problem = (
        f"this {run.collective} of {format_size(size)} took {format_number(time)} us, but the "
        f"links of {run.topology.name} need {format_number(bound)} us"
    )
    remedy = "name another machine, or correct its links and NICs; `mslc topo` shows them"
    if bound > _IMPOSSIBLE_SPEED * time:
        raise file_error_at(ERROR_CODE, problem, run.run.site, remedy)
    if bound > _DOUBTFUL_SPEED * time:
        found.append(warning(ERROR_CODE, problem, run.run.site, remedy))


def _curve(
    runs: Sequence[PlacedRun], times: tuple[_Point, ...], found: list[Diagnostic]
) -> StockCurve:
    first, collective, topology = runs[0]
    libraries = sorted({each.run.library[:60] for each in runs if each.run.library})
    in_graph = {each.run.is_in_graph for each in runs}
    if len(libraries) > 1 or len(in_graph) > 1:
        ways = f"of {' and '.join(libraries)}" if len(libraries) > 1 else "with and without graphs"
        message = f"runs {ways} are pooled into one baseline for {collective}"
        found.append(warning("doubtful-log", message, first.site, "give only those like the job"))
    source = f"stock {libraries[0] if len(libraries) == 1 else 'library'}, measured on this cluster"
    if all(in_graph):
        source += " in a graph"
    return StockCurve(collective, topology.machine.nodes, topology.ranks, source, True, times)


def _with_curve(
    curves: Sequence[StockCurve], new: StockCurve, found: list[Diagnostic]
) -> tuple[StockCurve, ...]:
    """`new` replaces a curve from another cluster, and adds its sizes to one from this cluster."""
    if old := next((each for each in curves if each[:3] == new[:3] and each.is_local), None):
        new = _merged(old, new, found)
    return *(curve for curve in curves if curve[:3] != new[:3]), new


def _merged(old: StockCurve, new: StockCurve, found: list[Diagnostic]) -> StockCurve:
    """Times of another library or launch style are kept only outside the range of the new ones."""
    kept, source = dict(old.times), old.source
    if old.source.removesuffix(_WITH_EARLIER) != new.source:
        low, high = new.times[0][0], new.times[-1][0]
        kept = {size: time for size, time in old.times if not low <= size <= high}
        source = new.source + (_WITH_EARLIER if kept else "")
        span = f"{format_size(low)} to {format_size(high)}"
        message = f"from {span}, the baseline of {new.collective} is now {new.source}"
        earlier = f"before, and at any other size: {printable(old.source)}"
        found.append(Diagnostic("baseline-replaced", message, details=(earlier,), severity="note"))
    times = kept | dict(new.times)
    merged = tuple((size, times[size]) for size in sorted(_spread(times)))
    return new._replace(source=source, times=merged)


def _error_between(times: Sequence[_Point]) -> float | None:
    def from_neighbours() -> Iterator[float]:
        for left, (size, _), right in zip(times, times[1:], times[2:], strict=False):
            yield curve_time([left, right], size)

    return median_error(from_neighbours(), (time for _, time in times[1:-1]))
