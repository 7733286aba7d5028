import pytest

from msl import AllGather, Custom, chunk, compile_program
from tests.support.language import IN, OUT, program_for, refused
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import explain

WANTED = {(1, 0): [(0, 0)], (2, 0): [(1, 0)]}


def hops_with(after, instances=1):
    """Rank 1 receives one chunk and sends another: two hops only if the send waits."""
    with program_for(Custom([1, 1, 1], [[], [(0, 0)], [(1, 0)]]), instances) as program:
        arrived = chunk(0, IN, 0).copy(1, OUT)
        chunk(1, IN, 0).copy(2, OUT, after=after(arrived))
    xml = compile_program(program).xml
    assert explain(xml, expected=WANTED if instances == 1 else None) == []
    return measure(xml).chain_hops


@pytest.mark.parametrize("nothing", [None, []])
def test_transfers_that_share_no_data_run_side_by_side(nothing):
    assert hops_with(lambda arrived: nothing) == 1


@pytest.mark.parametrize("instances", [1, 3])
@pytest.mark.parametrize(
    "after",
    [lambda ref: ref, lambda ref: [ref, ref], lambda ref: iter([ref]), lambda ref: ref.split(1)],
    ids=["one", "list", "iterator", "parts"],
)
def test_after_orders_them(after, instances):
    assert hops_with(after, instances) == 2


def test_a_copy_onto_itself_leaves_nothing_to_wait_for():
    assert hops_with(lambda arrived: chunk(1, IN, 0).copy(1)) == 1


def test_a_copy_onto_itself_passes_on_the_transfer_that_filled_it():
    assert hops_with(lambda arrived: arrived.copy(1)) == 2


def test_a_copy_onto_itself_passes_on_its_own_after():
    assert hops_with(lambda arrived: chunk(1, IN, 0).copy(1, after=arrived)) == 2


def test_a_refused_after_leaves_no_order_behind():
    def stumble(arrived):
        with refused("bad-argument"):
            chunk(1, IN, 0).copy(2, OUT, after=[arrived, None])

    assert hops_with(stumble) == 1


@pytest.mark.parametrize(
    ("after", "words"),
    [
        (lambda: chunk(0, IN, 0), "is only an address"),
        (lambda: chunk(2, IN, 0).copy(3, "tmp"), "these share none"),
        (lambda: 3, "not 3"),
        (lambda: "first", "not 'first'"),
    ],
)
def test_after_needs_a_transfer_on_a_shared_rank(after, words):
    with program_for(AllGather(4)), refused("bad-argument", words):
        chunk(0, IN, 0).copy(1, OUT, after=after())
