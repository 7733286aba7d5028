from collections.abc import Callable, Hashable
from itertools import product
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.compat.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Chunk,
    Collective,
    RankBuffers,
    ReduceChunk,
    ReduceScatter,
    addends,
    origin,
)
from msl.compat.program import Check, MSCCLProgram, chunk
from msl.diagnostics import MslError
from msl.pipeline import Compiled, compile_program
from tests.compat.support import IN, OUT, at, blamed_line, header, program_for
from tools.oracle.xml_interpreter import faults


class Unchecked(Collective):
    """Every rank starts with a full input, and a separate output."""

    def init_buffers(self) -> list[RankBuffers]:
        ranks, indices = range(self.num_ranks), range(self.chunk_factor)
        return [
            {IN: [Chunk(r, i, r + 1, i) for i in indices], OUT: [None for _ in indices]}
            for r in ranks
        ]


class ToNext(Unchecked):
    def check(self, prog: MSCCLProgram) -> bool:
        correct = prog.buffers[0][OUT][0] is None
        for rank, index in product(range(1, self.num_ranks), range(self.chunk_factor)):
            if prog.buffers[rank][OUT][index] != Chunk(rank - 1, index):
                print(f"rank {rank} lacks chunk {index}")
                correct = False
        return correct


class SumInLastInput(Unchecked):
    def check(self, prog: MSCCLProgram) -> bool:
        total = ReduceChunk(-1, [Chunk(rank, 0) for rank in range(self.num_ranks)])
        return prog.buffers[-1][IN][0] == total


def named(name: str, collective: Collective) -> Collective:
    collective.name = name
    return collective


def codes(compiled: Compiled) -> set[str]:
    return {warning.code for warning in compiled.warnings}


def pass_along(collective: Collective, instances: int = 1) -> MSCCLProgram:
    with program_for(collective, instances) as program:
        for rank in range(collective.num_ranks - 1):
            block = at(rank, IN, 0, collective.chunk_factor)
            block.copy(block.get_dst_rank(), OUT, block.get_dst_index())
    return program


@pytest.mark.parametrize("instances", [1, 2])
@pytest.mark.parametrize("inplace", [False, True])
def test_a_pipeline_is_right_in_either_placement(inplace: bool, instances: int) -> None:
    compiled = compile_program(pass_along(ToNext(4, 2, inplace), instances))
    expected = {(r, i): [(r - 1, i)] for r in range(1, 4) for i in range(2 * instances)}
    assert faults(compiled.xml, expected=expected) == set()
    assert header(compiled.xml)["inplace"] == str(int(inplace))
    assert codes(compiled) == ({"inplace-buffers"} if inplace else set())


def test_a_failed_check_is_an_error_that_carries_its_lines(
    capsys: pytest.CaptureFixture[str],
) -> None:
    with program_for(ToNext(5, 2, False)) as program:
        at(0, IN, 0).copy(1, OUT, 0)
    with pytest.raises(MslError) as caught:
        compile_program(program)
    [error] = caught.value.diagnostics
    assert error.code == "wrong-result"
    assert (error.details[0], error.details[-1]) == ("rank 1 lacks chunk 1", "and 2 more lines")
    assert capsys.readouterr().out == ""
    assert codes(compile_program(program, check_result=False)) == {"partial-result"}


def test_a_check_that_raises_fails_at_its_own_line() -> None:
    class Asserting(Unchecked):
        def check(self, prog: MSCCLProgram) -> None:
            assert prog.buffers[0][OUT][0]

    with pytest.raises(MslError, match="it raised AssertionError") as caught:
        compile_program(pass_along(Asserting(2, 1, False)))
    assert blamed_line(caught.value) == "assert prog.buffers[0][OUT][0]"


def test_without_a_verdict_there_is_a_warning() -> None:
    program = pass_along(Unchecked(2, 1, False))
    assert program.check() is None
    assert codes(compile_program(program)) == {"unchecked-result"}


def test_the_verdict_follows_the_program() -> None:
    with program_for(ToNext(2, 1, False)):
        assert Check() is False
        at(0, IN, 0).copy(1, OUT, 0)
        assert Check() is True


