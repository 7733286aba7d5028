import sys
from collections.abc import Callable
from typing import Any

import pytest

from msl.compat import specifications
from msl.compat.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Chunk,
    Collective,
    ReduceChunk,
    ReduceScatter,
    SendRecv,
)
from msl.compat.program import XML, Check, MSCCLProgram, ThreadblockPolicy, chunk
from msl.compat.topologies import fully_connected
from msl.diagnostics import MslError
from msl.lang import Ref
from msl.lang.program import collecting_programs, trace_of
from tests.compat.support import IN, OUT, at, blamed_line, program_for

loose_chunk: Any = chunk
"""`chunk` as an untyped script sees it."""


def test_every_argument_is_an_attribute() -> None:
    arguments: dict[str, Any] = {
        "name": "test",
        "topo": fully_connected(2),
        "collective": AllReduce(num_ranks=2, chunk_factor=1, inplace=True),
        "instances": 2,
        "protocol": "LL",
        "threadblock_policy": ThreadblockPolicy.manual,
        "interleaved_replication": False,
        "instr_fusion": False,
        "check_xml": False,
        "dependence_nop": True,
    }
    for program in MSCCLProgram(**arguments), MSCCLProgram(*arguments.values()):
        assert {name: getattr(program, name) for name in arguments} == arguments
        assert program.num_ranks == 2


def test_azures_extra_arguments_are_accepted() -> None:
    assert Collective(2, 1, True, root=1, num_ranks_per_node=2, other=3).root == 1
    program_for(AllReduce(2, 1, True, num_ranks_per_node=2, num_chunk_groups=1))
    program_for(AllGather(2, 1, True, create_all_chunks=True))
    program_for(Broadcast(2, 1, True, root=1, create_all_chunks=True))


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda: MSCCLProgram("t", fully_connected(3), AllReduce(2, 1, True), 1), "rank-mismatch"),
        (lambda: program_for(AllReduce(2, 1, True), threadblock_policy="manual"), "bad-argument"),
        (lambda: program_for(AllReduce(2, 1, True), protocol="simple"), "bad-argument"),
        (lambda: AllReduce(2, 0, True), "bad-argument"),
        (lambda: SendRecv(3, 1, False), "bad-argument"),
        (lambda: Broadcast(2, 1, False, 2), "bad-rank"),
    ],
)
def test_bad_arguments_are_refused(call: Callable[[], object], code: str) -> None:
    with pytest.raises(MslError) as caught:
        call()
    assert caught.value.code == code


def test_a_synthesizers_collective_is_refused() -> None:
    wrong_kind: Any = specifications.allreduce(2)
    with pytest.raises(MslError, match=r"msccl\.language\.collectives"):
        MSCCLProgram("test", fully_connected(2), wrong_kind, 1)


@pytest.mark.parametrize("call", [XML, Check, lambda: chunk(0, IN, 0)])
def test_calls_outside_a_block_are_runtime_errors(call: Callable[[], object]) -> None:
    with pytest.raises(RuntimeError, match="outside the `with` block"):
        call()


def test_programs_do_not_nest() -> None:
    collective = AllReduce(2, 1, True)
    with program_for(collective), pytest.raises(RuntimeError), program_for(collective):
        pass


@pytest.mark.parametrize(
    ("call", "code"),
    [
        (lambda: chunk(-1, IN, 0), "bad-rank"),
        (lambda: chunk(0, IN, -1), "bad-index"),
        (lambda: chunk(0, IN, 2), "bad-index"),
        (lambda: chunk(0, "unknown", 0), "unwritten"),
        (lambda: at(0, IN, 0).copy(-1), "bad-rank"),
        (lambda: at(0, IN, 0).copy(1, OUT, -1), "bad-index"),
        (lambda: at(0, IN, 0, 2).reduce(at(1, IN, 0)), "size-mismatch"),
    ],
)
def test_bad_ranges_are_refused_at_once(call: Callable[[], object], code: str) -> None:
    with program_for(AllReduce(2, 2, False)), pytest.raises(MslError) as caught:
        call()
    assert caught.value.code == code


def test_omitted_parts_of_a_destination_are_the_sources() -> None:
    with program_for(AllReduce(2, 2, False)):
        assert at(0, IN, 1).copy(1, OUT) == chunk(1, OUT, 1)
        assert at(0, IN, 1).copy(1, index=0) == chunk(1, IN, 0)
        assert at(0, IN, 1).copy(0) == chunk(0, IN, 1)
        assert [at(0, IN, 0).copy(1, ("any", 1), -1).index for _ in range(2)] == [0, 1]


class CheckedReduceScatter(ReduceScatter):
    def check(self, prog: MSCCLProgram) -> bool | None:
        return super().check(prog)


class CheckedAllGather(AllGather):
    def check(self, prog: MSCCLProgram) -> bool | None:
        return super().check(prog)


@pytest.mark.parametrize("kind", [ReduceScatter, CheckedReduceScatter])
def test_an_in_place_reduce_scatters_output_is_the_receivers_block(kind: type[Collective]) -> None:
    with program_for(kind(3, 2, True)):
        assert chunk(2, OUT, 1) == chunk(2, IN, 5)
        assert at(0, IN, 0).copy(2, OUT, 1) == chunk(2, IN, 5)


