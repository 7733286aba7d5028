"""The interpreter of plans passes sound plans, and finds a fault of each kind in broken ones."""

import copy
import json
import lzma
import random
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tools.oracle.plan_interpreter import (
    Call,
    Element,
    Machine,
    Sum,
    SwitchSum,
    Zero,
    evaluate,
    first_fault,
    run,
    scale_down,
    small_sizes,
    wrapping_size,
)
from tools.oracle.plan_mutations import MUTATIONS, mutate

NOP = {"name": "nop"}


def local(buffer, index=0, size=1):
    return {"type": buffer, "index": index, "size": size}


def remote(buffer, index=0, size=1):
    return {"buffer_id": "ios".index(buffer), "index": index, "size": size}


def switch(index=0):
    return {"switch_channel_id": 0, "index": index, "size": 1}


def op(name, sources=(), destinations=(), via="memory", **fields):
    spans = {"src_buff": list(sources), "dst_buff": list(destinations)}
    return {"name": name, "channel_type": via, "channel_ids": [0], **spans, **fields}


def meet(via="memory"):
    return [NOP, op("signal", via=via), op("wait", via=via), NOP]


def pipeline(body):
    return {
        "name": "pipeline",
        "iter_context": {"unit_size": 8 << 20, "num_chunks": 1},
        "ops": body,
    }


def pair(collective, blocks, *, via="memory", chunks=1, scratch=0, switched=None, **fields):
    """A plan for two ranks, where `blocks(rank)` lists each block's operations."""

    def gpu(rank):
        channels = [{"channel_type": via, "connected_to": [1 - rank]}]
        if switched:
            groups = [{"size": chunks, "ranks": [0, 1]}]
            channels.append(
                {"channel_type": "switch", "buffer_type": switched, "rank_groups": groups}
            )
        tables = {
            "channels": [
                {"channel_type": each["channel_type"], "channel_ids": [0]} for each in channels
            ],
            "remote_buffer_refs": [{"access_channel_type": via, "remote_buffer_ids": [0, 1, 2]}],
        }
        return {
            "id": rank,
            "input_chunks": chunks,
            "output_chunks": 2 * chunks if collective == "allgather" else chunks,
            "scratch_chunks": scratch,
            "channels": channels,
            "remote_buffers": [
                {"rank": 1 - rank, "type": buffer, "access_channel_types": [via]}
                for buffer in "ios"
            ],
            "semaphores": [{"init_value": 0}],
            "threadblocks": [
                {"id": position, "ops": ops, **tables} for position, ops in enumerate(blocks(rank))
            ],
        }

    plan = {"name": collective, "collective": collective, "protocol": "Simple", "inplace": False}
    return json.loads(json.dumps({**plan, "gpus": [gpu(0), gpu(1)], **fields}))


def direct_allgather(**fields):
    def blocks(rank):
        keep = op("copy", [local("i")], [local("o", rank)])
        return [[keep, *meet(), op("put", [local("i")], [remote("o", rank)]), *meet()]]

    return pair("allgather", blocks, **fields)


def port_allgather(send="pws"):
    def blocks(rank):
        keep = op("copy", [local("i")], [local("o", rank)])
        ops = [keep, *meet("port"), op(send, [local("i")], [remote("o", rank)], "port")]
        if send == "pws":
            ops.append(op("flush", [], [remote("o")], "port"))
        return [[*ops, op("wait", via="port")]]

    return pair("allgather", blocks, via="port")


def packet_allreduce(**fields):
    send = op("ppkt", [local("i")], [remote("s")])
    add = op("repkt", [local("i"), local("s")], [local("o")])
    options = {"protocol": "LL", "use_double_scratch_buffer": True, "reuse_resources": True}
    return pair("allreduce", lambda rank: [[send, add]], scratch=1, **{**options, **fields})


