"""The checks of `msl.activate`, env.sh and confirm.sh, in processes with stand-in libraries."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl import fully_connected
from msl.backends.msccl import deployment
from msl.backends.msccl.targets import TARGETS
from msl.support.shared_libraries import RUNTIMES, library_in_use
from msl.tuner import confirm
from msl.tuner.bundle import write_bundle
from msl.tuner.calls import OUT_OF_PLACE, Calls
from tests.support import stand_ins
from tests.tuner.conftest import FIRST_RELEASE, entry

ROOT = Path(__file__).resolve().parents[1]
# Without `site`, Python sees no PyTorch but the one that a test gives it.
PYTHON = [sys.executable, "-S"]
SHOW = "import json, os; print(json.dumps(dict(os.environ)))"
ACTIVATE = f"""
import msl, sys
try:
    msl.activate(sys.argv[1])
except msl.MslError as error:
    print(error, file=sys.stderr)
    sys.exit(1)
finally:
    {SHOW}
"""


class Outcome(NamedTuple):
    status: int
    said: str
    variables: dict


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    """Holds a bundle for each target, and the commands `python3` and `mpirun`."""
    folder = tmp_path_factory.mktemp("deployment").resolve()
    for target in TARGETS:
        each = entry(target=target, instances=4)
        calls = Calls("allreduce", fully_connected(2), TARGETS[target], "in-place", (512, 1024))
        write_bundle(folder / target, [each], [calls])
    (folder / "bin").mkdir()
    for name, line in ("python3", f'exec {shlex.join(PYTHON)} "$@"'), ("mpirun", 'echo "$@"'):
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{line}\n")
        (folder / "bin" / name).chmod(0o755)
    return folder


@pytest.fixture(scope="module")
def libraries(place):
    return {kind: stand_ins.library(place / "lib", kind) for kind in stand_ins.STRINGS}


@pytest.fixture
def run(place):
    def start(command, cwd=None, torch="", **variables):
        environment = {"PATH": f"{place}/bin:{os.defpath}", "PYTHONPATH": f"{ROOT}:{torch}"}
        environment |= {name: str(value) for name, value in variables.items()}
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)

    return start


@pytest.fixture(params=["activate", "bash", "dash", "zsh"])
def deploy(request, place, run):
    """Deploys a bundle in each of the ways, which must all behave alike."""
    way = request.param
    if way == "activate":
        command = [*PYTHON, "-c", ACTIVATE, "."]
    elif found := shutil.which(way):
        show = shlex.join([*PYTHON, "-c", SHOW])
        command = [found, "-c", f"set -eu; trap {shlex.quote(show)} EXIT; . ./env.sh"]
    else:
        pytest.skip(f"needs {way}")

    def start(bundle, **variables):
        done = run(command, place / bundle, **variables)
        found = json.loads(done.stdout)
        changed = {name: found[name] for name in found if "CCL" in name or name == "LD_PRELOAD"}
        return Outcome(done.returncode, done.stderr, changed)

    return start


def test_every_target_has_a_library_that_holds_its_own_variables():
    assert RUNTIMES.keys() == TARGETS.keys()
    for name, target in TARGETS.items():
        settings = deployment.environment(target, ["a.xml"])
        assert {*settings.paths} <= {*RUNTIMES[name].marks}
        assert {*RUNTIMES[name].marks} <= {*settings.paths, *settings.values}


@pytest.mark.parametrize("target", TARGETS)
def test_the_right_library_is_preloaded_without_a_word(deploy, libraries, target):
    status, said, variables = deploy(
        target, MSL_LIBRARY=f"../lib/{target}/{libraries[target].name}"
    )
    assert (status, said) == (0, "")
    assert variables["LD_PRELOAD"] == str(libraries[target])
    assert ("NCCL_ALGO" in variables) == (target == "msccl")


@pytest.mark.parametrize(
    ("target", "kind", "words"),
    [
        ("msccl", "stock", "is NCCL 2.27.3 without MSCCL"),
        ("msccl", "azure", "is a build of Azure/msccl-executor-nccl"),
        ("azure", "msccl", "is a build of microsoft/msccl"),
        ("azure", "rccl", "is an RCCL with MSCCL"),
        ("azure", "plug-in", "is neither NCCL nor RCCL"),
        ("rccl", "bare-rccl", "is RCCL 2.28.3 without MSCCL"),
    ],
)
def test_a_wrong_library_is_refused_and_nothing_is_set(deploy, libraries, target, kind, words):
    status, said, variables = deploy(target, MSL_LIBRARY=libraries[kind])
    assert (status, variables) == (1, {})
    assert f"needs {RUNTIMES[target].description}" in said and words in said
    assert str(libraries[kind]) in said


def test_a_library_that_cannot_be_loaded_is_refused(deploy, libraries, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("MSCCL_XML_FILES")
    shutil.copy(libraries["msccl"], tmp_path / "a b")
    needy = tmp_path / "needy"
    driver = stand_ins.build(tmp_path / "d", "int d;", "-shared", "-Wl,-soname,libdriver.so")
    stand_ins.build(needy, stand_ins.nccl_source("msccl"), "-shared", "-Wl,--no-as-needed", driver)
    causes = {
        "absent": "not a file",
        "": "not a file",
        "empty": "neither NCCL nor RCCL",
        "text": "cannot be loaded",
        "a b": "a space or a colon",
        "needy": "libdriver.so",
    }
    for name, words in causes.items():
        status, said, variables = deploy("msccl", MSL_LIBRARY=tmp_path / name)
        assert (status, variables) == (1, {}) and words in said, name


@pytest.mark.parametrize("route", ["preloaded", "preloaded by name", "on the path", "in torch"])
def test_a_stock_library_in_use_is_named_and_not_stopped(deploy, libraries, tmp_path, route):
    stock, right = libraries["stock"], libraries["msccl"]
    settings = {
        "preloaded": {"LD_PRELOAD": stock, "LD_LIBRARY_PATH": right.parent},
        "preloaded by name": {"LD_PRELOAD": stock.name, "LD_LIBRARY_PATH": stock.parent},
        "on the path": {"LD_LIBRARY_PATH": stock.parent},
        "in torch": {"torch": stand_ins.torch(tmp_path, stock), "LD_LIBRARY_PATH": right.parent},
    }
    status, said, variables = deploy("msccl", NCCL_ALGO="MSCCL,RING,TREE", **settings[route])
    assert status == 0 and "NCCL_ALGO" not in variables
    assert f"{stock}, which is NCCL 2.27.3 without MSCCL" in said
    assert "needs a build of microsoft/msccl" in said and "NCCL_ALGO is left out" in said
    assert ("PyTorch would use" in said) == (route == "in torch")


def test_the_right_library_in_use_needs_no_naming(deploy, libraries, tmp_path):
    right = libraries["msccl"]
    stock_torch = stand_ins.torch(tmp_path, libraries["stock"])
    for settings in {"LD_LIBRARY_PATH": right.parent}, {"LD_PRELOAD": right, "torch": stock_torch}:
        status, said, variables = deploy("msccl", **settings)
        assert (status, said, variables["NCCL_ALGO"]) == (0, "", "MSCCL,RING,TREE")


def test_where_no_library_can_be_seen_the_needed_one_is_named(deploy):
    if library_in_use(RUNTIMES["msccl"]):
        pytest.skip("needs a machine without NCCL")
    status, said, variables = deploy("msccl")
    assert (status, variables["NCCL_ALGO"]) == (0, "MSCCL,RING,TREE")
    assert "note: the bundle needs a build of microsoft/msccl" in said


def test_a_library_that_torch_cannot_be_imported_with_is_named(deploy, run, libraries, tmp_path):
    torch = stand_ins.torch(tmp_path, libraries["stock"], registers_windows=True)
    _, said, variables = deploy("azure", MSL_LIBRARY=libraries["azure"], torch=torch)
    assert "lacks ncclCommWindowRegister" in said and "PyTorch" in said
    done = run([*PYTHON, "-c", "import torch"], torch=torch, **variables)
    assert "undefined symbol: ncclCommWindowRegister" in done.stderr


def test_a_torch_with_its_own_copy_of_nccl_is_named(deploy, libraries, tmp_path):
    torch = stand_ins.torch(tmp_path)
    assert "libtorch_cuda.so, which is NCCL 2.27.3" in deploy("azure", torch=torch).said
    assert "statically" in deploy("azure", torch=torch, MSL_LIBRARY=libraries["azure"]).said


def test_a_job_gets_the_named_library_in_place_of_torch_s(deploy, run, libraries, tmp_path):
    torch = stand_ins.torch(tmp_path, libraries["stock"])
    job = [*PYTHON, "-c", "import torch; print(torch.kind)"]
    _, said, variables = deploy("azure", MSL_LIBRARY=libraries["azure"], torch=torch)
    assert run(job, torch=torch).stdout == "stock\n"
    assert (said, run(job, torch=torch, **variables).stdout) == ("", "azure\n")
    again = deploy("azure", MSL_LIBRARY=libraries["azure"], torch=torch, **variables)
    assert again == (0, "", variables)


def test_activate_loads_the_library_unless_torch_came_first(run, libraries, tmp_path):
    """On the first release's bundle, whose manifest names only a target."""
    torch = stand_ins.torch(tmp_path, libraries["stock"])
    named = f"msl.activate({str(FIRST_RELEASE)!r}, library={str(libraries['msccl'])!r})"

    def job(code):
        return run([*PYTHON, "-c", f"import msl; {code}"], torch=torch, MSL_LIBRARY="")

    done = job(f"{named}; import torch; {named}; print(torch.kind)")
    assert (done.stdout, done.stderr) == ("msccl\n", "")
    late = job(f"import torch; {named}").stderr
    assert "bad-library" in late and f"already loaded {libraries['stock']}" in late
    unnamed = job(f"import torch; msl.activate({str(FIRST_RELEASE)!r})").stderr
    assert f"this process has already loaded {libraries['stock']}" in unnamed


