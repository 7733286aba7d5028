"""A seeded sample of tools/sweep_library.py, and what every library algorithm must do."""

import inspect
from fractions import Fraction

import pytest

from msl import MslError, Topology, compile_program, ring
from msl.backends.msccl.targets import RCCL
from msl.lang.program import trace_of
from msl.library.names import library_algorithm, library_names
from msl.pipeline import executable_of
from tests.support.language import refused
from tools.oracle import sweep
from tools.oracle.xml_interpreter import explain

every_algorithm = pytest.mark.parametrize("name", library_names())


@every_algorithm
def test_a_sample_has_the_docstring_s_costs(name):
    for case in sweep.cases(name, sample=4):
        print(case)
        sweep.check(case)


@every_algorithm
def test_it_compiles_with_no_arguments(mslc, name):
    outcome = mslc("compile", name)
    assert outcome.header["name"] == name
    assert set(outcome.codes("warning")) <= {"fixed-root", "fixed-peers", "written-as-custom"}
    assert explain(outcome.out, runs=1) == []


@every_algorithm
def test_it_takes_a_topology(mslc, name):
    assert mslc("compile", name, "--topology", "fully_connected(6)").header["ngpus"] == "6"


@every_algorithm
def test_it_serves_a_single_rank(name):
    [size] = sweep.sizes(name, [1])
    for inplace in False, True:
        compile_program(sweep.Combination(name, size, inplace=inplace).program())


@every_algorithm
def test_a_missing_link_is_named_with_a_remedy(name):
    with refused("no-link", "add that link") as caught:
        library_algorithm(name)(topology=Topology("islands", [[0] * 4] * 4))
    assert "islands" in caught.value.diagnostics[0].message


def test_the_remedy_is_an_algorithm_that_fits():
    with refused("no-link", "use broadcast_chain"):
        library_algorithm("broadcast_binomial_tree")(topology=ring(6))


@every_algorithm
def test_the_docstring_has_the_cost_and_the_algorithm_s_own_parameters(name):
    function = library_algorithm(name)
    common = {"ranks", "nodes", "gpus_per_node", "instances", "protocol", "inplace", "topology"}
    own = set(inspect.signature(function).parameters) - common
    assert "Cost for" in function.__doc__
    assert [parameter for parameter in own if f"`{parameter}`" not in function.__doc__] == []


@pytest.mark.parametrize("costs", [(2, Fraction(3, 4)), (0, Fraction(3, 4)), (1, Fraction(1))])
def test_the_sweep_notices_a_wrong_formula(monkeypatch, costs):
    monkeypatch.setitem(sweep.COSTS, "alltoall_direct", lambda ranks: costs)
    with pytest.raises(AssertionError):
        sweep.check(sweep.Combination("alltoall_direct", (4,)))


def test_messages_cut_out_of_place_can_have_a_shorter_chain_than_the_rounds():
    case = sweep.Combination("reduce_scatter_bruck", (14,), instances=40)
    traces = (trace_of(case._replace(inplace=inplace).program()) for inplace in (True, False))
    assert list(map(sweep.data_hops, traces)) == [4, 3]
    assert "shared threadblocks" in sweep.check(case)


def test_instances_take_more_turns_if_only_their_threadblocks_pass_the_limit_on_elements():
    case = sweep.Combination("alltoall_bruck", (32,), 40, "LL", target="azure")
    compiled = compile_program(case.program(), target="azure")
    [joined] = (each for each in compiled.warnings if each.code == "instances-joined")
    assert "40 instances take turns in 10 sets" in joined.message
    assert joined.details[0].endswith("and steps for 40 instances, but azure allows 4,062")
    with pytest.raises(MslError, match="for 41 instances, but azure allows 4,062"):
        compile_program(case._replace(instances=41).program(), target="azure")


@pytest.mark.parametrize(
    ("name", "ranks", "instances", "threadblocks"),
    [("scatter_direct", 16, 236, 15), ("alltoall_bruck", 8, 160, 6)],
)
def test_instances_are_placed_together_rather_than_in_more_turns(
    name, ranks, instances, threadblocks
):
    built = library_algorithm(name)(ranks=ranks, instances=instances)
    compiled = compile_program(built, target="azure")
    assert "serialized" not in {each.code for each in compiled.warnings}
    assert executable_of(compiled).schedule.peak_threadblocks() == threadblocks


@pytest.mark.parametrize(("ranks", "limit"), [(65, None), (66, "threadblocks")])
def test_only_a_limit_that_is_really_exceeded_excuses_an_error(ranks, limit):
    trace = trace_of(sweep.Combination("alltoall_direct", (ranks,), instances=4).program())
    assert sweep.exceeded_limit(trace, RCCL) == limit
