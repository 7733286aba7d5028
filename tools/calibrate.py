"""Fits the built-in machines and network profiles to published times, and reports the error.

The parts build on each other, in this order: `nodes` fits the simulator on one node, `stock` the
baseline, and `clusters` the simulator across nodes.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.simulator.costs import network_profile
from msl.simulator.stock import measured_machines
from msl.topology.builtin import built_in_machine
from msl.topology.timings import NetworkCosts, Timings
from msl.topology.writing import timings_text
from tools import fit_clusters, fit_nodes, fit_stock
from tools.measured import read_points, read_stock, report, report_ranking

ROOT = Path(__file__).resolve().parents[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="holds the folders measured/ and timings/")
    parser.add_argument("--only", choices=PARTS, help="default: all of them")
    parser.add_argument("--write", action="store_true", help="fit, and store the constants")
    parser.add_argument("--quick", action="store_true", help="leave out the cross-validation")
    options = parser.parse_args()
    for name in [options.only] if options.only else PARTS:
        PARTS[name](options.corpus, options.write, not options.quick)


def nodes(corpus: Path, writes: bool, cross_validates: bool) -> None:
    folder = corpus / "measured"
    points = read_points(folder)
    h100 = fit_nodes.fit_h100(folder, points)
    fitted = {
        "dgx_h100": h100,
        "dgx_a100": fit_nodes.fit_a100(folder, points, h100),
        "mi300x": fit_nodes.fit_mi300x(folder, points),
    }
    if writes:
        for machine, calibration in fitted.items():
            store(machine, calibration=calibration)
    fit_nodes.check_mi250(folder, points)
    if cross_validates:
        for name in "configuration", "family":
            fit_nodes.cross_validate(folder, fit_nodes.of_programs(points, "mi300x"), name)


def stock(corpus: Path, writes: bool, cross_validates: bool) -> None:
    all_series = read_stock(corpus)
    if writes:
        for machine in fit_stock.CURVE_MACHINES:
            store(machine, stock=fit_stock.fit_curves(all_series, machine))
        profiles = fit_stock.fit_profiles(all_series)
        store("mi300x", network_costs=profiles.pop("mi300x"))
        store_profiles(profiles)
    fit_stock.report_stored(all_series)
    if cross_validates:
        fit_stock.cross_validate(all_series)


def clusters(corpus: Path, writes: bool, cross_validates: bool) -> None:
    for site in fit_clusters.SITES:
        cluster = fit_clusters.ClusterFit(corpus, site)
        costs = cluster.fit(cluster.points) if writes else ()
        if costs:
            store(site.machine, calibration=costs[0])
            store_profiles({site.profile: costs[1]})
        predicted = {p: t for n in cluster.points for p, t in cluster.predict(n, costs).items()}
        report(f"{site.machine}, fitted points", predicted)
        report_ranking(predicted)
    if cross_validates:
        fit_clusters.cross_validate(corpus)


PARTS = {"nodes": nodes, "stock": stock, "clusters": clusters}


def store(machine: str, **tables: Any) -> None:
    """Replaces some of a built-in machine's timing tables."""
    path = ROOT / "topologies" / f"{machine}.toml"
    description = path.read_text(encoding="utf-8").partition("\n[")[0]
    timings = built_in_machine(machine).timings._replace(**tables)
    path.write_text(description + timings_text(timings), encoding="utf-8")
    measured_machines.cache_clear()


def store_profiles(changed: dict[str, NetworkCosts]) -> None:
    names = (name for name in fit_stock.PROFILE_NAMES if name != "mi300x")
    profiles = {name: changed.get(name) or network_profile(name) for name in names}
    tables = (
        timings_text(Timings(network_costs=costs)).replace("[network_costs]", f"[{name}]")
        for name, costs in profiles.items()
    )
    heading = "# Fitted by tools/calibrate.py. docs/simulation.md explains the keys.\n"
    path = ROOT / "msl" / "simulator" / "networks.toml"
    path.write_text(heading + "".join(tables), encoding="utf-8")
    network_profile.cache_clear()


if __name__ == "__main__":
    main()
