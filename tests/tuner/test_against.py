"""Tuning against a runtime's own files: no call may be predicted slower than it was with them."""

import gzip
import json
import lzma
import os
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from msl import compile_program, load_topology
from msl.library.names import library_algorithm
from msl.loader.sources import load_executable
from msl.simulator.baseline import baseline
from msl.simulator.predict import Simulator
from msl.simulator.results import Baseline
from msl.tuner import carrying, predictions, search, tune
from msl.tuner.candidates import CandidateRecipe
from tests.support.language import refused
from tests.tuner.conftest import manifest_of, recipe, selected

MACHINE = "fully_connected(4)"
FLAGS = "--topology", MACHINE, "--against", "shipped/xml", "--quick", "--workers", 1, "-o", "b"
KIB, MIB = 1 << 10, 1 << 20


@cache
def text_of(name, target, low, high, ranks=4, one_placement=True, **options):
    program = library_algorithm(name)(ranks=ranks, **options)
    bounds = {"min_bytes": low, "max_bytes": high, "one_placement": one_placement}
    return compile_program(program, target=target, **bounds).xml


def ship(file, name="allreduce_ring", target="rccl", low=0, high=MIB, **options):
    path = Path("shipped/xml", file)
    path.parent.mkdir(parents=True, exist_ok=True)
    text = text_of(name, target, low, high, **{"protocol": "LL", **options})
    path.write_text(text)
    return text


def tuned(target="rccl", **options):
    defaults = {"placement": "in-place", "quick": True, "workers": 1, "max_bytes": 2 * MIB}
    options = defaults | {"min_bytes": 256} | options
    return tune("allreduce", MACHINE, "b", target=target, against="shipped/xml", **options)


def carried(manifest):
    return [file for file in manifest["files"] if "carried_from" in file]


def without_range(text):
    return re.sub(r' (min|max)Bytes="\d+"', "", text)


def times_of(folder, target, size, machine=MACHINE, collective="allreduce", inplace=True):
    """The time of each file that the runtime could take, or else the library's."""
    paths = selected(folder, target, collective, inplace, size)
    paths = paths[:1] if target == "azure" else paths
    times = [simulator_of(Path(folder, p).read_text(), target, machine).time(size) for p in paths]
    return times or [search.baseline(collective, load_topology(machine), size, target).time_us]


@cache
def simulator_of(text, target, machine):
    Path("simulated.xml").write_text(text)
    return Simulator(load_executable("simulated.xml", target), load_topology(machine))


def library_takes(monkeypatch, time_us):
    for module in search, predictions, carrying:
        monkeypatch.setattr(module, "baseline", lambda *_: Baseline(time_us, "made up"))


def only_candidates(monkeypatch, name, *instances):
    def candidates(calls, *_):
        where = {"topology": calls.topology, "target": calls.target.name, "protocol": "LL"}
        recipes = [recipe(name, placement=calls.placement, instances=n, **where) for n in instances]
        return [CandidateRecipe(each, calls.sizes) for each in recipes]

    monkeypatch.setattr("msl.tuner.tuning.library_candidates", candidates)


@pytest.fixture
def slow_library(workdir, monkeypatch):
    library_takes(monkeypatch, 1e6)


SHIPPED_FILE = st.tuples(
    st.sampled_from(["allreduce_ring", "allreduce_allpairs"]),
    st.sampled_from([1, 3]),
    st.sampled_from([(0, 5000), (3000, 70_000), (40_000, 50_000), (20_000, MIB)]),
)


@settings(max_examples=10, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(["azure", "rccl"]), st.lists(SHIPPED_FILE, min_size=1, max_size=3))
def test_no_call_is_slower_with_the_bundle(slow_library, monkeypatch, target, files):
    only_candidates(monkeypatch, "allreduce_allpairs", 1, 4)
    shutil.rmtree("shipped", ignore_errors=True)
    for number, (name, instances, (low, high)) in enumerate(files):
        ship(f"{number}.xml", name, target, low, high, instances=instances)
    tuned(target, min_bytes=2 * KIB, max_bytes=128 * KIB)
    for size in 48, 2064, 3072, 4096, 4992, 20_016, 45_024, 65_536, 69_984, 120_000, MIB:
        before, after = times_of("shipped", target, size), times_of("b", target, size)
        assert max(after) <= max(before) * 1.001, size


