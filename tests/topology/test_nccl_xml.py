"""The network, the hosts and the GPUs that are read from NCCL's topology XML."""

from functools import partial
from itertools import pairwise

import networkx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import load_topology
from tests.support.language import refused
from tests.topology.dumps import (
    SWITCHED,
    card,
    cpu,
    egress,
    element,
    gpu,
    net,
    pci,
    port,
    sockets,
    system,
    used_nics,
)

C2C = '<c2c bw="40000" count="5"/>'
TO_POWER9 = '<nvlink target="00:01.0" count="2" tclass="0x068001"/>'
SKYLAKE = {"arch": "x86_64", "vendor": "GenuineIntel", "familyid": 6, "modelid": 85}
PEX = {"vendor": "0x1000", "device": "0xc010", "subsystem_vendor": "0x1000"}
PEX |= {"subsystem_device": "0xa032"}
PAIR = gpu(0), gpu(1)
pex = partial(pci, **PEX)

NETWORKS = {
    "a slow uplink that is not on the path": (
        [cpu(*(pci(f"s{n}", gpu(n), port(n, 400), speed=4) for n in range(2)))],
        100,
        {"p0": (0,), "p1": (1,)},
    ),
    "a slow uplink that two GPUs share": (
        [cpu(pci("s", *PAIR, speed=16), port(0, 200), port(1, 200))],
        16,
        {"p0": (0,), "p1": (1,)},
    ),
    "a slow uplink that two NICs share": (
        [cpu(*PAIR, pci("s", port(0, 200), port(1, 200), speed=32))],
        32,
        {"p0": (0,), "p1": (1,)},
    ),
    "one slow GPU": (
        [cpu(pci("s", gpu(0, speed=2), port(0, 200)), pci("t", gpu(1), port(1, 200)))],
        27,
        {"p0": (0,), "p1": (1,)},
    ),
    "a slow uplink for two of a port's three GPUs": (
        [cpu(pci("s", *PAIR, speed=4), gpu(2, speed=4), port(0, 100))],
        8,
        {"p0": (0, 1, 2)},
    ),
    "two ports for each GPU": (
        [cpu(pci("s", *PAIR, *(port(n, 100) for n in range(4))))],
        50,
        {"p0+p1": (0,), "p2+p3": (1,)},
    ),
    "three ports for two GPUs": (
        [cpu(*PAIR, *(port(n, 100) for n in range(3)))],
        37.5,
        {"p0+p1+p2": (0, 1)},
    ),
    "more ports than the GPU can feed": (
        [cpu(gpu(0, speed=32), port(0, 200), port(1, 200))],
        32,
        {"p0+p1": (0,)},
    ),
    "a management port beside a GPU": (
        [cpu(pci("s", gpu(0), port(0, 1)), gpu(1), port(1, 200))],
        25,
        {"p1": (0, 1)},
    ),
    "a faster port that all would crowd": (
        [cpu(*(pci(f"s{n}", gpu(n), port(n, 200)) for n in range(3)), port(3, 400))],
        75,
        {"p0": (0,), "p1": (1,), "p2": (2,)},
    ),
    "a faster port beyond a slow link between CPUs": (
        [cpu(gpu(0), port(0, 100), **SKYLAKE), cpu(port(1, 400), numa=1, **SKYLAKE)],
        12.5,
        {"p0": (0,)},
    ),
    "the two levels of one switch": (
        [cpu(pex("s", pex("t", gpu(0), port(0, 100)), pex("u", port(1, 100))))],
        25,
        {"p0+p1": (0,)},
    ),
    "two switches": (
        [cpu(pci("s", pci("t", gpu(0), port(0, 100)), pci("u", port(1, 100))))],
        12.5,
        {"p0": (0,)},
    ),
    "linked switches": (
        [cpu(pci("s", gpu(0), '<pcilink target="t"/>', speed=4), pci("t", port(0, 400), speed=4))],
        50,
        {"p0": (0,)},
    ),
    "c2c": ([cpu(gpu(0, C2C, speed=2), port(0, 400), port(1, 400))], 100, {"p0+p1": (0,)}),
    "NVLinks to the CPU": ([cpu(gpu(0, TO_POWER9, speed=4), port(0, 100))], 12.5, {"p0": (0,)}),
    "a narrow slot": ([cpu(gpu(0), port(0, 400, speed=16))], 16, {"p0": (0,)}),
    "two functions of one card": (
        [cpu(*PAIR, *(card(f"00:c0.{n}", net(f"p{n}", 200), speed=32) for n in range(2)))],
        32,
        {"p0": (0,), "p1": (1,)},
    ),
    "a port under each CPU": (
        [cpu(gpu(n), sockets("eth0", gigabits=40), numa=n) for n in range(2)],
        5,
        {"eth0": (0, 1)},
    ),
    "virtual functions of one port": (
        [cpu(*PAIR, *(card(f"00:c{n}.0", net(f"p{n}", 100, guid="0x7")) for n in range(2)))],
        12.5,
        {"p0": (0, 1)},
    ),
    "a fused device and its members": (
        [cpu(gpu(0), card("c", net("a", 100), net("b", 100)), card("d", net("a+b", 200)))],
        25,
        {"a+b": (0,)},
    ),
    "a device that carries no collectives": (
        [cpu(gpu(0), card("c", net("a", 100), net("b", 100, net=0), net("c", 100, keep=0)))],
        12.5,
        {"a": (0,)},
    ),
    "virtual interfaces beside a port": (
        [cpu(*PAIR, port(0, 1), sockets("docker0", "p0.12", "uplink7"))],
        0.125,
        {"p0": (0, 1)},
    ),
    "a container's interfaces": (
        [cpu(*PAIR, sockets(*(f"cali{n}" for n in range(60)), "eth0", "eth1"))],
        1.25,
        {"eth0": (0, 1)},
    ),
    "a bond of the kernel": (
        [cpu(gpu(0), port(0, 1), sockets("bond0", "br-1", gigabits=50))],
        6.25,
        {"bond0": (0,)},
    ),
    "a bridge and a VLAN with the speed of their port": (
        [cpu(*PAIR, port(0, 40), sockets("lan", "vlan7", gigabits=40))],
        5,
        {"p0": (0, 1)},
    ),
    "a bridge on a bond": (
        [cpu(*PAIR, sockets("vmbr0", "bond0", gigabits=40))],
        5,
        {"bond0": (0, 1)},
    ),
    "two VLANs of a port that is not listed": (
        [cpu(*PAIR, sockets("eno2.5", "eno2.6", gigabits=40))],
        5,
        {"eno2.5": (0, 1)},
    ),
    "a bridge on a port that is not listed": (
        [cpu(*PAIR, sockets("veth1"), sockets("br-ex", "flannel.1", gigabits=40))],
        5,
        {"br-ex": (0, 1)},
    ),
    "a bond that two ranks number differently": (
        [
            cpu(gpu(n), element("nic", net("bond0", 40, port=0, dev=n, guid=hex(n))), numa=n)
            for n in range(2)
        ],
        5,
        {"bond0": (0, 1)},
    ),
    "two socket ports that two ranks number alike": (
        [
            cpu(gpu(n), card(f"c{n}", net(f"eth{n}", 40, port=0, dev=1, guid="0x1")), numa=n)
            for n in range(2)
        ],
        10,
        {"eth0": (0,), "eth1": (1,)},
    ),
    "a speed in kb/s": ([cpu(gpu(0), card("c", net("cxi0", 200_000)))], 25, {"cxi0": (0,)}),
    "no speed": ([cpu(gpu(0), port(0, -1))], 1.25, {"p0": (0,)}),
    "a hint file": (
        [
            cpu(
                *(
                    pci(f"s{n}", pci(f"g{n}", kind="0x0302"), pci(f"c{n}", kind="0x0207"), speed=8)
                    for n in range(2)
                )
            )
        ],
        100,
        {"c0": (0,), "c1": (1,)},
    ),
}


