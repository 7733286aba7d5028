import pytest

from msl.loader.sources import load_executable
from msl.simulator.predict import Simulator
from msl.topology import load_topology
from msl.topology.physical import MachineTopology
from msl.topology.timings import MeasuredFile
from msl.topology.writing import machine_file_text
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.measured import CorrectedSimulator


def test_a_measured_file_keeps_its_time_and_others_are_charged_its_error(tmp_path):
    plain = load_topology("amd4")
    file = load_executable("allreduce_ring", "rccl", topology=plain)
    model = Simulator(file, plain).time
    times = (1024, 3 * model(1024), model(1024)), (4096, model(4096) / 2, model(4096))
    measured = MeasuredFile("allreduce", 1, 4, "rccl", True, "ring", 512, 8192, times)
    timings = plain.machine.timings._replace(measured=(measured,))
    path = tmp_path / "site.toml"
    path.write_text(machine_file_text(MachineTopology(plain.machine._replace(timings=timings))))
    site = load_topology(path)
    assert site.machine.timings == timings

    def factors(algorithm, placement=IN_PLACE):
        calls = Calls("allreduce", site, file.target, placement, ())
        simulator = CorrectedSimulator(file, calls, algorithm)
        sizes = 256, 512, 1024, 4096, 16384
        assert all(simulator.floor(size) <= simulator.time(size) for size in sizes)
        return [simulator.time(size) / model(size) for size in sizes]

    assert factors("ring") == pytest.approx([1, 3, 3, 0.5, 1])
    assert factors("another") == pytest.approx([1, 3, 3, 1, 1])
    assert factors("ring", OUT_OF_PLACE) == [1] * 5