def test_env_sh_needs_no_python(run, place, libraries, tmp_path):
    for tool in "dirname", "env", "find", "grep", "sed", "tr":
        (tmp_path / tool).symlink_to(shutil.which(tool))
    command = ["/bin/sh", "-c", '. ./env.sh && echo "$LD_PRELOAD"']
    done = run(command, place / "azure", PATH=tmp_path, MSL_LIBRARY=libraries["azure"])
    assert (done.stdout, done.stderr) == (f"{libraries['azure']}\n", "")


@pytest.mark.parametrize("target", ["azure", "rccl"])
def test_the_scheduler_plug_in_is_kept_out(deploy, libraries, target):
    variables = deploy(target, MSL_LIBRARY=libraries[target]).variables
    with pytest.raises(NotADirectoryError):  # so nobody can ever put a plug-in there
        os.stat(variables["MSCCL_SCHEDULER"])


def test_mscclpp_is_mentioned_until_the_user_decides(deploy, libraries):
    library = libraries["rccl-mscclpp"]
    assert "RCCL_MSCCLPP_ENABLE=0 turns" in deploy("rccl", MSL_LIBRARY=library).said
    assert "graph-captured" in deploy("rccl", LD_LIBRARY_PATH=library.parent).said
    assert deploy("rccl", MSL_LIBRARY=library, RCCL_MSCCLPP_ENABLE=1).said == ""


