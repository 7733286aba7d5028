"""Every public call takes what the others return, and names an argument that is wrong."""

import inspect
import json
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import msl
from msl import MslError, compile_program, load_program, load_topology, repair_file, verify_file
from msl import emulator as em
from msl.algorithms.allreduce_one_shot import allreduce_one_shot
from msl.calibration import calibrate, read_log
from msl.distributed import register_plans, run
from msl.distributed.plans import load_plans
from msl.distributed.trials import list_trials
from msl.emulator.numerics import element_type
from msl.export import export
from msl.loader.sources import load_executable
from msl.parallel import NamedSharding, ParallelConfig
from msl.planner import check_job, plan_job, search_layouts
from msl.simulator import lower_bound, simulate, timeline_trace
from msl.synthesis import frontier, synthesize
from msl.tuner import tune
from msl.viewer import view

pytestmark = pytest.mark.usefixtures("workdir")

PAIR = msl.fully_connected(2)
PROGRAM = load_program("allreduce_ring", "--ranks 2")
COMPILED = compile_program(PROGRAM)
FLOAT = element_type("float32")
SMALL_TUNE = {"quick": True, "workers": 1, "protocols": ["LL"]}
PACKAGES = "calibration distributed emulator export planner simulator synthesis tuner viewer"


def arrays():
    return [np.arange(8, dtype="float32"), np.ones(8, "float32")]


def job(topology="dgx1", memory="32GiB", nodes=1):
    model = {"layers": 2, "width": 64, "heads": 2, "ffn_width": 128, "vocabulary": 100}
    machine = {"topology": topology, "nodes": nodes, "memory": memory}
    training = {"sequence": 16, "batch": 16}
    return {"version": 1, "model": model, "training": training, "machine": machine}


def selected(source):
    group = em.ProcessGroup([0, 1], schedules=source)
    group.all_reduce(arrays())
    return group.last_call.file is not None


def exported(source, size):
    pytest.importorskip("google.protobuf")
    return export(source, size, "trace")[1:4]


def tuned(*arguments, **options):
    return tune("allreduce", *arguments, "bundle", **SMALL_TUNE | options)["checksums"]


def synthesized(*arguments, **options):
    pytest.importorskip("scipy")
    pytest.importorskip("pysat")
    return synthesize("broadcast", *arguments, method="greedy", chunks=1, **options).as_json()


TAKING_A_FILE = {
    "verify_file": lambda file: verify_file(file, target="msccl").sound_on,
    "repair_file": lambda file: verify_file(repair_file(file, target="rccl")).sound_on,
    "simulate": lambda file: simulate(file, PAIR, 4096)[0].time_us,
    "timeline_trace": lambda file: len(json.loads(timeline_trace(file, PAIR, 64))["traceEvents"]),
    "emulate": lambda file: em.emulate(file, arrays()).outputs[1].tolist(),
    "view": lambda file: "allreduce_ring" in view(file).html,
    "export": lambda file: exported(file, 4096),
    "ProcessGroup": selected,
}

TAKING_A_MACHINE = {
    "load_topology": lambda m, **nodes: load_topology(m, **nodes).node_ranks,
    "simulate": lambda m, **nodes: simulate("allreduce_one_shot", m, 4096, **nodes),
    "timeline_trace": lambda m, **nodes: timeline_trace("allreduce_one_shot", m, 64, **nodes),
    "view": lambda m, **nodes: view("allreduce_one_shot", topology=m, sizes=64, **nodes).html,
    "lower_bound": lambda m, **nodes: lower_bound("allgather", m, **nodes).algbw,
    "synthesize": synthesized,
    "tune": lambda m, **nodes: sorted(tuned(m, sizes=64, **nodes))[-1],
    "from_topology": lambda m, **nodes: em.Machine.from_topology(m, **nodes),
    "check_job": lambda m, **nodes: check_job(job(m, **nodes)),
}

TAKING_ONE_MACHINE = {
    "Program": lambda m: msl.Program("p", m, msl.AllReduce(2)).topology.name,
    "allreduce_one_shot": lambda m: compile_program(allreduce_one_shot(topology=m)).text,
    "routed": lambda m: msl.routed(topology=m).name,
    "reverse_topology": lambda m: msl.reverse_topology(m).name,
    "binarize_topology": lambda m: msl.binarize_topology(m).name,
    "distributed_fully_connected": lambda m: msl.distributed_fully_connected(m, 2, 1).name,
    "distributed_hub_and_spoke": lambda m: msl.distributed_hub_and_spoke(m, 2, 1).name,
    "ProcessGroup": lambda m: repr(em.ProcessGroup(range(4), machine=m).machine),
}