@pytest.mark.parametrize("kind", [AllGather, CheckedAllGather])
def test_an_in_place_allgathers_input_is_the_senders_block(kind: type[Collective]) -> None:
    with program_for(kind(3, 2, True)):
        landed = at(1, IN, 1).copy(2, IN, 1)
        assert (landed.rank, landed.buffer, landed.index) == (2, OUT, 3)
        assert (landed.get_origin_rank(), landed.get_origin_index()) == (1, 1)
        with pytest.raises(MslError, match="negative"):
            chunk(1, IN, -1)


@pytest.mark.parametrize("inplace", [False, True])
def test_a_broadcast_must_reach_every_rank(inplace: bool) -> None:
    with program_for(Broadcast(3, 1, inplace, 0)):
        assert chunk(1, IN, 0) is None
        for rank in range(3):
            assert not Check()
            at(0, IN, 0).copy(rank, OUT, 0)
        assert Check()


def test_chunk_is_none_only_if_its_first_slot_is_empty() -> None:
    with program_for(AllReduce(2, 2, False)):
        at(0, IN, 0).copy(1, OUT, 0)
        assert chunk(1, OUT, 1) is None
        assert type(chunk(1, OUT, 0, 2)) is Ref


def test_calling_a_method_of_an_empty_chunk_names_the_chunk() -> None:
    with pytest.raises(MslError) as caught, program_for(AllReduce(2, 2, False)):
        empty = loose_chunk(1, OUT, 1)
        empty.copy(0)
    assert caught.value.code == "unwritten"
    assert "rank 1 output[1] is read before" in str(caught.value)
    assert blamed_line(caught.value) == "empty.copy(0)"


def test_reducing_an_empty_chunk_names_the_chunk() -> None:
    with pytest.raises(MslError) as caught, program_for(AllReduce(2, 2, False)):
        assert chunk(0, OUT, 1) is None
        at(0, IN, 0).reduce(loose_chunk(1, OUT, 0))
    assert caught.value.diagnostics[0].message.startswith("rank 1 output[0] is read before")
    assert blamed_line(caught.value).startswith("at(0, IN, 0).reduce")


def test_a_scripts_own_attribute_error_is_left_alone() -> None:
    nothing: Any = None
    with pytest.raises(AttributeError), program_for(AllReduce(2, 2, False)):
        nothing.copy(0)


@pytest.mark.parametrize(
    ("old", "todays"),
    [
        (lambda ref: ref.send(1, IN, 0), "ref.copy(dst, buffer, index)"),
        (lambda ref: ref.reduce(1, IN, 0), ").reduce(ref)"),
        (lambda ref: ref.reduce(1, buffer=IN, index=0), ").reduce(ref)"),
        (lambda ref: ref.reduce(1, IN, 0, sendtb=0, recvtb=0, ch=0), ").reduce(ref)"),
    ],
)
def test_the_old_dialect_is_shown_todays_form(old: Callable[[Any], object], todays: str) -> None:
    with pytest.raises(MslError) as caught, program_for(AllReduce(2, 1, True)):
        old(chunk(0, IN, 0))
    assert caught.value.code == "old-dialect"
    assert caught.value.diagnostics[0].details[0].endswith(todays)
    assert "lambda ref" in blamed_line(caught.value)


def test_a_failed_check_keeps_off_standard_output(capsys: pytest.CaptureFixture[str]) -> None:
    with program_for(AllReduce(2, 1, True)):
        assert Check() is False
    out, err = capsys.readouterr()
    assert out == ""
    assert "is missing input[0] of rank 1" in err


def test_under_the_command_xml_and_check_print_nothing(capsys: pytest.CaptureFixture[str]) -> None:
    with collecting_programs() as finished, program_for(AllReduce(2, 1, True)) as program:
        XML()
        Check()
    assert finished == [program]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("by_exit", [False, True])
def test_a_script_that_gives_up_after_its_check_is_told_why(by_exit: bool) -> None:
    with (
        pytest.raises(MslError, match="wrong-result"),
        collecting_programs(),
        program_for(AllReduce(2, 1, True)),
    ):
        if by_exit and not Check():
            sys.exit(1)
        assert Check()


def test_buffers_follow_the_program() -> None:
    with program_for(AllToAll(2, 1, False)) as program:
        output = program.buffers[1][OUT]
        assert output == [None, None]
        at(0, IN, 1).copy(1, OUT, 0).copy(1, "spare", 1).reduce(at(1, IN, 0))
    assert output[:] == [Chunk(0, 1), None]
    assert vars(output[0]) == vars(Chunk(0, 1, dst_rank=1, dst_index=0))
    assert program.buffers[1]["spare"] == [None, ReduceChunk(-1, [Chunk(1, 0), Chunk(0, 1)])]
    assert list(program.buffers[0]) == [IN, OUT]


def test_sums_compare_as_multisets_and_with_anything() -> None:
    a, b = Chunk(0, 0), Chunk(1, 0, 5, 5)
    total = ReduceChunk(-1, []).reduce(-1, a).reduce(-1, b)
    assert total == Chunk(1, 0).reduce(3, a)
    assert total != a.reduce(0, total)
    others: list[object] = [a, None]
    assert all(total != other and other != total for other in others)
    assert sorted([b, a]) == [a, b]
    assert len({b, Chunk(1, 0)}) == 1


def test_a_move_after_a_passed_check_is_checked_too() -> None:
    with program_for(AllGather(2, 1, True)) as program:
        at(0, OUT, 0).copy(1, OUT, 0)
        at(1, OUT, 1).copy(0, OUT, 1)
        assert Check()
        at(0, OUT, 0).copy(0, OUT, 1)
    with pytest.raises(MslError, match="holds the wrong data"):
        trace_of(program)
