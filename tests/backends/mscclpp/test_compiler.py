"""Programs compiled to plans: their shapes, their limits, and their runs in the interpreter."""

import json
import os
import random
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import (
    AllGather,
    AllReduce,
    Buffer,
    MslError,
    Program,
    chunk,
    compile_program,
    fully_connected,
    load_program,
    repair_file,
)
from msl.backends.mscclpp.compiler import dependencies, lowering, stages, threadblocks
from msl.backends.target import CompileOptions
from msl.ir.dataflow import PROGRAM_ORDER_EDGE
from msl.lang.program import trace_of
from msl.library.names import library_names
from msl.pipeline import executable_of
from tools.oracle.plan_interpreter import Call, Machine, Sum, Zero, first_fault, run, small_sizes
from tools.oracle.plan_trials import interpret, plan_mutation_trial, plan_program_trial
from tools.oracle.programs import random_program

H100 = "--topology dgx_h100"
THREE_HOPS = "allreduce_hierarchical --protocol LL --within allpairs --across one_shot"
TWO_LEVELS = "hierarchical", "two_step", "three_step", "next_node"


def compiled(command, **options):
    name, *arguments = command.split()
    return compile_program(load_program(name, arguments), target="mscclpp", **options)


def plan_of(command, **options):
    return json.loads(compiled(command, **options).text)


def blocks(plan):
    return [block for gpu in plan["gpus"] for block in gpu["threadblocks"]]


def operations(block):
    return [inner for op in block["ops"] for inner in (op, *op.get("ops", ()))]


def names(plan):
    return {op["name"] for block in blocks(plan) for op in operations(block)}


def codes(file):
    return [warning.code for warning in file.warnings]


def hops(file):
    """The most signals and packets between GPUs on one chain."""
    flow = executable_of(file).dataflow()
    rank, depth, edges = flow.operations.rank, {}, {}
    for source, target, kind in zip(
        flow.edges.source, flow.edges.target, flow.edges.kind, strict=True
    ):
        crosses = kind != PROGRAM_ORDER_EDGE and rank[source] != rank[target]
        edges.setdefault(target, []).append((source, int(crosses)))
    for row in flow.order:
        depth[row] = max((depth[source] + step for source, step in edges.get(row, ())), default=0)
    return max(depth.values())


def sent(plan):
    """The most that one rank moves to or from peers, in units of the larger buffer."""

    def chunks(op):
        spans = op.get("src_buff", []) + op.get("dst_buff", []) if op["name"] != "flush" else []
        total = sum(span["size"] for span in spans if "buffer_id" in span)
        return Fraction(total, op.get("tbg_info", {}).get("tbg_size", 1))

    gpus = plan["gpus"]
    most = max(sum(chunks(op) for b in gpu["threadblocks"] for op in operations(b)) for gpu in gpus)
    return most / max(gpus[0]["input_chunks"], gpus[0]["output_chunks"])


@pytest.mark.parametrize(
    ("command", "options", "longest", "most_hops", "most_sent"),
    [
        ("allreduce_one_shot --protocol LL", {}, 4, 1, 7),
        ("allreduce_allpairs --protocol LL", {}, 2, 2, 1.75),
        ("allreduce_allpairs --protocol LL --instances 8", {}, 2, 2, 1.75),
        ("allreduce_allpairs --protocol Simple", {}, 8, 2, 1.75),
        ("allreduce_allpairs --protocol Simple", {"zero_copy": True}, 7, 2, 1.75),
        (f"allreduce_allpairs {H100}", {"zero_copy": True, "switch": True}, 7, 2, 0),
        (f"allreduce_allpairs {H100}", {"switch": True}, 9, 2, 0),
        ("allgather_allpairs --protocol LL", {}, 1, 1, 0.875),
        (f"allgather_allpairs {H100}", {"zero_copy": True, "switch": True}, 7, 2, 0),
        (f"{THREE_HOPS} --nodes 2", {}, 3, 3, 1.75 + 1 / 8),
        (f"{THREE_HOPS} --nodes 4", {}, 4, 3, 1.75 + 3 / 8),
        ("allgather_hierarchical --protocol LL --within allpairs", {}, 2, 2, 0.9375),
        ("reduce_scatter_hierarchical --protocol LL --within allpairs", {}, 2, 2, 0.9375),
        ("alltoall_direct --protocol Simple", {}, 7, 2, 0.875),
    ],
)
def test_the_library_reaches_the_best_known_shapes(command, options, longest, most_hops, most_sent):
    file = compiled(command, **options)
    plan = json.loads(file.text)
    assert max(len(operations(block)) for block in blocks(plan)) <= longest
    assert hops(file) == most_hops
    assert sent(plan) == most_sent
    assert not file.warnings
    if len(plan["gpus"]) == 8:
        assert interpret(plan, random.Random(1), [0] * 8).kind == "ok"


