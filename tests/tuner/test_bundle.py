"""Writing a bundle: what it refuses, what it keeps, and what an interruption leaves."""

import errno
import os
import shutil
import signal
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

from msl import Topology, activate, fully_connected, load_topology
from msl.backends.registry import runtime_hazards
from msl.support.inputs import MAX_FILE_BYTES
from msl.tuner import storage
from msl.tuner.bundle import Entry, write_bundle
from msl.tuner.calls import EITHER, IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.recipes import Recipe
from tests.support.language import refused
from tests.tuner.conftest import contents, entry, manifest_of, recipe


def calls_of(each, *sizes):
    return Calls(each.collective, each.topology, each.target, each.placement, sizes)


def test_collectives_and_rank_counts_mix_in_one_bundle(workdir, check_recipes):
    entries = [
        entry(0, 4096, topology=load_topology("dgx_a100"))._replace(notes=("<b>mine</b>",)),
        entry(0, 4096),
        entry(0, 4096, placement=OUT_OF_PLACE),
        entry(0, 4096, name="reduce_scatter_allpairs", topology=fully_connected(3)),
    ]
    manifest = write_bundle("b", entries, [calls_of(entries[1].recipe, 4, 4096, 8192)])

    assert manifest == manifest_of("b")
    assert sorted(f"xml/{name}" for name in os.listdir("b/xml")) == sorted(e.path for e in entries)
    [predicted] = manifest["predictions"]
    assert [row["file"] for row in predicted["sizes"]] == [None, entries[1].path, None]
    page = Path("b/report.html").read_text()
    assert "<svg" in page and "&lt;b&gt;mine" in page and "<b>" not in page
    check_recipes("b")


def test_a_note_that_is_raised_to_a_hazard_is_not_repeated_as_a_note(workdir):
    own = entry(target="rccl")
    [note] = [n for n in runtime_hazards(own.recipe.target, None) if n.code == "shared-scratch"]
    assert note.message in write_bundle("b", [own])["notes"]

    raised = note._replace(severity="warning", details=("two streams have files",))
    manifest = write_bundle("b", [own], warnings=[raised])
    assert manifest["hazards"] == [f"{note.message}; two streams have files"]
    assert note.message not in "\n".join(manifest["notes"])


def test_the_baseline_names_no_command_as_both_tune_and_plan_write_it(workdir):
    baseline = write_bundle("b", [entry(target="rccl")])["baseline"]
    assert "--against DIR" in baseline and "mslc" not in baseline


def test_a_topology_that_no_file_describes_gives_no_recipe(workdir):
    one_way = Topology("one way", [[0, 0, 1], [1, 0, 0], [0, 1, 0]])
    manifest = write_bundle("b", [entry(name="allreduce_ring", topology=one_way, protocol="LL")])
    assert manifest["files"][0]["recipe"] is None


def test_confirm_sh_runs_nccl_tests_under_the_bundle(workdir, script):
    write_bundle("b", [entry()], [calls_of(recipe(), 256, 512, 1024), calls_of(recipe(), 8, 24)])
    os.chmod(script('#!/bin/sh\necho "$MSCCL_ALGO_DIR" "$@"\n', "bin/mpirun"), 0o755)
    environment = {"PATH": f"{workdir}/bin:{os.defpath}"}
    printed = subprocess.check_output(["b/confirm.sh", "-v"], env=environment, text=True)
    passed = "-x MSCCL_ALGO_DIR -x MSCCL_SCHEDULER -x NCCL_MSCCL_ENABLE"
    start = f"{workdir}/b/xml -v -np 2 {passed} all_reduce_perf"
    spans = "-b 256 -e 1024", "-b 8 -e 8", "-b 24 -e 24"
    assert [line for line in printed.splitlines() if not line.startswith("#")] == [
        f"{each} {span} -f 2 -g 1 -d float"
        for each in (start, " -v -np 2 all_reduce_perf")
        for span in spans
    ]


@pytest.mark.parametrize(
    ("entries", "code", "words"),
    [
        ([], "bad-argument", "at least one file"),
        ([entry(), entry(2048, 4096, target="rccl")], "bad-argument", "one target"),
        ([entry(0, 1024), entry(1024, 2048)], "bad-size-range", "overlap"),
        ([entry(), entry(placement=EITHER)], "bad-size-range", "overlap"),
        ([entry(n, n, target="msccl") for n in range(8, 48, 8)], "limit", "loads 4 files"),
        ([entry(0, 4 << 30, target="msccl", protocol="Simple")], "unfit", "no more than 2 GiB"),
        ([entry(protocol="LL128")], "unfit", "LL128 is safe only over NVLink"),
        ([entry(target="msccl", placement=EITHER)], "unfit", "placement"),
    ],
)
def test_what_a_runtime_would_mishandle_is_refused(bundle, entries, code, words):
    before = contents(bundle)
    with refused(code, words):
        write_bundle(bundle, entries)
    assert contents(bundle) == before


def test_a_file_that_is_damaged_on_its_way_out_is_caught(workdir, monkeypatch):
    def build(self, *bounds, original=Recipe.build):
        compiled = original(self, *bounds)
        compiled.text = compiled.text.replace('type="re"', 'type="cpy"', 1)
        return compiled

    monkeypatch.setattr(Recipe, "build", build)
    with refused("wrong-result", ""):
        write_bundle("b", [Entry(recipe(placement=IN_PLACE), 0, 1024)])
    assert not os.path.exists("b")


