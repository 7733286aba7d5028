import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from msl import MslError, compile_program
from msl.backends.mscclpp.compiler import size_limits, stages
from msl.backends.mscclpp.verifier import verify
from msl.backends.mscclpp.verifier.expand import instruction_count
from tests.support.building import direct_alltoall, ring_allreduce
from tools.oracle.programs import random_program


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


@pytest.mark.parametrize(
    ("name", "limit", "next_pass"),
    [
        ("MAX_CHUNK_TRANSFERS", 11, "build_graph"),
        ("MAX_FILE_BYTES", 1500, "_lower"),
        ("MAX_FILE_BYTES", 2500, "_find_dependencies"),
        ("MAX_FILE_BYTES", 4000, "write_plan"),
        ("MAX_INSTRUCTIONS", 40, "_find_dependencies"),
        ("MAX_INSTRUCTIONS", 100, "write_plan"),
    ],
)
def test_a_plan_is_refused_once_a_count_shows_it_too_large(monkeypatch, name, limit, next_pass):
    monkeypatch.setattr(size_limits, name, limit)
    monkeypatch.delattr(stages, next_pass)
    with pytest.raises(MslError, match=r"over the .* that msl"):
        compile_program(direct_alltoall(4), target="mscclpp", max_bytes=1 << 30)


@settings(max_examples=25, phases=[Phase.generate])
@given(st.randoms(use_true_random=True), st.integers(10, 31), st.booleans())
def test_no_count_is_above_what_the_verifier_then_finds(rng, power, zero_copy):
    options = {"target": "mscclpp", "max_bytes": 3 << power - 1, "zero_copy": zero_copy}
    program, followed = random_program(rng, 4, shape="plain").program, []

    def counted(*arguments):
        followed.append(instruction_count(*arguments))
        return followed[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(verify, "instruction_count", counted)
        text = compile_program(program, **options).text
        patch.setattr(size_limits, "MAX_FILE_BYTES", len(text))
        patch.setattr(size_limits, "MAX_INSTRUCTIONS", max(followed))
        assert compile_program(program, **options).text == text
