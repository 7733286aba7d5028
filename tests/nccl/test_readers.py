import numpy as np
import pytest

from msl.diagnostics import MslError
from msl.nccl.communicator import Communicator
from msl.nccl.machine import Machine
from tests.nccl.log_writer import log_text
from tests.nccl.machines import description, dump_text, golden, machine

SAVED = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]


def test_real_dumps_give_the_machines_of_the_vectors(shared):
    dumped = [v["machine"] for v in golden(shared)["tuning"] if "graph_file" in v["machine"]]
    assert len(dumped) == 2
    for fields in dumped:
        path = shared / "corpus" / fields["graph_file"]
        read = Machine.from_graph_dump(path, nodes=fields["nodes"], cc=fields["cc"])
        assert read == Machine.from_dict(fields)


@pytest.mark.parametrize(("encoding", "newline"), SAVED)
def test_graphs_are_picked_by_id_and_devices_become_ranks(script, encoding, newline):
    text = dump_text([[4, 6, 5, 7]], [[7, 6, 5, 4]], ring_speed=10, tree_speed=30)
    read = Machine.from_graph_dump(script(text, "g.xml", encoding, newline))
    assert (read.ring_graph.speedintra, read.ring_graph.orderings) == (10, ((0, 2, 1, 3),))
    assert (read.tree_graph.speedintra, read.tree_graph.orderings) == (30, ((3, 2, 1, 0),))
    reordered = Machine.from_graph_dump("g.xml", devices=[7, 6, 5, 4])
    assert reordered.ring_graph.orderings == ((3, 1, 2, 0),)
    assert Machine.from_graph_dump("g.xml", devices=np.arange(7, 3, -1)) == reordered
    with pytest.raises(MslError, match="devices must be a list"):
        Machine.from_graph_dump("g.xml", devices=4)


def test_nodes_keep_their_own_orderings_and_agree_on_the_least(script):
    first = script(dump_text([[0, 1, 2], [0, 2, 1]]), "a.xml")
    read = Machine.from_graph_dump([first, script(dump_text([[2, 1, 0]], ring_speed=5), "b.xml")])
    assert read.ring_graph.speedintra == 5
    assert [channel.ring for channel in Communicator(read).channels] == [(0, 1, 2, 5, 4, 3)] * 2


def test_a_dump_of_a_later_version_is_read_only_when_the_version_is_stated(script):
    path = script(dump_text([[10, 2]], spelled=lambda gpu: hex(1 << 56 | gpu)), "g.xml")
    with pytest.raises(MslError, match=r"NCCL 2\.21 or later is not emulated"):
        Machine.from_graph_dump(path)
    read = Machine.from_graph_dump(path, version="2.19.3")
    assert read.ring_graph.orderings == ((1, 0),)
    assert "the bits may differ" in read.source


def test_a_machine_with_nvls_needs_it_turned_off(script):
    dumped = script(dump_text([[0, 1]], extra='<graph id="3" nchannels="8"/>'), "g.xml")
    said = "node-0:100:200 [0] NCCL INFO 2 coll channels, 16 nvls channels, 2 p2p channels\n"
    logged = script(log_text(Communicator(machine([0, 1]))) + said, "run.log")
    for read in Machine.from_graph_dump(dumped, cc=90), Machine.from_log(logged, cc=90):
        with pytest.raises(MslError, match="NVLS is not emulated"):
            Communicator(read)
        assert Communicator(read, {"NCCL_NVLS_ENABLE": "0"}).channel_count == 2


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('id="0"', 'id="2"', r"g.xml:1: .*ring graph, with id=\"0\", is missing"),
        ('<gpu dev="1"/>', '<gpu dev="one"/>', "g.xml:14: .*dev is 'one'"),
        ('<gpu dev="1"/>', '<gpu dev="0"/>', "g.xml:11: .*each of the node's GPUs once"),
        ('nchannels="1"', 'nchannels="2"', "nchannels is '2', but the graph has 1"),
        ('speedintra="20"', 'speedintra="nan"', "speedintra is nan"),
        ('typeintra="NVL"', 'typeintra="USB"', "typeintra is 'USB'"),
        ('version="1"', 'version="2"', "version '2'"),
        ("</graphs>", "", "not well-formed"),
        ("graphs", "system", "from_topology"),
    ],
)
def test_a_bad_dump_is_refused_at_its_line(script, old, new, message):
    with pytest.raises(MslError, match=message):
        Machine.from_graph_dump(script(dump_text([[0, 1, 2]]).replace(old, new), "g.xml"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": "2.20.5"}, r"NCCL 2\.20\.5 is not emulated"),
        ({"ranks_per_node": 3}, "in ring_graph, channel 0 must list each of the node's 3 GPUs"),
        ({"tree_graph": {}}, "in tree_graph, pattern is missing"),
        ({"gpus": 2}, "'gpus' is not a key"),
        ({"cc": 8}, "write 80"),
        ({"cpu": "x86"}, "cpu is 'x86'"),
        ({"nodes": 10**9}, "too many"),
    ],
)
def test_a_bad_dict_is_refused(change, message):
    with pytest.raises(MslError, match=message):
        Machine.from_dict(description([[0, 1]]) | change)


def test_the_default_is_as_stated():
    one, several = Machine.default(4), Machine.default(6, nodes=2)
    assert [channel.ring for channel in Communicator(one).channels] == [(0, 1, 2, 3)] * 24
    assert several.ring_graph.orderings == ((0, 1, 2), (1, 2, 0), (2, 0, 1))
    assert (one.cc, one.ring_graph.speedintra, several.ring_graph.speedinter) == (80, 20, 24)
