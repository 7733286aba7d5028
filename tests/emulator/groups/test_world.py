import numpy as np
import pytest

from msl import emulator as dist
from tests.nccl.machines import dump_text, machine


@pytest.fixture(autouse=True)
def no_world_is_left():
    yield
    dist.destroy_process_group()


def test_a_world_is_made_once_and_can_be_destroyed():
    assert not dist.is_initialized()
    with pytest.raises(ValueError, match="call init_process_group first"):
        dist.new_group([0])
    dist.init_process_group(backend="nccl", world_size=4, rank=2)
    assert (dist.is_initialized(), dist.get_world_size(), dist.get_rank()) == (True, 4, 2)
    with pytest.raises(ValueError, match="initialized already"):
        dist.init_process_group(world_size=4)
    dist.destroy_process_group()
    assert not dist.is_initialized()


def test_groups_are_sorted_and_know_the_impersonated_rank():
    dist.init_process_group("nccl", 8, 0)
    group = dist.new_group([5, 1, 3])
    assert dist.get_process_group_ranks(group) == [1, 3, 5]
    assert (dist.get_group_rank(group, 5), dist.get_world_size(group), group.rank()) == (2, 3, -1)
    dist.set_rank(3)
    assert (dist.get_rank(), dist.get_rank(group), dist.new_group().size()) == (3, 1, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dist.new_group([0, 4]), "rank 4 is out of range"),
        (lambda: dist.new_group([0, 1, 2, 3, 0]), "each once"),
        (lambda: dist.new_group([-1]), "at least 0"),
        (lambda: dist.get_group_rank(dist.new_group([0, 1]), 2), "rank 2 is not in the group"),
        (lambda: dist.set_rank(4), "rank 4 is out of range"),
        (lambda: dist.init_device_mesh("cuda", (2, 4)), "rank 7 is out of range"),
    ],
)
def test_ranks_outside_the_world_are_refused(call, message):
    dist.init_process_group("nccl", 4, 0)
    with pytest.raises(ValueError, match=message):
        call()


def test_only_nccl_is_emulated():
    with pytest.raises(ValueError, match="gloo is not emulated"):
        dist.init_process_group("gloo", 2, 0)
    assert not dist.is_initialized()


def test_a_group_reads_the_dump_named_after_its_ranks(script):
    script(dump_text([[4, 6, 5, 7]]), "dumps/ncclgraph_4_5_6_7.xml")
    dist.init_process_group("nccl", 8, 0, graph_dumps="dumps", machine=machine(range(8), cc=70))
    dumped, whole, other = dist.new_group([4, 5, 6, 7]), dist.new_group(), dist.new_group([0, 1])
    assert (dumped.machine.ring_graph.orderings, dumped.machine.cc) == (((0, 2, 1, 3),), 70)
    assert whole.machine == machine(range(8), cc=70)
    assert "default" in other.machine.source


def test_the_default_machine_follows_the_ranks_nodes():
    dist.init_process_group("nccl", 16, 0, ranks_per_node=4, env={"NCCL_PROTO": "Simple"})
    found = [dist.new_group(r).machine.nodes for r in ([0, 3], [3, 4], range(16), [0, 1, 4])]
    assert found == [1, 2, 4, 1]
    (group := dist.new_group([0, 1])).all_reduce(np.ones((2, 1)))
    assert group.last_call.protocol == "Simple"


def test_a_function_gives_each_group_its_machine():
    dist.init_process_group("nccl", 4, 0, machine=lambda ranks: machine([0], nodes=len(ranks)))
    assert dist.new_group([0, 1, 2]).machine.nodes == 3


@pytest.mark.parametrize("ask", [dist.get_world_size, dist.get_rank, dist.get_process_group_ranks])
def test_a_list_of_ranks_is_not_a_group(ask):
    with pytest.raises(ValueError, match="expected a ProcessGroup"):
        ask([0, 1])
