"""Every published plan gets the errors and the conditions that the corpus lists for it."""

import pytest

from msl.backends.mscclpp.reader import read_plan
from msl.backends.mscclpp.verifier.verify import PlanVerifier
from tools.plan_corpus import LARGE_FILE_BYTES, published_plans, read_plan_file, trap_plans

LISTED_CONDITIONS = {
    "equal-offsets",
    "zero-offset",
    "equal-allocations",
    "first-context",
    "relaxed-exit",
    "empty-launch",
}


def codes(data):
    findings = PlanVerifier(read_plan(data, "plan.json")).findings()
    errors = {finding.code for finding in findings if finding.is_fault}
    return errors, {finding.code for finding in findings} - errors


@pytest.fixture
def folder(shared):
    return shared / "corpus" / "mscclpp"


def test_published_plans(folder):
    expected, found = {}, {}
    for listed in published_plans(folder):
        data = listed.read()
        if len(data) > LARGE_FILE_BYTES:
            continue
        errors, notes = codes(data)
        expected[listed.path.name] = listed.errors, listed.conditions
        found[listed.path.name] = errors, set() if errors else notes & LISTED_CONDITIONS
    assert len(found) > 90
    assert found == expected


def test_plans_that_show_each_trap(folder):
    plans = list(trap_plans(folder))
    assert len(plans) > 40
    found = {listed.path.name: codes(listed.read())[0] for listed in plans}
    assert found == {listed.path.name: listed.errors for listed in plans}


@pytest.mark.parametrize(
    ("name", "code", "is_needed"),
    [
        ("trap6_memory_put_different_offsets", "equal-offsets", True),
        ("trap6_port_put_equal_non_zero_offsets", "zero-offset", True),
        ("trap7_port_ppkt_new_buffers_each_call", "first-context", True),
        ("trap7_port_rppkt_new_buffers_each_call", "first-context", False),
        ("double_scratch_allocations_of_different_sizes", "equal-allocations", True),
        ("the_same_with_reuse_resources", "equal-allocations", False),
        ("reuse_resources_remote_output_new_buffers", "same-buffers", True),
        ("staged_push_two_shot", "same-size", True),
        ("staged_pull_two_shot", "same-size", False),
        ("one_shot_8", "same-size", False),
    ],
)
def test_a_caller_that_breaks_a_sound_plan_was_warned(folder, name, code, is_needed):
    _, notes = codes(read_plan_file(folder / "handmade" / f"{name}.json.xz"))
    assert (code in notes) == is_needed
