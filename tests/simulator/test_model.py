from math import inf

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pytest import approx

import msl
from msl import AllGather, Broadcast, Gather, MslError, chunk, compile_program, load_topology
from msl.backends.msccl.targets import Pieces
from msl.library.names import library_algorithm, library_names
from msl.pipeline import executable_of
from msl.simulator import simulate
from msl.simulator.fifo import KernelTiming
from msl.simulator.predict import Simulator
from msl.simulator.symmetry import quotient
from msl.simulator.threadblocks import Programs, SimulatedCall
from tests.simulator.support import MB, simulator, switched
from tests.support.building import IN, OUT, direct_alltoall, program, ring_allreduce
from tests.support.handmade import block, step, two_ranks
from tests.support.one_sided import RANKS, OneSidedFile
from tools.oracle.programs import random_program

LAUNCH, HOP = 5, 1


def chain(ranks, instances=1, protocol="Simple", **options):
    with program(Broadcast(ranks, inplace=True), instances, protocol, **options) as built:
        c = chunk(0, IN, 0)
        for rank in range(1, ranks):
            c = c.copy(rank)
    return built


def test_a_receiver_begins_when_the_first_half_is_there():
    assert simulator(chain(2), switched(2)).time(MB) == approx(LAUNCH + 100 + HOP + 25)


def test_with_ll_the_receiver_keeps_pace_with_the_sender():
    assert simulator(chain(2, protocol="LL"), switched(2)).time(30_000) == approx(LAUNCH + 3 + HOP)


def test_a_fused_step_forwards_half_a_piece_later_and_an_unfused_one_a_whole_piece():
    fused, unfused = (
        simulator(chain(3, fuse=fuse), switched(3)).time(MB) for fuse in (True, False)
    )
    assert fused == approx(LAUNCH + 100 + HOP + 50 + HOP + 25)
    assert unfused == approx(LAUNCH + 100 + HOP + 25 + 3 + 100 + HOP + 25)


def test_instances_help_until_the_port_is_full():
    times = [simulator(chain(2, n), switched(2, port=20.0)).time(2 * MB) for n in (1, 2, 4)]
    assert times == approx([LAUNCH + HOP + t for t in (200 + 50, 100 + 25, 100 + 12.5)])


def test_ll_fills_a_wire_with_half_the_payload():
    assert simulator(chain(2, protocol="LL"), switched(2, 2.0)).time(30_000) == approx(6 + 30)


def test_a_wire_is_shared_equally_and_what_one_flow_leaves_goes_to_the_rest():
    with program(Gather(3, 2)) as built:
        chunk(1, IN, 0).copy(0, OUT, 2)
        chunk(2, IN, 0, 2).copy(0, OUT, 4)
    compiled = compile_program(built, target="rccl", check_result=False)
    timeline = simulator(compiled, switched(3, port=1.0)).timeline(6 * 500_000)
    assert sorted(timeline.end - LAUNCH) == approx([1000, 1000 + 13.5, 1500, 1500 + 26])


def test_a_run_of_reduces_reads_each_operand_once(script):
    adds = [step("re", f"s{n}") for n in range(3)]
    copies = [step("cpy", dst=f"s{n}") for n in range(3)]
    file = script(two_ranks(block(*copies, *adds)), "local.xml")
    assert simulator(file, switched(2)).time(MB) == approx(LAUNCH + 3 * (2 + 20) + 2 + 4 * 20)


def test_the_host_issues_calls_no_faster_than_it_can():
    assert simulator(chain(2), switched(2, least_call=30.0)).time(8) == 30


def test_a_full_fifo_holds_the_sender_back(script):
    sender = block(*[step("s")] * 4, talks=True)
    busy = [step("cpy", dst="s9", cnt=1)] * 20
    receiver = block(*busy, *[step("r", dst=f"s{n}") for n in range(4)], talks=True)
    timeline = simulator(
        script(two_ranks(sender, other=[receiver]), "a.xml"), switched(2)
    ).timeline(MB)
    assert timeline.start[:4] - LAUNCH == approx([0, 100, 20 * 22 + 50 + HOP, 20 * 22 + 150 + HOP])


def test_a_size_hangs_exactly_where_the_verifier_says(script):
    steps = step("s", cnt=3), step("r", dst="s0", cnt=3)
    file = script(two_ranks(block(*steps, talks=True), chunks=3), "a.xml")
    [hang] = [
        f for f in msl.verify_file(file, target="msccl").findings["msccl"] if f.code == "deadlock"
    ]
    predictor = simulator(file, switched(2))
    assert predictor.time(hang.safe_bytes) < inf
    assert predictor.time(hang.safe_bytes + 3) == predictor.time(1 << 34) == inf
    assert predictor.timeline(1 << 24) is None


