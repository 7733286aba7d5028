import pytest

from msl import Broadcast, Gather, Reduce, Scatter, chunk, compile_program
from tests.support.building import IN, OUT, program
from tests.support.handmade import block, local, step, swap_and_add, two_ranks

MIB = 1 << 20


def codes(findings):
    return [finding.code for finding in findings]


def notes_of(finding):
    return [text for _, text in finding.diagnostic.notes]


@pytest.mark.parametrize(
    ("protocol", "count", "target", "safe"),
    [
        ("Simple", 3, "msccl", 3 * MIB),
        ("Simple", 8, "rccl", 4 * MIB),
        ("LL", 9, "azure", 9 * 16384),
        ("LL", 9, "rccl", 9 * 8192),
    ],
)
def test_a_deadlock_comes_with_its_largest_safe_size(findings_of, protocol, count, target, safe):
    xml = swap_and_add(count, proto=protocol)
    [finding] = findings_of(xml, target)
    assert (finding.code, finding.safe_bytes) == ("deadlock", safe)
    assert findings_of(xml, target, max_bytes=safe + count - 1) == []
    assert codes(findings_of(xml, target, max_bytes=safe + count)) == ["deadlock"]


def test_a_deadlock_is_shown_as_its_cycle(findings_of):
    [finding] = findings_of(swap_and_add(3))
    assert notes_of(finding) == [
        f"rank {rank}, threadblock 0, step 0 (s, cnt=3) waits for room in the FIFO to "
        f"rank {1 - rank}, threadblock 0"
        for rank in range(2)
    ]
    assert [site.line for site, _ in finding.diagnostic.notes] == [4, 11]


@pytest.mark.parametrize(("protocol", "count"), [("Simple", 2), ("LL", 8), ("LL128", 8)])
def test_what_fits_the_fifo_never_hangs(findings_of, protocol, count):
    assert findings_of(swap_and_add(count, proto=protocol)) == []


def test_receiving_first_on_both_sides_hangs_at_every_size(findings_of):
    [finding] = findings_of(local(block(step("r", dst="s0"), step("s"), talks=True)))
    assert (finding.code, finding.safe_bytes) == ("deadlock", 0)


@pytest.mark.parametrize(
    "publisher",
    [
        block(step("cpy", dst="s0")),
        block(step("nop"), step("cpy", dst="s0", hasdep=1)),  # a bare nop is not counted
    ],
)
def test_a_wait_that_is_never_released_hangs(findings_of, publisher):
    waiter = block(step("cpy", "s0", "s1", wait=(0, len(publisher[0]) - 1)))
    assert codes(findings_of(local(publisher, waiter))) == ["deadlock"]


@pytest.mark.parametrize("receives", [[step("r", dst="s0")] * 2, [step("r", dst="s0")], []])
def test_both_ends_must_agree_on_the_messages(findings_of, receives):
    xml = local(block(step("s", cnt=2), talks=True), other=[block(*receives, talks=True)], chunks=2)
    assert codes(findings_of(xml)) == ["unmatched"]


def test_a_race_is_shown_as_its_two_accesses(findings_of):
    writer, reader = block(step("cpy", dst="s3", hasdep=1)), step("cpy", "s3", "s4", wait=(0, 0))
    assert findings_of(local(writer, block(reader))) == []
    [finding] = findings_of(local(writer, block(step("cpy", "s3", "s4"))))
    assert finding.code == "race"
    assert notes_of(finding)[:2] == [
        "rank 0, threadblock 0, step 0: writes scratch[3]",
        "rank 0, threadblock 1, step 0: reads scratch[3]",
    ]


def test_in_place_the_input_and_output_are_one_buffer(findings_of):
    blocks = block(step("cpy", dst="s0")), block(step("cpy", dst="s1"), step("cpy", "s1", "o0"))
    assert findings_of(local(*blocks, inplace=0)) == []
    assert codes(findings_of(local(*blocks, inplace=1))) == ["race"]


def test_order_through_another_rank_counts(findings_of):
    asker = [block(step("s"), talks=True), block(step("r"), talks=True, chan=1)]
    echo = [
        block(step("r", dst="s0", hasdep=1), talks=True),
        block(step("s", wait=(0, 0)), talks=True, chan=1),
    ]
    assert findings_of(local(*asker, other=echo)) == []
    echo[1] = block(step("s"), talks=True, chan=1)
    assert codes(findings_of(local(*asker, other=echo))) == ["race"]


