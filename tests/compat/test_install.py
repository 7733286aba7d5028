from contextvars import copy_context

import pytest

from msl import MslError, compile_program
from msl.compat import install
from msl.compat.collectives import AllGather
from tests.compat.support import IN, OUT, at, program_for


def allgather(senders):
    with program_for(AllGather(2, 1, True)) as program:
        for rank in senders:
            at(rank, IN, 0).copy(1 - rank, OUT, rank)
    return program


def test_the_target_lasts_until_another_is_given():
    program = allgather([0, 1])
    for_msccl, for_rccl = (compile_program(program, target=name).xml for name in ("msccl", "rccl"))
    assert for_msccl != for_rccl
    context = copy_context()
    for options, expected in (
        ({"target": "rccl"}, for_rccl),
        ({}, for_rccl),
        ({"check_result": True}, for_rccl),
        ({"target": "msccl"}, for_msccl),
    ):
        context.run(install, **options)
        assert context.run(program.generate_xml) == expected


def test_a_partial_program_passes_only_without_the_check():
    program, context = allgather([0]), copy_context()
    with pytest.raises(MslError, match="wrong-result"):
        context.run(program.generate_xml)
    context.run(install, check_result=False)
    assert context.run(program.generate_xml).count("<gpu ") == 2


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target": "nccl"}, "not 'nccl'"),
        ({"target": "mscclpp"}, "compile_program"),
        ({"check_result": "no"}, "True or False"),
    ],
)
def test_a_bad_option_is_named(options, words):
    with pytest.raises(MslError, match=words):
        install(**options)
