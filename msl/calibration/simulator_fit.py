"""Fits the simulator's constants to the times of a bundle's files, and says what they rest on."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from msl.calibration.bundles import Bundle, BundleFile, TimedCall
from msl.calibration.fitting import Unknowns, calibration_unknowns, field_unknowns, fit_tables
from msl.calibration.stock import StockAcrossNodes
from msl.diagnostics import plural
from msl.simulator.costs import costs_of, network_of, usable_share
from msl.simulator.fifo import NETWORK_FITTED, FifoModel
from msl.simulator.one_sided import OneSidedModel
from msl.simulator.plan_constants import general_evidence, plan_costs_of
from msl.simulator.predict import timing_model
from msl.support.protocols import PROTOCOLS
from msl.topology.physical import MachineTopology
from msl.topology.plan_costs import FITTED_PLAN_FIELDS, PlanCosts
from msl.topology.timings import (
    CALIBRATED,
    ROUGHLY_FITTED,
    STATUSES,
    UNCALIBRATED,
    Calibration,
    NetworkCosts,
    Timings,
    protocols_with_evidence,
)

_PULL = 0.05
_STEPS = 10
_MAX_FITTED_CALLS = 16
"""A fit simulates each call some hundred times. The error is still reported on all of them."""
_CALIBRATED_ERROR, _CALIBRATED_CALLS, _CALIBRATED_ALGORITHMS = 0.1, 20, 3
"""Constants become calibrated with a median error this low, on at least so much evidence."""
_NETWORK_FITTED_TO_PLANS = "latency", "efficiency", "connection_rate", "cross_rail_rate"
_OF_LINKS = "link_efficiency", "switch_efficiency"
"""Across nodes the NICs are the limit, and a fit must not blame these for it."""
_SOURCE_OF_NETWORK = "timings on this cluster"

Times = Mapping[TimedCall, float]


class FileModels:
    """The timing models of the measured files, each built once and priced many times."""

    def __init__(self, calls: Sequence[TimedCall]) -> None:
        self._models: dict[
            tuple[BundleFile | None, MachineTopology], FifoModel | OneSidedModel
        ] = {}
        for file, topology in dict.fromkeys((call.file, call.topology) for call in calls):
            assert file
            model = timing_model(file.executable, topology)
            assert isinstance(model, FifoModel | OneSidedModel)
            self._models[file, topology] = model

    def predict(
        self, calls: Sequence[TimedCall], costs: Any = None, network: NetworkCosts | None = None
    ) -> list[float]:
        """With `costs`, the models keep them from then on."""
        times = []
        for key, own in groupby(calls, key=lambda call: (call.file, call.topology)):
            model = self._models[key]
            if costs:
                model.price_with(costs, network)
            times += [model.time(call.size) for call in own]
        return times


class SimulatorFit:
    """Fits the constants of a bundle's format, and for files across nodes the network's too."""

    def __init__(
        self, machine: MachineTopology, bundle: Bundle, models: FileModels, times: Times
    ) -> None:
        self._machine, self._bundle, self._models, self._times = machine, bundle, models, times
        self._prior = plan_costs_of(machine) if bundle.holds_plans else costs_of(machine)
        self._network = network_of(machine)
        self._node_counts = {call.topology.machine.nodes for call in times}
        self._crosses_nodes = max(self._node_counts) > 1
        self._protocols = {call.file.executable.resources.protocol for call in times if call.file}
        calls = list(times)
        spread = np.linspace(0, len(calls) - 1, min(len(calls), _MAX_FITTED_CALLS)).round()
        by_size = sorted(calls, key=lambda call: call.size)
        chosen = {by_size[int(index)] for index in spread}
        self._sample = [call for call in calls if call in chosen]

    def fit(self, advance: Callable[[int], object]) -> tuple[Any, NetworkCosts]:
        """The fitted tables, or the priors if those are no worse."""
        # The baseline shares the network's costs, so its times keep their say in them.
        stock = StockAcrossNodes(self._machine) if self._crosses_nodes else None
        measured = [self._times[call] for call in self._sample] + (stock.measured if stock else [])

        def predict(costs: Any, network: NetworkCosts) -> list[float]:
            advance(1)
            of_files = self._models.predict(self._sample, costs, network)
            return of_files + (stock.predict(network) if stock else [])

        def loss(tables: tuple[Any, NetworkCosts]) -> float:
            return float(np.abs(np.log(predict(*tables)) - np.log(measured)).sum())

        unknowns = [self._own_unknowns(), self._network_unknowns()]
        costs, network = fit_tables(unknowns, predict, measured, _PULL, _STEPS)
        return min((self._prior, self._network), (costs, network), key=loss)

    def _own_unknowns(self) -> Unknowns:
        held = () if 1 in self._node_counts else _OF_LINKS
        if isinstance(self._prior, PlanCosts):
            return field_unknowns(self._prior, (n for n in FITTED_PLAN_FIELDS if n not in held))
        usable = usable_share(self._network.efficiency, max(self._node_counts))
        return calibration_unknowns(
            self._prior, None, held, self._protocols, usable if self._crosses_nodes else None
        )

    def _network_unknowns(self) -> Unknowns:
        names = _NETWORK_FITTED_TO_PLANS if self._bundle.holds_plans else NETWORK_FITTED
        # A network that is not known to have a cost, such as a rendezvous, does not get one.
        known = (name for name in names if getattr(self._network, name))
        return field_unknowns(self._network, known if self._crosses_nodes else ())

    def timings_with(self, costs: Any, network: NetworkCosts, error: float) -> Timings:
        """The machine's timings with these tables, which then say what they rest on."""
        costs = costs._replace(
            source=f"{plural(len(self._times), 'timing')} of files on this cluster"
        )
        if isinstance(costs, PlanCosts):
            timings = self._with_plan_costs(costs, network, error)
        else:
            timings = self._with_calibration(costs, network, error)
        return self._without_caveat(timings)

    def _with_calibration(self, costs: Calibration, network: NetworkCosts, error: float) -> Timings:
        machine = self._machine.machine
        # Times across nodes do not show that constants still hold for one node, or another runtime.
        is_as_before = 1 in self._node_counts and costs.runtime == self._bundle.target
        calibration = costs._replace(
            status=self._status(error, costs.status if is_as_before else UNCALIBRATED),
            runtime=self._bundle.target,
            ranks=costs.ranks if machine.timings.calibration else machine.gpus,
            timed_protocols=self._timed_protocols(costs),
        )
        timings = machine.timings._replace(calibration=calibration)
        if not self._crosses_nodes:
            return timings
        network = network._replace(
            status=self._status(error, network.status),
            source=_SOURCE_OF_NETWORK,
            timed_protocols=self._timed_protocols(network),
        )
        return timings._replace(network_costs=network)

    def _timed_protocols(self, earlier: Calibration | NetworkCosts) -> tuple[str, ...]:
        timed = self._protocols.union(protocols_with_evidence(earlier))
        return tuple(protocol for protocol in PROTOCOLS if protocol in timed)

    def _with_plan_costs(self, costs: PlanCosts, network: NetworkCosts, error: float) -> Timings:
        assert isinstance(self._prior, PlanCosts)
        earlier, known = general_evidence(self._prior, self._machine.machine)
        ranks = max(known, *(call.topology.ranks for call in self._times))
        costs = costs._replace(status=self._status(error, earlier), ranks=ranks)
        timings = self._machine.machine.timings._replace(plan_costs=costs)
        if not self._crosses_nodes:
            return timings
        # The network's status is about XML, whose times were not seen with these costs.
        status = max(network.status, ROUGHLY_FITTED, key=STATUSES.index)
        network = network._replace(status=status, source=_SOURCE_OF_NETWORK)
        return timings._replace(network_costs=network)

    def _status(self, error: float, earlier: str) -> str:
        algorithms = {call.file.algorithm for call in self._times if call.file}
        is_broad = (
            len(self._times) >= _CALIBRATED_CALLS and len(algorithms) >= _CALIBRATED_ALGORITHMS
        )
        is_calibrated = error <= _CALIBRATED_ERROR and (is_broad or earlier == CALIBRATED)
        return CALIBRATED if is_calibrated else ROUGHLY_FITTED

    def _without_caveat(self, timings: Timings) -> Timings:
        """Clears the caveat of published constants. What was not fitted anew is uncalibrated."""
        if not (timings.calibration and timings.calibration.caveat):
            return timings
        calibration = timings.calibration._replace(caveat="")
        if self._bundle.holds_plans:
            calibration = calibration._replace(status=UNCALIBRATED)
        elif not self._crosses_nodes:
            timings = timings._replace(network_costs=self._network._replace(status=UNCALIBRATED))
        return timings._replace(calibration=calibration)
