"""The attempts that the fit loop skips on a large program would have ended in the same file."""

import pytest

from msl import compile_program, torus
from msl.backends.msccl.compiler import fit, scheduler
from msl.synthesis import synthesize


@pytest.fixture(scope="module")
def irregular():
    return synthesize("allgather", torus(4, 4, 4), method="greedy", chunks=1)


def test_a_crowded_attempt_is_stopped_early(irregular, monkeypatch):
    monkeypatch.setattr(fit, "resident_threadblocks", lambda topology: 16)
    finished, assemble = [], scheduler.assemble
    monkeypatch.setattr(scheduler, "assemble", lambda *a: finished.append(1) or assemble(*a))
    in_full = compile_program(irregular.program()).xml
    attempts = len(finished)
    finished.clear()
    monkeypatch.setattr(fit, "_MANY_MOVES", 0)
    assert compile_program(irregular.program()).xml == in_full
    assert len(finished) < attempts
