"""PlanCommunicator on gloo processes, and the loading and selection of plans in this one."""

import json
import lzma
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msl import MslError, compile_program, load_program
from msl.activation import checksum
from msl.distributed import PlanCommunicator, register_plans
from msl.distributed.launcher import launch
from msl.distributed.launches import LAUNCHES, Claim
from msl.distributed.plans import check_shared_proxy, load_plans
from msl.distributed.settings import RunSettings
from tests.distributed.plan_files import RANKS, plan

torch = pytest.importorskip("torch")
from tests.distributed import mscclpp_stand_in as stand_in  # noqa: E402
from tests.distributed import plan_workers  # noqa: E402
from tests.distributed.mscclpp_stand_in import PROCESS  # noqa: E402

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="MSCCL++ needs Linux")

EIGHT_GPUS = {"world_size": 8, "n_ranks_per_node": 8}


def test_four_ranks():
    passed = launch(plan_workers.run_checks, RANKS, RunSettings("gloo", "cpu", 120))
    assert passed == [list(plan_workers.CHECKS)] * RANKS


def error_of(function, *arguments, **options):
    with pytest.raises(MslError) as caught:
        function(*arguments, **options)
    return caught.value.code, str(caught.value)


def write_bundle(folder, **fields):
    (folder / "plans").mkdir(parents=True)
    (folder / "plans/a.json").write_text(plan().text)
    manifest = {
        "format": "msl-bundle",
        "version": 1,
        "target": "mscclpp",
        "files": [{"path": "plans/a.json"}],
        "checksums": {"plans/a.json": checksum(plan().text.encode())},
    }
    (folder / "manifest.json").write_text(json.dumps(manifest | fields))
    return folder


def test_every_kind_of_source_gives_the_same_plan(tmp_path):
    bundle = write_bundle(tmp_path / "bundle")
    packed = tmp_path / "a.json.xz"
    packed.write_bytes(lzma.compress(plan().text.replace("\n", "\r\n").encode("utf-8-sig")))
    sources = [plan(), bundle, bundle / "plans", str(bundle / "plans/a.json"), packed, tmp_path]
    for source in *sources, sources, iter(sources):
        [loaded] = load_plans(source)
        assert json.loads(Path(loaded.path).read_text()) == json.loads(plan().text)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"target": "msccl"}, "holds XML for msccl"),
        ({"version": 2}, "version 2"),
        ({"format": "other"}, "not the manifest"),
        ({"files": [3]}, "damaged"),
        ({"checksums": {}}, "damaged"),
        ({"checksums": {"plans/a.json": "0"}}, "has changed"),
    ],
)
def test_a_bad_bundle_is_rejected(tmp_path, fields, words):
    code, message = error_of(load_plans, write_bundle(tmp_path, **fields))
    assert code == "bad-bundle" and words in message


def test_what_is_no_plan_is_rejected_and_never_run(tmp_path):
    assert error_of(load_plans, tmp_path)[0] == "no-input"
    assert error_of(load_plans, "allreduce_ring")[0] == "no-input"
    assert error_of(load_plans, b"a.json")[0] == "no-input"
    (tmp_path / "script.py").write_text("raise SystemExit")
    assert error_of(load_plans, tmp_path / "script.py")[0] == "not-plan"
    assert error_of(load_plans, plan(target="msccl"))[0] == "not-plan"
    for nothing in [], None, [3]:
        assert error_of(load_plans, nothing)[0] == "bad-argument"
    broadcast = compile_program(load_program("broadcast_chain", ["--ranks", "2"]), target="mscclpp")
    assert error_of(load_plans, broadcast)[0] == "unsupported"
    assert "init_process_group" in error_of(PlanCommunicator, plan())[1]


def test_faulty_unsafe_and_clashing_plans_are_rejected(tmp_path):
    def edited(compiled, **fields):
        path = tmp_path / "edited.json"
        path.write_text(json.dumps(json.loads(compiled.text) | fields))
        return path

    assert (
        error_of(load_plans, edited(plan("alltoall"), collective="allreduce"))[0] == "wrong-result"
    )
    for source, condition in (
        (plan(protocol="Simple", zero_copy=True), "equal-offsets"),
        (edited(plan(), reuse_resources=False), "new-allocations"),
    ):
        code, message = error_of(load_plans, source)
        assert code == "unsafe-plan" and f"`{condition}`" in message
    assert (
        "both are named" in error_of(load_plans, [plan(), edited(plan(), max_message_size=64)])[1]
    )


def test_published_plans_are_admitted_by_their_conditions(shared):
    corpus = shared / "corpus/mscclpp"
    [hierarchical] = load_plans(corpus / "default_allreduce_2x4_g2.json.xz")
    assert "first-context" in [finding.code for finding in hierarchical.executable.findings]
    assert hierarchical.pair_across([0, 0, 0, 0, 1, 1, 1, 1]) is None
    assert hierarchical.pair_across([0, 0, 1, 1, 2, 2, 3, 3]) == (0, 2)
    bound = corpus / "handmade/reuse_resources_remote_output_same_buffers.json.xz"
    assert "`same-buffers`" in error_of(load_plans, bound)[1]


