"""Fits the simulator's constants to programs that were timed across nodes.

A network's latency is not fitted here. It comes from the stock library's times, so that the
baseline and the simulator rest on the same figure.
"""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from msl.calibration.fitting import Constant, fit_constants
from msl.simulator.costs import costs_of, network_of
from msl.topology import load_topology
from msl.topology.timings import Calibration, NetworkCosts
from tools.measured import MeasuredPoint, Programs, read_cluster_points, report, report_ranking


class Site(NamedTuple):
    """A cluster on which programs were timed. `like` lends the constants that they leave free."""

    prefix: str
    machine: str
    like: str
    profile: str
    eager_bytes: int
    """The size of a piece above which its times take a step up."""
    network_efficiency: float
    """A first guess, from the largest sizes."""
    caveat: str = ""


_WITHOUT_GPUDIRECT = "files were timed here without GPUDirect RDMA, and the stock library with it"
SITES = (
    Site("p5", "aws_p5", "dgx_h100", "efa", 8 << 10, 0.7),
    Site("polaris", "polaris", "dgx_a100", "slingshot", 16 << 10, 0.2, _WITHOUT_GPUDIRECT),
)

_SIMPLE = {"launch": 10.0, "overhead": 2.0, "network_hop": 2.0, "send_rate": 40.0}
_SHARED = {"local_rate": 50.0}
_NETWORK = {"message": 0.5, "connection_rate": 15.0, "cross_rail_rate": 10.0, "rendezvous": 10.0}
_PULL = 0.1
_STEPS = 4
_STRIDE = 5
"""A fit sees every fifth point, which covers all programs and sizes in a fifth of the time."""


class ClusterFit:
    """The timed programs of one site, for fitting on some node counts and predicting others."""

    def __init__(self, corpus: Path, site: Site) -> None:
        self._site = site
        self.points = read_cluster_points(corpus, site.prefix)
        self._programs = {
            nodes: Programs(corpus / "timings", load_topology(site.machine, nodes), "msccl")
            for nodes in self.points
        }

    def fit(self, node_counts: Collection[int]) -> tuple[Calibration, NetworkCosts]:
        seen = {nodes: self.points[nodes][::_STRIDE] for nodes in node_counts}

        def predict(values: dict[str, float]) -> list[float]:
            costs = self._costs_with(values)
            return [t for n in seen for t in self._programs[n].predict(seen[n], *costs)]

        unknowns = {key: Constant(prior) for key, prior in (_SIMPLE | _SHARED | _NETWORK).items()}
        unknowns["network_efficiency"] = Constant(self._site.network_efficiency, maximum=1.0)
        measured = [point.time_us for points in seen.values() for point in points]
        return self._costs_with(fit_constants(unknowns, predict, measured, _PULL, steps=_STEPS))

    def predict(
        self, nodes: int, costs: tuple[Calibration, NetworkCosts] | tuple[()] = ()
    ) -> dict[MeasuredPoint, float]:
        """Every point of a node count; without `costs`, by the constants that msl has stored."""
        points = self.points[nodes]
        return dict(zip(points, self._programs[nodes].predict(points, *costs), strict=True))

    def _costs_with(self, values: dict[str, float]) -> tuple[Calibration, NetworkCosts]:
        site = self._site
        lent, machine = costs_of(load_topology(site.like)), load_topology(site.machine)
        simple = lent.protocols["Simple"]._replace(
            recv_rate=values["send_rate"], **{key: values[key] for key in _SIMPLE}
        )
        count = sum(map(len, self.points.values()))
        calibration = lent._replace(
            source=f"{count} allreduce timings across nodes published in dailiuyao/msccl_tools_lyd",
            runtime="msccl",
            ranks=machine.ranks,
            local_rate=values["local_rate"],
            network_efficiency=values["network_efficiency"],
            protocols={**lent.protocols, "Simple": simple},
            caveat=site.caveat,
        )
        fitted: dict[str, Any] = {key: values[key] for key in _NETWORK}
        return calibration, network_of(machine)._replace(eager_bytes=site.eager_bytes, **fitted)


def cross_validate(corpus: Path) -> None:
    """Predicts each node count of a site by a fit to its other node counts."""
    everywhere: dict[MeasuredPoint, float] = {}
    for site in SITES:
        cluster = ClusterFit(corpus, site)
        predicted: dict[MeasuredPoint, float] = {}
        for nodes in cluster.points:
            predicted |= cluster.predict(nodes, cluster.fit(cluster.points.keys() - {nodes}))
        report(f"{site.machine}, each node count left out", predicted)
        report_ranking(predicted)
        everywhere |= predicted
    report("both, each node count left out", everywhere)
    report_ranking(everywhere)
