import re
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from lxml import etree

from msl import Topology
from msl.simulator.results import LinkLoad
from msl.topology import load_topology
from msl.viewer.link_map import link_map

SVG = {"s": "http://www.w3.org/2000/svg"}


def drawn(topology, links=(), ranks=None):
    return etree.fromstring(link_map(topology, links, ranks or list(range(topology.ranks)), "x"))


def wires(picture):
    groups = picture.xpath("//s:g[contains(@class, 'wire')]", namespaces=SVG)
    return {group[0].text: group[1].get("stroke") for group in groups}


def boxes(picture):
    shapes = picture.xpath("s:g/s:g/s:rect", namespaces=SVG)
    return [[float(shape.get(name)) for name in ("x", "y", "width", "height")] for shape in shapes]


@pytest.mark.parametrize(
    ("machine", "nodes"),
    [("dgx1", 1), ("dgx1", 2), ("dgx_a100", 4), ("mi250", 1), ("pcie8", 1), ("ring(2)", 1)],
)
def test_every_link_is_drawn_and_no_device_covers_another(machine, nodes):
    topology = load_topology(machine, nodes)
    picture = drawn(topology)
    assert len(wires(picture)) == len(topology.graph.edges)
    assert len(boxes(picture)) == len(topology.graph)
    for (x, y, width, height), (x2, y2, width2, height2) in combinations(boxes(picture), 2):
        assert x + width <= x2 or x2 + width2 <= x or y + height <= y2 or y2 + height2 <= y


@given(
    st.sampled_from(["dgx1", "dgx2", "dgx_a100", "mi250", "mi300x", "amd4", "amd8", "pcie8"]),
    st.sampled_from([1, 2, 6]),
    st.sets(st.integers(0, 95), min_size=1, max_size=10),
)
@example("dgx_a100", 6, {0, 9, 18, 27, 36})
def test_whatever_is_shown_links_miss_the_boxes_and_nodes_do_not_overlap(machine, nodes, ranks):
    topology = load_topology(machine, nodes)
    picture = drawn(topology, ranks=sorted({rank % topology.ranks for rank in ranks}))
    paths = picture.xpath("//s:g[contains(@class, 'wire')]/s:path[1]/@d", namespaces=SVG)
    controls = np.array([re.findall(r"-?[\d.]+", path) for path in paths], float).reshape(-1, 4, 2)
    t = np.linspace(0, 1, 60)
    weights = np.stack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3], axis=1)
    points = (weights @ controls).reshape(-1, 2)
    for x, y, width, height in boxes(picture):
        assert not ((points > (x, y)) & (points < (x + width, y + height))).all(axis=1).any()
    frames = picture.xpath("//s:rect[@class='node']", namespaces=SVG)
    for left, right in pairwise(frames):
        assert float(left.get("x")) + float(left.get("width")) < float(right.get("x"))


def test_a_busier_link_is_darker():
    links = [LinkLoad(0, 1, 2048, 0.9, 1), LinkLoad(1, 2, 1024, 0.1, 1)]
    colours = wires(drawn(load_topology("ring(3)"), links))
    busy = colours["GPU 0 to GPU 1: 2 KiB, predicted 90.0% busy"]
    light = colours["GPU 1 to GPU 2: 1 KiB, predicted 10.0% busy"]
    idle = colours["GPU 1 to GPU 0: idle"]
    assert (
        sum(bytes.fromhex(busy[1:])) < sum(bytes.fromhex(light[1:])) < sum(bytes.fromhex(idle[1:]))
    )


def test_of_a_large_machine_the_nodes_of_the_shown_ranks_are_drawn():
    picture = drawn(load_topology("dgx_a100", 16), ranks=[3, 120])
    assert "GPUs 0-7, 120-127 of 128" in "".join(picture.itertext())
    assert len(boxes(picture)) == 2 * (8 + 8 + 1) + 1


def test_a_cap_on_several_links_is_drawn_as_a_switch():
    table = [[int(src != dst) for src in range(3)] for dst in range(3)]
    picture = drawn(Topology("capped", table, [([0], [1, 2], 1, "out")]))
    assert len(boxes(picture)) == 3 + 2
