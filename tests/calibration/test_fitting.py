import pytest

from msl.calibration.fitting import (
    Constant,
    calibration_unknowns,
    field_unknowns,
    fit_constants,
    fit_fields,
    fit_tables,
)
from msl.simulator.costs import costs_of, network_profile
from msl.topology import load_topology

SIZES = [4**power for power in range(2, 14)]


def line(latency, rate):
    return [latency + size / rate / 1e3 for size in SIZES]


def test_a_fit_finds_the_constants_in_spite_of_an_outlier():
    measured = line(40, 20)
    measured[2] *= 30
    constants = {"latency": Constant(5), "rate": Constant(100)}
    fitted = fit_constants(constants, lambda values: line(**values), measured, pull=0.01)
    assert fitted == pytest.approx({"latency": 40, "rate": 20}, rel=0.03)


def test_a_free_constant_keeps_its_prior_and_tied_ones_share_their_sum():
    constants = {"a": Constant(2), "b": Constant(8), "free": Constant(7)}
    fitted = fit_constants(
        constants, lambda values: [values["a"] + values["b"]], [30], 0.01, ties=[("a", "b")]
    )
    assert fitted == pytest.approx({"a": 15, "b": 15, "free": 7}, rel=0.05)


def test_an_efficiency_stays_a_share_and_a_zero_can_grow():
    prior = network_profile("infiniband")._replace(latency=0.0, efficiency=1.0)
    fitted = fit_fields(
        lambda costs: line(costs.latency, 25 * costs.efficiency),
        line(12, 26),
        prior,
        ["latency", "efficiency"],
        pull=0.001,
    )
    assert fitted.efficiency == 1
    assert fitted.latency == pytest.approx(12, rel=0.03)
    assert fitted._replace(latency=0.0) == prior


def test_tables_are_fitted_together_and_only_where_asked():
    prior, network = costs_of(load_topology("mi300x")), network_profile("roce")
    tables = [
        calibration_unknowns(prior, 9, held=["least_call"], protocols=["LL"]),
        field_unknowns(network, ["latency"]),
    ]
    calibration, fitted = fit_tables(
        tables, lambda costs, net: [costs.protocols["LL"].launch, net.latency], [9, 33], 0.001
    )
    assert (calibration.protocols["LL"].launch, fitted.latency) == (9, 33)
    assert calibration.protocols["Simple"] == prior.protocols["Simple"]
    assert calibration.least_call == prior.least_call
