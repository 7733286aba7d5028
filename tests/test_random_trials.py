"""A sample of the trials that tools/fuzz.py runs at length."""

import random

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from msl import compile_program
from msl.library.names import library_algorithm
from tools.oracle import trials

RANDOMS = st.randoms(use_true_random=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("trials")


# In these, a run of reduces takes on a wait for a step that is later than the run's first.
@example(random.Random(4923))
@example(random.Random(6059))
@settings(max_examples=60)
@given(RANDOMS)
def test_irregular_programs_compile_to_sound_files_on_every_target(folder, rng):
    assert trials.program_trial(rng, folder)


@settings(max_examples=20)
@given(RANDOMS)
def test_the_verifier_agrees_with_the_interpreter_on_changed_files(folder, rng):
    assert trials.mutation_trial(rng, folder)


@pytest.mark.parametrize("name", ["broadcast_chain", "reduce_chain"])
def test_the_trials_learn_the_root_of_a_file(folder, name):
    path = folder / "rooted.xml"
    path.write_text(compile_program(library_algorithm(name)(4, root=2)).xml)
    assert trials.inferred_root(path, "msccl") == 2


@settings(max_examples=15)
@given(RANDOMS)
def test_damaged_text_never_crashes_the_reader(folder, rng):
    assert trials.text_trial(rng, folder)