def test_a_file_is_cut_around_ours_and_is_otherwise_unchanged(slow_library, check_recipes):
    text = ship("ring.xml", high=8 * MIB)
    manifest = tuned(sizes=[4 * KIB, 8 * KIB], min_bytes=None, max_bytes=None)
    ranges = sorted((file["min_bytes"], file["max_bytes"]) for file in manifest["files"])
    assert ranges == [(0, 4095), (4096, 8192), (8193, 8 * MIB)]
    assert [file["carried_from"] for file in carried(manifest)] == ["ring.xml", "ring.xml"]
    for file in carried(manifest):
        assert without_range(Path("b", file["path"]).read_text()) == without_range(text)
    for row in manifest["predictions"][0]["sizes"]:
        assert row["baseline_file"] == "ring.xml" and row["baseline_us"] >= 1.03 * row["time_us"]
        assert [row["baseline_us"]] == pytest.approx(
            times_of("shipped", "rccl", row["bytes"]), 1e-3
        )
    assert "over rccl as it ships" in manifest["baseline"]
    check_recipes("b")


def test_a_file_without_an_upper_limit_keeps_none_and_its_comment_is_left_alone(slow_library):
    comment = '<!-- <algo minBytes="7" maxBytes="9"> -->\n'
    text = ship("ring.xml").replace(f'maxBytes="{MIB}"', 'maxBytes="0"')
    Path("shipped/xml/ring.xml").write_text(comment + text)
    [file] = carried(tuned(min_bytes=0, max_bytes=KIB))
    expected = comment + text.replace('minBytes="0"', 'minBytes="1025"')
    assert Path("b", file["path"]).read_text() == expected


@pytest.mark.parametrize(("target", "tuned_files"), [("azure", 1), ("rccl", 0)])
def test_sizes_that_our_chunks_do_not_divide_keep_their_file(
    slow_library, monkeypatch, target, tuned_files
):
    ship("ring.xml", target=target)
    only_candidates(monkeypatch, "allreduce_allpairs", 4)
    manifest = tuned(target, max_bytes=64 * KIB)
    assert len(manifest["files"]) - len(carried(manifest)) == tuned_files
    [file] = carried(manifest)
    assert selected("b", target, "allreduce", True, 4096 + 16) == [file["path"]]
    assert (selected("b", target, "allreduce", True, 4096)[0] == file["path"]) == (not tuned_files)


def test_a_faster_file_between_two_sampled_sizes_keeps_its_range(slow_library, monkeypatch):
    ship("narrow.xml", "allreduce_allpairs", low=5000, high=6000)
    only_candidates(monkeypatch, "allreduce_ring", 1)
    manifest = tuned(min_bytes=4 * KIB, max_bytes=8 * KIB)
    [file] = carried(manifest)
    assert selected("b", "rccl", "allreduce", True, 5120) == [file["path"]]
    assert [row["bytes"] for row in manifest["predictions"][0]["sizes"]] == [4096, 8192]


def test_a_file_that_nothing_beats_is_the_whole_bundle(slow_library, monkeypatch):
    text = ship("best.xml", "allreduce_allpairs", high=4 * MIB)
    only_candidates(monkeypatch, "allreduce_allpairs", 1)
    manifest = tuned()
    [file] = manifest["files"]
    assert Path("b", file["path"]).read_text() == text
    assert {row["speedup"] for row in manifest["predictions"][0]["sizes"]} == {1}
    assert "carried unchanged: best.xml" in manifest["notes"]


def test_a_file_that_the_bare_library_beats_gives_way_to_it(workdir, monkeypatch):
    library_takes(monkeypatch, 1e-3)
    ship("slow.xml", high=8 * MIB)
    [file] = tuned(min_bytes=0)["files"]
    assert (file["min_bytes"], file["max_bytes"]) == (2 * MIB + 1, 8 * MIB)


def test_overlapping_files_are_parted_on_rccl_or_get_a_warning(slow_library, monkeypatch):
    only_candidates(monkeypatch, "allreduce_ring", 1)
    ship("a.xml", instances=4, high=4 * KIB)
    ship("b.xml", "allreduce_allpairs", high=2 * KIB)
    manifest = tuned(max_bytes=KIB)
    ranges = [(f["carried_from"], f["min_bytes"]) for f in carried(manifest)]
    assert ranges == [("a.xml", 2049), ("b.xml", 0)] and not manifest["hazards"]
    ship("a.xml", instances=3, high=4 * KIB)
    ship("b.xml", "allreduce_allpairs", instances=2, high=2 * KIB)
    assert tuned(max_bytes=KIB)["hazard_codes"] == ["shipped-overlap"]


