"""Worker processes give results in order, keep a family together, and report their failures."""

import os

import pytest

from msl import MslError, fully_connected
from msl.backends.msccl.targets import AZURE
from msl.tuner import workers
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.evaluate import EvaluationTask
from tests.tuner.conftest import recipe

FOUR = fully_connected(4)
CALLS = Calls("allreduce", FOUR, AZURE, IN_PLACE, (1024,))


def tasks_for(name, *instances, placement=IN_PLACE):
    recipes = (recipe(name, FOUR, placement=placement, instances=count) for count in instances)
    return [EvaluationTask(each, CALLS, {}) for each in recipes]


def test_the_variants_of_an_algorithm_go_to_one_process(monkeypatch):
    monkeypatch.setattr(workers, "evaluate", lambda recipe, *_: (str(recipe), os.getpid()))
    first = tasks_for("allreduce_ring", 1, 2) + tasks_for("allreduce_allpairs", 1, 2)
    second = tasks_for("allreduce_allpairs", 4, placement=OUT_OF_PLACE)
    second += tasks_for("allreduce_ring", 4)
    with workers.evaluator_pool([CALLS], 3) as evaluator:
        names, processes = zip(*evaluator(first), *evaluator(second), strict=True)
    assert list(names) == [str(task.recipe) for task in first + second]
    ring, all_pairs = processes[0], processes[2]
    assert processes == (ring, ring, all_pairs, all_pairs, all_pairs, ring)
    assert len({ring, all_pairs, os.getpid()}) == 3


def test_a_batch_that_is_given_up_leaves_nothing_to_the_next(monkeypatch):
    monkeypatch.setattr(workers, "evaluate", lambda recipe, *_: recipe.instances)
    with workers.evaluator_pool([CALLS], 2) as evaluator:
        next(evaluator(tasks_for("allreduce_ring", 1, 2) + tasks_for("allreduce_allpairs", 3, 4)))
        assert list(evaluator(tasks_for("allreduce_allpairs", 5, 6))) == [5, 6]


@pytest.mark.parametrize(
    ("failing", "raised", "words"),
    [(lambda *_: os._exit(9), MslError, "process died"), (lambda *_: {}[7], KeyError, "7")],
)
def test_a_failure_in_a_worker_reaches_the_caller(monkeypatch, failing, raised, words):
    monkeypatch.setattr(workers, "evaluate", failing)
    with pytest.raises(raised, match=words), workers.evaluator_pool([CALLS], 2) as evaluator:
        list(evaluator(tasks_for("allreduce_ring", 1)))
