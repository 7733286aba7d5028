"""The graph of values does not depend on how finely a program cuts its buffers."""

import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from msl.backends.mscclpp.compiler.stages import compile_plan
from msl.backends.target import CompileOptions
from msl.lang.program import trace_of
from tools.oracle.programs import random_program


@settings(max_examples=15, deadline=None)
@given(
    st.integers(0, 1000),
    st.sampled_from(["AllReduce", "AllGather", "ReduceScatter", "AllToAll"]),
    st.integers(2, 3),
)
def test_cutting_every_chunk_alike_leaves_the_plan_as_it_is(seed, collective, parts):
    case = random_program(random.Random(seed), 3, collective=collective, shape="plain")
    trace = trace_of(case.program)
    columns = "count", "src_offset", "dst_offset", "base_offset"
    moves = trace.moves.replace(**{name: getattr(trace.moves, name) * parts for name in columns})
    finer = replace(trace, collective=trace.collective.replicated(parts), moves=moves)
    options = CompileOptions("mscclpp")
    assert compile_plan(finer, options).text == compile_plan(trace, options).text
