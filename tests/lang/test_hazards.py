"""The warnings for what a verified file still cannot promise."""

import pytest

from msl import (
    AllReduce,
    Broadcast,
    Program,
    Reduce,
    SendRecv,
    chunk,
    compile_program,
    dgx_a100,
    distributed_fully_connected,
    fully_connected,
)
from tests.support.language import IN, OUT, header, program_for, refused, warning_codes
from tools.oracle.xml_interpreter import faults

TWO_NODES = distributed_fully_connected(fully_connected(2), 2, 1)
rooted_kinds = pytest.mark.parametrize("kind", [Broadcast, Reduce])


def rooted(kind, topology, protocol):
    collective = kind(topology.ranks, inplace=True, root=1)
    with Program("rooted", topology, collective, protocol=protocol) as program:
        for rank in 0, *range(2, topology.ranks):
            root = chunk(1, IN, 0)
            root.copy(rank) if kind is Broadcast else root.reduce(chunk(rank, IN, 0))
    return program


def exchange_in_one_threadblock():
    """Both ranks send before they receive, which works only while the data fits the FIFO."""
    with program_for(AllReduce(2, 8, inplace=True), protocol="Simple") as program:
        hints = {"sendtb": 0, "recvtb": 0, "ch": 0}
        arrived = [chunk(1 - rank, IN, 0, 8).copy(rank, "theirs", **hints) for rank in range(2)]
        for rank in range(2):
            chunk(rank, IN, 0, 8).reduce(arrived[rank], **hints)
    return program


@rooted_kinds
def test_simple_across_nodes_is_refused(kind):
    with refused("hangs-across-nodes", "use LL or LL128"):
        compile_program(rooted(kind, TWO_NODES, "Simple"))


@rooted_kinds
def test_simple_gets_a_warning_when_the_nodes_are_unknown(kind):
    assert "hangs-across-nodes" in warning_codes(rooted(kind, fully_connected(4), "Simple"))


@rooted_kinds
@pytest.mark.parametrize(("topology", "protocol"), [(dgx_a100(), "Simple"), (TWO_NODES, "LL")])
def test_any_other_rooted_file_is_only_tied_to_its_root(kind, topology, protocol):
    (warning,) = compile_program(rooted(kind, topology, protocol)).warnings
    assert warning.code == "fixed-root"
    assert "root 1" in warning.message
    assert "in place on every rank" in warning.message


def test_a_send_names_the_peers_that_it_is_good_for():
    with program_for(SendRecv(3, pairs=[(2, 0)])) as program:
        chunk(2, IN, 0).copy(0, OUT)
    messages = {warning.code: warning.message for warning in compile_program(program).warnings}
    assert messages.keys() == {"fixed-peers", "written-as-custom"}
    assert "from rank 2 to 0" in messages["fixed-peers"]


def test_more_threadblocks_than_can_be_resident_get_a_warning():
    with program_for(Broadcast(8, inplace=True), instances=16) as program:
        for rank in range(1, 8):
            chunk(0, IN, 0).copy(rank)
    assert "resident-threadblocks" in warning_codes(program)


def test_no_bound_admits_more_loop_iterations_than_the_runtime_counts():
    with program_for(AllReduce(2, inplace=True)) as program:
        chunk(0, IN, 0).reduce(chunk(1, IN, 0)).copy(1)
    compiled = compile_program(program, max_bytes=1 << 40)
    assert "size-limited" in [warning.code for warning in compiled.warnings]
    assert faults(compiled.xml) == set()


def test_a_placement_that_hangs_on_large_calls_is_kept_with_a_lower_bound():
    compiled = compile_program(exchange_in_one_threadblock())
    assert [warning.code for warning in compiled.warnings] == ["size-limited"]
    assert int(header(compiled.xml)["maxBytes"]) < 128 << 20
    assert faults(compiled.xml) == set()


def test_such_a_placement_is_repaired_when_larger_calls_are_asked_for():
    compiled = compile_program(exchange_in_one_threadblock(), max_bytes=1 << 30)
    assert [warning.code for warning in compiled.warnings] == ["placement-repaired"]
    assert int(header(compiled.xml)["maxBytes"]) >= 1 << 30
    assert faults(compiled.xml) == set()
