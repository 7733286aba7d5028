import pytest

from msl.compat import topologies
from msl.compat.collectives import AllGather
from msl.compat.program import MSCCLProgram
from msl.compat.topologies import Topology
from msl.diagnostics import MslError
from tests.compat.support import IN, OUT, at


def test_dgx1_keeps_the_numbering_that_scripts_expect() -> None:
    rows = ["".join(map(str, row)) for row in topologies.dgx1().links]
    assert " ".join(rows) == (
        "02112000 20120100 11020020 12200001 20000211 01002012 00201102 00011220"
    )


@pytest.mark.parametrize(
    ("topology", "name", "ranks"),
    [
        (topologies.fully_connected(num_nodes=3), "FullyConnected(n=3)", 3),
        (topologies.ring(num_nodes=4), "Ring(n=4)", 4),
        (topologies.line(num_nodes=4), "Line(n=4)", 4),
        (topologies.star(num_nodes=4, non_blocking=False), "Star(n=4)", 4),
        (topologies.hub_and_spoke(num_nodes=4), "HubAndSpoke(n=4)", 4),
        (topologies.dgx_a100(), "DGX_A100", 8),
        (topologies.reverse_topology(topology=topologies.amd4()), "ReverseAMD4", 4),
        (topologies.binarize_topology(topology=topologies.amd8()), "BinarizedAMD8", 8),
        (
            topologies.distributed_fully_connected(topologies.dgx1(), num_copies=2, remote_bw=1),
            "DistributedFullyConnected(local=DGX1,copies=2,bw=1)",
            16,
        ),
        (
            topologies.distributed_hub_and_spoke(topologies.amd4(), num_copies=3, remote_bw=2),
            "DistributedHubAndSpoke(local=AMD4,copies=3,bw=2)",
            12,
        ),
    ],
)
def test_constructors_give_named_topologies(topology: Topology, name: str, ranks: int) -> None:
    assert isinstance(topology, Topology)
    assert (topology.name, topology.num_nodes(), topology.nodes()) == (name, ranks, range(ranks))


def test_copies_of_a_machine_count_as_hosts() -> None:
    assert topologies.distributed_fully_connected(topologies.dgx1(), 3, 1).node_count == 3


def test_constraints_are_the_links_and_then_the_switches() -> None:
    topology = Topology("t", [[0, 0], [2.5, 0]], switches=[([0], [1], 1, "port")])
    assert [tuple(each)[:3] for each in topology.bandwidth_constraints()] == [
        ([0], [1], 2.5),
        ([0], [1], 1),
    ]
    with pytest.raises(ValueError, match="bandwidth 0"):
        Topology("t", [[0]], [([0], [0], 0, "dead")])


def test_sparse_rows_decide_who_can_send() -> None:
    with MSCCLProgram("test", Topology("one way", [{}, {0: 1}]), AllGather(2, 1, False), 1):
        at(0, IN, 0).copy(1, OUT, 0)
        with pytest.raises(MslError, match="no link from rank 1 to rank 0"):
            at(1, IN, 0).copy(0, OUT, 1)


def test_nvlink_only_reads_text_whose_tabs_became_spaces() -> None:
    text = "      GPU0  GPU1  CPU Affinity\nGPU0   X    NV4   0-7\nGPU1  NV4    X    0-7\n"
    assert topologies.nvlink_only(nvidia_smi_topo=text).links == [[0, 4], [4, 0]]