def test_an_untouched_tail_still_counts_in_the_chunk_size() -> None:
    with program_for(Unchecked(2, 4, False)) as program:
        at(0, IN, 0).copy(1, OUT, 0)
    assert header(program.generate_xml())["nchunksperloop"] == "4"


def test_a_local_reduce_of_untouched_inputs_is_kept() -> None:
    with program_for(Unchecked(2, 2, True)) as program:
        at(0, IN, 0).reduce(at(0, IN, 1)).copy(1)
    assert faults(program.generate_xml(), expected={(1, 0): [(0, 0), (0, 1)]}) == set()


@pytest.mark.parametrize("through", ["spare", OUT])
def test_in_place_the_input_can_hold_the_result(through: Hashable) -> None:
    with program_for(SumInLastInput(2, 1, True)) as program:
        at(1, IN, 0).reduce(at(0, IN, 0).copy(1, through, 0))
    assert faults(program.generate_xml(), expected={(1, 0): [(0, 0), (1, 0)]}) == set()


def test_out_of_place_the_input_cannot_hold_the_result() -> None:
    with program_for(SumInLastInput(2, 1, False)) as program:
        at(1, IN, 0).reduce(at(0, IN, 0))
    with pytest.raises(MslError, match="the input is left alone"):
        compile_program(program)


def test_one_list_under_both_names_means_in_place() -> None:
    class Shared(SumInLastInput):
        def init_buffers(self) -> list[RankBuffers]:
            return [{IN: rank[IN], OUT: rank[IN]} for rank in super().init_buffers()]

    with program_for(Shared(2, 1, False)) as program:
        at(1, OUT, 0).reduce(at(0, IN, 0))
    compiled = compile_program(program)
    assert (header(compiled.xml)["inplace"], codes(compiled)) == ("1", {"inplace-buffers"})


def test_get_buffer_index_can_be_any_mapping() -> None:
    class Mirrored(Unchecked):
        def get_buffer_index(self, rank: int, buffer: Hashable, index: int) -> tuple[Hashable, int]:
            return buffer, 2 - index if buffer is OUT else index

    with program_for(Mirrored(2, 3, False)) as program:
        assert at(0, IN, 0).copy(1, OUT, 0) == chunk(1, OUT, 0)
    assert faults(program.generate_xml(), expected={(1, 2): [(0, 0)]}) == set()


def test_a_scripts_own_chunks_come_back_whatever_they_are_called() -> None:
    odd = Chunk(7, 9, 1, 0)

    class Renamed(Collective):
        def init_buffers(self) -> list[RankBuffers]:
            return [{IN: [None, odd], OUT: []}, {IN: [], OUT: [None]}]

    with program_for(Renamed(2, 1, False)) as program:
        landed = at(0, IN, 1).copy(1, OUT, 0)
    assert (landed.get_origin_rank(), landed.get_origin_index()) == (7, 9)
    assert program.buffers[1][OUT][0] is odd


@pytest.mark.parametrize(
    "buffers",
    [
        None,
        [{IN: [Chunk(0, 0)], OUT: [None]}],
        [[Chunk(0, 0)]] * 2,
        [{IN: [0], OUT: [None]}] * 2,
        [{IN: [None], OUT: [Chunk(0, 0)]}] * 2,
        [{IN: [None], OUT: [None], "spare": [Chunk(0, 0)]}] * 2,
    ],
)
def test_misdeclared_buffers_are_refused(buffers: Any) -> None:
    class Misdeclared(Collective):
        def init_buffers(self) -> Any:
            return buffers

    with pytest.raises(MslError, match=r"bad-collective.*Misdeclared\.init_buffers"):
        program_for(Misdeclared(2, 1, False))


@pytest.mark.parametrize("inplace", [False, True])
def test_a_named_broadcast_is_the_runtimes_with_its_root_inferred(inplace: bool) -> None:
    with program_for(named("broadcast", Unchecked(3, 2, inplace))) as program:
        for rank in range(3):
            at(2, IN, 0, 2).copy(rank, IN if inplace else OUT, 0)
    xml = program.generate_xml()
    assert header(xml)["coll"] == "broadcast"
    assert faults(xml, root=2) == set()


