import pytest

from msl import load_topology
from msl.topology import binarize_topology, machine_names, reverse_topology
from msl.topology.subsets import Parts
from msl.topology.summary import summary_data, summary_text

NVLINK = 'fabric = "nvlink"\n'


def test_the_built_in_machines():
    found = {name: load_topology(name).has_multicast for name in machine_names()}
    with_multicast = {name for name in found if found[name]}
    assert with_multicast == {"dgx_h100", "dgx_b200", "gb200_nvl72", "aws_p5"}
    assert None not in found.values()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (NVLINK + 'switch_links = 18\narchitecture = "sm_100"', True),
        (NVLINK + 'switch_links = 18\narchitecture = "sm_89"', False),
        (NVLINK + 'switch_links = [18, 0]\narchitecture = "sm_90"', False),
        (NVLINK + 'links = [[0, 1, 12]]\narchitecture = "sm_90"', False),
        (NVLINK + "switch_links = 18", None),
        (NVLINK + 'architecture = "sm_90"', None),
        ('fabric = "link"\nswitch_links = 18\narchitecture = "sm_90"', None),
        ('fabric = "xgmi"\nswitch_links = 7', False),
    ],
)
def test_a_machine_file(script, lines, expected):
    file = script(f"version = 1\ngpus = 2\n{lines}", "machine.toml")
    assert load_topology(file).has_multicast is expected


@pytest.mark.parametrize(("name", "expected"), [("dgx_h100", True), ("dgx_a100", False)])
def test_a_derived_topology_keeps_it_with_the_switch(name, expected):
    machine = load_topology(name)
    turned = reverse_topology(machine)
    parts = [Parts(whole).of([(0, 2, 5)])[0].topology for whole in (machine, turned)]
    for derived in turned, machine.joined(2), turned.joined(2), *parts:
        assert derived.has_multicast is expected
    assert binarize_topology(machine).has_multicast is None
    assert load_topology("hub_and_spoke(4)").has_multicast is None


def test_the_summary_shows_multicast_and_the_kind_of_network(script):
    lines = NVLINK + 'switch_links = 18\nmulticast = true\nnetwork = "efa"\nnics = [[0, 1]]'
    machine = load_topology(script(f"version = 2\ngpus = 2\n{lines}", "machine.toml"))
    assert "multicast        yes" in summary_text(machine)
    assert "network          efa, 1 NIC a node" in summary_text(machine)
    assert summary_data(machine)["has_multicast"] is True
    assert "multicast        no\n" in summary_text(load_topology("dgx_a100"))