TAKING_A_SIZE = {
    "compile_program": lambda s: compile_program(PROGRAM, min_bytes=s, max_bytes=s).text,
    "repair_file": lambda s: repair_file(COMPILED, min_bytes=s, max_bytes=s).text,
    "verify_file": lambda s: verify_file(COMPILED, max_bytes=s),
    "simulate": lambda s: simulate(COMPILED, PAIR, s) + simulate(COMPILED, PAIR, [s]),
    "timeline_trace": lambda s: timeline_trace(COMPILED, PAIR, s),
    "view": lambda s: view(COMPILED, topology=PAIR, size=s, sizes=[s]).html,
    "time_us": lambda s: lower_bound("allreduce", PAIR).time_us(s),
    "emulate": lambda s: em.emulate(COMPILED, size=s).size,
    "export": lambda s: exported(COMPILED, s),
    "run": lambda s: [
        trial.size for trial in list_trials(load_executable(COMPILED), s, FLOAT, "sum", True)[0]
    ],
    "tune": lambda s: tuned(PAIR, sizes=s, min_bytes=s, max_bytes=s),
    "check_job": lambda s: check_job(job(memory=s)),
}


@pytest.fixture
def node():
    """The file of a machine with two GPUs."""
    text = 'version = 1\nname = "pair"\ngpus = 2\npcie_bandwidth = 32\n'
    Path("pair.toml").write_text(text + '[[nics]]\nname = "a"\ngpus = [0, 1]\n')
    return "pair.toml"


@pytest.mark.parametrize("call", TAKING_A_FILE.values(), ids=TAKING_A_FILE)
def test_a_program_or_a_compiled_stands_for_its_file(call):
    Path("ring.xml").write_text(COMPILED.text)
    expected = call("ring.xml")
    assert expected
    assert [call(source) for source in (Path("ring.xml"), COMPILED, PROGRAM)] == [expected] * 3


@pytest.mark.parametrize("call", TAKING_A_MACHINE.values(), ids=TAKING_A_MACHINE)
def test_a_machine_is_a_name_or_a_topology_with_nodes(call, node):
    expected = call(load_topology(node, 2))
    assert call(node, nodes=2) == call(load_topology(node), nodes=2) == expected


@pytest.mark.parametrize("call", TAKING_ONE_MACHINE.values(), ids=TAKING_ONE_MACHINE)
def test_a_name_stands_for_its_topology(call, node):
    assert call(node) == call(load_topology(node))


@pytest.mark.parametrize("call", TAKING_A_SIZE.values(), ids=TAKING_A_SIZE)
def test_a_size_is_a_number_or_text(call):
    assert call("1 MiB") == call(2.0**20) == call(1 << 20)


def test_a_faulty_program_is_reported_and_not_raised():
    with msl.Program("idle", PAIR, msl.AllReduce(2, inplace=True)) as program:
        pass
    report = verify_file(program)
    assert report.sound_on == ()
    assert {found[0].code for found in report.findings.values()} == {"wrong-result"}


def test_a_program_is_compiled_where_plans_are_taken():
    plan = compile_program(PROGRAM, target="mscclpp")
    assert load_plans(PROGRAM)[0].checksum == load_plans([plan])[0].checksum


def test_a_program_is_tuned_beside_the_library():
    mine = load_program("allreduce_ring", "--ranks 2 --protocol LL")
    mine.name = "my ring/1"
    for source in mine, [compile_program(mine)]:
        manifest = tune("allreduce", PAIR, "bundle", sizes=4096, scripts=source, **SMALL_TUNE)
        assert "my_ring_1" in json.dumps(manifest)


def test_wrong_flags_do_not_end_the_caller():
    with pytest.raises(MslError, match="unrecognized arguments: --rank 2"):
        load_program("allreduce_ring", "--rank 2")


MESH = em.DeviceMesh("cpu", [0, 1])
GROUP = em.ProcessGroup([0, 1])
RANKS = "fully_connected hub_and_spoke hypercube line ring star torus AllReduce Broadcast SendRecv"
ON_A_MESH = em.mesh_all_gather, em.mesh_all_reduce, em.mesh_broadcast, em.mesh_reduce_scatter

