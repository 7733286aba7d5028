"""The proof with arrays accepts the usual plans, and none in which the replay finds anything.

`doubt_of_waves` compares the two, so each case here shows that their findings are the same.
"""

import json
import random
from pathlib import Path
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import compile_program
from msl.algorithms.allreduce_hierarchical import allreduce_hierarchical
from msl.algorithms.allreduce_ring import allreduce_ring
from msl.backends.mscclpp.limits import MAX_CALLER_CHUNKS, SHARED_SCRATCH_BYTES
from msl.backends.mscclpp.verifier import verify
from msl.backends.mscclpp.verifier.sizes import Size
from msl.backends.mscclpp.verifier.waves import order
from tests.backends.mscclpp import plans
from tests.backends.mscclpp.plans import (
    NOP,
    PACKET_HEADER,
    acquire,
    barrier,
    meet,
    move,
    pipeline,
    release,
    sync,
)
from tests.backends.mscclpp.test_verify import local, pair, stored_twice_and_overwritten
from tools.oracle.plan_trials import doubt_of_waves, plan_wave_trial

KEEP, FETCH = move("copy", "i0", "s0"), move("copy", "s0", "o0")


def compiled(program, **options):
    return json.loads(compile_program(program, target="mscclpp", **options).text)


def staged(before, between, after=(), via="memory"):
    """Each of two ranks puts its input in the other's scratch. The lists name what surrounds it."""

    def blocks(rank, peer):
        def named(names):
            return [NOP if name == "nop" else sync(name, peer, via=via) for name in names]

        put = [move("copy", "i0", "s1"), NOP, move("put", "s1", f"s0@{peer}", via=via)]
        copies = move("copy", "i0", f"o{rank}"), move("copy", "s0", f"o{peer}")
        return [[*named(before), *put, *named(between), *copies, *named(after)]]

    return pair(blocks)


def packets(*more, **header):
    def blocks(rank, peer):
        exchange = [move("ppkt", "i0", f"s0@{peer}"), move("upkt", "s0", f"o{peer}")]
        extra = [move(name, source, f"{target}@{peer}") for name, source, target in more]
        return [[*exchange, *extra, move("copy", "i0", f"o{rank}")]]

    return pair(blocks, **PACKET_HEADER | header)


def packets_by_port(between):
    def blocks(rank, peer):
        sending = [move("cpkt", "i0", "s1"), *between, move("ppkt", "s1", f"s0@{peer}", via="port")]
        return [[*sending, move("upkt", "s0", f"o{peer}"), move("copy", "i0", f"o{rank}")]]

    return pair(blocks, **PACKET_HEADER)


MEET = "nop", "signal", "wait", "nop"
RELAXED_MEET = "nop", "rlxsignal", "rlxwait", "nop"


@pytest.mark.parametrize(
    "document",
    [
        staged(RELAXED_MEET, MEET),
        stored_twice_and_overwritten(""),
        packets(),
        packets_by_port([NOP]),
        local([barrier(3), FETCH], [barrier(3)], [KEEP, barrier(3)]),
        local([barrier(2), barrier(2), FETCH], [barrier(2), KEEP, barrier(2)]),
        plans.two_shot_packets(3, width=2),
        plans.hierarchical_packets(2, per_node=2, width=2),
        plans.zero_copy_allgather(3),
        local([KEEP, NOP, release(0)], [acquire(0), NOP, FETCH], semaphores=[0]),
    ],
)
def test_sound_plans_are_proved(document):
    assert doubt_of_waves(document) is None


@pytest.mark.parametrize(("protocol", "max_bytes"), [("LL", 1 << 16), ("Simple", 1 << 20)])
def test_instances_that_share_their_ports_are_proved(protocol, max_bytes):
    program = allreduce_hierarchical(nodes=2, gpus_per_node=2, instances=3, protocol=protocol)
    assert doubt_of_waves(compiled(program, max_bytes=max_bytes)) is None


def test_paths_round_a_ring_are_found_a_few_at_a_time():
    document = compiled(allreduce_ring(ranks=4), gpus_per_node=2, max_bytes=1 << 30)
    with mock.patch.object(order, "_BITS_PER_PASS", 2):
        assert doubt_of_waves(document) is None


def test_a_wide_plan_is_not_replayed():
    with mock.patch.object(verify, "run_call", side_effect=AssertionError):
        assert not plans.errors(plans.two_shot_packets(8, width=4))