def test_a_channel_limit_below_the_files_need_is_named(deploy, libraries):
    def said(**limits):
        return deploy("rccl", MSL_LIBRARY=libraries["rccl"], **limits).said

    assert "NCCL_MAX_NCHANNELS=3 is below the 4 channels" in said(NCCL_MAX_NCHANNELS=3)
    assert "NCCL_MAX_NRINGS=2 is below the 4 channels" in said(NCCL_MAX_NRINGS=2)
    assert said(NCCL_MAX_NCHANNELS=4, NCCL_MAX_NRINGS=2) == ""


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda xml: (xml / ".DS_Store").touch(), "xml/.DS_Store"),
        (lambda xml: (xml / "link").symlink_to("nowhere"), "the runtime would load it"),
        (shutil.rmtree, "cannot be read"),
    ],
)
def test_a_folder_that_would_crash_the_runtime_is_refused(deploy, place, tmp_path, damage, words):
    bundle = shutil.copytree(place / "azure", tmp_path / "b")
    (bundle / "xml/logs").mkdir()  # which the runtime passes over
    assert deploy(bundle).status == 0
    damage(bundle / "xml")
    status, said, variables = deploy(bundle)
    assert (status, variables) == (1, {}) and words in said


def test_a_hazard_is_printed_as_text(run, place, tmp_path):
    bundle = shutil.copytree(place / "azure", tmp_path / "b")
    hazard = "it's `touch x` $(touch x) \\c %s"
    manifest = json.loads((bundle / "manifest.json").read_text()) | {"hazards": [hazard]}
    (bundle / "env.sh").write_text(deployment.environment_script(manifest))
    assert f"warning: {hazard}\n" in run(["sh", "-c", ". ./env.sh"], bundle).stderr


