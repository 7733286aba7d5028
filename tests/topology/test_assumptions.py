"""What a description leaves open is reported, and what it states draws no warning."""

import re

import pytest

from msl import load_topology
from msl.topology import disjoint_rings
from msl.topology.summary import summary_text
from msl.topology.writing import machine_file_text
from tests.topology.test_nvidia_smi import printed

PAIR = printed([[0, 2], [2, 0]])
FABRIC = 'version = 1\ngpus = 4\nfabric = "nvlink"\n'


@pytest.fixture
def load(script):
    return lambda text: load_topology(script(text, "topo"))


def hints(*devices):
    pci = '<pci busid="{}" class="{}" link_speed="{} GT/s" link_width="16"/>'
    body = "".join(pci.format(bus, *device) for bus, device in enumerate(devices))
    return f'<system><cpu numaid="0">{body}</cpu></system>'


@pytest.mark.parametrize(("near", "status"), [("PIX", "source"), ("SYS", "assumed")])
def test_a_tie_between_nics_is_an_assumption(load, near, status):
    text = f"GPU0 GPU1 NIC0 NIC1\nGPU0 X SYS {near} SYS\nGPU1 SYS X SYS PIX"
    assert load(text).machine.origins["nics"].status == status


@pytest.mark.parametrize(
    ("first", "second", "numa"),
    [
        ("0-3 3 N/A", "4-7 1 N/A", (3, 1)),
        ("0-3 0-1 N/A", "4-7 0,2 N/A", ()),
        ("3 N/A", "1 N/A", ()),
        ("3 9", "1 9", ()),
    ],
)
def test_numa_nodes_are_read_only_where_they_are_clear(load, first, second, numa):
    header = "GPU0 GPU1 CPU Affinity NUMA Affinity GPU NUMA ID"
    machine = load(f"{header}\nGPU0 X SYS {first}\nGPU1 SYS X {second}").machine
    assert (machine.numa, machine.origins["numa"].status) == (numa, "source" if numa else "unknown")


def test_a_console_is_no_gpu(load):
    mixed = load(hints(("0x030200", 16), ("0x120000", 16), ("0x030000", 2.5)))
    assert (mixed.ranks, mixed.machine.pcie_bandwidth) == (2, 32)
    assert "1 VGA controller left out; their PCI classes differ" in str(mixed.warnings[0])
    assert load(hints(("0x030000", 16), ("0x030000", 16))).ranks == 2


def test_one_slow_pcie_link_is_reported(load):
    assert "from 4 to 32 GB/s" in str(load(hints(("0x030200", 16), ("0x030200", 2.5))).warnings[0])


@pytest.mark.parametrize(
    "text",
    [
        f"name=node1\n{PAIR}",
        re.sub("(?m)^", " 0: ", PAIR),
        FABRIC
        + "links = [[0, 1, 2]]\n"
        + re.sub("(?m)^", "# ", printed([[0]], underline=("", ""))),
    ],
)
def test_the_format_is_told_from_what_surrounds_it(load, text):
    assert load(text).link(0, 1) == 2


def test_wide_links_hold_many_rings(load):
    mesh = load(printed([[6 * (a != b) for a in range(4)] for b in range(4)]))
    assert len(disjoint_rings(mesh)) == 18


@pytest.mark.parametrize(
    "text",
    [
        FABRIC,
        FABRIC + 'links = { unknown = "x" }',
        FABRIC + "switch_links = 0",
        '<system><gpu rank="0"><nvlink target="s" count="18"/></gpu><gpu rank="1"/></system>',
    ],
)
def test_a_fabric_without_links_is_unknown(load, text):
    topology = load(text)
    assert re.search("fabric +unknown", summary_text(topology))
    assert "links is unknown" in str(topology.warnings[0])
    assert load(machine_file_text(topology)).links == topology.links


def test_a_direct_link_that_hides_a_wider_switch_is_reported(load):
    topology = load(FABRIC + "switch_links = 18\nlinks = [[0, 1, 1]]")
    assert "not the switch's 18" in str(topology.warnings[-1])
