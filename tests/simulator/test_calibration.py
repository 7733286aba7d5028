import re
from functools import partial

import pytest
from pytest import approx

import msl
from msl import MslError, load_topology
from msl.simulator import simulate
from msl.simulator.baseline import baseline
from msl.simulator.costs import calibration_of, costs_of
from msl.topology.writing import machine_file_text
from tools.measured import MeasuredPoint, Programs, errors, orderings, read_points


@pytest.fixture
def measured(shared):
    return shared / "corpus" / "measured"


def predictions(folder, machine, target, prefix):
    points = [p for p in read_points(folder) if p.series.startswith(prefix) and p.program]
    times = Programs(folder, load_topology(machine), target).predict(points)
    return dict(zip(points, times, strict=True))


def test_the_stored_constants_predict_mi300x(measured):
    predicted = predictions(measured, "mi300x", "rccl", "mi300x")
    median, high, _ = errors(predicted)
    right, pairs = orderings(predicted)
    assert len(predicted) > 700 and median < 0.04 and high < 0.10 and right > 0.99 * pairs


@pytest.mark.parametrize(
    ("machine", "target", "prefix"),
    [("dgx_a100", "msccl", "a100_"), ("dgx_h100", "azure", "h100_")],
)
def test_the_rough_fits_follow_their_few_points(measured, machine, target, prefix):
    assert errors(predictions(measured, machine, target, prefix))[1] < 0.10


def test_the_scores_can_fail():
    fast, slow = (
        MeasuredPoint("s", "allgather", name, 8, time) for name, time in (("a", 10), ("b", 13))
    )
    assert orderings({fast: 2, slow: 1}) == (0, 1)
    assert errors({fast: 15, slow: 6.5}) == (0.5, 0.5, 0.5)


def test_a_fit_recovers_constants_that_it_was_not_told(measured):
    pytest.importorskip("scipy")
    from msl.calibration.fitting import fit_calibration

    machine = load_topology("mi300x")
    truth, programs = costs_of(machine), Programs(measured, machine, "rccl")
    wanted = "ag_allpairs_paired_i1_LL", "ag_ring_unfused_c1_i1_LL"
    points = [p for p in read_points(measured) if p.program in wanted and p.size < 1 << 22]
    points = [p._replace(time_us=t) for p, t in zip(points, programs.predict(points), strict=True)]
    wrong = truth.protocols["LL"]._replace(send_rate=9.0, recv_rate=9.0, launch=2.0)
    prior = truth._replace(protocols={**truth.protocols, "LL": wrong})
    fitted = fit_calibration(
        partial(programs.predict, points), [p.time_us for p in points], prior, pull=0.001
    )
    before, after = (
        errors(dict(zip(points, programs.predict(points, each), strict=True)))
        for each in (prior, fitted)
    )
    assert before[0] > 0.1 and after[0] < 0.01 and after[2] < 0.1


@pytest.mark.parametrize(("instances", "last_ok"), [(1, 1 << 25), (2, 1 << 26), (8, 1 << 28)])
def test_the_real_hangs_are_predicted(measured, instances, last_ok):
    file = measured / "programs" / f"ar_allpairs_i{instances}_Simple.xml.gz"
    runs, hangs = simulate(file, "mi300x", [last_ok, 2 * last_ok])
    assert runs.time_us and hangs.time_us is None


def test_the_mi300x_baseline_follows_the_measured_library(measured):
    machine = load_topology("mi300x")
    for point in read_points(measured):
        if point.series in ("mi300x_rccl_allgather", "mi300x_rccl_allreduce"):
            stock = baseline(point.collective, machine, point.size, "rccl")
            assert stock.time_us == approx(point.time_us, rel=0.04)


@pytest.mark.parametrize(
    ("machine", "nodes", "status"),
    [
        ("mi300x", 1, "calibrated"),
        ("mi300x", 2, "uncalibrated"),
        ("dgx_a100", 1, "roughly fitted"),
        ("dgx_h100", 1, "roughly fitted"),
        ("dgx1", 1, "uncalibrated"),
        ("dgx_b200", 1, "uncalibrated"),
        ("ring(8)", 1, "uncalibrated"),
    ],
)
def test_every_machine_has_a_status(machine, nodes, status):
    assert calibration_of(load_topology(machine, nodes)) == status


def test_another_runtime_lowers_the_status():
    found = [
        simulate("allgather_allpairs", "mi300x", [1 << 20], target=t)[0] for t in (None, "azure")
    ]
    assert [each.calibration for each in found] == ["calibrated", "roughly fitted"]


def test_the_slow_launch_of_ll128_stays_with_its_machine():
    own, lent = (costs_of(load_topology(m)).protocols["LL128"].launch for m in ("mi300x", "mi250"))
    assert own > 200 and lent < 15


def test_constants_survive_a_machine_file(script):
    original = load_topology("mi300x")
    copy = load_topology(script(machine_file_text(original), "mine.toml"))
    assert costs_of(copy) == costs_of(original)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (r"send_rate = .*", "send_rate = 0", "calibration.Simple.send_rate must be a number"),
        (r"send_rate = .*", "sendrate = 3", "did you mean 'send_rate'?"),
        (r"wait = .*", "", "calibration lacks wait"),
        (r"link_efficiency = .*", "link_efficiency = 70", "from 0.001 to 1 (a share"),
        (r"status = .*", 'status = "good"', "must be one of calibrated"),
        (r"\[0, 1\d\.", "[5, 17.", "segments that start at 0 bytes"),
    ],
)
def test_a_bad_constant_is_named(script, old, new, words):
    text = re.sub(old, new, machine_file_text(load_topology("mi300x")), count=1)
    with pytest.raises(MslError, match=re.escape(words)):
        msl.load_topology(script(text, "mine.toml"))
