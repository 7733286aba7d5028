"""The timing model of MSCCL++ plans."""

import json
import random
from math import inf

import numpy as np
import pytest
from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st
from pytest import approx

from msl import MslError, compile_program, fully_connected, load_program, load_topology
from msl.algorithms.allreduce_hierarchical import allreduce_hierarchical
from msl.pipeline import executable_of, read_executables
from msl.simulator import plan_tasks, simulate, timeline_trace
from msl.simulator.costs import network_of
from msl.simulator.plan_constants import plan_costs_of
from msl.simulator.predict import Simulator
from msl.simulator.task_timing import CallTiming, SimulatedLanes
from msl.simulator.tasks import unlumped
from msl.topology.physical import MachineTopology
from msl.topology.plan_costs import PlanCosts
from msl.topology.timings import Timings
from tests.backends.mscclpp.plans import (
    PACKET_HEADER,
    acquire,
    barrier,
    hierarchical_packets,
    meet,
    move,
    others,
    plan,
    release,
    staged_pull,
    sync,
    two_shot_packets,
    zero_copy_allgather,
)
from tests.simulator.support import MB, switched
from tools.oracle.plan_mutations import mutate
from tools.oracle.programs import random_program

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
LAUNCH, HOP, FENCE, BARRIER, REQUEST = 5, 1.5, 2, 3, 4
ROUND = PlanCosts(
    status="calibrated",
    source="a test",
    ranks=8,
    launch=LAUNCH,
    operation=0.0,
    load=0.0,
    hop=HOP - 1,
    fence=FENCE,
    barrier=BARRIER,
    port_saving=1.0,
    request=REQUEST,
    copy_engine=20.0,
    local_rate=50.0,
    packet_rate=40.0,
    read_rate=5.0,
    write_rate=10.0,
    link_efficiency=1.0,
    switch_efficiency=0.5,
)
"""For 1 MB a threadblock takes 20 us to copy, 100 to write to a peer and 200 to read from one."""


def round_machine(gpus, port=1000.0, **constants):
    timings = Timings(plan_costs=ROUND._replace(**constants))
    return MachineTopology(switched(gpus, port).machine._replace(timings=timings, multicast=True))


def timed(document, topology):
    [executable] = read_executables(json.dumps(document).encode(), "plan.json", ["mscclpp"])
    return Simulator(executable, topology)


def compiled(name, topology, instances=1, protocol="Simple", **options):
    arguments = f"--topology=dgx_h100 --instances={instances} --protocol={protocol}".split()
    program = load_program(name, [*arguments, f"--nodes={topology.node_count}"])
    return Simulator(executable_of(compile_program(program, target="mscclpp", **options)), topology)


def by_blocks(ranks, blocks_of, scratch=1, **header):
    """A plan whose one input chunk is the size of the call."""
    return plan("test", ranks, (1, 1, scratch), blocks_of, **header)


def port_exchange(peer_of, ranks, lanes=1):
    def blocks(rank):
        for lane in range(lanes):
            put = move("pws", "i0", f"s{lane}@{peer_of(rank)}", via="port", lane=lane)
            yield [put, sync("wait", peer_of(rank), via="port", lane=lane)]

    return by_blocks(ranks, blocks, lanes)


def test_a_put_waits_for_the_entry_signal_and_its_own_signal_for_the_stores():
    time = timed(zero_copy_allgather(), round_machine(2)).time(2 * MB)
    assert time == approx(LAUNCH + HOP + 100 + FENCE + HOP)


def test_transfers_share_a_wire_and_get_only_its_usable_part():
    machine = round_machine(4, port=4.0, link_efficiency=0.5)
    simulator = timed(zero_copy_allgather(4), machine)
    assert simulator.time(4 * MB) == approx(LAUNCH + HOP + 3 * 500 + FENCE + HOP)
    busiest = simulator.model.link_loads(4 * MB)[0]
    assert (busiest.bytes, busiest.busy) == (3 * MB, approx(1500 / 1510))
    assert simulator.predict(4 * MB).limit.startswith("link-bound")


def test_a_read_pays_a_round_trip():
    document = by_blocks(2, lambda rank: [[move("get", f"i0@{1 - rank}", "o0")]])
    assert timed(document, round_machine(2)).time(MB) == approx(LAUNCH + 2 * HOP + 200)