@pytest.mark.parametrize("protocol", ["LL", "Simple"])
@pytest.mark.parametrize("name", library_names())
def test_every_library_algorithm_runs_on_two_nodes(name, protocol):
    has_levels = name.endswith(TWO_LEVELS)
    shape = "--nodes 2 --gpus-per-node 3" if has_levels else "--ranks 6"
    file = compiled(f"{name} {shape} --protocol {protocol}", gpus_per_node=3)
    outcome = interpret(json.loads(file.text), random.Random(name), [0, 0, 0, 1, 1, 1])
    assert outcome.kind == "ok", outcome


@settings(max_examples=15)
@given(seed=st.integers(0, 1 << 32))
def test_generated_programs_compile_and_run(seed):
    assert plan_program_trial(random.Random(seed), Path(), max_ranks=6)


@settings(max_examples=8)
@given(seed=st.integers(0, 1 << 32))
def test_generated_programs_run_with_what_only_small_calls_or_many_peers_get(seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stages, "MAX_SHARED_PACKET_BYTES", 1 << 40)
        patch.setattr(lowering, "_MIN_PEERS_TO_PACK_FIRST", 1)
        patch.setattr(dependencies, "_PUTS_THAT_FILL_LINKS", 1)
        assert plan_program_trial(random.Random(seed), Path(), max_ranks=6)


@pytest.mark.parametrize("seed", range(2, 6))
def test_the_verifier_finds_what_the_interpreter_finds_in_changed_plans(seed, tmp_path):
    assert len(plan_mutation_trial(random.Random(seed), tmp_path, max_ranks=3, orders=2)) == 6


@pytest.mark.parametrize(
    "command", ["allreduce_one_shot --ranks 18", "allreduce_allpairs --ranks 18"]
)
@pytest.mark.parametrize("protocol", ["LL", "Simple"])
def test_more_peers_than_a_threadblock_has_channels_are_fitted(command, protocol):
    plan = plan_of(f"{command} --protocol {protocol}", max_bytes=1 << 16, gpus_per_node=18)
    assert first_fault([Call(plan, small_sizes(plan)[0])] * 2, seeds=[0]).kind == "ok"


def test_a_long_chain_of_steps_is_split_over_threadblocks():
    with Program("long", fully_connected(2), AllGather(2, inplace=True)) as program:
        for rank in range(2):
            block = chunk(rank, Buffer.input, 0)
            for hop in range(1, 40):
                block = block.copy((rank + hop) % 2, "relay")
            block.copy(1 - rank, Buffer.output, rank)
    plan = json.loads(compile_program(program, target="mscclpp").text)
    assert len(plan["gpus"][0]["threadblocks"]) > 2
    assert "sem_acquire" in names(plan)
    assert interpret(plan, random.Random(0), [0, 0], seeds=3).kind == "ok"


def test_plans_of_different_collectives_can_take_turns_on_one_scratch():
    for protocol in "LL", "Simple":
        commands = "broadcast_chain", "allreduce_ring", "broadcast_binomial_tree", "alltoall_direct"
        plans = [plan_of(f"{c} --ranks 3 --protocol {protocol}", max_bytes=4096) for c in commands]
        calls = [Call(plan, small_sizes(plan)[turn]) for turn in (0, -1) for plan in plans]
        assert first_fault(calls, Machine(weak_stores=True), seeds=range(6)).kind == "ok"