def test_confirm_sh_passes_the_library_on_to_every_rank(run, place, libraries):
    done = run([place / "azure/confirm.sh", "-H", "a,b"], MSL_LIBRARY=libraries["azure"])
    _, with_bundle, _, stock = done.stdout.splitlines()
    assert with_bundle.startswith("-x LD_PRELOAD -H a,b -np 2 -x MSCCL_ALGO_DIR ")
    assert stock.startswith("-H a,b -np 2 all_reduce_perf ")
    done = run([place / "azure/confirm.sh"], LD_LIBRARY_PATH=libraries["azure"].parent)
    assert done.stdout.count("\n-x LD_LIBRARY_PATH -np 2 ") == 2


def test_confirm_sh_does_not_time_another_library(run, place, libraries, tmp_path):
    source = "const char *ncclKind(); int main() { return !ncclKind(); }"
    stand_ins.build(tmp_path / "all_reduce_perf", source, *stand_ins.linked_to(libraries["stock"]))
    path, confirm = f"{tmp_path}:{place}/bin:{os.defpath}", [place / "azure/confirm.sh"]
    done = run(confirm, PATH=path)
    assert (done.returncode, done.stdout) == (1, "")
    assert f"all_reduce_perf would use {libraries['stock']}" in done.stderr
    done = run(confirm, PATH=path, MSL_LIBRARY=libraries["azure"], NCCL_MAX_NCHANNELS=1)
    assert (done.returncode, done.stdout) == (1, "")
    assert (
        "all_reduce_perf -b 512" in run(confirm, PATH=path, MSL_LIBRARY=libraries["azure"]).stdout
    )


def commands_and_omissions(collective, target, sizes, ranks=8, element_bytes=4):
    topology, runtime = fully_connected(ranks), TARGETS[target]
    every = [Calls(collective, topology, runtime, OUT_OF_PLACE, tuple(sizes), element_bytes)]
    commands = confirm.measuring_commands(every, deployment.environment(runtime, ["a.xml"]))
    return commands, confirm.unmeasured(every)


@pytest.mark.parametrize(
    ("collective", "target", "is_timed"),
    [
        ("alltoall", "msccl", False),
        ("alltoall", "azure", False),
        ("alltoall", "rccl", True),
        ("gather", "rccl", False),
        ("scatter", "rccl", False),
    ],
)
def test_what_the_benchmark_makes_of_sends_is_not_timed(collective, target, is_timed):
    commands, omissions = commands_and_omissions(collective, target, [1024])
    assert len(commands) == is_timed
    assert any("from sends and receives" in sentence for sentence in omissions) != is_timed


def test_confirm_sh_says_when_it_can_measure_nothing(run, workdir):
    each = entry(name="alltoall_direct", placement=OUT_OF_PLACE)
    calls = Calls("alltoall", fully_connected(2), TARGETS["azure"], OUT_OF_PLACE, (1024,))
    write_bundle("b", [each], [calls])
    done = run(["b/confirm.sh"])
    assert (done.returncode, done.stdout) == (1, "")
    assert "alltoall on 2 ranks is not measured: nccl-tests makes it from sends" in done.stderr


def test_small_gathers_are_left_out_with_the_reason():
    [command], [omission] = commands_and_omissions("allgather", "azure", [32, 64, 128, 256])
    assert "-b 128 -e 256" in command and "at 32 B, 64 B: nccl-tests would round" in omission
    assert "-b 32 -e 64" in commands_and_omissions("allreduce", "azure", [32, 64])[0][0]


@given(
    st.sampled_from(["allgather", "reduce_scatter", "alltoall"]),
    st.integers(2, 9),
    st.sampled_from([1, 2, 4, 8]),
    st.sets(st.integers(1, 64), min_size=1, max_size=5),
)
def test_no_timed_size_is_rounded_to_another(collective, ranks, element_bytes, counts):
    sizes = [count * ranks * element_bytes for count in sorted(counts)]
    commands, omissions = commands_and_omissions(collective, "rccl", sizes, ranks, element_bytes)
    timed = []
    for words in map(str.split, commands):
        size, last = int(words[words.index("-b") + 1]), int(words[words.index("-e") + 1])
        while size <= last:
            timed.append(size)
            size *= 2
    unrounded = [s for s in sizes if s // ranks % 16 == 0 and s // ranks // element_bytes % 4 == 0]
    assert timed == unrounded
    assert bool(omissions) == (timed != sizes)
