from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier

import pytest

from msl import (
    AllGather,
    AllReduce,
    AllToAll,
    Program,
    Topology,
    algorithm,
    chunk,
    compile_program,
    ring,
)
from msl.backends.msccl.targets import MAX_COUNT, MAX_ELEMENTS
from msl.lang import program as program_module
from msl.lang.program import MAX_REDUCED_CHUNKS
from tests.support.language import IN, OUT, program_for, quoted_line, refused
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import faults


def allgather_ring(ranks, between_laps=lambda: None, **options):
    with program_for(AllGather(ranks, inplace=True), **options) as program:
        for rank in range(ranks):
            c = chunk(rank, IN, 0)
            for hop in range(1, ranks):
                c = c.copy((rank + hop) % ranks)
            if rank < 2:
                between_laps()
    return program


def test_threads_build_programs_side_by_side():
    sizes, in_step = [2, 3, 4, 5], Barrier(4, timeout=60)

    def build(ranks):
        return compile_program(allgather_ring(ranks, in_step.wait)).xml

    with ThreadPoolExecutor(len(sizes)) as pool:
        together = list(pool.map(build, sizes))
    assert together == [compile_program(allgather_ring(ranks)).xml for ranks in sizes]


def test_compiling_twice_gives_the_same_file():
    program = allgather_ring(4, instances=2)
    assert compile_program(program).xml == compile_program(program).xml


def test_a_copy_of_a_program_records_its_own_moves():
    with program_for(AllGather(2, inplace=True)) as begun:
        chunk(0, IN, 0).copy(1)
    files = []
    for program in deepcopy(begun), begun:
        with program:
            chunk(1, IN, 0).copy(0)
        files.append(compile_program(program).xml)
    assert files[0] == files[1]


def test_one_collective_serves_several_programs():
    collective = AllReduce(2, inplace=True)
    with program_for(collective, instances=2):
        chunk(0, IN, 0).reduce(chunk(1, IN, 0))
    with program_for(collective):
        assert (chunk(0, IN, 0).get_origin_rank(), collective.chunk_factor) == (0, 1)


def test_programs_do_not_nest():
    with program_for(AllReduce(2)):
        with refused("nested-program"), program_for(AllReduce(3)):
            pass
        assert chunk(1, IN, 0).rank == 1


def test_a_failed_block_leaves_no_program_open():
    with pytest.raises(KeyError), program_for(AllReduce(2)):
        raise KeyError
    with refused("no-program", "outside"):
        chunk(0, IN, 0)


def test_a_reference_cannot_be_used_after_its_block():
    with program_for(AllReduce(2)):
        old = chunk(0, IN, 0)
    with refused("no-program", "has ended"):
        old.copy(1)
    with program_for(AllReduce(2)), refused("bad-argument", "of another program"):
        chunk(1, IN, 0).reduce(old)


def test_a_refused_call_changes_nothing():
    def stumble():
        done = chunk(0, IN, 0).copy(0)
        for hints in {"ch": -2}, {"sendtb": 0.5}, {"after": [done, None]}:
            with refused("bad-argument"):
                chunk(0, IN, 0).copy(1, OUT, 1, **hints)

    assert compile_program(allgather_ring(3, stumble)).xml == compile_program(allgather_ring(3)).xml


def test_an_error_names_the_line_of_the_call():
    with program_for(AllReduce(2)), refused("bad-rank") as caught:
        chunk(5, IN, 0)
    assert quoted_line(caught.value.diagnostics[0]) == "chunk(5, IN, 0)"


def test_a_link_is_needed_in_the_direction_of_the_data():
    with Program("one way", Topology("Pipe", [[0, 0], [1, 0]]), AllReduce(2)):
        assert chunk(1, IN, 0).reduce(chunk(0, IN, 0)).rank == 1
        with refused("no-link", "from rank 1 to rank 0"):
            chunk(0, IN, 0).reduce(chunk(1, IN, 0))


def test_an_in_place_swap_that_loses_data_is_caught():
    with program_for(AllToAll(2, inplace=True)) as program:
        chunk(0, IN, 1).copy(1, OUT, 0)
        chunk(1, IN, 0).copy(0, OUT, 1)
    with refused("wrong-result", "expected: input[0] of rank 1\nfound:    input[1] of rank 0"):
        compile_program(program)


def test_a_runaway_loop_is_stopped(monkeypatch):
    monkeypatch.setattr(program_module, "MAX_STATEMENTS", 100)
    with program_for(AllReduce(2)), refused("limit", "over 100 copies"):
        for _ in range(101):
            chunk(0, IN, 0).copy(1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((ring(2), AllReduce(2), 1), "name must be text"),
        (("a", AllReduce(2), ring(2)), "a name, a topology and a collective"),
        (("a", ring(2), AllReduce), "such as AllReduce(8)"),
        (("a", ring(2), AllReduce(2), "LL"), "instances must be an integer"),
        (("a", ring(2), AllReduce(2), 1, "ll"), "one of Simple, LL, LL128"),
    ],
)
def test_bad_arguments_of_a_program_are_explained(arguments, words):
    with refused("bad-argument", words):
        Program(*arguments)


@pytest.mark.parametrize(("fuse", "types"), [(True, {"s", "rcs", "r"}), (False, {"s", "r"})])
def test_fusion_can_be_turned_off(fuse, types):
    xml = compile_program(allgather_ring(4, fuse=fuse)).xml
    assert set(measure(xml).step_types) == types
    assert faults(xml) == set()


def test_an_algorithm_stays_an_ordinary_function():
    def build(ranks=2):
        return allgather_ring(ranks)

    assert algorithm(build) is build


def test_algorithm_goes_only_on_a_function():
    with refused("bad-argument", "@algorithm"):
        algorithm("name")


def test_the_limit_on_reduces_admits_all_that_an_msccl_file_can_hold():
    assert MAX_REDUCED_CHUNKS >= MAX_ELEMENTS * MAX_COUNT
