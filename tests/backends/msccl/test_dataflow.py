"""The Dataflow of MSCCL XML, held to the verifier's own columns."""

import random

from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, compile_program
from msl.ir import dataflow as flow
from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.loader.sources import load_executable
from tests.support.handmade import block, local, step
from tools.oracle.programs import random_program
from tools.oracle.xml_mutations import MUTATIONS

SEEDS = st.integers(0, 1 << 30)


def compiled_at_random(rng):
    case = random_program(rng, 5)
    return compile_program(case.program, target=case.targets[0])


def symbolic_outputs(dataflow):
    slots = dataflow.slots()
    memory = flow.SymbolicMemory(slots, slots.initial_contents(), values.add)
    flow.interpret(dataflow.instructions(), memory, {})
    return [memory.cells[slots.span(rank, OUTPUT)] for rank in range(slots.collective.ranks)]


def assert_order_respects_edges(dataflow):
    time = {operation: at for at, operation in enumerate(dataflow.order.tolist())}
    edges = dataflow.edges
    for source, target, is_broken in zip(edges.source, edges.target, edges.is_broken, strict=True):
        assert target not in time or (not is_broken and time[source] < time[target])


@settings(max_examples=25)
@given(SEEDS)
def test_interpreting_a_dataflow_gives_the_verifiers_outputs(seed):
    file = load_executable(compiled_at_random(random.Random(seed)))
    for inplace in file.signature.inplace:
        dataflow = file.dataflow(inplace)
        assert sorted(dataflow.order) == list(range(len(file.schedule.steps)))
        assert_order_respects_edges(dataflow)
        assert symbolic_outputs(dataflow) == file.verifier.data(inplace).outputs
        dataflow.order = flow.topological_order(len(dataflow.operations), dataflow.edges)
        assert symbolic_outputs(dataflow) == file.verifier.data(inplace).outputs


@settings(max_examples=40)
@given(seed=SEEDS)
def test_a_broken_file_has_a_dataflow_as_far_as_it_runs(tmp_path_factory, seed):
    rng = random.Random(seed)
    xml = compiled_at_random(rng).xml
    for _ in range(rng.randint(1, 3)):
        xml = rng.choice(MUTATIONS)(xml, rng)
    path = tmp_path_factory.getbasetemp() / "mutated.xml"
    path.write_text(xml)
    try:
        file = load_executable(path)
    except MslError:
        return
    dataflow = file.dataflow()
    assert_order_respects_edges(dataflow)
    if not file.verifier.fatal:
        runs_to_its_end = len(dataflow.order) == len(dataflow.operations)
        assert runs_to_its_end == bool(file.verifier.execution)
    if dataflow.collective:
        assert len(symbolic_outputs(dataflow)) == file.signature.ranks


def test_a_deadlock_leaves_out_the_steps_that_never_run(script):
    text = local(
        block(step("cpy", dst="s0"), step("cpy", "s0", "s1", wait=(1, 0), hasdep=1)),
        block(step("cpy", dst="s2", wait=(0, 1), hasdep=1)),
    )
    dataflow = load_executable(script(text, "a.xml")).dataflow()
    [first] = [each for each in dataflow.instructions() if each.rank == 1]
    assert (first.sources, first.destinations) == (((1, INPUT, 0),), ((1, SCRATCH, 0),))
    edges = dataflow.edges
    waits = edges.take((edges.kind == flow.WAIT_EDGE) & (edges.target >= first.operation))
    assert (waits.target - first.operation).tolist() == [1, 2]
    assert (waits.source - first.operation).tolist() == [2, 1]


def test_a_finding_about_a_threadblock_names_it_in_a_field(script):
    text = local(block(step("cpy"))).replace('chan="0"', 'chan="9"')
    [fault] = [f for f in load_executable(script(text, "a.xml")).faults if "chan" in str(f)]
    assert (fault.steps, fault.places) == ((), ((0, 0),))