CALLS = {
    **{getattr(msl, name): [2] for name in RANKS.split()},
    **dict.fromkeys([msl.amd4, msl.amd8, msl.dgx1, msl.dgx_a100], ()),
    **dict.fromkeys([msl.binarize_topology, msl.reverse_topology, msl.routed], (PAIR,)),
    **dict.fromkeys([msl.distributed_fully_connected, msl.distributed_hub_and_spoke], (PAIR, 2, 1)),
    msl.mesh_2d: [2, 2],
    msl.Topology: ["pair", [[0, 1], [1, 0]]],
    msl.Program: ["p", PAIR, msl.AllReduce(2)],
    load_topology: ["ring(2)"],
    load_program: ["allreduce_one_shot"],
    compile_program: [PROGRAM],
    repair_file: [COMPILED],
    verify_file: [COMPILED],
    simulate: [COMPILED, PAIR, 64],
    timeline_trace: [COMPILED, PAIR, 64],
    lower_bound: ["broadcast", PAIR],
    view: [COMPILED],
    export: [COMPILED, 64, "trace"],
    synthesize: ["broadcast", PAIR],
    frontier: ["broadcast", PAIR],
    tune: ["allreduce", PAIR, "bundle"],
    **dict.fromkeys([check_job, plan_job, search_layouts], (job(),)),
    em.emulate: [COMPILED],
    em.diagnose: [arrays(), arrays()],
    em.Machine.from_topology: ["dgx1"],
    em.ProcessGroup: [[0, 1]],
    em.init_device_mesh: ["cpu", (2,)],
    **dict.fromkeys(ON_A_MESH, (arrays(), MESH)),
    em.mesh_scatter: [arrays(), [arrays()] * 2, MESH],
    em.mesh_all_to_all: [[arrays(), arrays()], [arrays()] * 2, MESH],
    em.distribute_tensor: [arrays(), MESH, [em.Replicate()]],
    em.redistribute_dtensor: [em.distribute_tensor(arrays(), MESH), MESH],
    em.on_every_rank: [int],
    **dict.fromkeys([em.get_rank, em.get_world_size, em.get_process_group_ranks], (GROUP,)),
    em.get_group_rank: [GROUP, 0],
    em.set_rank: [0],
    **dict.fromkeys([em.init_process_group, em.destroy_process_group, em.is_initialized], ()),
    NamedSharding: [[0, 1], ["dp"]],
    ParallelConfig: [1, 1, 1, [0]],
    # These lack an input, so that they stop before they start a process or load a library.
    **dict.fromkeys([msl.activate, msl.nvlink_only, read_log, run, register_plans], ("absent",)),
    calibrate: ["absent", "dgx1"],
    em.new_group: [[0, 1]],
}
"""Arguments for each call, in which the test replaces one at a time."""

UNCHECKED = {
    (msl.Topology, "name"),
    (em.init_device_mesh, "device_type"),
    (em.init_process_group, "graph_dumps"),
    (em.destroy_process_group, "group"),
    (em.diagnose, "root"),
}
"""Labels, and what a call with those other arguments does not look at. Any value passes."""


def public_functions():
    for package in msl, *(import_module(f"msl.{name}") for name in PACKAGES.split()):
        members = (getattr(package, name) for name in package.__all__)
        yield from filter(inspect.isfunction, members)


def test_the_table_has_every_public_function_but_those_of_the_language():
    assert set(public_functions()) - set(CALLS) == {msl.algorithm, msl.chunk}


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__name__)
def test_a_wrong_argument_is_an_msl_error(call):
    signature = inspect.signature(call)
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        is_flag = parameter.annotation in (bool, bool | None)
        if is_variadic or is_flag or (call, name) in UNCHECKED:
            continue
        given = signature.bind(*CALLS[call])
        given.arguments[name] = object()
        with pytest.raises(MslError):
            call(*given.args, **given.kwargs)
            pytest.fail(f"any {name} passes")


@pytest.mark.parametrize(
    "call",
    [
        lambda: verify_file(3),
        lambda: repair_file(COMPILED, target=["rccl"]),
        lambda: load_program(None),
        lambda: simulate(COMPILED, PAIR, [None]),
        lambda: tune("allreduce", PAIR, None),
        lambda: view(COMPILED).save(None),
        lambda: msl.Topology("pair", 2),
        lambda: PAIR.link("0", 1),
        lambda: msl.nvlink_only(Path("topo.txt")),
    ],
)
def test_except_type_error_still_catches_a_wrong_type(call):
    with pytest.raises(TypeError) as caught:
        call()
    assert caught.value.code == "bad-argument"


def test_an_unknown_keyword_is_an_msl_error_and_a_type_error():
    for call in filter(inspect.isfunction, CALLS):
        with pytest.raises(TypeError, match="colour") as caught:
            call(*CALLS[call], colour=1)
        assert caught.value.code == "bad-argument"
