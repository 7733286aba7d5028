"""A compile verifies the schedule and not its text, so cutting the text must change nothing."""

import pytest

from msl import Buffer, Program, SendRecv, chunk, compile_program, fully_connected, load_program
from msl.backends.msccl.xml import writer
from msl.pipeline import executable_of


def with_idle_ranks():
    """The first, the middle and the last rank have a threadblock without steps."""
    with Program("idle", fully_connected(5), SendRecv(5, pairs=[(1, 3)])) as program:
        chunk(1, Buffer.input, 0).copy(3, Buffer.output, 0)
    return program


@pytest.mark.parametrize("steps_per_part", [1, 2, 7])
@pytest.mark.parametrize(
    "build", [with_idle_ranks, lambda: load_program("allreduce_allpairs", ["--ranks", "4"])]
)
def test_the_parts_make_up_the_same_text_however_short(monkeypatch, build, steps_per_part):
    schedule = executable_of(compile_program(build())).schedule
    head, steps, tail = writer.xml_parts(schedule)
    monkeypatch.setattr(writer, "_STEPS_PER_PART", steps_per_part)
    parts = list(writer.xml_parts(schedule))
    assert "".join(parts) == head + steps + tail
    assert len(parts) > 3 or len(schedule.steps) < steps_per_part
