import pytest

from msl import AllReduce, Broadcast, Gather, Reduce, chunk, compile_program
from tests.support.language import IN, OUT, program_for, quoted_line, warning_codes
from tools.oracle.xml_interpreter import explain


def staging_warning(program, **options):
    compiled = compile_program(program)
    assert explain(compiled.xml, **options) == []
    (warning,) = [warning for warning in compiled.warnings if warning.code == "staged-write"]
    return warning


@pytest.mark.parametrize("instances", [1, 2])
def test_writes_to_an_out_of_place_input_move_to_scratch_with_one_warning(instances):
    with program_for(AllReduce(3, 2), instances) as program:
        total = chunk(0, IN, 0, 2)
        for rank in 1, 2:
            total = chunk(rank, IN, 0, 2).reduce(total)
        for rank in range(3):
            total.copy(rank, OUT)
    warning = staging_warning(program)
    assert quoted_line(warning) == "total = chunk(rank, IN, 0, 2).reduce(total)"
    assert warning.message.startswith("rank 1 input[0:2] is written")
    assert warning.details[0].startswith("2 such writes")


@pytest.mark.parametrize("instances", [1, 3])
def test_a_range_that_is_partly_staged_is_read_from_both_places(instances):
    with program_for(AllReduce(2, 3), instances) as program:
        chunk(0, IN, 1).reduce(chunk(1, IN, 1))
        chunk(0, IN, 0, 3).copy(0, OUT)
        for index in 0, 2:
            chunk(0, OUT, index).reduce(chunk(1, IN, index))
        chunk(0, OUT, 0, 3).copy(1)
    assert "rank 0 input[1]" in staging_warning(program).message


def test_staging_keeps_clear_of_the_scripts_own_scratch():
    with program_for(AllReduce(2)) as program:
        kept = chunk(0, IN, 0).copy(0, "kept")
        chunk(1, IN, 0).copy(0).reduce(kept).copy(0, OUT).copy(1)
    assert "leave its input alone" in staging_warning(program).message


def test_a_broadcast_may_relay_through_an_input_that_only_the_root_has():
    with program_for(Broadcast(3, root=2)) as program:
        for rank, ref in enumerate([chunk(2, IN, 0).copy(1).copy(0), chunk(1, IN, 0)]):
            ref.copy(rank, OUT)
        chunk(2, IN, 0).copy(2, OUT)
    assert "no such buffer" in staging_warning(program, root=2).message


def test_a_reduce_may_sum_in_an_output_that_only_the_root_has():
    with program_for(Reduce(3)) as program:
        partial = chunk(2, IN, 0).copy(1, OUT).reduce(chunk(1, IN, 0))
        partial.copy(0).reduce(chunk(0, IN, 0))
    assert "no such buffer" in staging_warning(program).message


def test_an_in_place_gather_may_relay_through_a_block_that_only_the_root_has():
    with program_for(Gather(3, inplace=True)) as program:
        chunk(2, IN, 0).copy(1)
        chunk(1, OUT, 1, 2).copy(0)
    expected = {(0, rank): [(rank, rank)] for rank in range(3)}
    assert "rank 1 output[2]" in staging_warning(program, expected=expected).message


def test_in_place_the_input_is_written_without_a_warning():
    with program_for(AllReduce(2, inplace=True)) as program:
        chunk(0, IN, 0).reduce(chunk(1, IN, 0)).copy(1)
    assert warning_codes(program) == []
