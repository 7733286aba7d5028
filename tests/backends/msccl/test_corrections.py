"""Repair of files whose header, waits or copies are faulty, but whose meaning can be inferred."""

import re
from itertools import permutations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import MslError, chunk, compile_program, repair_file, verify_file
from msl.ir import values
from msl.ir.collectives import COLLECTIVES, OUTPUT, Rooted
from tests.support.building import IN, OUT, codes, program
from tests.support.handmade import block, local, step, swap_and_add, two_ranks
from tools.oracle.xml_interpreter import faults

RANKS, ROOT = 3, 2


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("corrections") / "old.xml"

    def save(xml):
        path.write_text(xml)
        return path

    return save


def direct(name, inplace, target="rccl", own_copies=True):
    """The XML of a collective in which each term goes straight to its rank, through scratch."""
    kind = COLLECTIVES[name]
    collective = (
        kind(RANKS, 2, inplace, ROOT) if issubclass(kind, Rooted) else kind(RANKS, 2, inplace)
    )
    with program(collective) as built:
        staged = {
            (rank, index): [
                chunk(source, IN, offset).copy(rank, "staged")
                for source, offset in values.terms(value)
                if own_copies or source != rank
            ]
            for rank in range(RANKS)
            for index, value in enumerate(collective.ends_with(rank))
            if value and collective.provides(rank, OUTPUT)
        }
        for (rank, index), terms in staged.items():
            for number, term in enumerate(terms):
                if number == 0:
                    term.copy(rank, OUT, index)
                else:
                    chunk(rank, OUT, index).reduce(term)
    return compile_program(built, target=target, one_placement=True, check_result=own_copies).xml


def without(xml, *attributes):
    for name in attributes:
        xml = re.sub(rf' {name}="[^"]*"', "", xml, count=1)
    return xml


def relabelled(xml, coll):
    return re.sub(r'coll="\w+"', f'coll="{coll}"', xml)


def header(xml, *names):
    return [re.search(rf' {name}="(\w+)"', xml)[1] for name in names]


def details(path, target):
    findings = verify_file(path, target=target).findings[target]
    return " ".join(detail for finding in findings for detail in finding.diagnostic.details)


@settings(max_examples=10)
@given(
    st.sampled_from(list(COLLECTIVES)),
    st.booleans(),
    st.sets(st.sampled_from(["ngpus", "coll", "nchunksperloop", "proto"]), min_size=1),
)
def test_missing_attributes_are_inferred_and_named(saved, name, inplace, missing):
    whole = direct(name, inplace)
    path = saved(without(whole, *missing))
    assert verify_file(path).sound_on == ()
    compiled = repair_file(path, target="rccl")
    names = "ngpus", "coll", "nchunksperloop", "proto", "inplace"
    assert header(compiled.xml, *names) == header(whole, *names)
    assert faults(compiled.xml, "rccl", root=ROOT, runs=1) == set()
    said = " ".join(each.message for each in compiled.warnings if each.code == "inferred")
    assert all(f"lacks {attribute}" in said for attribute in missing)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", ["allreduce", "allgather", "reduce_scatter"])
def test_a_missing_placement_is_the_one_that_the_steps_are_right_for(saved, name, inplace):
    compiled = repair_file(saved(without(direct(name, inplace), "inplace", "outofplace", "coll")))
    assert header(compiled.xml, "coll", "inplace") == [name, str(int(inplace))]
    assert any("placement" in warning.message for warning in compiled.warnings)


def test_a_file_without_coll_that_computes_nothing_standard_is_not_passed_off_as_custom(saved):
    with pytest.raises(MslError, match="compute no standard collective"):
        repair_file(saved(without(swap_and_add().replace('"re"', '"cpy"'), "coll")))


def test_misspelled_names_are_read_and_said(saved):
    compiled = repair_file(saved(swap_and_add(coll="AllReduce", proto="ll")))
    assert header(compiled.xml, "coll", "proto") == ["allreduce", "LL"]
    assert codes(compiled).count("inferred") == 2