def commutative(tree):
    """A tree of additions, without the order of each pair and the zero that packets start from."""
    if not isinstance(tree, Sum):
        return tree
    terms = [commutative(term) for term in (tree.left, tree.right) if not isinstance(term, Zero)]
    return frozenset(terms) if len(terms) == 2 else terms[0]


@pytest.mark.parametrize("protocol", ["LL", "Simple"])
@pytest.mark.parametrize(
    "command",
    [
        "allreduce_one_shot --ranks 5",
        "allreduce_one_shot --ranks 12",
        "allreduce_recursive_doubling --ranks 6",
        "allreduce_hierarchical --nodes 3 --gpus-per-node 2 --across one_shot",
    ],
)
def test_all_ranks_add_in_the_same_order_where_the_program_does(command, protocol):
    plan = plan_of(f"{command} --protocol {protocol}")
    [outputs] = run([Call(plan, small_sizes(plan)[0])], trees=True).trees
    assert len({tuple(map(commutative, output)) for output in outputs}) == 1


@pytest.mark.parametrize("seed", range(4))
def test_a_plan_does_not_depend_on_the_forms_that_its_moves_were_compiled_in_before(seed):
    trace = trace_of(random_program(random.Random(seed), 4, shape="plain").program)
    forms = [("LL", 2, 1 << 20), ("Simple", 2, 1 << 30), ("Simple", 1, 1 << 20), ("LL", 1, 1 << 20)]
    for protocol, instances, max_bytes in forms:
        shared = replace(trace, protocol=protocol, instances=instances)
        fresh = replace(shared, moves=trace.moves.replace())
        options = CompileOptions("mscclpp", max_bytes=max_bytes)
        assert stages.compile_plan(shared, options).text == stages.compile_plan(fresh, options).text


@pytest.mark.parametrize(("chunks", "threadblocks"), [(72, 72), (128, 64), (144, 64)])
def test_chunks_get_a_threadblock_each_rather_than_share_some(monkeypatch, chunks, threadblocks):
    monkeypatch.setattr(stages, "resident_threadblocks", lambda topology: 132)
    with Program("sums", fully_connected(2), AllReduce(2, chunks, True), 1, "Simple") as program:
        for index in range(chunks):  # neighbours are summed on different ranks, so none merge
            own, other = (chunk((index + n) % 2, Buffer.input, index) for n in range(2))
            own.reduce(other).copy((index + 1) % 2, Buffer.input, index)
    plan = json.loads(compile_program(program, target="mscclpp", max_bytes=1 << 20).text)
    assert [len(gpu["threadblocks"]) for gpu in plan["gpus"]] == [threadblocks] * 2


def test_instances_add_threadblocks_but_no_chunks():
    for protocol in "LL", "Simple":
        one, four = (
            plan_of(f"allreduce_allpairs --protocol {protocol} --instances {n}") for n in (1, 4)
        )
        assert len(blocks(four)) == 4 * len(blocks(one))
        assert four["gpus"][0]["input_chunks"] == one["gpus"][0]["input_chunks"] == 8
        assert four["min_message_size"] == 4 * 8 * 16


def test_packets_for_several_peers_are_sent_side_by_side_unless_their_source_is_overwritten():
    def peers_of_each_send(command):
        sends = (op for block in blocks(plan_of(command)) for op in block["ops"])
        return {len(op["dst_buff"]) for op in sends if op["name"] == "ppkt"}

    assert peers_of_each_send("allgather_allpairs --ranks 4 --protocol LL") == {1}
    assert peers_of_each_send("allreduce_one_shot --ranks 4 --protocol LL") == {3}


def test_an_overwritten_input_is_read_once_for_many_peers():
    for block in blocks(plan_of("allreduce_one_shot --ranks 5 --protocol LL")):
        packed, sent_on, *_ = block["ops"]
        assert (packed["name"], sent_on["name"], len(sent_on["dst_buff"])) == ("cpkt", "rppkt", 4)


