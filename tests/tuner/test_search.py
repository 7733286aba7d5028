"""The search finds what trying everything would, and only what is safe."""

from math import inf

import pytest

from msl import fully_connected, load_topology, ring
from msl.backends.msccl.targets import AZURE, MSCCL, RCCL
from msl.backends.registry import target_named
from msl.ir.collectives import COLLECTIVES
from msl.lang.program import trace_of
from msl.library.names import library_names
from msl.pipeline import compile_trace
from msl.support.deadline import Deadline
from msl.topology.physical import MachineTopology
from msl.tuner.calls import EITHER, IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.candidates import QUICK, THOROUGH, Effort, library_candidates
from msl.tuner.estimates import Estimator, families
from msl.tuner.evaluate import Evaluation, evaluate, safe_protocols, score
from msl.tuner.plans import PlanForm
from msl.tuner.recipes import Recipe
from msl.tuner.search import Scores, search
from msl.tuner.stand_ins import stand_in
from msl.tuner.time_limit import TimeLimit
from tests.tuner.conftest import recipe

A100, MI300X = load_topology("dgx_a100"), load_topology("mi300x")
SIZES = tuple(1 << power for power in range(6, 28, 3))
ALL = "Simple", "LL", "LL128"


def test_pruning_skips_most_simulations_and_loses_no_winner():
    calls = Calls("allgather", A100, AZURE, IN_PLACE, SIZES)
    scores = search(calls, effort=THOROUGH, ceilings=dict.fromkeys(SIZES, inf))
    every = [score(candidate.recipe, calls) for candidate in scores.candidates]
    best = [scores.ranked(size)[0].time_us for size in SIZES]
    assert best == [min(times) for times in zip(*every, strict=True)]
    simulated = sum(len(evaluation.times) for evaluation in scores.evaluations.values())
    assert 2 * simulated < sum(time < inf for times in every for time in times)
    assert 2 * sum(each.is_built for each in scores.evaluations.values()) < len(every)


@pytest.mark.parametrize(
    "collective", ["allreduce", "allgather", "reduce_scatter", "alltoall", "broadcast", "gather"]
)
@pytest.mark.parametrize("topology", [fully_connected(6), fully_connected(2).joined(3)], ids=str)
def test_every_outline_has_the_chunks_of_its_file(collective, topology):
    for name, options, chunks, *_ in families(collective, topology):
        program = recipe(name, topology, placement=OUT_OF_PLACE, **options).program()
        assert chunks == program.collective.chunks_per_loop


@pytest.mark.parametrize("collective", ["allreduce", "allgather", "reduce_scatter", "alltoall"])
def test_no_file_is_below_the_floor_of_its_family(collective):
    machine = A100.joined(3)
    calls = Calls(collective, machine, AZURE, OUT_OF_PLACE, (3 << 8, 3 << 22))
    estimator, nearest = Estimator(machine), 0.0
    for family in families(collective, machine):
        if any(stage.is_fan_out for stage in family.stages):
            options = family.options | {"protocol": "LL", "instances": 2}
            times = score(recipe(family.name, machine, placement=OUT_OF_PLACE, **options), calls)
            for size, time in zip(calls.sizes, times, strict=True):
                nearest = max(nearest, estimator.floor(family, "LL", 2, calls.printed(size)) / time)
    assert 0.4 < nearest <= 1


@pytest.mark.parametrize(
    ("target", "form"), [("azure", None), ("mscclpp", PlanForm(packets=True))], ids=["xml", "plan"]
)
def test_copies_of_one_instance_bound_the_time_of_several_closely(target, form):
    machine, sizes = A100.joined(2), (1 << 20, 1 << 22)
    options = {"within": "allpairs", "protocol": "LL", "instances": 4}
    wide = recipe("allreduce_hierarchical", machine, target, **options)._replace(form=form)
    calls = Calls("allreduce", machine, target_named(target), IN_PLACE, sizes)
    one = stand_in(wide.with_instances(1), sizes[-1], calls)
    for size, time in zip(sizes, score(wide, calls), strict=True):
        assert 0.7 * time < one.floors(wide, calls, {size: inf})[size] <= time


def test_a_shared_trace_gives_the_file_of_the_algorithm_itself():
    machine = fully_connected(2).joined(2)
    for name, options, *_ in families("allreduce", machine):
        own = recipe(name, machine, **options, protocol="Simple", instances=3)
        trace, settings = own.traced(0, 1 << 20)
        direct = trace_of(own.program())
        assert compile_trace(trace, settings).text == compile_trace(direct, settings).text


def test_what_cannot_beat_its_ceiling_is_not_built():
    calls = Calls("allgather", load_topology("dgx_h100", 128), AZURE, IN_PLACE, (2_048_002_048,), 2)
    [long] = [each for each in library_candidates(calls, Effort(2, 100_000)) if each.hope]
    scores = Scores(calls, [long], ceilings={2_048_002_048: 1e4}, max_loss=1.0)
    assert all(scores.waves(lambda tasks: map(pytest.fail, tasks), lambda _: None, Deadline()))
    assert scores.evaluations[long.recipe].floors[2_048_002_048] >= 1e4


def test_a_time_limit_leaves_time_to_write_the_best_files():
    scores = search(Calls("allgather", A100, AZURE, IN_PLACE, (1 << 16,)))
    best = scores.ranked(1 << 16)[0].recipe
    limit = TimeLimit(1000)
    limit.searches, scores.stock[1 << 16] = [scores], inf
    assert limit.seconds_left > 900
    scores.evaluations[best] = scores.evaluations[best]._replace(seconds_to_write=1200)
    assert limit.has_passed()