@pytest.mark.parametrize("name", COLLECTIVES)
def test_a_standard_collective_labelled_custom_gets_its_name(saved, name):
    # For msccl, gather, scatter and an in-place alltoall are written with a custom call's buffers.
    inplace = name in ("gather", "scatter", "alltoall", "allreduce")
    compiled = repair_file(
        saved(relabelled(direct(name, inplace, "msccl"), "custom")), target="rccl"
    )
    assert header(compiled.xml, "coll") == [name.replace("_", "")]
    assert faults(compiled.xml, "rccl", root=ROOT, runs=1) == set()
    assert "inferred" in codes(compiled)


def test_custom_stays_where_the_caller_would_notice_a_change(saved):
    path = saved(relabelled(direct("allgather", False), "custom"))
    for target, label in ("msccl", 'coll="custom"'), ("mscclpp", '"custom"'):
        compiled = repair_file(path, target=target)
        assert label in compiled.text
        assert "standard-collective" in codes(compiled)


def test_a_custom_file_whose_steps_only_make_sense_as_an_allgather_is_one(saved):
    def blocks(own):
        talking = block(step("s", f"o{own}"), step("r", dst=f"o{1 - own}"), talks=True)
        return talking, block(step("cpy", "i0", f"o{own}"))

    xml = local(*blocks(0), other=blocks(1), chunks=2).replace('i_chunks="2"', 'i_chunks="1"')
    compiled = repair_file(saved(xml), target="msccl")
    assert header(compiled.xml, "coll", "inplace") == ["allgather", "1"]
    assert faults(compiled.xml) == set()


@pytest.mark.parametrize("name", ["allreduce", "allgather", "reduce_scatter"])
@pytest.mark.parametrize("stated", [1, 12])
def test_a_wrong_nchunksperloop_is_corrected_from_the_buffers(saved, name, stated):
    whole = direct(name, False)
    path = saved(re.sub(r'nchunksperloop="\d+"', f'nchunksperloop="{stated}"', whole))
    compiled = repair_file(path, target="rccl")
    assert header(compiled.xml, "nchunksperloop") == header(whole, "nchunksperloop")
    assert f"nchunksperloop is {stated}" in compiled.warnings[0].message


def test_a_prefix_sum_is_not_taken_for_a_reduce(saved):
    first = block(step("s"), step("cpy", dst="o0"), talks=True)
    second = block(step("rrc", dst="o0"), talks=True)
    path = saved(local(first, other=[second], inplace=0, outofplace=1))
    with pytest.raises(MslError, match="does not load custom"):
        repair_file(path, target="azure")


@pytest.mark.parametrize(
    ("actual", "claimed"),
    list(permutations(["allreduce", "allgather", "reduce_scatter", "alltoall"], 2))[::2],
)
def test_a_mislabelled_file_is_faulty_and_says_what_it_computes(saved, actual, claimed):
    path = saved(relabelled(direct(actual, False), claimed.replace("_", "")))
    assert verify_file(path).sound_on == ()
    assert f'only `coll` is wrong: write coll="{actual.replace("_", "")}"' in details(path, "rccl")
    with pytest.raises(MslError, match=f"computes an? {actual}"):
        repair_file(path, target="rccl")


def test_a_wrong_placement_is_named(saved):
    assert 'write inplace="1"' in details(saved(swap_and_add(inplace=0, outofplace=1)), "azure")


def test_a_file_that_is_just_wrong_gets_no_advice(saved):
    assert "computes" not in details(saved(swap_and_add().replace('"re"', '"cpy"')), "azure")