def test_threadblocks_that_are_too_few_share_the_copies_out_of_scratch_evenly():
    plan = plan_of("alltoall_direct --protocol Simple --instances 13", max_bytes=1 << 20)
    for block in blocks(plan):
        sources = [span["type"] for op in block["ops"] for span in op.get("src_buff", ())]
        assert sources.count("s") <= 1


def test_a_wide_pipelines_instances_put_in_two_turns():
    command = "alltoall_direct --ranks 2 --protocol Simple --instances"
    assert "sem_acquire" not in names(plan_of(f"{command} 16", max_bytes=1 << 30))
    plan = plan_of(f"{command} 32", max_bytes=1 << 30)
    orders = Counter(
        tuple(op["name"] for op in operations(block) if op["name"].startswith(("put", "sem")))
        for block in plan["gpus"][0]["threadblocks"]
    )
    assert orders["put", "sem_release"] == orders["sem_acquire", "put"] == 16
    assert interpret(plan, random.Random(0), [0, 0], seeds=1).kind == "ok"


def test_instances_across_nodes_give_each_peer_of_a_sum_a_threadblock():
    small = f"{THREE_HOPS} --nodes 2 --gpus-per-node 3"
    assert "respkt" in names(plan_of(small))
    spread = plan_of(f"{small} --instances 2")
    for block in blocks(spread):
        sends = [op for op in block["ops"] if op.get("channel_type") == "memory"]
        assert [len(op["dst_buff"]) for op in sends] in ([], [1])


def port_transfers(plan):
    sends = (op for block in plan["gpus"][0]["threadblocks"] for op in operations(block))
    return [op for op in sends if op.get("channel_type") == "port" and "src_buff" in op]


@pytest.mark.parametrize(
    ("protocol", "instances", "chunk_kib", "requests"),
    [("LL", 3, 32, 1), ("LL", 3, 33, 3), ("Simple", 3, 33, 1), ("Simple", 17, 1, 1)],
)
def test_instances_share_their_requests_to_the_proxy(protocol, instances, chunk_kib, requests):
    shape = f"--nodes 2 --gpus-per-node 2 --protocol {protocol} --instances {instances}"
    plan = plan_of(f"allgather_hierarchical {shape}", max_bytes=4 * chunk_kib << 10)
    assert len(port_transfers(plan)) == requests
    assert interpret(plan, random.Random(0), [0, 0, 1, 1]).kind == "ok"


def test_instances_that_leave_no_room_for_a_ports_threadblocks_make_their_own_requests():
    file = compiled("allgather_ring --ranks 2 --protocol Simple --instances 107", gpus_per_node=1)
    assert not file.warnings
    assert len(port_transfers(json.loads(file.text))) == 107


def test_ranks_that_send_to_the_same_peers_take_them_in_different_orders():
    plan = plan_of("alltoall_direct --ranks 6 --protocol Simple --instances 2", gpus_per_node=3)

    def peers_in_turn(gpu):
        for block in gpu["threadblocks"]:
            for op in block["ops"]:
                if (op["name"], op.get("channel_type")) == ("put", "port"):
                    [reached] = (refs["remote_buffer_ids"] for refs in block["remote_buffer_refs"])
                    yield gpu["remote_buffers"][reached[op["dst_buff"][0]["buffer_id"]]]["rank"]

    turns = zip(*map(peers_in_turn, plan["gpus"]), strict=True)
    assert [len(set(peers)) for peers in turns] == [6, 6, 6]


def test_the_copy_that_a_port_waits_for_comes_before_other_sends():
    shape = "--nodes 2 --gpus-per-node 2 --protocol Simple --instances 2"
    first = blocks(plan_of(f"allgather_hierarchical {shape}", zero_copy=True))[0]
    order = [op["name"] for op in first["ops"]]
    assert order.index("copy") < order.index("sem_release") < order.index("put")