def test_the_largest_buffers_of_a_model_do_not_share_addresses():
    document = local([move("copy", "i0+2", "o0+2")], chunks=(2, 2, 0))
    size = Size(MAX_CALLER_CHUNKS // 4 * SHARED_SCRATCH_BYTES)
    with mock.patch.object(order, "_MIN_RUNS_PER_WAVE", 1):
        assert plans.verifier(document).wave_prover.proves(size)


def two_halves(first, second):
    return local([move("copy", "i0", first), move("copy", "i1", second)], chunks=(2, 2, 2))


def overwritten(between):
    """The second threadblock overwrites what the first reads."""
    reader = [KEEP, FETCH, *between, release(0)]
    return local(
        reader,
        [acquire(0), NOP, move("re", "i1", "s0"), move("copy", "s0", "o1")],
        chunks=(2, 2, 2),
        semaphores=[0],
    )


@pytest.mark.parametrize(
    ("doubt", "code", "document"),
    [
        ("no stray access", "load", local([move("copy", "i0", "s4"), move("copy", "s4", "o0")])),
        ("no length underflows", "load", local([pipeline(1 << 16, KEEP, FETCH, chunks=3)])),
        ("counters are balanced", "unbalanced", staged(MEET, MEET, ["signal"])),
        ("the call ends, in few waves", "deadlock", staged(["wait", "signal"], MEET)),
        ("loads are fenced", "race", staged(MEET, MEET[1:])),
        ("loads are fenced", "race", staged(MEET, MEET[:-1])),
        ("loads are fenced", "race", staged(MEET, RELAXED_MEET)),
        ("loads are fenced", "race", local([KEEP, barrier(1)], [barrier(1), FETCH])),
        ("loads are fenced", "race", local([barrier(2), KEEP], [barrier(2), NOP, FETCH])),
        ("barriers are complete", "deadlock", local([KEEP, barrier(3)], [barrier(3), FETCH])),
        ("ports send in time", "race", packets_by_port([])),
        ("stores follow loads", "race", overwritten([])),
        ("stores are in turn", "race", stored_twice_and_overwritten("rlx")),
        ("the next call waits for its scratch", "race", staged([], MEET)),
        ("the next call waits for its scratch", "race", packets(use_double_scratch_buffer=False)),
        (
            "packets are read",
            "race",
            packets(("ppkt", "i0", "s1"), use_double_scratch_buffer=False),
        ),
        ("packets are written once", "race", packets(("rppkt", "s0", "s0"))),
        ("what is read has been written", "unwritten", local([FETCH])),
        ("no rank counts twice", "wrong-result", local([move("re", "i0 i0", "o0")])),
        ("outputs sum their ranks", "wrong-result", local([KEEP])),
        ("outputs hold their chunks", "wrong-result", two_halves("o1", "o0")),
        ("the input is kept", "input-overwritten", two_halves("o0", "i0")),
        (
            "sums are of the same bytes of the inputs",
            "wrong-result",
            local([move("re", "i0 i1", "o0"), move("copy", "i1", "o1")], chunks=(2, 2, 0)),
        ),
        (
            "stores are in turn",
            "race",
            local(
                [move("copy", "i0+2", "o0+2"), KEEP], [move("copy", "i1", "s0")], chunks=(2, 2, 1)
            ),
        ),
        (
            "waits are in turn",
            "race",
            local(
                [KEEP, FETCH, release(0), release(0)], [acquire(0)], [acquire(0)], semaphores=[0]
            ),
        ),
        (
            "signals are in turn",
            "race",
            local(
                [KEEP, NOP, release(0)],
                [release(0)],
                [acquire(0), NOP, FETCH, acquire(0)],
                semaphores=[0],
            ),
        ),
        (
            "a rank's memory is reached only during its kernel",
            "race",
            pair(
                lambda rank, peer: [
                    [
                        move("put", "i0", f"o{rank}@{peer}"),
                        move("copy", "i0", f"o{rank}"),
                        *meet(peer),
                    ]
                ]
            ),
        ),
    ],
)
def test_what_the_replay_finds_is_not_proved(doubt, code, document):
    assert doubt_of_waves(document) == doubt
    assert code in {finding.code for finding in plans.verifier(document).findings()}


def test_a_port_without_a_flush_can_read_after_its_kernel_has_ended():
    document = staged(MEET, MEET, via="port")
    assert doubt_of_waves(document) == "a rank's memory is reached only during its kernel"
    assert plans.errors(document) or "same-size" in plans.conditions(document)


def test_ranks_that_do_not_meet_are_left_to_the_replay():
    document = plans.plan("custom", 2, (1, 1, 1), lambda _: [[KEEP, FETCH]])
    assert doubt_of_waves(document) == "each kernel ends after all have started"


@settings(max_examples=6)
@given(st.integers(0, 1 << 32))
def test_generated_and_changed_plans_keep_their_findings(seed):
    assert plan_wave_trial(random.Random(seed), Path(), max_ranks=3, mutants=6)
