from math import inf

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from msl import load_topology
from msl.simulator import Prediction, simulate
from msl.simulator.baseline import baseline, point_to_point, quick_baseline
from msl.simulator.costs import network_of
from msl.simulator.curves import curve_time, from_curve
from msl.simulator.evidence import compare
from msl.simulator.results import Baseline
from msl.topology.physical import MachineTopology
from msl.topology.timings import StockCurve
from tests.simulator.support import MB, switched

STOCK = "stock NCCL, fitted to published times"
MODEL = "a model of the stock library, fitted to published times on "


def stock(collective, machine, nodes, size):
    return baseline(collective, load_topology(machine, nodes), size, "msccl")


def with_timings(topology, **tables):
    machine = topology.machine
    return MachineTopology(machine._replace(timings=machine.timings._replace(**tables)))


@pytest.mark.parametrize(
    ("collective", "machine", "nodes", "name", "is_measured"),
    [
        ("allreduce", "dgx_a100", 1, STOCK, True),
        ("alltoall", "dgx_h100", 1, STOCK, True),
        ("allgather", "dgx_b200", 1, STOCK, True),
        ("allreduce", "aws_p5", 1, STOCK, True),
        ("allreduce", "polaris", 1, f"{STOCK}, scaled from 8 GPUs", True),
        ("allreduce", "mi300x", 1, "stock RCCL, fitted to measured times", True),
        ("allgather", "dgx_h100", 2, MODEL + "InfiniBand", True),
        ("broadcast", "dgx_h100", 2, MODEL + "InfiniBand", False),
        ("allreduce", "aws_p5", 4, MODEL + "EFA with H100s", True),
        ("alltoall", "aws_p5", 4, MODEL + "EFA with H100s", False),
        ("allreduce", "polaris", 4, MODEL + "Slingshot 11", True),
        ("allreduce", "dgx1", 1, "NCCL 2.19.3 tuning model", False),
        ("reduce_scatter", "mi300x", 1, "simulated ring", False),
        ("broadcast", "ring(4)", 1, "simulated chain", False),
        ("alltoall", "mi300x", 1, "simulated direct alltoall", False),
        ("alltoall", "ring(4)", 1, "none", False),
        ("custom", "dgx_a100", 1, "none", False),
    ],
)
def test_each_baseline_says_what_it_rests_on(collective, machine, nodes, name, is_measured):
    found = stock(collective, machine, nodes, 1 << 20)
    assert (found.name, found.is_measured) == (name, is_measured)


@pytest.mark.parametrize("collective", ["alltoall", "reduce_scatter"])
@pytest.mark.parametrize("size", [1 << 14, 1 << 28])
def test_the_quick_baseline_is_near_the_simulated_one(collective, size):
    machine = load_topology("mi300x")
    quick, full = (f(collective, machine, size, "msccl") for f in (quick_baseline, baseline))
    assert quick.name != full.name and quick.time_us == approx(full.time_us, rel=0.35)


def test_a_lone_transfer_runs_at_the_narrowest_wire():
    assert point_to_point(switched(2, port=10.0), 0, 1, MB) == approx(5 + 1 + 100)


def test_the_h100_allreduce_uses_the_switch():
    size = 4 << 30
    bus_bandwidth = size / stock("allreduce", "dgx_h100", 1, size).time_us / 1e3 * 2 * 7 / 8
    assert 450 < bus_bandwidth < 500  # a ring cannot pass the 450 GB/s of a GPU's links


@given(
    st.sampled_from(["allreduce", "allgather", "reduce_scatter", "alltoall"]),
    st.sampled_from(["dgx_a100", "dgx_h100", "aws_p5", "polaris"]),
    st.sampled_from([2, 4, 16]),
    st.integers(3, 32),
)
def test_across_nodes_more_bytes_or_nodes_take_longer(collective, machine, nodes, power):
    time = stock(collective, machine, nodes, 1 << power).time_us
    assert time < stock(collective, machine, nodes, 2 << power).time_us < inf
    if power < 14:
        assert time < stock(collective, machine, 2 * nodes, 1 << power).time_us


def test_one_network_profile_slows_the_baseline_and_the_file_together():
    usual = load_topology("dgx_h100", 2)
    slow = with_timings(usual, network_costs=network_of(usual)._replace(latency=100.0))
    before, after = (simulate("allreduce_hierarchical", m, [1 << 12])[0] for m in (usual, slow))
    assert after.baseline_us > before.baseline_us + 150 and after.time_us > before.time_us + 150


def test_a_curve_serves_only_the_rank_count_on_which_it_was_measured():
    curve = StockCurve("allreduce", 2, 16, "mine", True, ((8, 50.0), (1 << 30, 9000.0)))
    two, four = (with_timings(load_topology("dgx_h100", n), stock=(curve,)) for n in (2, 4))
    assert baseline("allreduce", two, 8, "azure") == Baseline(50.0, "mine", is_measured=True)
    assert baseline("allreduce", four, 8, "azure").name == MODEL + "InfiniBand"


@pytest.mark.parametrize(("size", "time"), [(1, 10), (100, 10), (200, 20), (300, 30), (600, 60)])
def test_a_curve_is_flat_before_straight_between_and_steady_after(size, time):
    assert curve_time([(100, 10.0), (300, 30.0)], size) == approx(time)


def test_a_model_continues_a_short_curve_and_says_so():
    def modelled(size):
        return Baseline(10 + size / 1000, "a model")

    curve = StockCurve("allreduce", 1, 8, "mine", True, ((MB, 2000.0), (2 * MB, 3000.0)))
    assert from_curve(curve, 3 * MB, modelled) == Baseline(4000.0, "a model")
    below = from_curve(curve, 1000, modelled)
    assert not below.is_measured and below.time_us == approx(11, rel=0.01)


@pytest.mark.parametrize(
    ("status", "against", "speedup", "words"),
    [
        ("calibrated", Baseline(20, "B", True), 2, "a model calibrated on timings"),
        ("roughly fitted", Baseline(20, "B", True), 2, "; the baseline is B"),
        ("uncalibrated", Baseline(20, "B", True), None, "no such file was timed"),
        ("calibrated", Baseline(20, "B"), None, "the baseline does not rest on measurements"),
        ("uncalibrated", Baseline(20, "B"), None, "neither side"),
        ("calibrated", Baseline(20, "B", True, "other settings"), None, "other settings"),
        ("calibrated", Baseline(inf, "none"), None, "there is no baseline"),
    ],
)
def test_a_speedup_needs_measurements_on_both_sides(status, against, speedup, words):
    found = compare(10.0, status, against)
    assert found.speedup == speedup and words in found.basis


@pytest.mark.parametrize(
    ("machine", "protocol", "words"),
    [
        ("aws_p5", "Simple", None),
        ("aws_p5", "LL", "no such file was timed"),
        ("polaris", "Simple", "without GPUDirect RDMA"),
        ("dgx_h100", "Simple", "no such file was timed"),
    ],
)
def test_across_nodes_only_what_was_timed_alike_gets_a_speedup(machine, protocol, words):
    arguments = ["--protocol", protocol, "--rings", "1"]
    [found] = simulate("allreduce_ring", load_topology(machine, 2), [1 << 20], arguments=arguments)
    assert (found.speedup is None) == bool(words) and (words or "") in found.basis


def test_a_prediction_is_still_a_tuple_of_twelve():
    [found] = simulate("allreduce_ring", "dgx_a100", [1 << 20])
    assert len(found) == 12 and found.speedup == found.baseline_us / found.time_us
    assert Prediction(**found._asdict())._asdict() == found._asdict()