def test_a_bound_beyond_scratch_gets_a_pipeline_whose_instances_are_chunks():
    plan = plan_of(
        "allreduce_allpairs --ranks 3 --protocol Simple --instances 2", max_bytes=3 << 30
    )
    assert (plan["max_message_size"], plan["gpus"][0]["input_chunks"]) == (3 << 30, 6)
    assert "pipeline" in names(plan)
    assert "pipeline" not in names(
        plan_of("allreduce_allpairs --protocol Simple", max_bytes=1 << 20)
    )


def test_chunks_that_take_the_same_route_become_one():
    assert plan_of("allreduce_allpairs --shards 4")["gpus"][0]["input_chunks"] == 8
    assert plan_of(f"{THREE_HOPS} --nodes 4")["gpus"][0]["input_chunks"] == 8


def test_packets_stop_where_scratch_ends_and_give_way_to_plain_data_beyond():
    limited = compiled("allreduce_one_shot", max_bytes=1 << 30)
    assert codes(limited) == ["size-limited"]
    assert json.loads(limited.text)["max_message_size"] == 4 << 20
    staged = compiled("allreduce_one_shot --protocol LL", min_bytes=8 << 20)
    assert codes(staged) == ["protocol-changed"]
    assert json.loads(staged.text)["protocol"] == "Simple"


def test_instances_that_cannot_all_be_resident_are_reduced():
    file = compiled("allreduce_one_shot --instances 200")
    assert codes(file) == ["instances-joined"]
    assert len(json.loads(file.text)["gpus"][0]["threadblocks"]) == 108


def test_only_ports_cross_nodes_and_unknown_nodes_are_not_guessed_in_silence():
    assert codes(compiled("allreduce_ring --ranks 16")) == ["assumed"]
    for file in (
        compiled("allreduce_ring --ranks 16", gpus_per_node=8),
        compiled("allreduce_ring --rings 1 --topology dgx_a100 --nodes 2"),
    ):
        assert not file.warnings
        assert "in nodes of 8" in file.note
        for gpu in json.loads(file.text)["gpus"]:
            for buffer in gpu["remote_buffers"]:
                is_near = buffer["rank"] // 8 == gpu["id"] // 8
                assert buffer["access_channel_types"] == ["memory" if is_near else "port"]


@pytest.mark.parametrize(
    ("command", "options", "code", "words"),
    [
        ("allreduce_allpairs", {"switch": True}, "unsupported", "not known to have an NVSwitch"),
        (
            "allreduce_allpairs --topology dgx_a100",
            {"switch": True},
            "unsupported",
            "H100 or later",
        ),
        (f"allreduce_allpairs {H100} --nodes 2", {"switch": True}, "unsupported", "one node"),
        (f"allreduce_ring {H100} --rings 1", {"switch": True}, "unsupported", "straight from"),
        (f"allreduce_one_shot {H100}", {"switch": True}, "unsupported", "straight from"),
        (f"allgather_bruck {H100}", {"switch": True}, "unsupported", "straight to"),
        (f"alltoall_direct {H100}", {"switch": True}, "unsupported", "not alltoall"),
        ("allreduce_ring", {"gpus_per_node": 3}, "rank-mismatch", "nodes of 3"),
        ("allreduce_ring", {"max_bytes": 100}, "bad-size-range", "128 bytes"),
        (
            "allreduce_ring",
            {"min_bytes": 2 << 30, "max_bytes": 3 << 30},
            "bad-size-range",
            "32 bits",
        ),
        ("allreduce_ring", {"max_channels": 2}, "unsupported", "--max-channels"),
    ],
)
def test_what_cannot_apply_is_refused_with_the_reason(command, options, code, words):
    with pytest.raises(MslError, match=words) as error:
        compiled(command, **options)
    assert error.value.code == code


def test_a_plans_options_are_refused_for_xml(mslc):
    for flag in "--zero-copy", "--switch", "--gpus-per-node=4":
        assert mslc("compile", "allreduce_ring", flag).codes("error") == ["unsupported"]


