"""Counting that refuses a program early, and the ways to fit one that is past a limit."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import AllGather, MslError, chunk, compile_program
from msl.algorithms.alltoall_two_step import alltoall_two_step
from msl.backends.msccl.compiler import limits, scheduler
from msl.backends.msccl.compiler.counting import minimum, unmergeable
from msl.backends.msccl.compiler.layout import Shares, lay_out
from msl.backends.msccl.compiler.lowering import lower_local_reduces
from msl.backends.msccl.targets import TARGETS
from msl.ir.columns import totals
from msl.ir.schedule import NOP
from msl.lang import program as language
from msl.lang.program import trace_of
from msl.pipeline import executable_of
from tests.support.building import (
    IN,
    OUT,
    codes,
    direct_alltoall,
    one_shot_allreduce,
    program,
    ring_allreduce,
    sound,
)
from tools.oracle.programs import random_program
from tools.oracle.xml_interpreter import explain

RANDOMS = st.randoms(use_true_random=True)


@settings(max_examples=12)
@given(RANDOMS)
def test_no_schedule_has_less_than_was_counted(rng):
    case = random_program(rng, 6)
    case.program.instances = 1
    trace = trace_of(case.program)
    trace = replace(trace, moves=lower_local_reduces(trace.moves))
    moves = unmergeable(lay_out(trace, Shares(trace.collective, 1)).moves)
    for name in case.targets:
        target = TARGETS[name]
        least = minimum(replace(trace, moves=moves), target, target.max_steps, trace.fuse)
        schedule = executable_of(compile_program(case.program, target=name)).schedule
        rank = schedule.blocks.rank
        working = rank[schedule.block_of_steps()[schedule.steps.type != NOP]]
        assert (least.steps <= totals(working, case.ranks)).all()
        assert (least.threadblocks <= totals(rank, case.ranks)).all()


def test_too_many_steps_are_refused_before_any_analysis(monkeypatch):
    monkeypatch.delattr(scheduler, "level")
    with pytest.raises(MslError, match="needs at least 4,519 threadblocks and steps"):
        compile_program(direct_alltoall(2, factor=1500, reverse=True))


def test_moves_that_fit_once_merged_are_not_refused():
    with program(AllGather(2, 2100, inplace=True)) as built:
        for rank in range(2):
            for index in range(2100):
                chunk(rank, IN, index).copy(1 - rank, OUT, rank * 2100 + index)
    assert executable_of(compile_program(built)).schedule.steps.count.max() == 71


def test_steps_share_their_waits_before_a_rank_is_serialized(monkeypatch):
    def figures():
        compiled, figures = sound(alltoall_two_step(6, 4))
        assert codes(compiled) == []
        return figures

    roomy = figures()
    elements = (roomy.steps + roomy.threadblocks) // 24 + 25
    monkeypatch.setattr(limits, "MAX_ELEMENTS", elements - 1)
    tight = figures()
    assert (roomy.step_types["nop"], tight.step_types["nop"]) == (24 * 5 * 2, 24 * 2)


@pytest.mark.parametrize(
    ("build", "target", "channels"),
    [
        (lambda: ring_allreduce(3, instances=33), "msccl", 17),
        (lambda: ring_allreduce(3, instances=64, protocol="LL"), "rccl", 32),
        (lambda: ring_allreduce(3, instances=70, hints={"sendtb": 0, "recvtb": 0}), "azure", 24),
        (lambda: direct_alltoall(10, instances=8), "rccl", 4),
    ],
)
def test_instances_past_the_channels_or_threadblocks_take_turns(build, target, channels):
    compiled, figures = sound(build(), target)
    assert (codes(compiled), figures.channels) == (["instances-joined"], channels)


def test_a_wait_of_a_later_turn_names_that_turns_step():
    built = one_shot_allreduce(3)
    built.instances = 2
    xml = sound(built, max_channels=1)[0].xml
    first_turn_only = re.sub(r'deps="[1-9]\d*"', 'deps="0"', xml)
    assert explain(first_turn_only, "msccl", runs=1)


@settings(max_examples=12)
@given(RANDOMS)
def test_any_program_is_sound_with_fewer_channels_than_instances(rng):
    case = random_program(rng, 5, shape="plain")
    case.program.instances = instances = rng.choice((3, 5))
    target = rng.choice(case.targets)
    xml = compile_program(case.program, target=target, max_channels=2).xml
    expected = case.problem.expected(instances)
    assert not explain(xml, target, root=case.root, expected=expected, runs=1, ll_send_rule=True)


@pytest.mark.parametrize(
    ("name", "size", "target"),
    [
        ("alltoall_direct", "--ranks=300", "rccl"),
        ("alltoall_two_step", "--nodes=91", "mscclpp"),
        ("alltoall_two_step", "--nodes=59", "rccl"),
    ],
)
def test_a_library_algorithm_is_refused_before_its_end(mslc, monkeypatch, name, size, target):
    monkeypatch.setattr(language, "MAX_STATEMENTS", 20_000)
    outcome = mslc("compile", name, size, "--target", target)
    assert outcome.codes("error") == ["limit"]
    assert "alltoall_three_step" in outcome.err