@pytest.mark.parametrize(("cpus", "bandwidth", "nics"), NETWORKS.values(), ids=NETWORKS)
def test_the_network_is_read(imported, cpus, bandwidth, nics):
    node = imported(system(*cpus))
    assert (egress(node), used_nics(node)) == (bandwidth, nics)


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("virtual interfaces beside a port", "3 virtual interfaces left out"),
        ("virtual functions of one port", "same GUID"),
        ("a speed in kb/s", "kb/s"),
        ("two switches", "1 slower or farther port left unused"),
        ("a narrow slot", "under half"),
        ("one slow GPU", "under half"),
        ("no speed", "10 Gb/s"),
        ("a hint file", "400 Gb/s"),
    ],
)
def test_a_guess_about_the_network_is_reported(imported, case, words):
    assert words in str(imported(system(*NETWORKS[case][0])).joined(2).warnings[0])


def test_a_host_with_only_bridges_has_an_unknown_network(imported):
    machine = imported(system(cpu(gpu(0), sockets("virbr0", "veth3")))).machine
    assert (machine.nics, machine.origins["nics"].status) == ((), "unknown")


def test_pcie_is_as_slow_as_the_links_that_gpus_cross_to_each_other(imported):
    apart = system(*NETWORKS["a slow uplink that is not on the path"][0])
    assert imported(apart).machine.pcie_bandwidth == 4
    assert imported(system(cpu(pci("s", *PAIR, speed=4)))).machine.pcie_bandwidth == 64


