"""What a page holds, held to the verifier and to plain readings of the same files."""

import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, compile_program
from msl.ir import values
from msl.loader.sources import load_executable
from msl.viewer import view
from msl.viewer.excerpt import ELSEWHERE, Excerpt
from msl.viewer.provenance import Provenance
from tests.support.handmade import block, local, step
from tests.viewer import pages
from tools.oracle.programs import random_program
from tools.oracle.xml_mutations import MUTATIONS

SEEDS = st.integers(0, 1 << 30)


def compiled_at_random(rng):
    case = random_program(rng, 5)
    return compile_program(case.program, target=case.targets[0])


def held(data, node):
    """The value of a node as the page's script reads it."""
    if (number := data["held"][node]) < 0:
        return None
    return values.sum_of(
        (rank, index)
        for ranks, index, times in data["values"][number]
        for low, high in data["rankSets"][ranks]
        for rank in list(range(low, high + 1)) * times
    )


def ancestors(provenance, node):
    found, left = set(), [node]
    while left:
        parents = set(provenance.nodes[left.pop()][1]) - found
        found |= parents
        left += parents
    return found


@settings(max_examples=25)
@given(SEEDS)
def test_steps_stand_after_what_they_need_and_outputs_are_the_verifiers(seed):
    loaded = load_executable(compiled_at_random(random.Random(seed)))
    record = Excerpt(loaded, "a", list(range(loaded.signature.ranks))).as_json()
    steps, edges, blocks = record["steps"], record["edges"], loaded.schedule.block_of_steps()
    assert not any(steps["stuck"])
    needs = list(zip(edges["source"], edges["target"], strict=True))
    first_step, sender = loaded.execution().operations.first_step, loaded.execution().sender
    messages = {
        pair
        for pair, kind in zip(needs, edges["kind"], strict=True)
        if record["edgeKinds"][kind] == "message"
    }
    assert messages == set(
        zip(first_step[sender][sender >= 0], first_step[sender >= 0], strict=True)
    )
    needs += [(row - 1, row) for row in range(1, len(blocks)) if blocks[row - 1] == blocks[row]]
    assert all(steps["column"][source] < steps["column"][target] for source, target in needs)
    data = record["data"]
    spans = [buffers["output"] for buffers in data["buffers"]]
    outputs = [[held(data, first + n) for n in range(count)] for first, count in spans]
    assert outputs == loaded.verifier.data(loaded.signature.inplace[0]).outputs


@settings(max_examples=25)
@given(SEEDS)
def test_leaving_ranks_out_keeps_the_routes_of_the_rest(seed):
    rng = random.Random(seed)
    loaded = load_executable(compiled_at_random(rng))
    dataflow, everyone = loaded.dataflow(), range(loaded.schedule.ranks)
    some = sorted(rng.sample(everyone, rng.randint(1, len(everyone))))
    whole, part = (Provenance(dataflow, ranks) for ranks in (everyone, some))
    for rank, buffers in zip(some, part.buffers, strict=True):
        for own, same in zip(buffers.output, whole.buffers[rank].output, strict=True):
            near, far = ancestors(part, own), ancestors(whole, same)
            for step_row, node in part.first_node.items():
                assert (node in near) == (whole.first_node[step_row] in far)
            # The inputs on the way back are exactly those in the value.
            value, sources = whole.nodes[same][0], (whole.nodes[node] for node in far)
            inputs = {values.origin(start) for start, parents in sources if not parents}
            assert value is None or inputs == set(values.terms(value))


def with_a_wild_number(xml, rng):
    names = "ngpus|nchunksperloop|id|send|recv|chan|srcoff|dstoff|cnt|depid|deps|s_chunks"
    place = rng.choice(list(re.finditer(rf' (?:{names})="(-?\d+)"', xml)))
    number = rng.choice((-(1 << 63), -5, -1, 0, 1, 2, 3, 70, 1 << 40, (1 << 63) - 1))
    return f"{xml[: place.start(1)]}{number}{xml[place.end(1) :]}"


@settings(max_examples=60)
@given(seed=SEEDS)
def test_any_file_that_the_verifier_can_read_is_drawn_with_its_findings(tmp_path_factory, seed):
    rng = random.Random(seed)
    xml = compiled_at_random(rng).xml
    for _ in range(rng.randint(1, 3)):
        xml = rng.choice((rng.choice(MUTATIONS), with_a_wild_number))(xml, rng)
    path = tmp_path_factory.getbasetemp() / "mutated.xml"
    path.write_text(xml)
    try:
        loaded = load_executable(path)
    except MslError:
        return
    [record] = pages.files_in(view(path).html)
    expected = [*loaded.faults, *loaded.diagnostics(None)]
    assert [f["code"] for f in record["findings"]] == [f.code for f in expected]
    assert (record["status"]["level"] == "fault") == bool(loaded.faults)
    assert not (loaded.verifier.execution and any(record["steps"]["stuck"]))
    if not loaded.verifier.fatal and not loaded.verifier.execution:
        assert any(record["steps"]["stuck"])


def test_a_deadlock_keeps_the_data_of_the_steps_before_it(script):
    text = local(
        block(step("cpy", dst="s0"), step("cpy", "s0", "s1", wait=(1, 0), hasdep=1)),
        block(step("cpy", dst="s2", wait=(0, 1), hasdep=1)),
    )
    [record] = pages.files_in(view(script(text, "a.xml"), show=[1]).html)
    assert record["steps"]["stuck"] == [0, 1, 1]
    first, *others = record["steps"]["node"]
    assert values.origin(held(record["data"], first)) == (1, 0) and others == [-1, -1]
    [finding] = [each for each in record["findings"] if each["level"] == "fault"]
    assert (finding["steps"], finding["missingRanks"]) == ([ELSEWHERE] * 2, [0])


def test_data_counted_twice_is_shown_so(script):
    text = local(block(step("cpy", dst="s0"), step("re", "s0")))
    [record] = pages.files_in(view(script(text, "a.xml")).html)
    assert held(record["data"], record["steps"]["node"][1]) == values.sum_of([(0, 0), (0, 0)])


@pytest.mark.parametrize(
    ("text", "places"), [(pages.UNMATCHED, [[0, 0], [1, 0]]), (pages.NO_SUCH_PEER, [[0, 0]])]
)
def test_a_fault_of_a_threadblock_names_it(script, text, places):
    [record] = pages.files_in(view(script(text, "a.xml")).html)
    assert record["findings"][0]["places"] == places


def test_a_warning_about_a_rank_names_it():
    page = view("allreduce_allpairs", arguments=["--instances", "16"], show="0")
    places = {each["code"]: each["places"] for each in pages.files_in(page.html)[0]["findings"]}
    assert places["resident-threadblocks"] == [[0, None]]