def test_fewer_threads_move_data_more_slowly():
    document = by_blocks(1, lambda _: [[move("copy", "i0", "o0")]], num_threads_per_block=256)
    assert timed(document, round_machine(1)).time(MB) == approx(LAUNCH + 4 * 20)


@pytest.mark.parametrize(("port", "sending"), [(1000.0, 200), (4.0, 500)])
def test_packets_double_the_bytes_and_are_unpacked_as_they_arrive(port, sending):
    def blocks(rank):
        return [[move("ppkt", "i0", f"s0@{1 - rank}")], [move("upkt", "s0", "o0")]]

    simulator = timed(by_blocks(2, blocks, **PACKET_HEADER), round_machine(2, port))
    assert simulator.time(MB) == approx(LAUNCH + sending + HOP)
    assert simulator.model.link_loads(MB)[0].bytes == 2 * MB


@pytest.mark.parametrize("halves", [(release(0), acquire(0)), (barrier(2), barrier(2))])
def test_semaphores_and_barriers_order_the_threadblocks_of_a_gpu(halves):
    blocks = [[move("copy", "i0", "s0"), halves[0]], [halves[1], move("copy", "s0", "o0")]]
    simulator = timed(by_blocks(1, lambda _: blocks, semaphores=[0]), round_machine(1))
    assert simulator.time(MB) == approx(LAUNCH + 20 + BARRIER + 20)


def test_the_switch_reads_every_member_and_sends_one_sum():
    document = plan("test", 4, (4, 4, 0), lambda r: [[move("glres", f"i{r}@*", f"o{r}@*")]])
    simulator = timed(document, round_machine(4, port=2.0))
    # A port carries its part of all four sums, and one sum the other way, at half its bandwidth.
    assert {load.bytes for load in simulator.model.link_loads(4 * MB)} == {5 * MB}
    assert simulator.time(4 * MB) == approx(LAUNCH + 2 * HOP + 5 * 1000)


def test_the_proxy_serves_the_requests_of_a_rank_in_turn():
    one, eight = (
        timed(port_exchange(lambda rank: 1 - rank, 2, lanes), round_machine(2)) for lanes in (1, 8)
    )
    assert one.time(1) == approx(LAUNCH + REQUEST + 1 + 20, abs=0.01)
    assert eight.time(1) == approx(one.time(1) + 7 * REQUEST, abs=0.01)
    assert eight.predict(KIB).limit == "proxy-bound: a rank's proxy serves 8 requests in turn"


def network_time(size, nodes=2, peer_of=lambda rank: rank ^ 8, **changes):
    topology = load_topology("dgx_h100", nodes)
    model = timed(port_exchange(peer_of, topology.ranks), topology).model
    usual = {"latency": 6.0, "efficiency": 1.0, "connection_rate": 50.0, "cross_rail_rate": 50.0}
    model.price_with(ROUND, network_of(topology)._replace(**usual | changes))
    return model.time(size)


def test_ports_pay_the_costs_of_the_network():
    empty = network_time(1)
    assert network_time(1, latency=16.0) == approx(empty + 10)
    assert network_time(50 * MB) == approx(empty + 1000)
    assert network_time(50 * MB, efficiency=0.5) == approx(empty + 2000)
    assert network_time(50 * MB, connection_rate=10.0) == approx(empty + 5000)
    assert network_time(50 * MB, nodes=4) > empty + 1020


def test_only_a_port_between_rails_has_their_rate():
    def transfer(peer_of):
        small, large = (network_time(n, 2, peer_of, cross_rail_rate=5.0) for n in (1, 50 * MB))
        return large - small

    assert (transfer(lambda r: r ^ 8), transfer(lambda r: r ^ 9)) == approx((1000, 10_000))


def test_a_long_pipeline_is_extrapolated_to_its_simulated_time():
    model = timed(staged_pull(4), round_machine(4)).model
    chunk_bytes = 100 * 64 * KIB
    simulated = SimulatedLanes(model.timing, chunk_bytes).time
    assert model.timing.simulated_passes < 100
    assert model.time(4 * chunk_bytes) == approx(LAUNCH + simulated)


