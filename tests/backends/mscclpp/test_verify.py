import copy
import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from msl.backends.mscclpp.verifier.expand import PACKETS, Access
from msl.backends.mscclpp.verifier.happens_before import EdgeKind
from msl.diagnostics import MslError
from msl.ir.collectives import INPUT, OUTPUT, AllReduce, Broadcast
from tests.backends.mscclpp import plans
from tests.backends.mscclpp.plans import (
    NOP,
    PACKET_HEADER,
    acquire,
    barrier,
    conditions,
    errors,
    meet,
    move,
    pipeline,
    plan,
    release,
    sync,
    verifier,
)

RACE = {"race"}
SLICES = st.integers(2, 16).flatmap(lambda n: st.tuples(st.integers(0, n - 1), st.just(n)))


def local(*blocks, chunks=(1, 1, 4), **header):
    """A plan of one rank, which must copy its input to its output."""
    return plan("allreduce", 1, chunks, lambda _: blocks, **header)


def pair(blocks_of, scratch=2, **header):
    """An allgather of two ranks; `blocks_of` takes the rank and its peer."""
    return plan("allgather", 2, (1, 2, scratch), lambda rank: blocks_of(rank, 1 - rank), **header)


def stored_twice_and_overwritten(prefix):
    """A rank repeats its store to a peer's scratch, which the peer reuses after a meeting."""

    def blocks(rank, peer):
        put = move("put", "i0", f"s0@{peer}")
        exchange = [*meet(peer), put, *meet(peer), move("copy", "s0", f"o{peer}")]
        reuse = move("copy", "i0", "s0"), NOP, move("copy", "s0", f"o{rank}")
        return [[*exchange, put, *meet(peer, prefix=prefix), *reuse, *meet(peer)]]

    return pair(blocks)


def first_error(document):
    return verifier(document).findings()[0].diagnostic


class TestOrderWithinAGpu:
    def test_one_thread_takes_the_same_position_of_two_operations(self):
        assert not errors(local([move("copy", "i0", "s0"), move("copy", "s0", "o0")]))

    @pytest.mark.parametrize(("between", "expected"), [([], RACE), ([NOP], set())])
    def test_different_positions_need_a_nop(self, between, expected):
        halves = [move("copy", "s0", "o0"), move("copy", "s1", "o1")]
        block = [move("copy", "i0+2", "s0+2"), *between, *halves]
        assert errors(local(block, chunks=(2, 2, 2))) == expected

    @pytest.mark.parametrize(("between", "expected"), [([], RACE), ([NOP], set())])
    def test_different_strides_need_a_nop(self, between, expected):
        block = [move("copy", "i0", "o0"), *between, move("cpkt", "o0", "s0")]
        assert errors(local(block, **PACKET_HEADER)) == expected

    def test_a_copy_onto_its_own_source_races_with_itself(self):
        document = plan("test", 1, (3, 3, 0), lambda _: [[move("copy", "i0+2", "i1+2")]])
        assert errors(document) == RACE

    @pytest.mark.parametrize(
        ("after", "before", "expected"),
        [
            ([NOP, release(0)], [acquire(0), NOP], set()),
            ([release(0)], [acquire(0), NOP], RACE),
            ([NOP, release(0)], [acquire(0)], RACE),
            ([barrier(2)], [barrier(2)], set()),
            ([barrier(1)], [barrier(1)], RACE),
            ([barrier(2, 0)], [barrier(2, 1)], {"deadlock"}),
            ([NOP, release(0), release(0)], [acquire(0), NOP], {"unbalanced"}),
        ],
    )
    def test_two_threadblocks(self, after, before, expected):
        blocks = [move("copy", "i0", "s0"), *after], [*before, move("copy", "s0", "o0")]
        assert errors(local(*blocks, semaphores=[0])) == expected

    @pytest.mark.parametrize(("relay", "expected"), [((1,), set()), ((2, 1), RACE)])
    def test_control_entries_are_ordered_only_at_the_same_position(self, relay, expected):
        blocks = (
            [move("copy", "i0", "s0"), NOP, release(0)],
            [acquire(0), release(*relay)],
            [acquire(1), NOP, move("copy", "s0", "o0"), *(acquire(s) for s in relay[:-1])],
        )
        assert errors(local(*blocks, semaphores=[0, 0, 0])) == expected

    @pytest.mark.parametrize(("early", "expected"), [(False, set()), (True, RACE)])
    def test_a_count_does_not_say_whose_release_came(self, early, expected):
        producers = [[move("copy", f"i{k}", f"s{k}"), NOP, release(0)] for k in range(2)]
        first, second = (move("copy", f"s{k}", f"o{k}") for k in range(2))
        consumer = [acquire(0), acquire(0), NOP, first, second]
        if early:
            consumer = [acquire(0), NOP, first, acquire(0), NOP, second]
        assert errors(local(*producers, consumer, chunks=(2, 2, 2), semaphores=[0])) == expected

    def test_two_threadblocks_must_not_compete_for_one_count(self):
        producer = [move("copy", "i0", "o0"), release(0), release(0)]
        error = first_error(local(producer, [acquire(0)], [acquire(0)], semaphores=[0]))
        assert (error.code, "semaphore 0" in error.message) == ("race", True)
        in_turn = [acquire(0), barrier(2)], [barrier(2), acquire(0)]
        assert not errors(local(producer, *in_turn, semaphores=[0]))

    def test_storing_the_value_that_is_there_harms_no_reader(self):
        reader = [move("copy", "i0", "o0")]
        assert not errors(local([move("copy", "i0", "i0")], reader))
        assert errors(local([move("re", "i0 i0", "i0")], reader)) == RACE


