from math import inf

import pytest

from msl.backends.msccl.targets import RCCL
from msl.loader.sources import load_executable
from msl.simulator.model import Timing
from msl.simulator.predict import Simulator
from msl.topology import load_topology
from msl.topology.physical import MachineTopology
from msl.topology.timings import MeasuredFile
from msl.topology.writing import machine_file_text
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.candidates import CandidateRecipe
from msl.tuner.evaluate import evaluate, score
from msl.tuner.measured import corrected
from msl.tuner.search import Scores
from msl.tuner.stand_ins import stand_in_placement
from tests.tuner.conftest import recipe


def with_measured(plain, measured):
    timings = plain.machine.timings._replace(measured=(measured,))
    return MachineTopology(plain.machine._replace(timings=timings))


def test_a_measured_file_keeps_its_time_and_others_are_charged_its_error(tmp_path):
    plain = load_topology("amd4")
    file = load_executable("allreduce_ring", "rccl", topology=plain)
    uncorrected = Simulator(file, plain)
    model = uncorrected.time
    times = (1024, 3 * model(1024), model(1024)), (4096, model(4096) / 2, model(4096))
    measured = MeasuredFile("allreduce", 1, 4, "rccl", True, "ring", 512, 8192, times)
    timings = plain.machine.timings._replace(measured=(measured,))
    path = tmp_path / "site.toml"
    path.write_text(machine_file_text(MachineTopology(plain.machine._replace(timings=timings))))
    site = load_topology(path)
    assert site.machine.timings == timings

    def factors(algorithm, placement=IN_PLACE):
        calls = Calls("allreduce", site, file.target, placement, ())
        simulator = corrected(Timing(model, uncorrected.floor), calls, algorithm)
        sizes = 256, 512, 1024, 4096, 16384
        assert all(simulator.floor(size) <= simulator.time(size) for size in sizes)
        return [simulator.time(size) / model(size) for size in sizes]

    assert factors("ring") == pytest.approx([1, 3, 3, 0.5, 1])
    assert factors("another") == pytest.approx([1, 3, 3, 1, 1])
    assert factors("ring", OUT_OF_PLACE) == [1] * 5


@pytest.mark.parametrize("slow", [1024, 2048])
def test_a_loss_that_was_measured_at_one_size_rules_out_no_other(slow):
    sizes = 1024, 1536, 2048
    measured = MeasuredFile("allreduce", 1, 4, "rccl", True, "ring", slow, slow, ((slow, 9, 1),))
    site = with_measured(load_topology("amd4"), measured)
    ring, calls = (
        recipe("allreduce_ring", site, "rccl"),
        Calls("allreduce", site, RCCL, IN_PLACE, sizes),
    )
    times = dict(zip(sizes, score(ring, calls), strict=True))
    assert evaluate(ring, calls, {size: 1.01 * time for size, time in times.items()}).times == times

    scores = Scores(calls, [CandidateRecipe(ring, sizes)])
    scores.evaluations[ring] = evaluate(ring, calls, dict.fromkeys(sizes, 0.0))
    scores.record(ring, evaluate(ring, calls, {slow: inf}))
    assert 0 < scores.evaluations[ring].floors[1536] <= times[1536]


def test_a_placement_that_was_not_measured_stands_in_for_none_that_was():
    plain = load_topology("dgx_a100", 2)
    measured = MeasuredFile("allreduce", 2, 16, "rccl", False, "ring", 0, 64, ((64, 1, 9),))
    for site, placement in (plain, IN_PLACE), (with_measured(plain, measured), None):
        ring = recipe("allreduce_ring", site, "rccl", OUT_OF_PLACE, instances=2)
        calls = Calls("allreduce", site, RCCL, OUT_OF_PLACE, (64,))
        assert stand_in_placement(ring, calls, has_twin=True) == placement