@pytest.mark.parametrize(
    ("cards", "network"),
    [
        (card("c", net("mlx5_0", 200)), "infiniband"),
        (card("c", net("mlx5_0", 200), kind="0x020000"), "roce"),
        (card("c", net("bnxt_re0", 200), kind="0x020000"), "roce"),
        (card("c", net("rdmap16s27", 100), kind="0x020000"), "efa"),
        (pci("c", kind="0x020000", vendor="0x1d0f", device="0xefa1"), "efa"),
        (card("c", net("cxi0", 200), kind="0x020000"), "slingshot"),
        (card("c", net("ib0", 200, port=0)), None),
        (card("c", net("mlx5_0", 200), kind="0x060000"), None),
        (pci("c", kind="0x020000"), None),
        (port(0, 200) + card("c", net("mlx5_1", 200), kind="0x020000"), None),
        (port(0, 200) + card("c", net("mlx5_1", 25), kind="0x020000"), "infiniband"),
    ],
)
def test_the_kind_of_network_is_set_only_where_it_shows(imported, cards, network):
    assert imported(system(cpu(gpu(0), cards))).machine.network == network


def hosts(link):
    """Three hosts with the same bus ids, whose ranks run against their order in the file."""
    return system(
        *(
            cpu(gpu(2 - host, link, bus="00:a0.0"), port(0, 400), host_hash=hex(host))
            for host in range(3)
        )
    )


def test_an_nvlink_domain_is_one_node(imported):
    node = imported(hosts(SWITCHED))
    assert (node.machine.switch_links, node.machine.numa) == ((18, 18, 18), (2, 1, 0))
    assert used_nics(node) == {f"p0 of host {host}": (2 - host,) for host in range(3)}
    assert egress(node) == 150


def test_a_host_that_lists_no_port_borrows_one_with_a_warning(imported):
    first = cpu(gpu(0, SWITCHED), port(0, 400), host_hash="0xa")
    node = imported(system(first, cpu(gpu(1, SWITCHED), host_hash="0xb")))
    assert used_nics(node) == {"p0 of host 0": (0, 1)}
    assert "hosts that list no port" in str(node.joined(2).warnings[0])


def test_hosts_without_a_switch_between_them_are_refused(script):
    with refused("bad-topology", "no NVSwitch joins"):
        load_topology(script(hosts(""), "topo"))


def test_a_hint_file_without_classes_needs_known_ids(script, imported):
    with refused("bad-topology", "does not tell GPUs from other devices"):
        load_topology(script(system(cpu('<pci busid="a"/>')), "topo"))
    devices = '<pci busid="a" vendor="0x10de" device="0x20b2"/><pci busid="b"/>'
    node = imported(system(cpu(devices)))
    assert (node.ranks, node.architecture) == (1, "sm_80")


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        ({"gcn": 910, "sm": 110}, ("gfx90a", 110, 50)),
        ({"gcn": 1100, "sm": 48}, ("gfx1100", 48, 50)),
        ({"gcn": 908, "sm": 120}, ("gfx908", 120, 46)),
        ({"gcn": "gfx950:sramecc+", "sm": 256}, ("gfx950", 256, 76.8)),
        ({"sm": 103}, ("sm_103", None, 50)),
        ({"sm": 90, "ids": {"vendor": "0x10de", "device": "0x2329"}}, ("sm_90", 78, 25)),
        ({"sm": 90, "ids": {"vendor": "0x1002", "device": "0x2329"}}, ("sm_90", None, 25)),
    ],
)
def test_a_gpu_is_known_by_its_codes(imported, attributes, expected):
    tag = "xgmi" if "gcn" in attributes else "nvlink"
    gpus = (gpu(n, element(tag, target=f"00:a{1 - n}.0", count=1), **attributes) for n in range(2))
    machine = imported(system(cpu(*gpus))).machine
    assert (machine.architecture, machine.multiprocessors, machine.link_bandwidth) == expected