class TestPackets:
    @pytest.mark.parametrize("width", [1, 3])
    def test_a_chain_of_packets_orders_a_read_before_an_overwrite(self, width):
        assert "same-size" not in conditions(plans.two_shot_packets(3, width))

    def test_that_chain_orders_only_its_own_position(self):
        forward = [move("cpkt", f"i{k}", f"s{k}") for k in range(2)]
        crossed = [[move("upkt", f"s{k}", f"i{1 - k}")] for k in range(2)]
        blocks = [[step] for step in forward] + crossed
        document = plan("test", 1, (2, 2, 2), lambda _: blocks, inplace=True, **PACKET_HEADER)
        assert errors(document) == RACE

    def test_a_packet_says_nothing_of_a_later_entry_of_its_operation(self):
        def overwriting(chunk):
            blocks = [move("ppkt", "i0 i1", "s0@0 s1@0")], [move("upkt", "s0", chunk)]
            return plan("test", 1, (2, 2, 2), lambda _: blocks, inplace=True, **PACKET_HEADER)

        assert (errors(overwriting("i0")), errors(overwriting("i1"))) == (set(), RACE)

    def test_a_slot_written_twice_no_longer_makes_its_reader_wait(self):
        writer = [move("cpkt", "i0", "s0"), barrier(2), barrier(2), move("cpkt", "i1", "s0")]
        reader = [barrier(2), move("upkt", "s0", "o0"), barrier(2), move("upkt", "s0", "o1")]
        assert errors(local(writer, reader, chunks=(2, 2, 1), **PACKET_HEADER)) == RACE

    def test_single_scratch_races_with_the_next_call(self):
        def blocks(rank, peer):
            send = move("ppkt", "i0", f"s0@{peer}")
            return [[move("copy", "i0", f"o{rank}"), send, move("upkt", "s0", f"o{peer}")]]

        assert not errors(pair(blocks, **PACKET_HEADER))
        assert "in the next call" in first_error(pair(blocks, protocol="LL")).message

    @pytest.mark.parametrize("handshake", [False, True])
    def test_a_root_that_hears_nothing_runs_calls_ahead(self, handshake):
        def blocks(rank):
            if rank == 1:
                entry, data = [sync("rlxwait", 0), NOP], move("ppkt", "i0", "s0@0")
            else:
                entry, data = [sync("rlxsignal", 1)], move("upkt", "s0", "i0")
            return [[*entry, data] if handshake else [data]]

        document = plan("broadcast", 2, (1, 1, 1), blocks, inplace=True, **PACKET_HEADER)
        if not handshake:
            assert "two calls later" in first_error(document).message
            return
        checked = verifier(document)
        assert (checked.collective.root, checked.synchronizes_all_ranks) == (1, True)
        assert errors(document, Broadcast(2, 1, True, root=1)) == set()
        assert errors(document, Broadcast(2, 1, True, root=0)) == {"unwritten", "wrong-result"}

    def test_plain_data_in_the_scratch_of_packets(self):
        def keeping(chunk):
            block = [move("cpkt", "i0", "s1"), move("upkt", "s1", chunk), NOP]
            return local([*block, move("copy", chunk, "o0")], **PACKET_HEADER)

        assert "shared-scratch" in conditions(keeping("s1"))
        assert errors(keeping("s3")) == RACE

    def test_a_packet_does_not_fence_a_plain_store(self):
        first = [move("cpkt", "i0", "s0"), move("recpkt", "i0 s0", "o0 s1")]
        for source, is_noted in ("o0", True), ("i0", False):
            blocks = first, [move("repkt", f"{source} s1", "o1")]
            document = plan("test", 1, (1, 2, 2), lambda _, b=blocks: b, **PACKET_HEADER)
            assert ("unfenced-store" in conditions(document)) == is_noted

    def test_packets_across_nodes(self):
        document = plans.hierarchical_packets(3, 2, 2)
        assert conditions(document) == {
            *("cuda-graph", "launch-count", "proxy-capacity", "release", "resident-threadblocks")
        }
        assert verifier(document).synchronizes_all_ranks
        assert "release" not in conditions(document | {"min_message_size": 64})