def check_symmetry_and_floor(simulator, size):
    model = simulator.model
    whole = CallTiming(unlumped(model.graph), model.prices, model.timing.can_hang)
    exact = SimulatedLanes(whole, size).time
    assert SimulatedLanes(model.timing, size).time == approx(exact)
    assert model.timing.floor(size) <= exact * (1 + 1e-9) < inf
    assert simulator.bound is None or simulator.bound.time_us(size) <= simulator.time(size)


@settings(max_examples=20, phases=[Phase.generate])
@given(st.randoms(use_true_random=True), st.integers(4, 20), st.booleans())
def test_symmetry_changes_no_time_and_no_time_is_below_its_floor(rng, power, zero_copy):
    case = random_program(rng, 4, shape="plain")
    file = executable_of(compile_program(case.program, target="mscclpp", zero_copy=zero_copy))
    check_symmetry_and_floor(Simulator(file, round_machine(case.ranks, port=15.0)), 1 << power)


@pytest.mark.parametrize("seed", [7, 57])
def test_rounding_lifts_no_floor_above_the_time_of_a_small_call(seed):
    case = random_program(random.Random(seed), 4, shape="plain")
    file = executable_of(compile_program(case.program, target="mscclpp", zero_copy=True))
    check_symmetry_and_floor(Simulator(file, round_machine(case.ranks, port=15.0)), 16)


def test_instances_and_nodes_that_keep_time_are_simulated_once():
    one, three = (
        timed(hierarchical_packets(2, width=n), load_topology("dgx_h100", 2)) for n in (1, 3)
    )
    assert len(one.model.lumped.tasks) == len(three.model.lumped.tasks) < len(one.model.graph.lane)
    check_symmetry_and_floor(three, 64 * KIB)


@settings(max_examples=20, phases=[Phase.generate])
@given(st.randoms(use_true_random=True), st.sampled_from(["LL", "Simple"]))
def test_instances_that_share_their_tasks_get_the_graph_that_each_would_alone(rng, protocol):
    machine = fully_connected(2).joined(2)
    program = allreduce_hierarchical(topology=machine, instances=3, protocol=protocol)
    sound = json.loads(compile_program(program, target="mscclpp", max_bytes=MB).text)
    [file] = read_executables(json.dumps(mutate(sound, rng)[1]).encode(), "p.json", ["mscclpp"])
    assume(not file.plan.faults)

    def graph():
        try:
            return repr(plan_tasks.plan_tasks(file, machine))
        except MslError as error:
            return str(error)

    with np.printoptions(threshold=1 << 30), pytest.MonkeyPatch.context() as patch:
        shared = graph()
        patch.setattr(plan_tasks, "_shape", lambda operation: object())
        assert graph() == shared


def test_ranks_whose_sends_share_threadblocks_still_keep_time_with_each_other():
    machine = load_topology("dgx_h100", 2)
    options = {"within": "allpairs", "across": "allpairs", "protocol": "LL", "instances": 8}
    program = allreduce_hierarchical(topology=machine, **options)
    file = executable_of(compile_program(program, target="mscclpp", max_bytes=256 * KIB))
    lanes = len(Simulator(file, machine).model.lumped.lanes)
    assert lanes < file.resources.threadblocks  # fewer than those of one rank


def test_a_switch_plan_beats_the_rate_of_any_other_but_not_its_bound():
    topology = load_topology("dgx_h100")
    switch, plain = (
        compiled("allreduce_allpairs", topology, 32, zero_copy=True, switch=switch).predict(GIB)
        for switch in (True, False)
    )
    assert switch.bound_us < switch.time_us < plain.bound_us < plain.time_us


def test_a_plan_that_deadlocks_has_no_time():
    def blocks(rank):
        return [[sync("wait", 1 - rank), sync("signal", 1 - rank)]]

    simulator = timed(by_blocks(2, blocks), round_machine(2))
    assert simulator.time(MB) == inf and simulator.timeline(MB) is None
    assert simulator.predict(MB).limit.startswith("hangs")


def meeting(ranks):
    return by_blocks(ranks, lambda rank: [meet(*others(rank, ranks)[:8])])


