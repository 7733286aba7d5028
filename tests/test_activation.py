"""`msl.activate` and env.sh, on the bundle of the first release: every later one must open it."""

import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

import msl
from msl.support.shared_libraries import RUNTIMES, library_in_use
from msl.tuner.bundle import write_bundle
from tests.support.language import refused
from tests.tuner.conftest import bundle, entry, manifest_of  # noqa: F401

FILES = [
    "xml/allreduce-2ranks-in-place-1024-1048576.xml",
    "xml/allreduce-2ranks-out-of-place-1024-1048576.xml",
]
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    if any(map(library_in_use, RUNTIMES.values())):
        pytest.skip("needs a machine without NCCL or RCCL, which activate would warn about")
    clean = {name: value for name, value in os.environ.items() if "CCL" not in name}
    monkeypatch.setattr(os, "environ", clean)
    return clean


@pytest.fixture(name="folder")
def a_bundle(request):
    return request.getfixturevalue("bundle")


def expected(folder):
    paths = ":".join(f"{folder}/{file}" for file in FILES)
    return {"NCCL_ALGO": "MSCCL,RING,TREE", "MSCCL_XML_FILES": paths}


def runtime_settings(environment):
    return {name: value for name, value in environment.items() if "CCL" in name}


def edit(folder, **changes):
    (folder / "manifest.json").write_text(json.dumps(manifest_of(folder) | changes))


def test_it_sets_what_the_runtime_reads_wherever_the_bundle_has_moved(folder, environment):
    moved = folder.rename(folder.with_name("moved here"))
    assert msl.activate("moved here") == expected(moved) == runtime_settings(environment)
    assert msl.activate(moved) == expected(moved)  # again, and still without a warning


def test_the_first_release_s_files_still_verify(folder):
    assert all("msccl" in msl.verify_file(folder / file).sound_on for file in FILES)


def test_it_imports_nothing_heavy(folder):
    code = "import msl, sys; msl.activate('bundle'); print({'numpy', 'torch'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_runtime_that_reads_a_folder_gets_it_only_if_nothing_else_is_there(workdir):
    write_bundle("b", [entry(target="rccl")])
    assert msl.activate("b") == {
        "MSCCL_ALGO_DIR": f"{workdir}/b/xml",
        "MSCCL_SCHEDULER": "/dev/null/none",
        "RCCL_MSCCL_FORCE_ENABLE": "1",
        "RCCL_MSCCL_ENABLE": "1",
    }
    (workdir / "b/xml/.DS_Store").touch()
    with refused("bad-bundle", "the runtime would load it"):
        msl.activate("b")


def test_a_runtime_that_was_switched_off_is_switched_on(workdir, environment):
    write_bundle("b", [entry(target="azure")])
    environment["NCCL_MSCCL_ENABLE"] = "0"
    with pytest.warns(RuntimeWarning, match="replaces NCCL_MSCCL_ENABLE=0"):
        msl.activate("b")
    assert environment["NCCL_MSCCL_ENABLE"] == "1"


def test_earlier_settings_give_way_with_a_warning(folder, environment):
    environment |= {"MSCCL_CONFIG": "old.xml", "NCCL_ALGO": "Ring"}
    with pytest.warns(RuntimeWarning) as caught:
        msl.activate(folder)
    assert [str(warning.message) for warning in caught] == [
        "the bundle replaces NCCL_ALGO=Ring",
        "the bundle removes MSCCL_CONFIG=old.xml",
    ]
    assert runtime_settings(environment) == expected(folder)


@pytest.mark.parametrize(
    ("started", "backend", "warns"),
    [(True, "cpu:gloo,cuda:nccl", True), (True, "cpu:gloo", False), (False, None, False)],
)
def test_it_warns_if_nccl_has_started(folder, monkeypatch, recwarn, started, backend, warns):
    distributed = SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: started,
        get_backend_config=lambda: backend,
    )
    monkeypatch.setitem(sys.modules, "torch.distributed", distributed)
    msl.activate(folder)
    assert ["before init_process_group" in str(w.message) for w in recwarn] == [True] * warns


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them_change_nothing(folder, encoding):
    for name, used in ("manifest.json", encoding), (FILES[0], "utf-8"):
        (folder / name).write_text((folder / name).read_text(), encoding=used, newline="\r\n")
    assert msl.activate(folder) == expected(folder)


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (shutil.rmtree, "manifest.json cannot be read"),
        (lambda b: (b / "manifest.json").write_text("{"), "not JSON"),
        (lambda b: (b / "manifest.json").write_text("[" * 99999), "not JSON"),
        (lambda b: (b / "manifest.json").write_text("[]"), "not the manifest of an msl bundle"),
        (lambda b: os.truncate(b / "manifest.json", 1 << 30), "at most 16 MiB"),
        (lambda b: edit(b, version=2), "has version 2, but this release reads version 1"),
        (lambda b: edit(b, checksums={"../elsewhere": ""}), "'checksums'"),
        (lambda b: edit(b, hazards=None), "'hazards'"),
        (lambda b: edit(b, target=["msccl"]), "'target'"),
        (lambda b: edit(b, files=[{}]), "'files'"),
        (lambda b: edit(b, environment={"paths": {"PATH": ["xml"]}}), "'environment.paths'"),
        (lambda b: (b / FILES[1]).unlink(), "cannot be read"),
        (lambda b: os.truncate(b / FILES[1], 100), "has changed since it was verified"),
    ],
)
def test_a_damaged_bundle_is_refused_and_nothing_is_set(folder, environment, damage, words):
    damage(folder)
    with refused("bad-bundle", words):
        msl.activate(folder)
    assert runtime_settings(environment) == {}


def sourced(shell, script, cwd):
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    command = [shell, "-c", 'set -u; . "$1" && env -0', shell, str(script)]
    done = subprocess.run(command, cwd=cwd, env=os.environ, capture_output=True, text=True)
    return runtime_settings(dict(line.partition("=")[::2] for line in done.stdout.split("\0")))


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_env_sh_agrees_with_activate_after_a_move_to_an_awkward_name(workdir, environment, target):
    write_bundle("b", [entry(target=target), entry(1025, 2048, target=target)])
    moved = (workdir / "b").rename(workdir / 'it\'s "$HOME" `a` * b')
    from_afar, from_within = (
        sourced("bash", moved / "env.sh", "/"),
        sourced("sh", "./env.sh", moved),
    )
    assert from_afar == from_within == msl.activate(moved)


def test_a_path_with_a_colon_cannot_go_in_a_list_of_files(workdir):
    write_bundle("b", [entry(target="msccl")])
    os.rename("b", "a:b")
    assert sourced("bash", "a:b/env.sh", workdir) == {}
    with refused("bad-bundle", "colons divide"):
        msl.activate("a:b")
