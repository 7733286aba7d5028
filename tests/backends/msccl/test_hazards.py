"""The hazards of the real runtimes, as each command reports or avoids them."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import compile_program, load_program, load_topology, repair_file, verify_file
from msl.backends.msccl.hazards import corrupts_call, default_target, runtime_hazards
from msl.backends.msccl.targets import RCCL, TARGETS
from msl.emulator import emulate
from msl.library.names import library_names
from msl.loader.sources import load_executable
from msl.simulator import simulate, timeline_trace
from tests.support.command import program_text


def compiled(name, *arguments, **options):
    return compile_program(load_program(name, arguments), **options)


def codes(diagnostics):
    return [diagnostic.code for diagnostic in diagnostics]


@pytest.fixture(scope="module")
def ll128_ring():
    return compiled("allreduce_ring", target="rccl", keep_protocol=True)


@pytest.mark.parametrize("name", [name for name in library_names() if "sendrecv" not in name])
def test_no_library_default_is_ll128_on_rccl_or_warns_of_the_change(name):
    file = compiled(name, target="rccl")
    assert 'proto="LL128"' not in file.xml
    assert "protocol-changed" not in codes(file.warnings)
    assert "rccl" in file.accepted_by


@pytest.mark.parametrize(
    ("command", "protocol"),
    [
        ("compile allreduce_ring --protocol LL128", "Simple"),
        ("compile allreduce_ring --protocol LL128 --max-bytes 64K", "LL"),
        ("compile broadcast_chain --protocol LL128", "LL"),
        ("compile broadcast_chain --protocol LL128 --topology mi300x", "Simple"),
        ("compile script.py", "Simple"),
        ("compile old.xml", "Simple"),
        ("synth allgather --topology ring(4) --protocol LL128", "Simple"),
    ],
)
def test_ll128_that_was_asked_for_is_replaced_with_a_warning(mslc, script, command, protocol):
    script(program_text(options=', protocol="LL128"'))
    assert mslc("compile", "script.py", "-o", "old.xml").status == 0
    replaced = mslc(*command.split(), "--target", "rccl")
    assert replaced.header["proto"] == protocol
    assert "protocol-changed" in replaced.codes("warning")

    kept = mslc(*command.split(), "--target", "rccl", "--keep-protocol")
    assert kept.header["proto"] == "LL128"
    assert "right only if every call that selects it is a multiple of" in kept.err
    assert "rccl" not in kept.err.partition("accepted by:")[2]


def test_a_synthesized_broadcast_across_nodes_takes_ll_in_silence(mslc):
    outcome = mslc("synth", "broadcast", "--topology", "ring(4)", "--target", "rccl")
    assert outcome.header["proto"] == "LL"
    assert "protocol-changed" not in outcome.codes("warning")


def test_rccl_accepts_no_ll128_file_even_without_fused_steps(ll128_ring, tmp_path):
    (path := tmp_path / "ring.xml").write_text(ll128_ring.xml)
    assert compiled("allgather_allpairs", "--protocol", "LL").accepted_by[-1] == "rccl"
    assert compiled("allgather_allpairs", "--protocol", "LL128").accepted_by == ("msccl", "azure")
    assert 'proto="LL128"' in repair_file(path, target="rccl", keep_protocol=True).xml


def test_verify_passes_ll128_on_rccl_with_a_warning_that_names_sizes(ll128_ring, mslc, workdir):
    (workdir / "ring.xml").write_text(ll128_ring.xml)
    outcome = mslc("verify", "ring.xml", "--target", "rccl", "-q")
    assert outcome.status == 0
    assert "warning[wrong-at-some-sizes]" in outcome.out
    assert "8,224, 8,256, 8,288 bytes" in outcome.out
    assert "wrong-at-some-sizes" not in codes(verify_file("ring.xml").findings["azure"])


@pytest.mark.parametrize(
    ("dtype", "count", "is_wrong"),
    [
        ("float32", 2056, True),
        ("bfloat16", 32776, True),
        ("float32", 2048, False),
        ("float32", 2040, False),
        ("float32", 8 * 449, False),
    ],
)
def test_emulate_says_when_its_count_is_a_wrong_one(ll128_ring, dtype, count, is_wrong):
    on_rccl = emulate(ll128_ring, dtype=dtype, count=count)
    on_azure = emulate(ll128_ring, target="azure", dtype=dtype, count=count)
    assert ("wrong-at-this-size" in codes(on_rccl.diagnostics)) == is_wrong
    assert "wrong-at-this-size" not in codes(on_azure.diagnostics)


@given(units=st.integers(1, 1 << 16))
def test_chunks_of_whole_16_byte_units_are_never_wrong(ll128_ring, units):
    assert not corrupts_call(load_executable(ll128_ring).schedule, RCCL, 16 * units)


def test_small_chunks_that_travel_as_one_piece_can_be_wrong(script):
    body = "for r in 0, 1:\n    chunk(r, Buffer.input, 0, 3).copy(1 - r)"
    script(program_text(body, "AllGather(2, 3, inplace=True)", options=', protocol="LL128"'))
    schedule = load_executable(compiled("script.py", target="rccl", keep_protocol=True)).schedule
    assert corrupts_call(schedule, RCCL, 344)
    assert not corrupts_call(schedule, RCCL, 340)


def test_the_half_clamp_turns_nan_into_the_lowest_number():
    inputs = np.float16([[np.nan, np.inf, 1, 1], [1, -np.inf, np.nan, 1]])
    arguments = "--ranks", "2"
    clamped = emulate("allreduce_ring", inputs, arguments=arguments, target="msccl")
    assert clamped.outputs[0].view(np.uint16).tolist() == [0xFBFF, 0xFBFF, 0xFBFF, 0x4000]
    assert clamped.ok
    plain = emulate("allreduce_ring", inputs, arguments=arguments, target="azure")
    assert np.isnan(plain.outputs[0][:3]).all()


def test_msccl_skips_large_calls_whose_32_bit_count_does_not_divide():
    sizes, machine = [3 << 29, 3 << 30, 6 << 30], "fully_connected(6)"
    for target, selected in ("msccl", [True, False, False]), ("azure", [True] * 3):
        file = compiled("allgather_ring", "--ranks", "6", target=target, max_bytes=8 << 30)
        assert [row.not_selected is None for row in simulate(file, machine, sizes)] == selected
        assert ("count-overflow" in codes(file.warnings)) == (target == "msccl")
    assert not compiled("allgather_ring", "--ranks", "8", max_bytes=8 << 30).warnings
    assert not compiled("allgather_ring", "--ranks", "6", max_bytes=(2 << 30) - 1).warnings


@pytest.mark.parametrize(
    ("target", "present", "absent"),
    [
        ("msccl", ["ncclAllToAll", "from 2.24 fails", "an average"], ["shares scratch"]),
        ("azure", ["ncclAllToAll", "MSCCL_SCHEDULER=", "destroying", "shares scratch"], ["2.24"]),
        ("rccl", ["MSCCL_SCHEDULER=", "shares scratch", "another rank number"], ["ncclAllToAll"]),
    ],
)
def test_the_note_states_the_runtimes_conditions(target, present, absent):
    note = compiled("alltoall_direct", "--instances", "2", target=target).note
    assert "NCCL_MAX_NCHANNELS unset, or at least 2" in note
    assert [words for words in present + absent if words in note] == present


def test_an_ll128_local_sum_is_noted_as_resting_on_converged_warps(tmp_path):
    for protocol, is_noted in ("LL128", True), ("LL", False):
        path = tmp_path / "sum.xml"
        path.write_text(compiled("allreduce_allpairs", "--protocol", protocol).xml)
        assert ("converged-warps" in codes(verify_file(path).findings["msccl"])) == is_noted


@pytest.mark.parametrize(
    ("machine", "runtimes"),
    [
        ("dgx1", ["msccl", "azure"]),
        ("dgx_a100", ["msccl", "azure"]),
        ("dgx_h100", ["azure"]),
        ("dgx_b200", []),
        ("gb200_nvl72", []),
        ("mi250", ["rccl"]),
        ("mi300x", ["rccl"]),
        ("ring(4)", ["msccl", "azure", "rccl"]),
    ],
)
def test_each_machine_has_its_runtimes(machine, runtimes):
    topology = load_topology(machine).joined(2)
    assert [name for name, target in TARGETS.items() if target.runs_on(topology)] == runtimes
    assert default_target(topology) == (TARGETS[runtimes[0]] if runtimes else None)
    for name, target in TARGETS.items():
        assert ("wrong-gpu" in codes(runtime_hazards(target, topology))) == (name not in runtimes)


def test_a_machine_file_or_a_dump_can_name_the_architecture(script):
    text = 'version = 1\ngpus = 2\narchitecture = "SM_100"\n'
    assert default_target(load_topology(script(text, "m.toml"))) is None
    gpu = '<pci busid="0000:0{0}:00.0"><gpu dev="{0}" rank="{0}" sm="90"/></pci>'
    dump = f'<system version="1"><cpu numaid="0">{gpu.format(0)}{gpu.format(1)}</cpu></system>'
    assert load_topology(script(dump, "m.xml")).architecture == "sm_90"


def test_simulate_prints_a_files_hazards_on_the_machine(mslc):
    mslc("compile", "broadcast_chain", "-o", "chain.xml")
    outcome = mslc("simulate", "chain.xml", "--topology", "pcie8", "--sizes", "1M")
    assert {"fixed-root", "unsafe-protocol"} <= set(outcome.codes("warning"))
    outcome = mslc("simulate", "chain.xml", "--topology", "dgx_h100", "--sizes", "1M")
    assert outcome.codes("warning") == ["fixed-root"]


def test_knowing_the_machine_settles_a_hazard_of_the_compiler():
    loaded = load_executable(compiled("allreduce_allpairs", "--instances", "16", target="azure"))
    assert codes(loaded.diagnostics(None)).count("resident-threadblocks") == 1
    assert codes(loaded.diagnostics(load_topology("dgx_a100"))).count("resident-threadblocks") == 1
    assert "resident-threadblocks" not in codes(loaded.diagnostics(load_topology("mi300x")))


@pytest.mark.parametrize("name", ["allreduce_hierarchical", "allreduce_ring --topology dgx_a100"])
@pytest.mark.parametrize("channels", [1, 2, 3])
def test_max_channels_is_met(mslc, name, channels):
    outcome = mslc("compile", *name.split(), "--max-channels", channels)
    assert 1 <= int(outcome.header["nchannels"]) <= channels


def test_more_instances_than_max_channels_take_turns_and_the_flag_is_named(mslc):
    outcome = mslc("compile", "allreduce_ring", "--instances", "4", "--max-channels=2")
    assert (outcome.header["nchannels"], outcome.codes("warning")) == ("2", ["instances-joined"])
    assert "--max-channels is 2" in outcome.err


def test_every_arrow_of_a_timeline_has_a_number_of_its_own():
    text = timeline_trace("allreduce_ring", "dgx_a100", 1 << 20)
    events = json.loads(text)["traceEvents"]
    starts, ends = ([e["id"] for e in events if e["ph"] == phase] for phase in "sf")
    assert starts == ends
    assert len(set(starts)) == len(starts) > 0
    assert {type(number) for number in starts} == {int}


def test_a_program_that_the_machines_runtime_cannot_run_gets_no_prediction(mslc):
    arguments = "simulate", "alltoall_direct", "--nodes", "9", "--sizes", "1M"
    assert mslc(*arguments, "--topology", "mi300x").codes("error") == ["limit"]