class TestSignalsAndPorts:
    @pytest.mark.parametrize("position", range(7))
    def test_every_operation_of_a_tight_plan_is_needed(self, position):
        document = plans.zero_copy_allgather()
        assert conditions(document) == {"equal-offsets", "new-allocations"}
        del document["gpus"][0]["threadblocks"][0]["ops"][position]
        assert errors(document)

    def test_relaxed_signals_publish_nothing(self):
        def pushing(target, *rest):
            def blocks(rank, peer):
                put = move("put", "i0", f"{target.format(rank)}@{peer}")
                copies = [move("copy", source, f"o{peer}") for source in rest]
                relaxed = meet(peer, prefix="rlx")
                return [[move("copy", "i0", f"o{rank}"), *relaxed, put, *relaxed, *copies]]

            return pair(blocks)

        assert "relaxed-exit" in conditions(pushing("o{}"))
        assert "only a relaxed signal" in first_error(pushing("s0", "s0")).message

    @pytest.mark.parametrize(("prefix", "expected"), [("", set()), ("rlx", RACE)])
    def test_a_store_that_changes_nothing_must_land_before_the_next(self, prefix, expected):
        assert errors(stored_twice_and_overwritten(prefix)) == expected

    @pytest.mark.parametrize("prefix", ["", "rlx"])
    def test_a_store_that_changes_nothing_must_land_before_the_next_call(self, prefix):
        def blocks(rank, peer):
            fill = [move("copy", "i0", f"o{rank}"), move("copy", "i0", "s0")]
            send = move("put", "i0", f"o{rank}@{peer}")
            store_again = move("put", f"o{peer}", f"s0@{peer}")
            return [
                [*fill, *meet(peer), send, *meet(peer), store_again, *meet(peer, prefix=prefix)]
            ]

        assert ("relaxed-exit" in conditions(pair(blocks))) == bool(prefix)

    @pytest.mark.parametrize("flush", ["with a span", "without a span", None])
    def test_a_port_reads_its_source_until_it_is_flushed(self, flush):
        def blocks(rank, peer):
            entry = [sync(name, peer, via="port") for name in ("signal", "wait")]
            send = [move("pws", "i0", f"o{rank}@{peer}", via="port")]
            if flush == "with a span":
                send.append(move("flush", "", f"o0@{peer}", via="port"))
            elif flush:
                send.append(sync("flush", peer, via="port"))
            return [[move("copy", "i0", f"o{rank}"), *entry, *send, entry[1]]]

        if flush == "with a span":
            assert "zero-offset" in conditions(pair(blocks))
        else:
            assert "after that rank's kernel has ended" in first_error(pair(blocks)).message

    @pytest.mark.parametrize(("lane", "expected"), [(0, set()), (1, RACE)])
    def test_a_signal_follows_the_puts_of_its_own_channel_only(self, lane, expected):
        def blocks(rank, peer):
            entry = [sync(name, peer, via="port") for name in ("signal", "wait")]
            put = move("put", "i0", f"s0@{peer}", via="port")
            told = [sync(name, peer, via="port", lane=lane) for name in ("signal", "wait")]
            copies = move("copy", "s0", f"o{peer}"), move("copy", "i0", f"o{rank}")
            return [[*entry, put, *told, move("flush", "", f"s0@{peer}", via="port"), NOP, *copies]]

        assert errors(pair(blocks)) == expected

    @pytest.mark.parametrize(("waits", "expected"), [(True, set()), (False, RACE)])
    def test_a_signal_follows_the_put_of_another_threadblock_only_in_order(self, waits, expected):
        def blocks(rank, peer):
            put = move("put", "i0", f"s0@{peer}", via="port")
            signal, wait = (sync(name, peer, via="port") for name in ("signal", "wait"))
            flush = move("flush", "", f"s0@{peer}", via="port")
            copies = move("copy", "s0", f"o{peer}"), move("copy", "i0", f"o{rank}")
            order = [acquire(0), NOP, signal] if waits else [signal, NOP, acquire(0)]
            return [
                [*meet(peer), put, NOP, release(0)],
                [*order, NOP, flush, wait, NOP, *copies],
            ]

        assert errors(pair(blocks, semaphores=[0])) == expected

    @pytest.mark.parametrize("entry", [False, True])
    def test_a_put_before_the_peer_has_started_needs_equal_calls(self, entry):
        def blocks(rank, peer):
            copies = move("copy", "s0", f"o{peer}"), move("copy", "i0", f"o{rank}")
            body = [move("put", "i0", f"s0@{peer}"), *meet(peer), *copies]
            return [[*meet(peer, prefix="rlx"), *body] if entry else [*body, *meet(peer)]]

        assert ("same-size" in conditions(pair(blocks, reuse_resources=True))) != entry

    def test_plain_remote_accesses_ignore_the_half_of_double_scratch(self):
        document = plans.staged_pull(2, use_double_scratch_buffer=True)
        assert errors(document) == {"unwritten", "wrong-result"}
        assert any("every second call" in detail for detail in first_error(document).details)

    def test_a_sum_in_the_switch(self):
        def blocks(rank):
            peers = plans.others(rank, 3)
            return [[*meet(*peers), move("glres", f"i{rank}@*", f"i{rank}@*"), *meet(*peers)]]

        notes = conditions(plan("allreduce", 3, (3, 3, 0), blocks, inplace=True))
        assert notes == {"switch-hardware", "equal-offsets", "new-allocations"}

    def test_get_swaps_its_offsets(self):
        def pulling(chunk):
            def blocks(rank, peer):
                staging = move("copy", "i0", f"s{chunk(rank)}"), move("copy", "i0", f"o{rank}")
                get = move("get", f"s{chunk(peer)}@{peer}", f"o{peer}")
                return [[*staging, *meet(peer), get, *meet(peer)]]

            return pair(blocks)

        assert not errors(pulling(lambda rank: rank))
        assert errors(pulling(lambda rank: 1 - rank)) == {"unwritten", "wrong-result"}


