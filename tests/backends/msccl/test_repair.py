import pytest

from msl import MslError, compile_program, repair_file
from tests.support.building import TARGETS, ring_allreduce
from tests.support.handmade import block, local, step, swap_and_add, two_ranks
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import faults


@pytest.fixture
def repair(tmp_path):
    def compile_again(xml, **options):
        (tmp_path / "old.xml").write_text(xml)
        return repair_file(tmp_path / "old.xml", **options)

    return compile_again


@pytest.mark.parametrize("target", TARGETS)
def test_a_hang_is_cured_over_the_files_own_range(repair, target):
    old = swap_and_add(5, minBytes=1000, maxBytes=5 << 24)
    assert faults(old, target) == {"deadlock"}
    xml = repair(old, target=target).xml
    assert faults(xml, target, every_size=True) == set()
    assert f'minBytes="1000" maxBytes="{(5 << 24) + (target == "msccl")}"' in xml


@pytest.mark.parametrize("target", TARGETS)
def test_repairing_msls_own_file_changes_nothing(repair, target):
    xml = compile_program(ring_allreduce(4, instances=2), target=target).xml
    assert measure(repair(xml, target=target).xml) == measure(xml)
    assert repair(xml, target=target).xml.partition("\n")[0] == xml.partition("\n")[0]


def test_a_fused_ring_moves_to_rccl_and_keeps_its_channels(repair):
    xml = repair(compile_program(ring_allreduce(4, instances=3)).xml, target="rccl").xml
    assert faults(xml, "rccl") == set()
    assert measure(xml).channels == 3


def test_a_swap_that_lives_in_the_fifos_goes_through_scratch(repair):
    xml = repair(local(block(step("s"), step("r"), talks=True))).xml
    assert faults(xml, expected={(0, 0): [(1, 0)], (1, 0): [(0, 0)]}) == set()
    assert measure(xml).step_types["cpy"] == 1


def test_both_placements_are_kept(repair):
    steps = step("s"), step("r", dst="s0"), step("cpy", dst="o0"), step("re", "s0", "o0")
    xml = repair(two_ranks(block(*steps, talks=True), outofplace=1), target="rccl").xml
    assert 'inplace="1" outofplace="1"' in xml
    assert faults(xml, "rccl") == set()


def test_writes_to_an_out_of_place_input_move_to_scratch(repair):
    steps = step("s"), step("rrc"), step("cpy", dst="o0")
    old = two_ranks(block(*steps, talks=True), inplace=0, outofplace=1)
    assert faults(old) == {"input-overwritten"}
    assert faults(repair(old).xml) == set()


def test_an_unbounded_file_is_bounded_where_scratch_follows_the_bound(repair):
    compiled = repair(swap_and_add(maxBytes=0))
    assert 'maxBytes="134217729"' in compiled.xml
    assert "size-limited" in [warning.code for warning in compiled.warnings]
    assert f'maxBytes="{65536 << 21}"' in repair(swap_and_add(maxBytes=0), target="rccl").xml


@pytest.mark.parametrize(
    ("xml", "code"),
    [
        (local(block(step("cpy", dst="s0")), block(step("cpy", dst="s0"))), "race"),
        (local(block(step("s"), talks=True)), "unmatched"),
        (local(block(step("r"), step("s"), talks=True)), "deadlock"),
        (local(block(step("cpy", "s0"))), "unwritten"),
        (swap_and_add().replace('type="re"', 'type="cpy"'), "wrong-result"),
    ],
    ids=lambda value: value[:12],
)
def test_a_file_that_is_undefined_or_wrong_is_refused_with_the_finding(repair, xml, code):
    with pytest.raises(MslError) as caught:
        repair(xml)
    assert caught.value.code == code
    assert caught.value.diagnostics[0].site.file.endswith("old.xml")


def test_a_partial_file_passes_when_the_result_check_is_skipped(repair):
    compiled = repair(swap_and_add().replace('type="re"', 'type="cpy"'), check_result=False)
    assert [warning.code for warning in compiled.warnings] == ["partial-result"]
    assert faults(compiled.xml) == {"result"}


WAITING = two_ranks(
    block(step("s"), step("r", dst="s0", hasdep=1), talks=True),
    block(step("re", "s0", wait=(0, 1))),
)


@pytest.mark.parametrize(
    "xml",
    [
        swap_and_add(80).replace('s_chunks="40"', 's_chunks="80"'),
        WAITING.replace('hasdep="1"', 'hasdep="0"'),
        WAITING.replace('send="-1"', 'send="1"', 1),
        WAITING.replace('s_chunks="40"', 's_chunks="-1"'),
        WAITING.replace('tb id="1"', 'tb id="7"')
        .replace('tb id="0"', 'tb id="3"')
        .replace('depid="0"', 'depid="3"'),
    ],
    ids=["cnt", "hasdep", "idle peer", "scratch", "ids"],
)
def test_slips_whose_meaning_is_plain_are_cured(repair, xml):
    assert faults(xml)
    assert faults(repair(xml).xml) == set()


def test_an_unbounded_file_without_scratch_stays_as_large_as_can_be(repair):
    old = compile_program(ring_allreduce(4)).xml.replace("134217729", "0")
    assert f'maxBytes="{(4 * 65536 << 21) + 1}"' in repair(old).xml


def test_a_file_gains_no_placement_that_it_did_not_claim(repair):
    steps = step("s"), step("r", dst="s0"), step("cpy", dst="o0"), step("re", "s0", "o0")
    xml = repair(two_ranks(block(*steps, talks=True), inplace=0, outofplace=1), target="rccl").xml
    assert 'inplace="0" outofplace="1"' in xml