def test_gpus_of_different_kinds_are_reported(imported):
    assert "the GPUs differ" in str(imported(system(cpu(gpu(0), gpu(1, sm=80)))).warnings[0])


@st.composite
def trees(draw, max_gpus):
    """A graph of a CPU, switches, GPUs, cards and ports, whose edges lead away from the CPU."""
    tree = networkx.DiGraph()
    tree.add_node("cpu")
    parents = ["cpu"]
    for kind, minimum, maximum in ("switch", 0, 3), ("gpu", 1, max_gpus), ("card", 1, 3):
        for number in range(draw(st.integers(minimum, maximum))):
            speed = draw(st.sampled_from([4, 16, 32, 64]))
            tree.add_edge(draw(st.sampled_from(parents)), (kind, number), capacity=speed)
            if kind == "switch":
                parents.append((kind, number))
            if kind == "card":
                speed = draw(st.sampled_from([1.25, 12.5, 50]))
                for index in range(draw(st.integers(1, 2))):
                    tree.add_edge((kind, number), ("port", f"p{number}{index}"), capacity=speed)
    return tree


def written(tree, vertex="cpu", capacity=None):
    below = [written(tree, child, **edge) for child, edge in tree[vertex].items()]
    match vertex:
        case "gpu", rank:
            return gpu(rank, speed=capacity)
        case "switch", number:
            return pci(f"s{number}", *below, speed=capacity)
        case "card", number:
            return card(f"c{number}", *below, speed=capacity)
        case "port", name:
            return net(name, int(capacity * 8))
    return system(cpu(*below))


def flow(tree, gpus, ports):
    """The maximum flow through the tree from some GPUs to some ports."""
    graph = tree.to_undirected().to_directed()
    graph.add_edges_from(("from", ("gpu", rank)) for rank in gpus)
    graph.add_edges_from((("port", name), "to") for name in ports)
    return networkx.maximum_flow_value(graph, "from", "to")


def port_costs(tree):
    """For each port, by walking the path from GPU 0: the GB/s that NCCL plans, and the distance."""
    graph, costs = tree.to_undirected(), {}
    for vertex in tree:
        if vertex[0] == "port":
            path = networkx.shortest_path(graph, ("gpu", 0), vertex)
            *links, own = (graph.edges[edge]["capacity"] for edge in pairwise(path))
            switches = sum(each[0] == "switch" for each in path)
            distance = 3 if "cpu" in path else min(switches, 2)
            costs[vertex[1]] = min(own, 0.75 * min(links)), distance
    return costs


@settings(max_examples=40)
@given(trees(max_gpus=1))
def test_one_gpu_sends_what_the_tree_carries_to_its_local_ports(imported, tree):
    costs = port_costs(tree)
    fastest = min(costs.values(), key=lambda cost: (-cost[0], cost[1]))
    nearest = min(costs.values(), key=lambda cost: (cost[1], -cost[0]))
    best = max(fastest, nearest, key=lambda cost: cost[0] * list(costs.values()).count(cost))
    ports = {name for name, cost in costs.items() if cost == best}
    node = imported(written(tree))
    assert [set(name.split("+")) for name in used_nics(node)] == [ports]
    assert egress(node) == pytest.approx(flow(tree, [0], ports))


@settings(max_examples=60)
@given(trees(max_gpus=4))
def test_a_node_never_sends_more_than_its_tree_carries(imported, tree):
    node = imported(written(tree))
    ports = [each for name in used_nics(node) for each in name.split("+")]
    assert len(set(ports)) == len(ports)
    assert 0 < egress(node) <= flow(tree, range(node.ranks), ports) + 1e-4


@pytest.mark.parametrize(
    ("name", "bandwidth"),
    [
        ("slow_uplink", 50),
        ("two_ports_one_gpu", 50),
        ("c2c_attached", 12.5),
        ("nic_listed_twice", 1.25),
        ("nic_two_ports", 16),
        ("nic_virtual", 0.125),
    ],
)
def test_dumps_made_after_real_ones_give_their_known_answers(shared, imported, name, bandwidth):
    text = (shared / "corpus" / "field" / f"{name}.xml").read_text(encoding="utf-8")
    assert egress(imported(text)) == bandwidth
