from xml.etree import ElementTree

import pytest

from msl.compat import ready_made
from msl.compat import ready_made as routines
from msl.compat.collectives import AllGather, AllReduce, AllToAll
from msl.compat.program import MSCCLProgram, ThreadblockPolicy
from tests.compat.support import OUT, at, program_for
from tools.oracle.xml_interpreter import faults


def assert_right(program: MSCCLProgram) -> None:
    assert program.check()
    assert faults(program.generate_xml()) == set()


def test_the_allgather_ring_uses_its_channel() -> None:
    with program_for(AllGather(4, 1, True), threadblock_policy=ThreadblockPolicy.manual) as program:
        routines.allgather_ring_inplace(gpus=4, ch=2)
    assert_right(program)
    threadblocks = ElementTree.fromstring(program.generate_xml()).iter("tb")
    assert {threadblock.attrib["chan"] for threadblock in threadblocks} == {"2"}


def test_allgather_rings_run_side_by_side() -> None:
    with program_for(AllGather(6, 1, True)) as program:
        for first in 0, 3:
            routines.allgather_ring_inplace(3, gpu_offset=first, index_offset=first)
        for rank in range(6):
            at(rank, OUT, rank // 3 * 3, 3).copy((rank + 3) % 6)
    assert_right(program)


def test_allreduce_rings_run_side_by_side() -> None:
    with program_for(AllReduce(6, 6, True)) as program:
        for first in 0, 3:
            routines.allreduce_ring_inplace(3, gpu_offset=first)
            routines.allreduce_ring_inplace(3, gpu_offset=first, index_offset=3, ch=1)
        for rank in range(3):
            at(rank, OUT, 0, 6).reduce(at(rank + 3, OUT, 0, 6)).copy(rank + 3)
    assert_right(program)


@pytest.mark.parametrize("policy", ThreadblockPolicy)
@pytest.mark.parametrize("channels", [1, 3])
def test_allreduce_ring(channels: int, policy: ThreadblockPolicy) -> None:
    with program_for(AllReduce(4, 4, True), 2, threadblock_policy=policy) as program:
        ready_made.allreduce_ring(size=4, channels=channels)
    assert_right(program)


@pytest.mark.parametrize("policy", ThreadblockPolicy)
def test_allreduce_allpairs(policy: ThreadblockPolicy) -> None:
    collective = AllReduce(4, 16, True)
    with program_for(collective, 2, threadblock_policy=policy, dependence_nop=True) as program:
        ready_made.allreduce_allpairs(size=4)
    assert_right(program)


@pytest.mark.parametrize(("nodes", "gpus"), [(1, 2), (2, 8), (3, 2)])
def test_alltoall_hierarchical_suits_any_node_size(nodes: int, gpus: int) -> None:
    with program_for(AllToAll(nodes * gpus, 1, False)) as program:
        ready_made.alltoall_hierarchical(num_nodes=nodes, gpus_per_node=gpus)
    assert_right(program)


@pytest.mark.parametrize(("nodes", "gpus", "factor", "parts"), [(3, 2, 1, 1), (4, 2, 3, 2)])
def test_alltoall_three_step(nodes: int, gpus: int, factor: int, parts: int) -> None:
    with program_for(AllToAll(nodes * gpus, factor, False)) as program:
        ready_made.alltoall_three_step(nodes, gpus, instances=factor, ib_connections=parts)
    assert_right(program)