def test_a_file_for_both_placements_still_serves_the_one_not_tuned(slow_library):
    text = ship("both.xml", inplace=False, one_placement=False)
    assert 'inplace="1" outofplace="1"' in text
    manifest = tuned()
    [file] = carried(manifest)
    for inplace in True, False:
        assert selected("b", "rccl", "allreduce", inplace, 4096) == [file["path"]]
    assert any("serves both placements" in note for note in manifest["notes"])


def test_other_files_are_carried_whole_however_they_are_stored(mslc):
    texts = {
        "gather é.xml.gz": ship("gather é.xml.gz", "allgather_ring"),
        "three ranks": ship("three ranks", ranks=3),
        "root.xz": ship("root.xz", "broadcast_chain"),
    }
    for name, compress in ("gather é.xml.gz", gzip.compress), ("root.xz", lzma.compress):
        Path("shipped/xml", name).write_bytes(compress(texts[name].encode()))
    os.mkdir("shipped/xml/folder")
    outcome = mslc("tune", "allreduce", *FLAGS, "--target", "rccl", "--sizes", "1K")
    files = carried(manifest_of("b"))
    assert {f["carried_from"]: Path("b", f["path"]).read_text() for f in files} == texts
    assert outcome.codes("warning") == ["fixed-root"] and "root.xz: the runtime" in outcome.err
    assert {file["path"] for file in files} <= set(manifest_of("b")["checksums"])


def test_unusable_files_are_named_and_count_for_nothing(mslc):
    good = ship("good.xml", "allgather_ring")
    Path("shipped/xml/wrong.xml").write_text(good.replace('dstoff="1"', 'dstoff="0"'))
    Path("shipped/xml/ll128.xml").write_text(good.replace('proto="LL"', 'proto="LL128"'))
    Path("shipped/xml/script.py").write_text("open('ran', 'w')")
    os.mkfifo("shipped/xml/pipe")
    ship("wide.xml", instances=4)
    flags = "--target", "rccl", "--sizes", "1K", "--max-channels", 2, "--json", "-q"
    outcome = mslc("tune", "allreduce", *FLAGS, *flags)
    manifest = json.loads(outcome.out)
    assert outcome.codes("warning") == ["not-carried"] * 5
    names = [hazard.split()[0] for hazard in manifest["hazards"]]
    assert names == ["ll128.xml", "pipe", "script.py", "wide.xml", "wrong.xml"]
    assert [file["carried_from"] for file in carried(manifest)] == ["good.xml"]
    assert not any(row["baseline_file"] for c in manifest["predictions"] for row in c["sizes"])
    assert not os.path.exists("ran")


def test_a_folder_that_cannot_be_the_runtime_s_is_an_error(workdir):
    with refused("no-input", "cannot be read"):
        tuned()
    os.makedirs("shipped/xml")
    Path("shipped/xml/README").write_text("no schedule")
    with refused("no-input", "holds no XML"):
        tuned()
    with refused("bad-argument", "msccl loads no folder"):
        tuned("msccl")
    assert not os.path.exists("b")


def test_the_mi300x_bundle_is_no_slower_than_rccl_s_own_files(shared, workdir):
    os.makedirs("shipped/xml")
    for pattern in "rccl-allreduce-allpairs-8n-ll-32tb.*", "rccl-alltoall-*":
        for path in (shared / "corpus/xml").glob(pattern):
            data = path.read_bytes()
            plain = lzma.decompress(data) if path.suffix == ".xz" else data
            Path("shipped/xml", path.name).write_bytes(plain)
    options = {"placement": "in-place", "quick": True, "workers": 1, "max_bytes": 128 * KIB}
    manifest = tune("allreduce", "mi300x", "b", against="shipped/xml", **options)

    assert sum(file["collective"] == "alltoall" for file in carried(manifest)) == 3
    for size in *(1 << power for power in range(2, 18)), 3 * KIB, 63 * KIB:
        [before], [after] = (times_of(f, "rccl", size, "mi300x") for f in ("shipped", "b"))
        assert after <= before
    library = baseline("allreduce", load_topology("mi300x"), 64 * KIB, "rccl").time_us
    assert manifest["predictions"][0]["sizes"][-2]["baseline_us"] < library