def test_a_new_bundle_replaces_the_old_and_leaves_the_rest(bundle):
    own = {"notes.txt": b"mine", "runs/log": b"mine too"}
    (bundle / "runs").mkdir()
    for name, data in own.items():
        (bundle / name).write_bytes(data)
    write_bundle(bundle, [entry()])
    write_bundle("fresh", [entry()])
    assert contents(bundle) == contents("fresh") | own
    assert set(os.listdir(bundle)) == {*os.listdir("fresh"), "notes.txt", "runs"}


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("xml/mine.xml", "in-the-way"),
        ("sources/mine.py", "in-the-way"),
        ("env.sh", "in-the-way"),
        ("manifest.json", "bad-bundle"),
    ],
)
@pytest.mark.parametrize("has_bundle", [True, False])
def test_nothing_of_the_user_s_is_replaced(bundle, script, name, code, has_bundle):
    if not has_bundle:
        shutil.rmtree(bundle)
    script('{"mine": 1}', f"bundle/{name}")
    before = contents(bundle)
    with refused(code, "bundle") as caught:
        write_bundle(bundle, [entry()])
    assert caught.value.diagnostics[0].site.file.endswith(name)
    assert contents(bundle) == before


@pytest.mark.parametrize("kind", ["too large", "pipe"])
def test_a_file_that_msl_cannot_have_written_is_rejected_unread(bundle, monkeypatch, kind):
    path = bundle / manifest_of(bundle)["files"][0]["path"]
    if kind == "pipe":
        path.unlink()
        os.mkfifo(path)
    else:
        os.truncate(path, MAX_FILE_BYTES + 1)

    def open_others(self, *arguments, original=Path.open, **options):
        assert self.name != path.name
        return original(self, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_others)
    with refused("bad-bundle", "has changed since it was verified"):
        activate(bundle)
    with refused("in-the-way", "has changed since msl wrote it"):
        write_bundle(bundle, [entry()])


@pytest.mark.parametrize("killed", [False, True])
def test_an_interruption_at_any_step_leaves_the_earlier_bundle(bundle, monkeypatch, killed):
    """A killed process cannot tidy up, so its folder is copied at that moment and opened later."""
    write_bundle("fresh", [entry()])
    before, parts = contents(bundle), contents("fresh")
    for last in count():
        steps = count()

        def failing(function, last=last, steps=steps):
            def step(*arguments):
                if next(steps) == last:
                    shutil.copytree(bundle, f"killed{last}")
                    raise KeyboardInterrupt
                return function(*arguments)

            return step

        with monkeypatch.context() as patch:
            patch.setattr(os, "rename", failing(os.rename))
            patch.setattr(os, "fsync", failing(lambda descriptor: None))
            try:
                storage.store(bundle, parts)
                break
            except KeyboardInterrupt:
                pass
        if killed:
            storage.check_destination(f"killed{last}", recipe().target)
        assert contents(f"killed{last}" if killed else bundle) == before
    assert last > 2 * len(os.listdir("fresh"))
    assert contents(bundle) == parts


@pytest.mark.parametrize("folder", ["run-12:30", "link/b"])
def test_a_folder_that_the_runtime_cannot_load_from_is_refused_before_the_search(
    mslc, monkeypatch, folder
):
    os.mkdir("a:b")
    os.symlink("a:b", "link")
    monkeypatch.setattr("msl.tuner.tuning.library_candidates", pytest.fail)
    arguments = "allreduce", "--topology", "fully_connected(2)", "--target", "msccl"
    outcome = mslc("tune", *arguments, "-o", folder)
    assert outcome.status == 1 and "cannot load files from a path with a colon" in outcome.err
    assert not os.path.exists(folder)


def test_a_runtime_that_reads_a_folder_may_have_a_colon_in_it(workdir):
    assert write_bundle("run-12:30", [entry(target="azure")]) == manifest_of("run-12:30")


def test_a_failed_write_names_the_path_and_the_cause_and_leaves_nothing(workdir, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as caught:
        write_bundle("runs/b", [entry()])
    assert caught.value.filename == f"runs/b/{entry().path}"
    assert os.listdir() == []


@pytest.mark.parametrize("step", ["os.fsync", "os.rename"])
def test_sigterm_leaves_a_whole_bundle_and_nothing_else(bundle, step):
    """The process has a second thread, as NumPy gives it, which a signal mask would not cover."""
    code = f"""if True:
        import os, signal, threading, time
        from msl.tuner import bundle
        from tests.tuner.conftest import entry
        threading.Thread(target=time.sleep, args=[60], daemon=True).start()
        def terminated(*arguments, original={step}):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.01)
            return original(*arguments)
        {step} = terminated
        bundle.write_bundle("bundle", [entry()])
    """
    write_bundle("fresh", [entry()])
    variables = {"PYTHONPATH": str(Path(__file__).parents[2])}
    done = subprocess.run([sys.executable, "-c", code], env=os.environ | variables)
    assert done.returncode == -signal.SIGTERM
    assert contents(bundle) == contents("fresh")
    assert list(bundle.glob(".*")) == []