def test_a_named_reduce_keeps_its_partial_sums_out_of_the_callers_buffers() -> None:
    with program_for(named("reduce", Unchecked(3, 1, False))) as program:
        partial = at(0, IN, 0).copy(0, OUT, 0).reduce(at(2, IN, 0))
        partial.copy(1, OUT, 0).reduce(at(1, IN, 0))
    xml = program.generate_xml()
    assert header(xml)["coll"] == "reduce"
    assert faults(xml, root=1) == set()


@pytest.mark.parametrize("name", ["broadcast", "allreduce", "pipeline"])
def test_a_name_that_the_result_does_not_earn_is_dropped(name: str) -> None:
    compiled = compile_program(pass_along(named(name, ToNext(3, 1, False))))
    assert (header(compiled.xml)["coll"], codes(compiled)) == ("custom", {"custom-name"})


def test_an_uneven_exchange_may_be_named_alltoallv() -> None:
    program = pass_along(named("alltoallv", ToNext(3, 1, False)))
    compiled = compile_program(program, target="rccl")
    assert (header(compiled.xml)["coll"], codes(compiled)) == ("alltoallv", {"never-selected"})


def test_a_broadcast_that_reads_an_input_no_caller_passes_is_custom() -> None:
    with program_for(named("broadcast", Unchecked(2, 1, False))) as program:
        at(1, IN, 0).copy(0, "unused")
        at(0, IN, 0).copy(0, OUT, 0).copy(1)
    assert header(program.generate_xml())["coll"] == "custom"


def gather_all() -> None:
    for src, dst in product(range(3), repeat=2):
        at(src, IN, 0, 2).copy(dst, OUT, 2 * src)


def sum_blocks(start: Callable[[int], int]) -> None:
    for rank in range(3):
        total = at(rank, IN, start(rank), 2).copy(rank, "total")
        for peer in sorted({0, 1, 2} - {rank}):
            total.reduce(at(peer, IN, start(rank), 2))
    for rank in range(3):
        at(rank, "total", 0, 2).copy(rank, OUT, 0)


def exchange() -> None:
    for src, dst in product(range(3), repeat=2):
        at(src, IN, 2 * dst, 2).copy(dst, "arrived", 2 * src)
    for rank in range(3):
        at(rank, "arrived", 0, 6).copy(rank, OUT, 0)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("base", "algorithm"),
    [
        (AllGather, gather_all),
        (AllReduce, lambda: sum_blocks(lambda rank: 0)),
        (ReduceScatter, lambda: sum_blocks(lambda rank: 2 * rank)),
        (AllToAll, exchange),
    ],
)
def test_a_subclass_of_a_built_in_compiles_as_the_built_in_does(
    base: Any, algorithm: Callable[[], None], inplace: bool
) -> None:
    subclass = type("Checked", (base,), {"check": lambda self, prog: base.check(self, prog)})
    texts = []
    for kind in base, subclass:
        with program_for(kind(3, 2, inplace), instances=2) as program:
            assert not Check()
            algorithm()
            assert Check()
        texts.append(compile_program(program, target="azure").xml)
    assert texts[0] == texts[1]
    assert faults(texts[1], "azure") == set()


ADDRESSES = st.tuples(st.integers(0, 2), st.sampled_from([IN, OUT]), st.integers(0, 1))


@settings(max_examples=40, deadline=None)
@given(st.lists(st.tuples(ADDRESSES, ADDRESSES, st.integers(1, 2), st.booleans()), max_size=12))
def test_any_program_with_a_separate_output_is_right_in_place(steps: list[Any]) -> None:
    with program_for(Unchecked(3, 3, True)) as program:
        at(0, IN, 0).copy(1, OUT, 0)
        for src, dst, size, reduces in steps:
            read = [src, dst] if reduces else [src]
            if all(all(program.buffers[r][name][i : i + size]) for r, name, i in read):
                if reduces:
                    at(*dst, size).reduce(at(*src, size))  # type: ignore[call-arg]
                else:
                    at(*src, size).copy(*dst)  # type: ignore[call-arg]
    expected = {}
    for rank, index in product(range(3), repeat=2):
        result = program.buffers[rank][OUT][index] or program.buffers[rank][IN][index]
        assert result is not None
        expected[rank, index] = list(map(origin, addends(result)))
    assert faults(program.generate_xml(), expected=expected) == set()
