"""A group picks between its schedules and NCCL as each runtime does."""

import json
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from msl import compile_program
from msl.activation import FORMAT, MANIFEST, VERSION, checksum
from msl.diagnostics import MslError
from msl.emulator import ProcessGroup, emulate, init_device_mesh, mesh_all_reduce
from tests.nccl.machines import machine

TARGETS = "msccl", "azure", "rccl"


def library(name):
    return getattr(import_module(f"msl.algorithms.{name}"), name)


@cache
def compiled(name="allreduce_ring", target="azure", ranks=4, protocol="Simple", **options):
    program = library(name)(ranks=ranks, protocol=protocol)
    return compile_program(program, target=target, **options)


def saved(path, *arguments, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(compiled(*arguments, **options).xml)
    return path


def ran(group, count=64, op="sum", **options):
    tensors = [np.full(count, 1.0, np.float32) for _ in group.ranks]
    group.all_reduce(tensors, op, **options)
    assert set(tensors[-1]) == {group.size() if op == "sum" else 1}
    return group.last_call


def group_of(schedules, target=None, **options):
    return ProcessGroup(range(4), schedules=schedules, target=target, **options)


def test_a_selected_file_gives_its_own_bits():
    file = compiled("allreduce_halving_doubling")
    x = np.random.default_rng(0).standard_normal((4, 256)).astype(np.float32)
    with_file, with_nccl = x.copy(), x.copy()
    (group := group_of(file)).all_reduce(with_file)
    ProcessGroup(range(4)).all_reduce(with_nccl)
    assert with_file.tolist() == np.array(emulate(file, x).outputs).tolist() != with_nccl.tolist()
    assert str(group.last_call) == "allreduce of 1 KiB: allreduce_halving_doubling"


@pytest.mark.parametrize("target", TARGETS)
def test_range_divisibility_operator_and_placement_all_decide(target):
    group = group_of(compiled(target=target, min_bytes=64, max_bytes=256, one_placement=True))
    assert [bool(ran(group, count).file) for count in (12, 16, 64, 68)] == [0, 1, 1, 0]
    for call, reason in (
        (ran(group, 63), "its elements do not divide into 4 chunks"),
        (ran(group, op="avg"), "a file never runs an average"),
        (ran(group, inplace=False), "the file does not serve calls out of place"),
    ):
        assert (call.algorithm, call.passed_over) == ("Ring", (f"allreduce_ring: {reason}",))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("inplace", [False, True])
def test_the_other_collectives_tell_their_placement_from_memory(target, inplace):
    names = "allgather_ring", "reduce_scatter_ring", "alltoall_direct"
    programs = [library(name)(ranks=4, inplace=inplace) for name in names[:2]]
    files = [compile_program(program, target=target, one_placement=True) for program in programs]
    group = group_of([*files, compiled(names[2], target, one_placement=True)])
    x, ranks = np.arange(4 * 4 * 8).reshape(4, 4, 8), range(4)
    for aliased in False, True:
        whole = x.copy()
        group.all_gather(whole, [(whole if aliased else x)[r, r] for r in ranks])
        assert (whole == x[ranks, ranks]).all()
        assert group.last_call.file == (names[0] if aliased == inplace else None)
        whole = x.copy()
        out = [whole[r, r] if aliased else None for r in ranks]
        group.reduce_scatter(out, whole)
        assert (out == x.sum(0)).all()
        assert group.last_call.file == (names[1] if aliased == inplace else None)
        whole = x.copy()
        group.all_to_all(whole, whole if aliased else x)
        assert (whole == x.swapaxes(0, 1)).all()
        assert group.last_call.algorithm == ("SendRecv" if aliased else "MSCCL")


def test_msccl_takes_files_as_listed_and_azure_by_name(workdir):
    for target, first in ("msccl", "b.xml"), ("azure", "a.xml"):
        files = [saved(name, target=target) for name in ("b.xml", "a.xml")]
        assert ran(group_of(files, target)).file == first


def test_overlapping_files_on_rccl_are_refused(workdir):
    files = [saved("a.xml", target="rccl", max_bytes=256), saved("b.xml", target="rccl")]
    group = group_of(files, "rccl")
    assert ran(group, 128).file == "b.xml"
    with pytest.raises(MslError, match=r"both a\.xml and b\.xml match"):
        ran(group, 64)


def test_msccl_loads_four_files_of_the_groups_size(workdir):
    files = [
        saved(f"{n}.xml", target="msccl", min_bytes=16 * n, max_bytes=16 * n) for n in range(1, 6)
    ]
    with pytest.warns(UserWarning, match=r"4 files at most, so not 5\.xml"):
        group = group_of([saved("pair.xml", target="msccl", ranks=2), *files], "msccl")
    assert [ran(group, count).file for count in (16, 20)] == ["4.xml", None]


def test_a_bad_file_stops_azure_but_not_msccl(workdir):
    Path("bad.xml").write_text(compiled().xml.replace('chan="0"', 'chan="99"'))
    with pytest.raises(MslError, match=r"bad\.xml:\d+: error\[load\]"):
        group_of("bad.xml", "azure")
    with pytest.warns(UserWarning, match=r"goes on without bad\.xml"):
        assert ran(group_of("bad.xml", "msccl")).file is None


@pytest.mark.parametrize(
    ("target", "env", "cc", "is_selected"),
    [
        ("msccl", {}, 80, True),
        ("msccl", {"NCCL_ALGO": "Ring,Tree"}, 80, False),
        ("msccl", {"NCCL_ALGO": "MSCCL,RING,TREE"}, 80, True),
        ("msccl", {"NCCL_PROTO": "Simple"}, 80, False),
        ("msccl", {}, 90, False),
        ("msccl", {"NCCL_PROTO": "Simple,LL128"}, 90, True),
        ("azure", {"NCCL_ALGO": "Ring", "NCCL_PROTO": "Simple"}, 90, True),
        ("azure", {"NCCL_MSCCL_ENABLE": "0"}, 80, False),
        ("rccl", {"RCCL_MSCCL_ENABLE": "0"}, 80, False),
    ],
)
def test_settings_can_turn_a_file_off(target, env, cc, is_selected):
    file = compiled(target=target, protocol="LL128")
    assert bool(ran(group_of(file, env=env, machine=machine(range(4), cc=cc))).file) == is_selected


def test_each_group_of_a_mesh_finds_its_file_in_a_folder(workdir):
    saved("job/xml/four.xml"), saved("job/xml/two.xml", ranks=2)
    mesh = init_device_mesh("cuda", (2, 4), schedules="job", target="azure")
    for dim, name in enumerate(["two.xml", "four.xml"]):
        assert mesh_all_reduce([np.ones(8)] * 8, mesh, "sum", dim)[7][0] == mesh.size(dim)
        assert {Path(group.last_call.file).name for group in mesh.get_dim_groups(dim)} == {name}


def test_a_bundle_gives_its_target_order_and_settings(workdir):
    parts = ["xml/b.xml", "xml/a.xml"]
    files = [Path(saved(f"job/{part}", target="azure", protocol="LL128")) for part in parts]
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "target": "msccl",
        "hazards": [],
        "files": [{"channels": 1} for _ in parts],
        "checksums": {part: checksum(files[0].read_bytes()) for part in parts},
        "environment": {
            "paths": {"MSCCL_XML_FILES": parts},
            "values": {"NCCL_PROTO": "LL128"},
            "unset": [],
        },
    }
    Path("job", MANIFEST).write_text(json.dumps(manifest))
    h100s = machine(range(4), cc=90)
    assert ran(group_of("job", machine=h100s)).file == str(files[0])
    assert ran(group_of("job", machine=h100s, env={"NCCL_PROTO": "LL"})).file is None