@pytest.mark.parametrize(("lands", "found"), [("i1", []), ("i0", []), ("i2", ["race"])])
def test_an_echo_may_not_overtake_the_send_that_it_came_from(findings_of, lands, found):
    xml = local(
        block(step("s", "i1", cnt=2), talks=True),
        block(step("r", dst=lands, cnt=2), talks=True, chan=1),
        other=[block(step("rcs", dst="s0", cnt=2), talks=True)],
        chunks=4,
    )
    xml = xml.replace('send="1" recv="1" chan="0"', 'send="1" recv="-1" chan="0"')
    xml = xml.replace('send="1" recv="1" chan="1"', 'send="-1" recv="1" chan="0"')
    assert codes(findings_of(xml)) == found


def test_a_shifted_overlap_in_one_step_is_a_race(findings_of):
    assert codes(findings_of(local(block(step("cpy", "i0", "i1", cnt=2)), chunks=3))) == ["race"]


def test_unwritten_scratch_is_not_read(findings_of):
    assert codes(findings_of(local(block(step("re", dst="s0"))))) == ["unwritten"]


def test_an_out_of_place_input_is_left_alone(findings_of):
    xml = local(block(step("cpy", dst="s0"), step("cpy", "s0", "i0")), inplace=0)
    assert codes(findings_of(xml)) == ["input-overwritten"]


def test_a_wrong_result_is_shown_as_expected_against_found(findings_of):
    [finding] = findings_of(swap_and_add().replace('type="re"', 'type="cpy"', 1))
    assert finding.code == "wrong-result"
    assert finding.diagnostic.site.line == 6
    assert finding.diagnostic.details[:2] == (
        "expected: sum of input[0] over ranks 0-1",
        "found:    input[0] of rank 1",
    )


def test_every_placement_that_the_file_admits_is_verified(findings_of):
    xml = swap_and_add(outofplace=1)
    assert findings_of(xml, "msccl") == []
    assert set(codes(findings_of(xml, "azure"))) == {"input-overwritten", "wrong-result"}


@pytest.mark.parametrize("kind", [Broadcast, Reduce, Gather, Scatter])
@pytest.mark.parametrize("inplace", [False, True])
def test_the_root_is_inferred(findings_of, kind, inplace):
    with program(kind(3, inplace=inplace, root=1), protocol="LL") as built:
        for rank in 1, 0, 2:
            if kind in (Broadcast, Scatter):
                chunk(1, IN, rank if kind is Scatter else 0).copy(rank, OUT, 0)
            elif kind is Gather or rank == 1:
                chunk(rank, IN, 0).copy(1, OUT, rank if kind is Gather else 0)
            else:
                chunk(1, OUT, 0).reduce(chunk(rank, IN, 0))
    xml = compile_program(built, target="rccl").xml
    assert findings_of(xml, "rccl") == []
    assert any("root 1" in note.diagnostic.message for note in findings_of(xml, "rccl", notes=True))


def test_hazards_that_working_files_have_are_notes(findings_of):
    steps = step("s"), step("r", dst="i0")
    xml = two_ranks(block(*steps, talks=True), coll="alltoallv", proto="LL", maxBytes=0)
    assert findings_of(xml, "rccl") == []
    assert {"iterations", "unfenced-send", "unknown-result"} <= set(
        codes(findings_of(xml, "rccl", notes=True))
    )


def test_a_real_bound_past_the_loop_counter_is_a_hang_if_a_step_waits(findings_of):
    blocks = block(step("cpy", dst="s0", hasdep=1)), block(step("cpy", "s0", "s1", wait=(0, 0)))
    [finding] = findings_of(local(*blocks, proto="LL", maxBytes=4 << 30))
    assert (finding.code, finding.safe_bytes) == ("deadlock", 2 << 30)
    assert findings_of(local(*blocks, proto="LL", maxBytes=2**63 - 1)) == []
    assert findings_of(local(blocks[0], proto="LL", maxBytes=4 << 30)) == []


def test_a_send_file_needs_a_sender_and_a_receiver(findings_of):
    def send_file(sender, receiver, outofplace=1):
        blocks = block(*sender, talks=True), block(*receiver, talks=True)
        return two_ranks(blocks[0], other=blocks[1:], coll="send", outofplace=outofplace)

    sending, receiving = [step("s")], [step("r", dst="o0")]
    assert findings_of(send_file(sending, receiving), "rccl") == []
    assert codes(findings_of(send_file(sending, receiving, outofplace=0), "rccl")) == ["load"]
    assert codes(findings_of(send_file(sending + receiving, sending + receiving), "rccl")) == [
        "load"
    ]
    assert codes(findings_of(send_file([], []), "rccl")) == ["load"]


def test_a_huge_allocation_at_start_up_is_pointed_out(findings_of):
    assert "large-scratch" in codes(findings_of(swap_and_add(maxBytes=1 << 36), notes=True))
    assert "large-scratch" not in codes(findings_of(swap_and_add(maxBytes=1 << 20), notes=True))