@pytest.mark.parametrize("name", ["allgather", "alltoall", "broadcast"])
def test_the_copy_of_each_ranks_own_block_is_added(saved, name):
    path = saved(direct(name, False, own_copies=False))
    assert "adds those copies" in details(path, "rccl")
    compiled = repair_file(path, target="rccl")
    assert faults(compiled.xml, "rccl", root=ROOT, runs=1) == set()
    assert "repaired" in codes(compiled)
    assert "partial-result" in codes(repair_file(path, target="rccl", check_result=False))


EXCHANGE = block(step("s"), step("r", dst="s0"), step("re", "s0"), talks=True)


def test_a_copy_onto_itself_is_left_out(saved):
    path = saved(two_ranks(EXCHANGE, block(step("cpy", dst="o0"))))
    assert verify_file(path).sound_on == ()
    compiled = repair_file(path)
    assert faults(compiled.xml) == set()
    assert codes(compiled) == ["repaired"]


def test_a_copy_to_another_place_still_races(saved):
    with pytest.raises(MslError) as caught:
        repair_file(saved(two_ranks(EXCHANGE, block(step("cpy", dst="s1")))))
    assert caught.value.code == "race"


def test_a_copy_that_is_onto_itself_only_in_place_is_kept_for_the_other_call(saved):
    adding = step("s"), step("r", dst="s0"), step("re", "s0", "o0", wait=(1, 0))
    copying = block(step("cpy", dst="o0", hasdep=1))
    path = saved(two_ranks(block(*adding, talks=True), copying, outofplace=1))
    xml = repair_file(path, target="rccl").xml
    assert header(xml, "inplace", "outofplace") == ["1", "1"]
    assert faults(xml, "rccl") == set()


SEND, RECEIVE = step("s", hasdep=1), step("r", dst="s0", hasdep=1)


@pytest.mark.parametrize(
    ("talking", "awaited"),
    [
        ([SEND, step("nop"), RECEIVE], 2),
        ([SEND, step("nop", wait=(2, 0)), RECEIVE], 2),
        ([SEND, RECEIVE, step("nop", wait=(2, 0), hasdep=1)], 2),
        ([step("nop"), step("nop", wait=(2, 0)), step("nop"), SEND, step("r", dst="s0")], 4),
    ],
    ids=["bare", "before a plain step", "last and awaited", "several, without hasdep"],
)
def test_a_nop_counts_as_the_step_that_it_is_written_as(saved, talking, awaited):
    adding = block(step("re", "s0", wait=(0, awaited)))
    other = block(step("cpy", "i0", "s1", cnt=0, hasdep=1))
    path = saved(two_ranks(block(*talking, talks=True), adding, other))
    assert verify_file(path).sound_on == ()
    compiled = repair_file(path)
    assert faults(compiled.xml) == set()
    assert codes(compiled) == ["repaired"]


def test_a_wait_follows_the_numbers_of_the_steps_where_those_have_gaps(saved):
    xml = two_ranks(block(SEND, RECEIVE, talks=True), block(step("re", "s0", wait=(0, 5))))
    assert faults(repair_file(saved(xml.replace('s="1" type', 's="5" type'))).xml) == set()


def test_a_wait_for_too_early_a_step_stays_a_race(saved):
    talking = block(SEND, step("nop"), RECEIVE, talks=True)
    with pytest.raises(MslError) as caught:
        repair_file(saved(two_ranks(talking, block(step("re", "s0", wait=(0, 0))))))
    assert caught.value.code == "race"


def test_a_bound_that_means_none_does_not_size_the_scratch(saved):
    assert header(repair_file(saved(swap_and_add(maxBytes=1 << 40))).xml, "maxBytes") == [
        "134217729"
    ]


@pytest.mark.parametrize(
    "name", ["self_copy", "nop_then_plain_step", "header_2021", "broadcast_as_custom"]
)
def test_the_reported_files_are_repaired(shared, name):
    path = shared / "corpus" / "field" / f"{name}.xml"
    assert "azure" not in verify_file(path).sound_on
    assert faults(repair_file(path, target="azure").xml, "azure") == set()