def test_plans_must_fit_one_proxy_together():
    [loaded] = load_plans(plan(gpus_per_node=1))
    gpu = json.loads(loaded.executable.text())["gpus"][0]
    channels = sum(len(entry["connected_to"]) for entry in gpu["channels"])
    assert loaded.launch.proxy_channels == channels
    assert loaded.launch.proxy_regions == 3 + len(gpu["remote_buffers"]) == 6
    check_shared_proxy([loaded] * 85)
    assert error_of(check_shared_proxy, [loaded] * 86)[0] == "limit"


@pytest.fixture
def mscclpp(monkeypatch):
    stand_in.install(monkeypatch)
    PROCESS.reset_machine()


def selected(collective="allreduce", size=256, distance=0, rank=0, dtype="float32", **fields):
    """The plan that the selector gives. `distance` is from the output to the input."""
    request = {
        "collective": collective,
        "message_size": size,
        "input_buffer": (1 << 30) + distance,
        "output_buffer": 1 << 30,
        "rank": rank,
        "dtype": stand_in.DataType[dtype],
        "world_size": RANKS,
        "n_ranks_per_node": RANKS,
    }
    algorithm = PROCESS.selector({}, SimpleNamespace(**request | fields))
    return algorithm and algorithm.plan


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    collective=st.sampled_from(["allreduce", "allgather", "reducescatter"]),
    part=st.integers(0, 80).map(lambda units: units * 4),
    inplace=st.booleans(),
)
def test_the_selector_gives_all_ranks_exactly_the_calls_that_the_executor_takes(
    registered, collective, part, inplace
):
    whole, choices = part * RANKS, set()
    for rank in range(RANKS):
        offsets = {"allreduce": 0, "allgather": rank * part, "reducescatter": -rank * part}
        distance = offsets[collective] if inplace else 1 << 20
        size = part if collective == "allgather" else whole
        loaded = selected(collective, size, distance, rank)
        choices.add(loaded and loaded.name)
        if loaded:
            header = loaded.parsed()
            assert (loaded.rank, header["collective"], header["inplace"]) == (
                rank,
                collective,
                inplace,
            )
    is_served = part % 16 == 0 and 0 < whole <= 1024 and inplace == (collective != "reducescatter")
    assert [choice is not None for choice in choices] == [is_served]


@pytest.fixture
def registered(mscclpp):
    placements = {"allreduce": True, "allgather": True, "reducescatter": False}
    plans = [plan(name, inplace=inplace, max_bytes=1024) for name, inplace in placements.items()]
    register_plans(plans, only_sums=True)


def test_the_selector_declines_other_types_shapes_addresses_and_captures(registered):
    assert selected()
    assert not selected(dtype="float8_e4m3fn")
    assert not selected(world_size=8)
    assert not selected(n_ranks_per_node=2)
    assert not selected(input_buffer=4100, output_buffer=4100)
    assert not selected("broadcast")
    with PROCESS.capture():
        assert not selected()
    assert error_of(LAUNCHES.check_claim, Claim(frozenset({0}), False))[0] == "launch-count"


def test_a_switch_plan_needs_the_hardware(mscclpp, caplog):
    for PROCESS.has_switch in True, False:
        register_plans(plan(protocol="Simple", switch=True), only_sums=True)
        assert bool(selected(size=4096, **EIGHT_GPUS)) == PROCESS.has_switch
    assert "switch-hardware" in caplog.text


def test_a_multicast_needs_release_0_10(mscclpp, monkeypatch):
    multicast = plan("allgather", "Simple", switch=True)
    assert "`release`" in error_of(register_plans, multicast)[1]
    stand_in.set_release_0_10(monkeypatch)
    register_plans(multicast)
    assert selected("allgather", 1024, **EIGHT_GPUS)


def test_registration_rejects_what_the_library_would_get_wrong(mscclpp, monkeypatch):
    assert "only_sums" in error_of(register_plans, plan())[1]
    for plans, words in (
        (plan("alltoall"), "never runs"),
        (plan("reducescatter"), "overwrites"),
        ([plan(), plan(protocol="Simple")], "one scratch"),
        ([plan(), plan(ranks=2)], "only one of a process's groups"),
    ):
        assert words in error_of(register_plans, plans, only_sums=True)[1]
    monkeypatch.setitem(sys.modules, "mscclpp", None)
    assert error_of(register_plans, plan("allgather"))[0] == "missing-extra"
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    assert "before init_process_group" in error_of(register_plans, plan("allgather"))[1]
