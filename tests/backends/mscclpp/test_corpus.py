"""Every published plan gets the errors and the conditions that the corpus lists for it."""

import lzma
import re

import pytest

from msl.backends.mscclpp.reader import read_plan
from msl.backends.mscclpp.verifier.verify import PlanVerifier

LISTED_CONDITIONS = {
    "equal-offsets",
    "zero-offset",
    "equal-allocations",
    "first-context",
    "relaxed-exit",
    "empty-launch",
}
LARGEST_QUICK_FILE = 1 << 20


def rows(folder, columns):
    for line in (folder / "README.md").read_text().splitlines():
        cells = [cell.strip(" `*") for cell in line.split("|")[1:-1]]
        if len(cells) == columns and ".json" in cells[0]:
            yield cells


def load(path):
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def codes(data):
    findings = PlanVerifier(read_plan(data, "plan.json")).findings()
    errors = {finding.code for finding in findings if finding.is_fault}
    return errors, {finding.code for finding in findings} - errors


def listed_errors(outcome):
    return set(outcome.removesuffix(" (skew)").replace("result", "wrong-result").split(", ")) - {
        "ok"
    }


@pytest.fixture
def folder(shared):
    return shared / "corpus" / "mscclpp"


def test_published_plans(folder):
    expected, found = {}, {}
    for name, _, _, _, outcome, why in rows(folder, 6):
        data = load(folder / name)
        if len(data) > LARGEST_QUICK_FILE:
            continue
        errors, notes = codes(data)
        needs = re.search(r"Needs: ([^.]*)", why)
        listed = {words.replace(" ", "-") for words in needs[1].split(", ")} if needs else set()
        expected[name] = listed_errors(outcome), listed
        found[name] = errors, set() if errors else notes & LISTED_CONDITIONS
    assert len(found) > 90
    assert found == expected


def test_plans_that_show_each_trap(folder):
    listed = list(rows(folder, 4))
    assert len(listed) > 40
    found = {name: codes(load(folder / "handmade" / name))[0] for name, *_ in listed}
    assert found == {name: listed_errors(outcome) for name, verdict, *_ in listed}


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
    _, notes = codes(load(folder / "handmade" / f"{name}.json.xz"))
    assert (code in notes) == is_needed
