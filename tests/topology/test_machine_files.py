import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import MslError, load_topology
from msl.topology import machine_names
from msl.topology.machine import MachineSpec
from msl.topology.machine_file import read_machine_file
from msl.topology.physical import MachineTopology
from msl.topology.writing import machine_file_text
from tests.support.language import refused

PAGE = Path(__file__).resolve().parents[2] / "docs" / "topologies.md"
LAB = re.search(r"```toml\n(.*?)```", PAGE.read_text(encoding="utf-8"), re.DOTALL)[1]


def figures(topology):
    return topology.links, sorted(str(edge[2]) for edge in topology.graph.edges(data=True))


def test_the_documented_example_means_what_it_says(script):
    lab = load_topology(script(LAB, "lab.toml"), nodes=2)
    assert (lab.link(0, 1), lab.is_fast(0, 2), lab.warnings) == (4, False, ())
    route = lab.route(0, 6)
    speeds = [lab.graph.edges[hop]["bandwidth"] for hop in pairwise(route)]
    assert speeds == [25, 25, 50, 32]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_is_read_however_it_was_saved(script, encoding, newline):
    saved = script(LAB.replace("\n", "\n\t "), "saved.txt", encoding, newline)
    assert load_topology(saved).machine == read_machine_file(LAB, "lab", "lab")


@pytest.mark.parametrize("nodes", [1, 2])
@pytest.mark.parametrize("name", [*machine_names(), "torus(2, 3)", "hub_and_spoke(3)"])
def test_a_written_file_reads_back_the_same(script, name, nodes):
    topology = load_topology(name, nodes)
    again = load_topology(script(machine_file_text(topology), "again"))
    assert (again.name, figures(again)) == (topology.name, figures(topology))


@given(st.text(max_size=40).filter(str.isprintable))
def test_names_stay_text(name):
    text = machine_file_text(MachineTopology(MachineSpec(name, 2)))
    assert read_machine_file(text, "file", "other").name == name


def test_what_a_file_cannot_hold_is_refused():
    with refused("bad-topology", "cannot describe"):
        machine_file_text(load_topology("star(3, False)"))


def test_missing_figures_are_assumed_aloud(script):
    bare = load_topology(script("version = 1\ngpus = 2", "bare.toml"))
    assert "pcie_bandwidth is assumed to be 32" in str(bare.warnings[0])
    assert "nic" not in str(bare.warnings[0])
    assert "nics is assumed" in str(bare.joined(2).warnings[0])


@pytest.mark.parametrize(
    ("old", "new", "words", "line"),
    [
        ("version = 2", "version = 3", "reads versions 1 to 2", 1),
        ("version = 2", "", "version is missing", 0),
        ("gpus = 4", "", "gpus is missing", 0),
        ("gpus = 4", "gpu = 4", "did you mean 'gpus'", 3),
        ("gpus = 4", "gpus = 4000", "1 to 1,024", 3),
        ("gpus = 4", "gpus = true", "gpus must be an integer from 1 to 1,024, not true", 3),
        ("gpus = 4", "gpus = four", "not valid TOML", 3),
        ("gpus = 4", "gpus = 4\nnodes = 999", "1 to 256", 4),
        ('fabric = "nvlink"', "", "fabric is missing", 0),
        ("[2, 3, 4]", "[2, 4, 4]", "a GPU from 0 to 3", 5),
        ("[2, 3, 4]", "[1, 0, 4]", "0-1 more than once", 5),
        ("[2, 3, 4]", "[2, 2, 4]", "to itself", 5),
        ("value = 25", "value = nan", "GB/s", 6),
        ("value = 25", 'value = "25"', "without quotes", 6),
        ("source =", "sauce =", "did you mean 'source'", 6),
        ("nics = [[0, 1]", "nics = [[0]", "leaves out GPU 1", 10),
        pytest.param("gpus = 4", "a." * 50_000 + "a = 1", "dots", 3, id="dots"),
        pytest.param("gpus = 4", "gpus = " + "[" * 50_000, "nested", 0, id="deep"),
        pytest.param("gpus = 4", "#" * 2**20, "1 MiB", 0, id="large"),
    ],
)
def test_a_mistake_is_named_and_placed(script, old, new, words, line):
    with pytest.raises(MslError, match=re.escape(words)) as caught:
        load_topology(script(LAB.replace(old, new), "lab.toml"))
    assert caught.value.diagnostics[0].site == ("lab.toml", line)


def test_a_bad_value_in_an_inner_table_is_reported_at_its_own_line(script):
    lines = machine_file_text(load_topology("dgx_h100")).split("\n")
    index = next(i for i, line in enumerate(lines) if line.startswith("send_rate"))
    lines[index] = 'send_rate = "x"'
    with pytest.raises(MslError) as caught:
        load_topology(script("\n".join(lines), "a.toml"))
    assert str(caught.value) == (
        f"a.toml:{index + 1}: error[bad-topology]: calibration.Simple.send_rate "
        'must be a number from 0.001 to 1,000,000 (GB/s), not "x"'
    )


@given(
    st.sampled_from(MachineSpec._fields),
    st.recursive(
        st.sampled_from(["0", "1", "-1", "2.5", "inf", '"x"', "true", "{}", "2020-01-01"]),
        lambda inner: (
            st.lists(inner, max_size=4).map(lambda items: f"[{', '.join(items)}]")
            | inner.map("{{ value = {} }}".format)
        ),
    ),
)
def test_any_value_is_used_or_refused(key, value):
    text = re.sub(rf"(?m)^{key} = .*", "", LAB) + f"{key} = {value}"
    with suppress(MslError):
        topology = MachineTopology(read_machine_file(text, "lab", "lab")).joined(2)
        assert topology.graph and machine_file_text(topology)


def test_a_nic_can_have_its_own_pcie_bandwidth(script):
    nics = "[{ gpus = [0], bandwidth = 50, pcie_bandwidth = 40 }, { gpus = [1], bandwidth = 50 }]"
    file = script(f"version = 2\ngpus = 2\npcie_bandwidth = 8\nnics = {nics}", "machine.toml")
    cluster = load_topology(file, nodes=2)
    to_nic = [cluster.graph.edges[gpu, cluster.route(gpu, 2)[1]]["bandwidth"] for gpu in (0, 1)]
    assert to_nic == [40, 8]
    assert "pcie_bandwidth = 40" in machine_file_text(cluster)