def test_too_many_iterations_hang_only_a_file_that_waits():
    size = (65536 + 1) * 32768
    assert simulator(chain(3, protocol="LL"), switched(3)).time(size) < inf
    assert "65,536" in simulator(chain(3, 1, "LL", fuse=False), switched(3)).predict(size).limit


def random_simulator(rng):
    case = random_program(rng, 6, shape="plain")
    machine = rng.choice([switched(case.ranks, port=15.0), msl.fully_connected(case.ranks)])
    try:
        return simulator(compile_program(case.program, target=rng.choice(case.targets)), machine)
    except MslError as error:
        raise AssertionError(case.script()) from error


def without_lumping(fifo):
    blocks, wires = np.arange(len(fifo.schedule.blocks)), np.arange(len(fifo.routes.wires))
    whole = quotient(fifo.operations, *fifo.connections, fifo.routes, blocks, wires)
    return KernelTiming(Programs(whole.blocks), whole.wires, fifo.prices)


@settings(max_examples=40)
@given(st.randoms(), st.integers(6, 27))
def test_on_any_program_lumping_is_exact_and_the_bounds_hold(rng, power):
    predictor = random_simulator(rng)
    size, fifo = 1 << power, predictor.model
    cut = fifo.pieces(size)._replace(iterations=min(2, fifo.pieces(size).iterations))
    assert fifo.timing.time(cut) == approx(without_lumping(fifo).time(cut), rel=1e-6)
    prediction = predictor.predict(size)
    assert (
        inf
        > prediction.time_us
        >= max(predictor.floor(size) * (1 - 1e-9), prediction.bound_us or 0)
    )


def test_symmetric_threadblocks_are_simulated_once_and_others_are_not():
    assert len(simulator(ring_allreduce(8, instances=4), switched(8)).model.lumped.blocks) == 1
    assert len(simulator(chain(5, instances=4), switched(5)).model.lumped.blocks) == 5
    nodes = simulator(direct_alltoall(16), load_topology("dgx_a100", 2)).model
    assert nodes.timing.time(nodes.pieces(1 << 26)) == approx(
        without_lumping(nodes).time(nodes.pieces(1 << 26))
    )


@pytest.mark.parametrize("name", library_names())
def test_the_library_keeps_above_the_bound_and_long_calls_keep_their_pace(name):
    nodes = 2 if any(word in name for word in ("hierarchical", "step", "next")) else 1
    machine = load_topology("dgx1" if "ring" in name or "direct" in name else "dgx_a100", nodes)
    predictor = simulator(
        library_algorithm(name)(topology=machine, protocol="LL", instances=2), machine
    )
    for size in 1 << 10, 1 << 20, 1 << 27:
        assert (
            (predictor.bound.time_us(size) if predictor.bound else 0) <= predictor.time(size) < inf
        )
    timing = predictor.model.timing
    cut = Pieces(3 * timing.simulated_iterations, 32768, 32768, 1)
    assert timing.time(cut) == approx(timing.call(cut).time, rel=0.03)


def test_the_work_does_not_grow_with_the_size(monkeypatch):
    predictor, iterations = simulator(ring_allreduce(4, protocol="LL"), switched(4)), []

    def counted(*arguments):
        iterations.append(len(arguments[-1]))
        return SimulatedCall(*arguments)

    monkeypatch.setattr("msl.simulator.fifo.SimulatedCall", counted)
    times = [predictor.time(1 << power) for power in range(24, 33)]
    assert times == sorted(set(times))
    assert sorted(iterations) == [4, 8, 16]


@pytest.mark.parametrize(
    ("built", "machine", "size", "words"),
    [
        (chain(2), switched(2), 8, "launch-bound: Simple takes 5.00 us to start"),
        (chain(9), switched(9), 8, "latency-bound: an empty call takes 13.0 us; fewer hops would"),
        (chain(2), switched(2), 64 * MB, "threadblock-bound: more instances would help"),
        (chain(2, 32), switched(2), 640 * MB, "no room for twice the instances"),
        (
            chain(2, 4),
            switched(2, 20.0),
            64 * MB,
            "from GPU 0 to NVSwitch of node 0 carries 4 flows",
        ),
        (
            direct_alltoall(16),
            load_topology("dgx_a100", 2),
            1 << 26,
            "NIC 0 of node 0 carries 8 flows",
        ),
    ],
)
def test_the_limit_is_named(built, machine, size, words):
    assert words in simulator(built, machine).predict(size).limit