class TestSizes:
    def test_slices_that_line_up_at_most_sizes(self):
        """Quarters 0 and 1 make up half 0, except where a chunk has 4n + 2 units."""
        halves = [[move("copy", "i0", "s0", (k, 2)), barrier(3, k)] for k in range(2)]
        quarters = [[barrier(3, k // 2), move("copy", "s0", "o0", (k, 4))] for k in range(4)]
        for units, expected in (4, set()), (5, set()), (6, RACE), (1000, RACE):
            document = local(*halves, *quarters, min_message_size=64, max_message_size=16 * units)
            assert errors(document) == expected

    def test_an_uncut_copy_carries_one_cut_to_another(self):
        """Half 0 and quarters 2 and 3 leave a gap where a chunk has 4n + 2 units."""
        block = [move("copy", "i1", "s0"), move("copy", "i0", "s1"), move("copy", "i1", "o1"), NOP]
        block += [move("copy", "i0", "s0", (0, 2)), NOP, move("copy", "s0", "o0"), NOP]
        block += [move("copy", "s1", "o0", (k, 4)) for k in (2, 3)]
        for units, expected in (5, set()), (6, {"wrong-result"}), (1000, {"wrong-result"}):
            sizes = {"min_message_size": 32 * 4, "max_message_size": 32 * units}
            assert errors(local(block, chunks=(2, 2, 2), **sizes)) == expected

    @pytest.mark.parametrize("awaited", [(0, 1, 2), (0, 1), (0, 2), (1, 2)])
    def test_an_uncut_reader_must_wait_for_every_slice(self, awaited):
        thirds = [[move("copy", "i0", "s0", (k, 3)), NOP] for k in range(3)]
        for k in awaited:
            thirds[k].append(release(k))
        reader = [acquire(*awaited), NOP, move("copy", "s0", "o0")]
        document = local(*thirds, reader, semaphores=[0] * 3, min_message_size=48)
        assert errors(document) == (set() if len(awaited) == 3 else RACE)

    @pytest.mark.parametrize(
        ("read", "sent", "first_race"),
        [
            ((0, 2), (1, 2), 17),
            ((1, 2), (0, 2), None),
            ((2, 4), (3, 4), 19),
            ((0, 5), (3, 4), None),
        ],
    )
    def test_packets_of_a_shorter_slice_leave_a_read_unordered(self, read, sent, first_race):
        """A threadblock reads one slice and sends another. Its receiver overwrites the first."""
        sender = [move("copy", "i1", "o0", read), move("cpkt", "i0", "s1", read), NOP, release(0)]
        sender += [move("cpkt", "o0", "s2", read), move("cpkt", "i2", "s0", sent)]
        receiver = [acquire(0), NOP, move("upkt", "s0", "o1", sent), move("upkt", "s1", "o0", read)]

        def errors_up_to(units):
            header = PACKET_HEADER | {"min_message_size": 48 * 16, "max_message_size": 48 * units}
            return errors(plan("test", 1, (3, 3, 3), lambda _: [sender, receiver], [0], **header))

        assert not errors_up_to(first_race - 1 if first_race else 1000)
        assert not first_race or errors_up_to(first_race) == errors_up_to(1000) == RACE

    def test_an_empty_slice_waits_for_nothing(self):
        writer = [move("copy", "i0", "o0"), NOP, move("cpkt", "i0", "s0")]
        reader = [move("upkt", "s0", "o1", (1, 2)), NOP, move("copy", "o0", "o1")]
        document = plan("test", 1, (1, 2, 1), lambda _: [writer, reader], **PACKET_HEADER)
        assert errors(document) == RACE
        assert not errors(document | {"min_message_size": 32})

    def test_a_chunk_that_outgrows_its_share_outside_a_pipeline(self):
        block = [move("copy", f"{a}{k}", f"{b}{k}") for a, b in ("is", "so") for k in range(2)]
        document = local(block, chunks=(2, 2, 1024), reuse_resources=True)
        assert not errors(document | {"max_message_size": 2 << 16})
        assert errors(document | {"max_message_size": 4 << 16}) == RACE

    def test_a_wrapping_pipeline_serves_any_size(self):
        assert conditions(plans.staged_pull(3)) == set()

    @pytest.mark.parametrize(("credits", "expected"), [(1, set()), (16, set()), (17, RACE)])
    def test_a_producer_may_lead_by_the_passes_in_a_share(self, credits, expected):
        unit = 1 << 22
        fill = pipeline(unit, acquire(1), NOP, move("copy", "i0", "s0"), NOP, release(0))
        drain = pipeline(unit, acquire(0), NOP, move("copy", "s0", "o0"), NOP, release(1))
        header = {"reuse_resources": True, "max_message_size": 1 << 31}
        document = local([fill], [drain], chunks=(1, 1, 1), semaphores=[0, credits], **header)
        assert errors(document) == expected

    def test_a_race_in_a_share_of_many_passes_is_shown_in_a_model(self):
        fill = pipeline(2048, move("copy", "i0", "s0"), NOP, release(0))
        drain = pipeline(2048, acquire(0), NOP, move("copy", "s0", "o0"))
        document = local([fill], [drain], chunks=(1, 1, 1), semaphores=[0], reuse_resources=True)
        assert not errors(document | {"max_message_size": 64 << 20})
        error = first_error(document | {"max_message_size": 65 << 20})
        assert (error.code, "in a model" in error.details[-1]) == ("race", True)

    def test_credits_that_run_out_late(self):
        block = [pipeline(64, acquire(0), move("copy", "i0", "o0")), pipeline(64, release(0))]
        assert errors(local(block, semaphores=[9])) == {"deadlock"}
        assert not errors(local(block, semaphores=[9], max_message_size=9 * 64))

    def test_pipelines_of_nearly_the_same_pace(self):
        first, second = pipeline(1024, release(0)), pipeline(1040, acquire(0))
        document = local([move("copy", "i0", "o0"), first], [second], semaphores=[0])
        assert errors(document) == {"unbalanced"}

    @pytest.mark.parametrize(("sources", "is_right"), [("s0 i1", True), ("i1 s0", False)])
    def test_re_does_not_wrap_its_later_sources(self, sources, is_right):
        body = move("copy", "i0", "s0"), move("re", sources, "o0")
        blocks = [[pipeline(1 << 14, *body)]]
        document = plan("test", 1, (2, 1, 1024), lambda _: blocks, reuse_resources=True)
        assert errors(document) == (set() if is_right else {"unwritten"})


class TestResults:
    @pytest.mark.parametrize(
        ("block", "expected", "words"),
        [
            ([], {"wrong-result"}, "output[0] of rank 0 is never written"),
            ([move("re", "i0 i0", "o0")], {"wrong-result"}, "more than once"),
            ([move("copy", "i0", "o0", (0, 2))], {"wrong-result"}, "never written"),
            ([move("copy", "s0", "o0")], {"unwritten", "wrong-result"}, "nothing has written"),
            (
                [move("copy", "i0", "o0"), move("re", "i0 i0", "i0")],
                {"input-overwritten"},
                "input[0] of rank 0 is overwritten",
            ),
        ],
    )
    def test_wrong_data(self, block, expected, words):
        assert errors(local(block)) == expected
        assert words in first_error(local(block)).message

    def test_bytes_from_the_wrong_half_of_a_chunk(self):
        swapped = move("copy", "i0", "s0+2", (1, 2)), NOP, move("copy", "s1", "o0", (0, 2))
        document = local([move("copy", "i0", "o0"), NOP, *swapped], min_message_size=32)
        assert "other offsets" in first_error(document | {"max_message_size": 32}).message

    def test_an_unknown_collective_has_no_result(self):
        document = plan("sendrecv", 2, (1, 1, 0), lambda rank: [[]] if rank else [])
        assert conditions(document) == {"unknown-result", "empty-launch", "new-allocations"}
        assert errors(document, AllReduce(2)) == {"wrong-result"}
        assert not verifier(document).synchronizes_all_ranks


class TestReports:
    def lines_of(self, document, name):
        text = json.dumps(document, indent=1).splitlines()
        return [number for number, line in enumerate(text, 1) if f'"name": "{name}"' in line]

    def test_a_race_gives_both_lines(self):
        document = local([move("copy", "i0", "s0")], [move("re", "s0", "o0")])
        error = first_error(document)
        found = [error.site.line, error.notes[0][0].line]
        assert found == self.lines_of(document, "copy") + self.lines_of(document, "re")

    def test_a_deadlock_gives_its_whole_cycle(self):
        def blocks(rank):
            return [[sync("wait", (rank + 1) % 3), sync("signal", (rank - 1) % 3)]]

        document = plan("test", 3, (1, 1, 0), blocks)
        error = first_error(document)
        assert error.code == "deadlock"
        assert [site.line for site, _ in error.notes] == self.lines_of(document, "wait")

    def test_a_packet_that_nobody_writes(self):
        error = first_error(local([move("upkt", "s0", "o0")], **PACKET_HEADER))
        assert (error.code, "never comes" in error.message) == ("deadlock", True)

    def test_findings_do_not_change_when_asked_again(self):
        checked = verifier(plans.two_shot_packets(2))
        assert copy.copy(checked.findings()) == checked.findings() != []


class TestExecution:
    @pytest.mark.parametrize(
        "document",
        [plans.two_shot_packets(4, 3), plans.staged_pull(4, 32, max_message_size=4096)],
        ids=["packets", "pipeline"],
    )
    def test_its_steps_compute_the_collective(self, document):
        execution = verifier(document).execution(80)
        memory = np.zeros((4, 4, 1024), dtype=np.int64)
        memory[:, INPUT, :320] = np.random.default_rng(0).integers(0, 1000, (4, 320))
        expected = memory[:, INPUT, :320].sum(axis=0)
        for step in execution.steps:
            total = sum(memory[r, b, start:stop].copy() for r, b, start, stop in step.sources)
            for rank, buffer, start, stop in step.destinations:
                memory[rank, buffer, start:stop] = total
        assert execution.is_complete
        assert (memory[:, execution.windows[0][OUTPUT][0], :320] == expected).all()
        assert all(edge.earlier < edge.later for edge in execution.edges)

    def test_a_packet_sum_adds_its_own_chunk_last(self):
        steps = verifier(plans.two_shot_packets(3)).execution(16).steps
        (step,) = [step for step in steps if (step.name, step.rank) == ("respkt", 0)]
        assert (step.threadblock, step.position, step.starts_from_zero) == (1, 0, True)
        sources = Access(0, PACKETS, 16, 32), Access(0, PACKETS, 32, 48), Access(0, INPUT, 0, 16)
        assert step.sources == list(sources)

    def test_edges_have_kinds(self):
        blocks = (
            [move("cpkt", "i0", "s0")],
            [move("upkt", "s0", "s2"), NOP, move("copy", "s2", "s3"), NOP, release(0)],
            [acquire(0), NOP, move("copy", "s3", "s4"), barrier(2)],
            [barrier(2), move("copy", "s4", "s5"), NOP, sync("signal", 0)],
            [sync("wait", 0), NOP, move("copy", "s5", "o0")],
        )
        document = local(*blocks, chunks=(1, 1, 3), semaphores=[0], **PACKET_HEADER)
        kinds = "packet", "program order", "semaphore", "barrier", "signal"
        expected = [(number, number + 1, EdgeKind(kind)) for number, kind in enumerate(kinds)]
        assert verifier(document).execution(16).edges == expected

    def test_a_call_that_hangs_is_partial(self):
        block = [move("copy", "i0", "s0"), acquire(0), NOP, move("copy", "s0", "o0")]
        execution = verifier(local(block, semaphores=[0])).execution(16)
        assert (len(execution.steps), execution.is_complete) == (1, False)

    @pytest.mark.parametrize("chunk_bytes", [0, 24, 1 << 21])
    def test_a_size_that_the_plan_does_not_admit(self, chunk_bytes):
        with pytest.raises(MslError, match="takes chunks of 16 B to 1 MiB"):
            verifier(local([move("copy", "i0", "o0")])).execution(chunk_bytes)


class TestSizesThatShowAFault:
    @pytest.mark.parametrize(
        ("largest", "expected"), [(1 << 18, set()), (1 << 30, {"wrong-result"})]
    )
    def test_a_slice_longer_than_its_pipeline_loses_its_tail(self, largest, expected):
        blocks = [[pipeline(1 << 20, move("copy", "i0+4", "o0+4", part=(n, 3)))] for n in range(3)]
        document = local(*blocks, chunks=(4, 4, 0), max_message_size=largest)
        assert errors(document) == expected

    def test_a_slice_shorter_than_its_pipeline_underflows_though_the_largest_size_does_not(self):
        blocks = [[pipeline(1024, move("copy", "i0+3", "o0+3", part=(n, 4)))] for n in range(4)]
        assert not errors(local(*blocks, chunks=(3, 3, 0), max_message_size=3 * 1024))
        assert errors(local(*blocks, chunks=(3, 3, 0), max_message_size=3 * 1920))

    @staticmethod
    def halves_then_sevenths(**header):
        """Each seventh waits for the halves that it overlaps when both divide evenly."""
        waits = {0: [0], 1: [0], 2: [0], 3: [0, 1], 4: [1], 5: [1], 6: [1]}
        pairs = [(half, seventh) for seventh, halves in waits.items() for half in halves]

        def semaphores(side, part):
            return [number for number, pair in enumerate(pairs) if pair[side] == part]

        producers = [
            [move("copy", "i0", "s0", part=(n, 2)), NOP, release(*semaphores(0, n))]
            for n in range(2)
        ]
        consumers = [
            [acquire(*semaphores(1, n)), NOP, move("copy", "s0", "o0", part=(n, 7))]
            for n in range(7)
        ]
        return local(*producers, *consumers, semaphores=[0] * len(pairs), **header)

    def test_remainders_reorder_boundaries_that_are_only_near_each_other(self):
        assert errors(self.halves_then_sevenths(min_message_size=7 * 16)) == RACE
        assert not errors(self.halves_then_sevenths(min_message_size=32 * 16))

    @given(smallest=st.integers(7, 30), span=st.integers(0, 12))
    @settings(max_examples=20)
    def test_a_range_is_faulty_exactly_if_one_of_its_sizes_is(self, smallest, span):
        def is_faulty(low, high):
            sizes = {"min_message_size": 16 * low, "max_message_size": 16 * high}
            return bool(errors(self.halves_then_sevenths(**sizes)))

        each = [is_faulty(units, units) for units in range(smallest, smallest + span + 1)]
        assert is_faulty(smallest, smallest + span) == any(each)

    def test_cuts_too_many_to_follow_are_a_limit(self):
        blocks = [[move("copy", "i0", "o0", part=(n, s))] for s in (63, 64) for n in range(s)]
        assert errors(local(*blocks)) == {"limit"}

    def test_sizes_beyond_32_bits_are_said_to_be_left_out(self):
        block = [move("copy", "i0", "o0")]
        assert "size-limited" in conditions(local(block, max_message_size=1 << 32))
        assert "size-limited" not in conditions(local(block, max_message_size=1 << 29))

    @staticmethod
    def two_writers(first, second, chunks, low, high):
        """Whether two unordered slices of the output race at `low` to `high` units a chunk."""
        span = f"0+{chunks}"
        blocks = [
            [move("copy", f"i{span}", f"o{span}", part=first)],
            [move("re", f"i{span} i{span}", f"o{span}", part=second)],
        ]
        sizes = {"min_message_size": 16 * chunks * low, "max_message_size": 16 * chunks * high}
        return "race" in errors(plan("test", 1, (chunks, chunks, 0), lambda _: blocks, **sizes))

    @given(first=SLICES, second=SLICES, chunks=st.integers(1, 3), smallest=st.integers(1, 8))
    @example(first=(8, 16), second=(7, 12), chunks=3, smallest=6)
    @example(first=(1, 2), second=(1, 8), chunks=1, smallest=1)
    @settings(max_examples=20)
    def test_two_slices_race_if_they_overlap_at_any_size(self, first, second, chunks, smallest):
        sizes = range(smallest, 41)
        each = (self.two_writers(first, second, chunks, units, units) for units in sizes)
        assert self.two_writers(first, second, chunks, smallest, sizes[-1]) == any(each)

    @pytest.mark.parametrize(("largest", "expected"), [(64 << 20, set()), (1 << 30, {"load"})])
    def test_a_pipelines_slice_drifts_off_the_end_of_scratch(self, largest, expected):
        def body(n):
            return move("copy", "i0+2", "s0+2", part=(n, 2)), move(
                "copy", "s0+2", "o0+2", part=(n, 2)
            )

        blocks = [[pipeline(1 << 20, *body(n), NOP)] for n in range(2)]
        document = local(*blocks, chunks=(2, 2, 2), reuse_resources=True, max_message_size=largest)
        assert errors(document) == expected

    def test_pipelines_of_nearly_equal_paces_part_after_some_passes(self):
        producer = [pipeline(1 << 20, release(0), chunks=3)]
        consumer = [pipeline(349520, acquire(0))]
        for largest, is_faulty in (1 << 19, False), (64 << 20, True):
            header = {"semaphores": [0], "max_message_size": largest}
            document = plan("test", 1, (3, 3, 0), lambda _: [producer, consumer], **header)
            assert bool(errors(document)) == is_faulty
