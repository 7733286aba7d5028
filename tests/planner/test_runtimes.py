"""A plan claims only the gains that a job can get, and says what can go wrong with its files."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msl import MslError
from msl.backends.msccl.hazards import runtime_hazards
from msl.backends.msccl.targets import target_named
from msl.planner import plan_job, search_layouts
from msl.topology import load_topology
from tests.planner.jobs import TINY, tables

pytestmark = pytest.mark.usefixtures("slow_library")

PAIR = TINY | {"topology": "fully_connected(2)", "batch": 8}
TWO_GROUPS = PAIR | {"nodes": 3, "tp": 2, "batch": 6}


def calls(plan, collective):
    found = [call for group in plan.groups for call in group.calls if call.collective == collective]
    assert found
    return found


def groups_with_files(plan):
    return [group.name for group in plan.groups if any(call.file for call in group.calls)]


def warnings(plan):
    return {each.code: each for each in plan.warnings if each.severity == "warning"}


@pytest.mark.parametrize(
    ("target", "has_file"), [("msccl", False), ("azure", False), ("rccl", True)]
)
def test_an_alltoall_gets_a_file_only_where_pytorch_selects_it(target, has_file):
    keys = PAIR | {"cp": 2, "context": "ulysses", "overlap": False}
    plan = plan_job(tables(**keys), target=target)
    for call in calls(plan, "alltoall"):
        assert (call.file is not None, call.tuned_us < call.stock_us) == (has_file, has_file)
    assert ("cp alltoall: PyTorch makes" in str(plan)) != has_file


@pytest.mark.parametrize(
    ("keys", "is_average"),
    [
        ({"zero": 3}, True),
        ({"zero": 3, "reduction": "sum"}, False),
        ({"zero": 3, "gradients": "fp16"}, False),
        ({"zero": 1}, False),
        ({"zero": 1, "reduction": "average"}, True),
        ({"zero": 0, "reduction": "average"}, True),
    ],
)
def test_an_average_stays_with_the_stock_library(keys, is_average):
    plan = plan_job(tables(**PAIR, **keys))
    for call in calls(plan, "reduce_scatter" if keys["zero"] else "allreduce"):
        assert (call.file is None, call.tuned_us == call.stock_us) == (is_average, is_average)
        assert ("average" in (call.why_stock or "")) == is_average
    assert not keys["zero"] or all(call.file for call in calls(plan, "allgather"))


def test_only_gradients_between_replicas_are_averaged():
    plan = plan_job(tables(**PAIR, tp=2, reduction="average"))
    assert all(call.file for call in calls(plan, "reduce_scatter"))


def test_coalesced_calls_stay_with_the_stock_library():
    plan = plan_job(tables(**TWO_GROUPS, coalesced=True, overlap=False), target="azure")
    assert groups_with_files(plan) == ["tp"]
    assert "left to the stock library:\n" in str(plan)
    assert "  dp reduce_scatter, allgather: the job coalesces" in str(plan)


@pytest.mark.parametrize("target", ["azure", "rccl"])
def test_where_scratch_is_shared_only_one_group_has_files(target):
    careful = plan_job(tables(**TWO_GROUPS), target=target)
    assert groups_with_files(careful) == ["tp"]
    assert "at the same time" in careful.groups[1].calls[0].why_stock
    assert "unless the job sets overlap = false" in careful.notes[0]
    assert "shared-scratch" not in warnings(careful)
    serial = plan_job(tables(**TWO_GROUPS, overlap=False), target=target)
    assert groups_with_files(serial) == ["tp", "dp"] and serial.tuned_us < careful.tuned_us
    assert "tp and dp have files" in warnings(serial)["shared-scratch"].details[-1]


def test_the_two_streams_of_fsdp_do_not_both_get_files():
    def collectives(target):
        [dp] = plan_job(tables(**PAIR, zero=3, reduction="sum"), target=target).groups
        return {call.collective for call in dp.calls if call.file}

    assert (collectives("azure"), collectives("msccl")) == (
        {"allgather"},
        {"allgather", "reduce_scatter"},
    )


@settings(max_examples=6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    target=st.sampled_from(["azure", "rccl"]),
    zero=st.integers(0, 3),
    sequence=st.sampled_from([32, 128]),
    bucket=st.sampled_from(["4 KiB", "16 KiB"]),
    sequence_parallel=st.booleans(),
)
def test_no_two_groups_have_a_call_in_the_range_of_a_file(target, **keys):
    plan = plan_job(
        tables(**PAIR | {"nodes": 2, "tp": 2, "reduction": "sum"} | keys), target=target
    )
    selecting = {
        group.name
        for group in plan.groups
        for call in group.calls
        for file in plan.files
        if f"{call.collective}-2ranks-{'in' if call.inplace else 'out'}" in file.path
        and file.min_bytes <= call.bytes <= file.max_bytes
    }
    assert len(selecting) == 1
    assert "there are files for 2 ranks" in warnings(plan)["shared-scratch"].details[-1]


@pytest.mark.parametrize(
    ("keys", "target", "is_warned"),
    [(TWO_GROUPS, "rccl", True), (TWO_GROUPS, "azure", False), (PAIR, "rccl", False)],
)
def test_a_second_rank_number_is_a_warning_on_rccl(keys, target, is_warned):
    assert ("second-communicator" in warnings(plan_job(tables(**keys), target=target))) == is_warned


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_the_plan_and_its_bundle_carry_the_runtimes_hazards(target, tmp_path):
    plan = plan_job(tables(**TWO_GROUPS), target=target, output=tmp_path / "bundle")
    manifest = json.loads((tmp_path / "bundle" / "manifest.json").read_text())
    for hazard in runtime_hazards(target_named(target), load_topology("fully_connected(2)")):
        [own] = [each for each in plan.warnings if each.message == hazard.message]
        sentence = "; ".join([own.message, *own.details])
        assert (sentence in manifest["hazards"]) == (own.severity == "warning")
        assert (sentence in manifest["notes"]) == (own.severity == "note")


def test_a_note_is_no_hazard_of_the_bundle(tmp_path):
    plan = plan_job(tables(**TWO_GROUPS), target="rccl", output=tmp_path / "bundle")
    manifest = json.loads((tmp_path / "bundle" / "manifest.json").read_text())
    [average] = [each for each in plan.warnings if "average" in each.message]
    assert average.severity == "note" and average.code not in manifest["hazard_codes"]
    assert average.message not in (tmp_path / "bundle" / "env.sh").read_text()
    assert "second-communicator" in manifest["hazard_codes"]


@pytest.mark.parametrize(
    ("machine", "target"),
    [("dgx_a100", "msccl"), ("dgx_h100", "azure"), ("mi300x", "rccl"), ("dgx_b200", None)],
)
def test_the_default_runtime_runs_on_the_machine(machine, target):
    plan = plan_job(tables(topology=machine), tune=False)
    assert (plan.target, warnings(plan)) == (target, {})


def test_a_runtime_that_cannot_run_is_a_warning_and_no_gain_is_claimed():
    plan = plan_job(tables(**TINY, topology="mi300x", target="msccl"))
    assert plan.files and "wrong-gpu" in warnings(plan)
    assert "msccl does not run on these GPUs" in str(plan) and "to save" not in str(plan)


def test_without_a_runtime_all_but_the_bundle_works(tmp_path):
    job, folder = tables(**TINY, topology="dgx_b200", tp=2, cp=1, pp=1), tmp_path / "bundle"
    plan = plan_job(job)
    assert (plan.files, plan.tuned_us) == ((), plan.stock_us) and plan.memory.total and plan.checks
    assert "tuning cannot help here" in str(plan)
    assert search_layouts(job).layouts
    for write in plan_job, search_layouts:
        with pytest.raises(MslError, match="none of msccl, azure, rccl runs on the GPUs of DGX_B"):
            write(job, output=folder)
    assert not folder.exists()
    assert "wrong-gpu" in warnings(plan_job(job, output=folder, target="azure"))
    assert (folder / "manifest.json").exists()


def test_no_file_has_more_channels_than_the_job(tmp_path):
    def channels(**limit):
        plan_job(tables(**PAIR | {"width": 4096}, zero=0), output=tmp_path / "bundle", **limit)
        files = json.loads((tmp_path / "bundle" / "manifest.json").read_text())["files"]
        return max(file["channels"] for file in files)

    assert channels(max_channels=2) <= 2 < channels()
    with pytest.raises(MslError, match="max_channels"):
        channels(max_channels=0)