def test_the_tuner_knows_every_library_algorithm():
    machines = fully_connected(6), fully_connected(2).joined(3)
    tuned = {
        family.name
        for collective in COLLECTIVES
        for machine in machines
        for family in families(collective, machine)
    }
    # A file for sends would capture those to every peer, so no bundle has one.
    wanted = {name for name in library_names() if not name.startswith("sendrecv")}
    assert wanted <= tuned, f"add {wanted - tuned} to `families` in msl/tuner/estimates.py"


def test_a_quick_search_of_many_ranks_compiles_little():
    calls = Calls("allreduce", load_topology("dgx_h100", 32), AZURE, IN_PLACE, (1 << 28,))
    chosen = [each.recipe.source for each in library_candidates(calls, QUICK)]
    assert chosen[0] == "allreduce_hierarchical"
    assert len(chosen) <= QUICK.recipes and "allreduce_ring" not in chosen


def test_a_recipe_is_scored_on_other_machines():
    def time(topology, size=1 << 24, **options):
        calls = Calls("allreduce", topology, AZURE, IN_PLACE, (size,))
        return score(recipe(topology=A100, **options), calls)[0]

    assert time(A100) < time(load_topology("pcie8")) < inf
    assert time(A100, size=16) == inf  # 4 elements do not make 8 chunks
    assert time(ring(8)) == inf
    assert time(A100, protocol="LL128") < time(MI300X, protocol="LL128") == inf


@pytest.mark.parametrize(
    ("collective", "topology", "target", "protocols"),
    [
        ("allreduce", A100, MSCCL, ALL),
        ("allreduce", A100.joined(2), AZURE, ALL),
        ("broadcast", A100, AZURE, ALL),
        ("broadcast", A100.joined(2), AZURE, ("LL", "LL128")),
        ("reduce", fully_connected(4), AZURE, ("LL",)),
        ("allreduce", load_topology("dgx_h100"), AZURE, ALL),
        ("allreduce", load_topology("dgx_h100"), MSCCL, ("Simple", "LL")),
        ("allreduce", load_topology("pcie8"), AZURE, ("Simple", "LL")),
        ("allreduce", MI300X, RCCL, ("Simple", "LL")),
    ],
)
def test_only_safe_protocols_are_tried(collective, topology, target, protocols):
    assert safe_protocols(Calls(collective, topology, target, EITHER, ()), ALL) == list(protocols)


def test_ll128_may_not_fall_back_on_pcie():
    dgx1 = load_topology("dgx1")
    calls = Calls("allreduce", dgx1, AZURE, IN_PLACE, (1 << 20,))
    assert "over PCIe" in evaluate(recipe(topology=dgx1, protocol="LL128"), calls, {}).rejection
    assert not evaluate(recipe("allreduce_ring", dgx1, protocol="LL128"), calls, {}).rejection


def test_every_threadblock_must_be_resident():
    small = MachineTopology(A100.machine._replace(multiprocessors=20))
    calls = Calls("allreduce", small, AZURE, IN_PLACE, (1 << 26,))
    assert "has 20" in evaluate(recipe(topology=small, instances=4), calls, {}).rejection
    ranked = search(calls, effort=Effort(12, 1 << 20)).ranked(1 << 26)
    assert ranked
    for each, _ in ranked:
        assert each.build(0, 1 << 26).xml.count("<tb ") <= 20 * 8


def test_threadblocks_that_would_hang_on_large_sizes_still_compete_on_small_ones():
    sizes = 1 << 23, 1 << 30
    paired = recipe(topology=MI300X, target="rccl", protocol="Simple", shards=8, paired=True)
    calls = Calls("allreduce", MI300X, RCCL, IN_PLACE, sizes)
    evaluation = evaluate(paired, calls, dict.fromkeys(sizes, inf), explore=True)
    assert (evaluation.intact_up_to, list(evaluation.times)) == (1 << 23, [1 << 30])
    small, large = score(paired._replace(limit=1 << 23), calls)
    assert small < large == inf


def test_a_time_limit_starts_no_plan_that_would_overrun_it():
    calls = Calls("allreduce", A100.joined(2), target_named("mscclpp"), IN_PLACE, (1 << 10,))
    first, *_, second = library_candidates(calls, QUICK)
    scores = Scores(calls, [first, second._replace(transfers=10**9)])

    def evaluator(tasks):
        return (Evaluation({1 << 10: 1.0}, {}) for _ in tasks)

    assert all(scores.waves(evaluator, lambda _: None, Deadline(1000)))
    assert list(scores.evaluations) == [first.recipe] and scores.timed_out


def test_a_candidate_is_built_once_however_often_it_is_evaluated(monkeypatch):
    built, traced = [], Recipe.traced
    monkeypatch.setattr(Recipe, "traced", lambda *a: built.append(a[0]) or traced(*a))
    calls = Calls("allreduce", fully_connected(4), AZURE, IN_PLACE, SIZES)
    recipes = [recipe(topology=calls.topology, instances=count) for count in (1, 2, 4, 8)]
    for size in SIZES[-2:]:
        assert all(evaluate(each, calls, {size: inf}).times[size] > 0 for each in recipes)
    assert built == recipes