def test_the_note_states_each_forms_conditions():
    packets, staged = compiled("allreduce_allpairs").note, compiled("alltoall_direct").note
    for words in "multiples of 128 bytes", "float16", "sum only", "at least four", "any tensors":
        assert words in packets
    assert "any number of its calls" in staged
    direct = compiled("allreduce_allpairs", zero_copy=True).note
    assert "same offset" in direct
    assert "any tensors" not in direct
    switched = compiled(f"allgather_allpairs {H100}", switch=True, zero_copy=True).note
    assert "cuMemMap" in switched
    assert "needs MSCCL++ 0.10" in switched


def test_a_missing_nop_in_the_compilers_output_is_caught_before_it_is_written(monkeypatch):
    monkeypatch.setattr(threadblocks._Code, "fence", lambda code: None)
    with pytest.raises(MslError) as error:
        compiled("allreduce_allpairs --protocol Simple")
    assert [d.code for d in error.value.diagnostics][:2] == ["compiler-bug", "race"]


def test_different_plans_have_different_names_and_any_name_stays_text():
    options = {}, {"max_bytes": 4096}, {"zero_copy": True}
    assert len({plan_of("allreduce_ring --protocol Simple", **o)["name"] for o in options}) == 3
    with Program('a"b\\\n<é', fully_connected(1), AllReduce(1, inplace=True)) as program:
        pass
    name = json.loads(compile_program(program, target="mscclpp").text)["name"]
    assert name.startswith("a_b____-")


def test_the_bytes_do_not_depend_on_the_hash_seed():
    command = [sys.executable, "-m", "msl", "compile", "alltoall_three_step", "--target", "mscclpp"]
    outputs = {
        subprocess.check_output(
            [*command, "--gpus-per-node", "3", "--instances", "2", "-q"],
            env=os.environ | {"PYTHONHASHSEED": seed},
            cwd=Path(__file__).parents[3],
        )
        for seed in "12"
    }
    assert len(outputs) == 1


@pytest.mark.parametrize("target", ["msccl", "rccl"])
def test_old_xml_becomes_a_plan(target, tmp_path):
    program = load_program("allreduce_allpairs", ["--ranks", "4", "--instances", "3"])
    (path := tmp_path / "old.xml").write_text(compile_program(program, target=target).xml)
    plan = json.loads(repair_file(path, target="mscclpp", max_bytes=1 << 20).text)
    assert (plan["protocol"], plan["gpus"][0]["input_chunks"]) == ("LL", 12)
    assert interpret(plan, random.Random(0), [0] * 4).kind == "ok"


def test_synthesis_writes_plans(mslc):
    outcome = mslc("synth", "allgather", "--topology", "ring(4)", "--target", "mscclpp")
    assert interpret(json.loads(outcome.out), random.Random(0), [0] * 4).kind == "ok"


def test_a_pipeline_keeps_the_sizes_that_are_powers_of_two():
    file = compiled(
        "allreduce_allpairs --ranks 4 --protocol Simple --instances 6", max_bytes=1 << 30
    )
    assert json.loads(file.text)["gpus"][0]["input_chunks"] == 4 * 4
    assert codes(file) == ["instances-joined"]


def test_a_default_bound_that_is_lowered_to_avoid_a_pipeline_is_reported():
    file = compiled("allreduce_allpairs --protocol Simple --instances 2")
    assert "pipeline" not in names(json.loads(file.text))
    assert "a larger --max-bytes gives a pipeline" in executable_of(file).note(None)
    small = compiled("allreduce_allpairs --protocol Simple --instances 2", max_bytes=1 << 20)
    assert "--max-bytes" not in executable_of(small).note(None)


def test_the_note_says_how_many_allocations_the_proxy_has_room_for():
    file = compiled(
        "allgather_allpairs --ranks 9 --protocol Simple", zero_copy=True, gpus_per_node=1
    )
    channels = sum(len(c["connected_to"]) for c in json.loads(file.text)["gpus"][0]["channels"])
    note = executable_of(file).note(None)
    assert f"takes {channels} of the 1,024 port channels and 11 of the 512" in note
    assert f"at most {min(1024 // channels, 512 // 11)} pairs" in note