def port_packet_allreduce(send):
    ops = [
        op("cpkt", [local("i")], [local("s", 0)]),
        NOP,
        op(send, [local("s", 0)], [remote("s", 1)], "port"),
        op("repkt", [local("i"), local("s", 1)], [local("o")]),
    ]
    options = {"protocol": "LL", "use_double_scratch_buffer": True}
    return pair("allreduce", lambda rank: [ops], via="port", scratch=2, **options)


def staged_allreduce(sources=("s", "i"), **fields):
    """Through scratch, in a pipeline."""
    put = op("put", [local("i")], [remote("s")])
    add = op("re", map(local, sources), [local("o")])
    ops = [pipeline([*meet(), put, *meet(), add])]
    options = {"name": "staged", "reuse_resources": True, **fields}
    return scale_down(pair("allreduce", lambda rank: [ops], scratch=4, **options))


def switch_allreduce():
    def blocks(rank):
        return [[*meet(), op("glres", [switch(rank)], [switch(rank)], "switch"), *meet()]]

    return pair("allreduce", blocks, chunks=2, switched="i", inplace=True)


def switch_allgather():
    def blocks(rank):
        return [[*meet(), op("gstore", [local("i")], [switch(rank)], "switch"), *meet()]]

    return pair("allgather", blocks, switched="o")


def two_block_allreduce(link="semaphore"):
    """Block 0 fetches the peer's input, and then each block sums a slice."""
    announce = [NOP, {"name": "sem_release", "semaphore_ids": [0]}]
    learn = [{"name": "sem_acquire", "semaphore_ids": [0]}, NOP]
    if link == "barrier":
        announce = learn = [{"name": "barrier", "barrier_id": 0, "num_threadblocks": 2}]
    fetch = [*meet(), op("get", [remote("i")], [local("s")]), *meet()]
    first, second = (
        op("re", [local("i"), local("s")], [local("o")], tbg_info={"tb_id": index, "tbg_size": 2})
        for index in range(2)
    )
    blocks = [[*fetch, *announce, first], [*learn, second]]
    return pair("allreduce", lambda rank: blocks, scratch=1, inplace=True, min_message_size=32)


def port_alltoall_of_four():
    def gpu(rank):
        peers = [peer for peer in range(4) if peer != rank]
        every = {"via": "port", "channel_ids": [0, 1, 2]}
        parts = [local("i", peer) for peer in peers]
        slots = [{"buffer_id": position, "index": rank, "size": 1} for position in range(3)]
        ops = [op("copy", [local("i", rank)], [local("o", rank)])]
        ops += [op("signal", **every), op("wait", **every), op("pws", parts, slots, **every)]
        ops += [op("flush", [], slots, **every), op("wait", **every)]
        block = {
            "id": 0,
            "ops": ops,
            "channels": [{"channel_type": "port", "channel_ids": [0, 1, 2]}],
            "remote_buffer_refs": [{"access_channel_type": "port", "remote_buffer_ids": [0, 1, 2]}],
        }
        return {
            "id": rank,
            "input_chunks": 4,
            "output_chunks": 4,
            "scratch_chunks": 0,
            "channels": [{"channel_type": "port", "connected_to": peers}],
            "remote_buffers": [
                {"rank": peer, "type": "o", "access_channel_types": ["port"]} for peer in peers
            ],
            "threadblocks": [block],
        }

    plan = {"name": "four", "collective": "alltoall", "protocol": "Simple", "inplace": False}
    return json.loads(json.dumps({**plan, "gpus": [gpu(rank) for rank in range(4)]}))


SOUND = {
    "four ports": port_alltoall_of_four(),
    "direct": direct_allgather(),
    "port": port_allgather(),
    "packets": packet_allreduce(),
    "port packets": port_packet_allreduce("rppkt"),
    "staged": staged_allreduce(),
    "switch sum": switch_allreduce(),
    "switch store": switch_allgather(),
    "semaphore": two_block_allreduce(),
    "barrier": two_block_allreduce("barrier"),
}


def verdict(plan, size=160, machine=None, seeds=6, **options):
    return first_fault([Call(plan, size, **options)] * 3, machine, seeds=range(seeds)).kind


