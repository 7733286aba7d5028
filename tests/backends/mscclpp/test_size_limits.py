import pytest

from msl import MslError, compile_program
from msl.backends.mscclpp.compiler import size_limits, stages
from tests.support.building import direct_alltoall, ring_allreduce


@pytest.mark.parametrize(
    "build",
    [lambda: ring_allreduce(4), lambda: ring_allreduce(4, protocol="LL", instances=2)],
)
def test_a_plan_of_exactly_the_limit_is_not_refused(monkeypatch, build):
    text = compile_program(build(), target="mscclpp").text
    monkeypatch.setattr(size_limits, "MAX_FILE_BYTES", len(text))
    assert compile_program(build(), target="mscclpp").text == text
    monkeypatch.setattr(size_limits, "MAX_FILE_BYTES", len(text) - 1)
    with pytest.raises(MslError, match="that msl verifies"):
        compile_program(build(), target="mscclpp")


@pytest.mark.parametrize(("limit", "next_pass"), [(400, "_lower"), (2000, "write_plan")])
def test_a_plan_is_refused_once_a_count_shows_it_too_long(monkeypatch, limit, next_pass):
    monkeypatch.setattr(size_limits, "MAX_FILE_BYTES", limit)
    monkeypatch.delattr(stages, next_pass)
    with pytest.raises(MslError, match="that msl verifies"):
        compile_program(direct_alltoall(4), target="mscclpp")
