import csv
from statistics import median

import pytest

from msl.diagnostics import MslError
from msl.nccl.estimate import estimate
from msl.nccl.machine import Machine
from msl.topology import load_topology
from msl.topology.machine import Nic
from msl.topology.physical import MachineTopology


@pytest.mark.parametrize(
    ("name", "nodes", "cc", "channels", "speed", "path"),
    [
        ("dgx1", 1, 70, 6, 20, "NVL"),
        ("dgx1", 2, 70, 4, 12, "NVL"),
        ("dgx2", 2, 70, 8, 12, "NVL"),
        ("dgx_a100", 1, 80, 12, 20, "NVL"),
        ("dgx_a100", 4, 80, 8, 24, "NVL"),
        ("dgx_h100", 1, 90, 12, 30, "NVL"),
        ("dgx_h100", 2, 90, 8, 48, "NVL"),
        ("dgx_b200", 1, 90, 12, 60, "NVL"),
        ("pcie8", 1, 80, 1, 10, "SYS"),
    ],
)
def test_the_search_fills_the_narrowest_link(name, nodes, cc, channels, speed, path):
    found = Machine.from_topology(name, nodes=nodes)
    assert (found.nodes, found.cc, found.search_channels) == (nodes, cc, channels)
    assert (found.ring_graph.speedinter, found.ring_graph.typeintra) == (speed, path)


@pytest.mark.parametrize(("architecture", "cc"), [("sm_75", 75), ("sm_89", 89), ("sm_120", 90)])
def test_a_stated_architecture_outranks_what_the_links_suggest(architecture, cc):
    node = load_topology("pcie8").machine
    assert Machine.from_topology(MachineTopology(node._replace(architecture=architecture))).cc == cc
    with pytest.raises(MslError, match="NVIDIA"):
        Machine.from_topology(MachineTopology(node._replace(architecture="gfx1100")))


def test_part_of_a_machine_gets_its_own_share():
    def bus_bandwidth(gpus, nodes):
        nics = tuple(Nic(str(gpu), (gpu,)) for gpu in range(gpus))
        whole = load_topology("dgx_a100").machine
        part = whole._replace(gpus=gpus, nodes=nodes, switch_links=(12,) * gpus, nics=nics)
        size, ranks = 1 << 36, gpus * nodes
        time = estimate("allgather", MachineTopology(part._replace(pcie_switches=())), size).time_us
        return size / time / 1000 * (ranks - 1) / ranks

    found = [bus_bandwidth(4, 1), bus_bandwidth(1, 8), bus_bandwidth(2, 4)]
    assert found == pytest.approx([240, 24, 48], rel=0.01)


def test_the_label_says_where_nvls_is_left_out():
    labels = [estimate("reduce", load_topology(n), 8).label for n in ("dgx_a100", "dgx_h100")]
    assert labels == ["NCCL 2.19.3 tuning model", "NCCL 2.19.3 tuning model, NVLS off"]


@pytest.mark.parametrize(
    ("collective", "name"),
    [("alltoall", "dgx1"), ("gather", "dgx1"), ("allreduce", "mi300x"), ("allreduce", "ring(4)")],
)
def test_there_is_no_estimate_outside_the_model(collective, name):
    assert estimate(collective, load_topology(name), 1024) is None


def test_an_amd_machine_cannot_be_emulated():
    with pytest.raises(MslError, match="MI300X is not a machine of NVIDIA GPUs"):
        Machine.from_topology("mi300x")


@pytest.mark.parametrize(
    ("series", "name", "collective", "typical"),
    [
        ("a100_80g_nccl_allreduce_mpi", "dgx_a100", "allreduce", 0.25),
        ("h100_nccl_allgather", "dgx_h100", "allgather", 0.15),
    ],
)
def test_estimates_are_near_published_times(shared, series, name, collective, typical):
    topology = load_topology(name)
    with (shared / "corpus" / "measured" / "points.csv").open() as file:
        errors = [
            abs(
                estimate(collective, topology, int(r["size_bytes"])).time_us / float(r["time_us"])
                - 1
            )
            for r in csv.DictReader(file)
            if r["series"] == series
        ]
    assert median(errors) < typical and max(errors) < 0.5 and errors[-1] < 0.05


def test_a_machine_that_could_use_nvls_says_that_it_does_not():
    assert "NVLS off" in Machine.from_topology("dgx_h100").source
    assert "NVLS" not in Machine.from_topology("dgx_a100").source