@pytest.mark.parametrize(
    ("document", "machine", "code"),
    [
        (meeting(4), ("dgx_h100", 1), "rank-mismatch"),
        (meeting(8), ("polaris", 2), "hangs-across-nodes"),
        (meeting(8), ("ring(8)", None), "no-link"),
        (by_blocks(8, lambda _: [[move("glres", "i0@*", "o0@*")]]), ("dgx_a100", 1), "wrong-gpu"),
    ],
)
def test_a_plan_that_the_machine_cannot_run_is_refused(document, machine, code):
    with pytest.raises(MslError) as caught:
        timed(document, load_topology(*machine))
    assert caught.value.code == code


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("allreduce_allpairs", {"protocol": "LL"}),
        ("allgather_allpairs", {"zero_copy": True}),
        ("allreduce_allpairs", {"switch": True, "max_bytes": GIB}),
    ],
)
def test_more_instances_are_advised_only_where_they_help(name, options):
    topology = load_topology("dgx_h100")
    plans = [compiled(name, topology, instances, **options) for instances in (1, 2, 8, 16)]
    is_advised = []
    for before, after in plans[:2], plans[2:]:
        for size in 16 * KIB, 16 * MIB, GIB:
            is_advised.append("more instances would help" in before.model.limit(size))
            assert not is_advised[-1] or after.time(size) < 0.9 * before.time(size)
    assert any(is_advised) and not all(is_advised)


@pytest.mark.parametrize(
    ("document", "machine", "status"),
    [
        (hierarchical_packets(2), ("dgx_h100", 2), "calibrated"),
        (staged_pull(8), ("dgx_h100", 1), "roughly fitted"),
        (two_shot_packets(8), ("dgx_a100", 1), "roughly fitted"),
        (hierarchical_packets(2), ("dgx_a100", 2), "uncalibrated"),
    ],
)
def test_the_status_is_lowered_for_what_was_not_timed(document, machine, status):
    model = timed(document, load_topology(*machine)).model
    assert (model.calibration, model.borrowing) == (status, None)


@pytest.mark.parametrize(
    ("machine", "lender"), [("dgx_b200", "dgx_h100"), ("polaris", "dgx_a100"), ("mi250", "mi300x")]
)
def test_a_machine_without_constants_borrows_those_of_the_most_similar(machine, lender):
    borrowed, own = (plan_costs_of(load_topology(name)) for name in (machine, lender))
    assert borrowed.status == "uncalibrated" != own.status
    assert borrowed._replace(status=own.status, source=own.source) == own


def test_simulate_says_that_constants_are_borrowed_and_shows_no_speedup(mslc):
    result = mslc("simulate", "allreduce_allpairs", "--target=mscclpp", "--topology=dgx_b200")
    assert "on mscclpp; predicted for DGX_B200 (uncalibrated)" in result.out
    assert "has no constants for plans, and borrows the constants of DGX_H100" in result.out
    assert "no speedup is shown" in result.out


def test_a_plan_file_is_timed_as_its_source_is_at_sizes_that_it_accepts(mslc):
    mslc("compile", "allreduce_allpairs", "--ranks=8", "--target=mscclpp", "-o", "plan.json")
    of_file = simulate("plan.json", "dgx_h100")
    of_source = simulate("allreduce_allpairs", "dgx_h100", target="mscclpp")
    assert [row.time_us for row in of_file] == [row.time_us for row in of_source]
    assert of_file[0].not_selected is None and "largest size" in of_file[-1].not_selected


@pytest.mark.parametrize("document", [two_shot_packets(8), staged_pull(8)])
def test_the_timeline_ends_with_the_call_and_its_trace_joins_the_ranks(document, script):
    simulator = timed(document, load_topology("dgx_h100"))
    timeline = simulator.timeline(MIB)
    assert timeline.end.max() == approx(simulator.time(MIB))
    assert timeline.end[timeline.critical[-1]] == timeline.end.max()
    trace = timeline_trace(script(json.dumps(document), "plan.json"), "dgx_h100", MIB)
    phases = [event["ph"] for event in json.loads(trace)["traceEvents"]]
    assert phases.count("X") >= len(timeline.start) and phases.count("s") == phases.count("f") > 0


def test_the_stored_constants_predict_the_published_times(shared):
    from tools.calibrate_plans import errors
    from tools.timed_plans import FITTED, timed_calls

    quick = [series for series in FITTED if series.ranks <= 16]
    calls = timed_calls(shared / "corpus" / "mscclpp", "dgx_h100", quick)
    found = errors(calls, plan_costs_of(load_topology("dgx_h100")))
    assert sum(call.is_executor for call in calls) == 44 and max(map(abs, found)) < 0.2