def edited(plan, change, block=0):
    """A copy in which `change` was applied to a block's operations on every rank."""
    plan = copy.deepcopy(plan)
    for gpu in plan["gpus"]:
        change(gpu["threadblocks"][block]["ops"])
    return plan


def without(plan, position, block=0):
    return edited(plan, lambda ops: ops.pop(position), block)


def updated(plan, position, **fields):
    return edited(plan, lambda ops: ops[position].update(fields))


@settings(max_examples=30)
@given(
    name=st.sampled_from(sorted(SOUND)),
    units=st.lists(st.integers(1, 5), min_size=1, max_size=4),
    packet_bytes=st.sampled_from([8, 16]),
    threads=st.sampled_from([2, 4, 8]),
    seed=st.integers(0, 10**6),
)
def test_sound_plans_pass_in_any_order_at_mixed_sizes(name, units, packet_bytes, threads, seed):
    calls = [Call(SOUND[name], 64 * count, packet_bytes=packet_bytes) for count in units]
    outcome = run(calls, Machine(threads=threads, weak_stores=True), seed=seed)
    assert (outcome.kind, outcome.detail) == ("ok", "")


BROKEN = {
    "unknown operation": (updated(SOUND["direct"], 0, name="glre"), "refused"),
    "size below the range": (direct_allgather(min_message_size=1024), "refused"),
    "minimum of 2^31": (direct_allgather(min_message_size=2**31), "refused"),
    "size not a multiple": (direct_allgather(buffer_alignment=64), "refused"),
    "65 operations": (edited(SOUND["direct"], lambda ops: ops.extend([NOP] * 55)), "refused"),
    "missing field": (direct_allgather(gpus=[{"id": 0}]), "refused"),
    "span past the end": (updated(SOUND["direct"], 5, dst_buff=[remote("o", 2)]), "crash"),
    "channel past the table": (updated(SOUND["direct"], 2, channel_ids=[1]), "crash"),
    "9 channels": (updated(SOUND["direct"], 2, channel_ids=[0] * 9), "crash"),
    "no room for flags": (packet_allreduce(protocol="Simple", reuse_resources=False), "crash"),
    "no signal": (without(SOUND["direct"], 2), "hang"),
    "single scratch": (packet_allreduce(use_double_scratch_buffer=False), "hang"),
    "barrier of three": (updated(SOUND["barrier"], 9, num_threadblocks=3), "hang"),
    "no nop after a wait": (without(SOUND["direct"], 4), "wrong"),
    "no nop before a signal": (without(SOUND["direct"], 6), "wrong"),
    "no nop after an acquire": (without(SOUND["semaphore"], 1, block=1), "wrong"),
    "no flush": (without(SOUND["port"], 6), "wrong"),
    "flush without spans": (updated(SOUND["port"], 6, dst_buff=[]), "wrong"),
    "no entry to the switch": (without(SOUND["switch sum"], 3), "wrong"),
    "plain put with double scratch": (staged_allreduce(use_double_scratch_buffer=True), "wrong"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_plan_gets_its_kind_of_fault(name):
    plan, kind = BROKEN[name]
    assert verdict(plan, seeds=20) == kind


def test_64_operations_load():
    assert verdict(edited(SOUND["direct"], lambda ops: ops.extend([NOP] * 54)), seeds=1) == "ok"


@pytest.mark.parametrize(
    ("extra", "detail"),
    [
        (op("copy", [local("o", 0)], [local("i")]), "the input was overwritten"),
        (op("signal"), "is unbalanced"),
        ({"name": "sem_release", "semaphore_ids": [0]}, "starts at 0 and ends at 1"),
    ],
)
def test_a_right_output_is_not_enough(extra, detail):
    outcome = run([Call(edited(SOUND["direct"], lambda ops: ops.append(extra)), 160)])
    assert outcome.kind == "wrong"
    assert detail in outcome.detail


def test_the_caller_can_break_a_sound_plan():
    assert verdict(SOUND["direct"], offsets=[64, 64]) == "ok"
    assert verdict(SOUND["direct"], offsets=[0, 64]) == "wrong"
    assert verdict(SOUND["port"], offsets=[64, 64]) == "wrong"
    assert verdict(SOUND["direct"], new_buffers=True) == "ok"
    assert verdict(direct_allgather(reuse_resources=True), new_buffers=True) == "wrong"
    assert verdict(SOUND["port packets"], new_buffers=True) == "ok"
    assert verdict(port_packet_allreduce("ppkt")) == "ok"
    assert verdict(port_packet_allreduce("ppkt"), new_buffers=True) == "hang"
    assert verdict(SOUND["packets"], padding=[0, 4096]) == "ok"
    assert verdict(packet_allreduce(reuse_resources=False), padding=[0, 4096]) == "crash"
    assert verdict(SOUND["staged"], offsets=[0, 64], new_buffers=True) == "ok"
    assert verdict(SOUND["staged"], offsets=[0, 4]) == "crash"


def test_only_ports_cross_nodes():
    machine = Machine(nodes=[0, 1])
    assert verdict(SOUND["port"], machine=machine) == "ok"
    assert verdict(SOUND["direct"], machine=machine) == "refused"


def test_releases_differ():
    old = Machine(release="0.9")
    assert verdict(SOUND["port"], machine=old) == "ok"
    assert verdict(port_allgather("pwsf")) == "ok"
    assert verdict(port_allgather("pwsf"), machine=old) == "wrong"
    assert verdict(SOUND["switch store"], machine=old) == "refused"
    empty_slice = {**SOUND["semaphore"], "min_message_size": 0}
    assert verdict(empty_slice, 16) == "crash"
    assert verdict(empty_slice, 16, Machine(release="head")) == "ok"


def test_a_relaxed_signal_announces_no_stores():
    relaxed = updated(SOUND["direct"], 7, name="rlxsignal")
    assert verdict(relaxed) == "ok"
    assert verdict(relaxed, machine=Machine(weak_stores=True)) == "wrong"


def test_a_scaled_down_pipeline_wraps():
    size = wrapping_size(SOUND["staged"])
    assert size == 2 * 48 + 2 * 48 + 16
    assert verdict(SOUND["staged"], size) == "ok"
    not_wrapped = staged_allreduce(sources=("i", "s"))
    assert verdict(not_wrapped, 2 * 48) == "ok"
    assert verdict(not_wrapped, size) == "wrong"


def test_plain_data_in_shared_scratch_passes_for_a_flag():
    staged, packets = Call(SOUND["staged"], 96), Call(SOUND["packets"], 96)
    assert first_fault([staged, packets, packets], seeds=range(20)).kind == "wrong"
    apart = Call(packet_allreduce(reuse_resources=False), 96)
    assert first_fault([staged, apart, apart], seeds=range(20)).kind == "ok"


@pytest.mark.parametrize(("captured", "kind"), [(2, "wrong"), (4, "ok")])
def test_a_graph_needs_four_packet_calls(captured, kind):
    plan = SOUND["packets"]
    calls = [Call(plan, 48)] * captured + [Call(plan, 48, replays=n) for n in range(captured)]
    assert first_fault(calls).kind == kind


def test_a_root_or_a_mapping_gives_the_result():
    def blocks(rank):
        send = [op("put", [local("i")], [remote("i")])] if rank == 1 else []
        return [[*meet(), *send, *meet()]]

    plan = pair("broadcast", blocks, inplace=True)
    assert verdict(plan, root=1) == "ok"
    assert verdict(plan, root=0) == "wrong"
    custom = {**plan, "collective": "custom"}
    assert verdict(custom, expected={(0, 0): [(1, 0)]}) == "ok"
    assert verdict(custom, expected={(0, 0): [(0, 0)]}) == "wrong"


def test_trees_show_the_order_of_additions():
    def first_words(name):
        outcome = run([Call(SOUND[name], 64)], trees=True)
        return [words[0] for words in outcome.trees[0]]

    zero, one = Element(0, 0), Element(1, 0)
    assert first_words("semaphore") == [Sum(zero, one), Sum(one, zero)]
    assert first_words("packets") == [Sum(Sum(Zero(), one), zero), Sum(Sum(Zero(), zero), one)]
    assert first_words("switch sum") == [SwitchSum((zero, one))] * 2

    inputs = np.full((2, 1), -0.0, np.float32)
    assert np.signbit(evaluate(first_words("semaphore")[0], inputs))
    assert not np.signbit(evaluate(first_words("packets")[0], inputs))


def test_a_seed_repeats_its_outcome():
    calls = [Call(BROKEN["no nop before a signal"][0], 160)] * 3
    outcomes = [run(calls, seed=seed) for seed in range(10)]
    assert outcomes == [run(calls, seed=seed) for seed in range(10)]
    assert len({outcome.detail for outcome in outcomes}) > 2


@pytest.mark.parametrize("name", MUTATIONS)
def test_each_mutation_can_break_a_plan_and_spares_the_original(name):
    plans = list(SOUND.values())
    before = copy.deepcopy(plans)
    rng = random.Random(0)

    def fails(plan):
        return verdict(plan, 192, Machine(weak_stores=True), seeds=3, new_buffers=True) != "ok"

    def breaks(plan):
        try:
            _, mutant = mutate(plan, rng, [name])
        except LookupError:
            return False
        return fails(mutant) and not fails(plan)

    assert any(breaks(plan) for _ in range(5) for plan in plans)
    assert plans == before


def read_plan(path):
    return json.loads(
        lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()
    )


def corpus_rows(shared, columns):
    """The README's rows of so many columns, each as its list of cells."""
    text = (shared / "corpus/mscclpp/README.md").read_text()
    rows = [line.split("|")[1:-1] for line in text.splitlines() if line.startswith("| `")]
    return [[cell.strip(" `*") for cell in row] for row in rows if len(row) == columns]


def telling_call(plan, **options):
    if '"pipeline"' in json.dumps(plan["gpus"]) and plan["gpus"][0]["output_chunks"]:
        plan = scale_down(plan)
        return Call(plan, wrapping_size(plan), **options)
    return Call(plan, small_sizes(plan)[-1], **options)


def test_handmade_plans_end_as_on_the_real_executor(shared):
    rows = corpus_rows(shared, 4)
    found, wanted = {}, {}
    for file, _, caller, orders in rows:
        plan = read_plan(shared / "corpus/mscclpp/handmade" / file)
        spread = [4096 * rank for rank in range(len(plan["gpus"]))]
        options = {"new_buffers": "new buffers" in caller}
        if "different offset" in caller:
            options["offsets"] = spread
        if "4 KiB into" in caller:
            options["offsets"] = [4096] * len(spread)
        if "different sizes" in caller:
            options["padding"] = spread
        wanted[file] = max(re.findall("[a-z]+", orders), key=lambda kind: kind != "ok")
        seeds = range(1 if wanted[file] == "ok" else 20)
        found[file] = first_fault([telling_call(plan, **options)] * 3, seeds=seeds).kind
    assert len(rows) > 40
    assert found == wanted


def test_small_published_plans_get_their_verdicts(shared):
    # A rank of unit_switch_broadcast has no blocks, which ends a run before its race can.
    kinds = {"ok": {"ok"}, "load": {"refused"}, "race": {"wrong", "crash"}}
    rows = [row for row in corpus_rows(shared, 6) if int(row[2]) <= 3]
    disagreements = {}
    for file, _, _, _, verdicts, _ in rows:
        plan = read_plan(shared / "corpus/mscclpp" / file)
        exchange = {(0, 0): [(1, 0)], (1, 0): [(0, 0)]}
        call = telling_call(plan, expected=exchange if plan["collective"] == "sendrecv" else None)
        outcome = first_fault([call] * 3, seeds=range(1 if verdicts == "ok" else 20))
        if outcome.kind not in kinds[verdicts.partition(",")[0]]:
            disagreements[file] = outcome
    assert len(rows) > 50
    assert disagreements == {}