@settings(max_examples=25)
@given(st.randoms(), st.integers(8, 26))
def test_a_timeline_respects_every_dependency_and_its_critical_path_spans_the_call(rng, power):
    predictor = random_simulator(rng)
    timeline, execution = predictor.timeline(1 << power), predictor.executable.execution()
    operations = execution.operations
    if not len(operations):
        return
    start, end = (
        times.reshape(timeline.shown_iterations, -1) for times in (timeline.start, timeline.end)
    )
    follows, receives = np.flatnonzero(np.diff(operations.block) == 0), execution.sender >= 0
    assert (start <= end).all() and (end[:, follows] <= start[:, follows + 1]).all()
    assert (end[:, operations.wait_target] <= start[:, operations.wait_owner]).all()
    assert (end[:, execution.sender[receives]] < end[:, receives]).all()
    assert timeline.end[timeline.critical[-1]] == timeline.end.max()
    assert timeline.iteration[timeline.critical[0]] == 0
    if timeline.shown_iterations == timeline.iterations:
        assert timeline.end.max() == approx(timeline.time_us)
    assert all(0 < link.busy <= 1 for link in timeline.links)


def test_the_critical_path_follows_the_chain():
    predictor = simulator(chain(4), switched(4))
    timeline, schedule = predictor.timeline(MB), predictor.executable.schedule
    blocks = schedule.block_of_steps()[timeline.operation[timeline.critical]]
    assert schedule.blocks.rank[blocks].tolist() == [0, 1, 2, 3]


def test_a_file_that_skips_work_gets_no_bound():
    with program(AllGather(2, inplace=True)) as built:
        chunk(0, IN, 0).copy(1)
    partial = simulator(compile_program(built, check_result=False), switched(2, port=1.0))
    prediction = partial.predict(2 * MB)
    assert prediction.bound_us is None or prediction.bound_us <= prediction.time_us


def test_a_machine_that_does_not_fit_is_refused():
    with pytest.raises(MslError, match=r"16 ranks, but DGX_A100 has 8\n.*--nodes 2"):
        simulator(direct_alltoall(16), load_topology("dgx_a100"))
    with pytest.raises(MslError, match="no link from rank 0 to rank 2"):
        simulator(direct_alltoall(4), msl.ring(4))


def test_a_format_without_a_timing_model_is_unsupported():
    with pytest.raises(MslError, match="no timing model for the target one-sided") as caught:
        Simulator(OneSidedFile(), switched(RANKS))
    assert caught.value.code == "unsupported"


def test_the_time_and_the_floor_do_not_verify_the_file():
    executable = executable_of(compile_program(chain(2))).on_target("azure")
    predictor = Simulator(executable, switched(2))
    assert predictor.floor(MB) <= predictor.time(MB) < inf
    assert "findings" not in vars(executable)
    predictor.predict(MB)
    assert "findings" in vars(executable)


def test_another_protocol_is_advised_only_where_it_is_faster():
    [simple], [ll] = (
        simulate("allreduce_ring", "dgx_a100", [1 << 13], arguments=["--protocol", protocol])
        for protocol in ("Simple", "LL")
    )
    assert "LL or fewer hops" in simple.limit and ll.time_us < 0.9 * simple.time_us
    assert "LL or" not in simulator(chain(9), switched(9)).predict(8).limit


def test_more_instances_are_not_advised_where_a_wire_would_be_full():
    one, two = (simulator(chain(2, n), switched(2, 10.5)) for n in (1, 2))
    assert "more instances" not in one.predict(64 * MB).limit
    assert one.model.copies()(2).time(64 * MB) == approx(two.time(64 * MB))


@settings(max_examples=12)
@given(
    st.sampled_from(["allreduce_ring", "allgather_ring", "allreduce_allpairs", "alltoall_direct"]),
    st.sampled_from([("dgx_h100", 1), ("mi300x", 1), ("aws_p5", 2)]),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["LL", "Simple"]),
)
def test_following_the_advice_on_instances_is_faster(name, machine, instances, protocol):
    topology = load_topology(*machine)

    def predictions(count):
        built = library_algorithm(name)(topology=topology, instances=count, protocol=protocol)
        return simulate(built, topology, [1 << 18, 1 << 24])

    advised = predictions(instances)
    if any("more instances would help" in each.limit for each in advised):
        for before, after in zip(advised, predictions(2 * instances), strict=True):
            assert "more instances" not in before.limit or after.time_us < before.time_us


def test_instances_that_would_cost_rings_are_not_advised():
    cluster = load_topology("dgx_h100", 4)
    one, two = (library_algorithm("allreduce_ring")(topology=cluster, instances=n) for n in (1, 2))
    assert "more instances would help" in simulate(one, cluster, [1 << 27])[0].limit
    assert "twice the instances may not fit" in simulate(two, cluster, [1 << 27])[0].limit
