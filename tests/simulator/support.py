"""A machine with round constants, on which times can be worked out by hand."""

from msl.loader.sources import load_executable
from msl.simulator.predict import Simulator
from msl.topology.machine import MachineSpec
from msl.topology.physical import MachineTopology
from msl.topology.timings import Calibration, ProtocolCosts, Timings

MB = 1_000_000
ROUND = Calibration(
    status="calibrated",
    source="a test",
    runtime="msccl",
    ranks=2,
    least_call=0.0,
    wait=3.0,
    local_overhead=2.0,
    local_rate=50.0,
    link_efficiency=1.0,
    network_efficiency=1.0,
    protocols=dict.fromkeys(
        ["Simple", "LL", "LL128"], ProtocolCosts(5.0, 0.0, 0.0, 0.0, 10.0, 20.0, 0.0)
    ),
)


def switched(gpus, port=1000.0, **constants):
    """GPUs on one switch, 1 us apart. A threadblock sends 1 MB in 100 us and receives it in 50."""
    machine = MachineSpec("round", gpus, fabric="nvlink", switch_links=(1,) * gpus)
    figures = {"link_bandwidth": port, "link_latency": 1.0, "pcie_bandwidth": 0.0}
    return MachineTopology(
        machine._replace(**figures, timings=Timings(ROUND._replace(**constants)))
    )


def simulator(source, topology, target=None):
    return Simulator(load_executable(source, target), topology)
