"""`mslc tune` and `tune`, from the arguments to the files that a runtime would select."""

import json
import lzma
import os
from itertools import count
from math import prod
from pathlib import Path

import pytest

import msl
from msl.backends.msccl.hazards import runtime_hazards
from msl.backends.msccl.targets import target_named
from msl.simulator.results import Baseline
from msl.tuner import search, tune, tuning
from msl.tuner.candidates import CandidateRecipe
from msl.tuner.time_limit import TimeLimit
from tests.backends.synthesizers.schedules import sccl
from tests.support.command import program_text
from tests.support.language import refused
from tests.tuner.conftest import contents, manifest_of, recipe, rows_of, selected
from tools.oracle.xml_interpreter import explain

SMALL = "--topology", "fully_connected(2)", "--sizes", "1K,1M", "-o", "b"
FOUR = "fully_connected(4)"
PARAMETERS = """
from msl import *

@algorithm
def mine(topology: Topology, protocol="Simple", instances=1, inplace=True, label="x"):
    print("building")
    with Program(label, topology, AllGather(2, 1, inplace), instances, protocol) as program:
        for rank in 0, 1:
            for other in 0, 1:
                chunk(rank, Buffer.input, 0).copy(other, Buffer.output, rank)
    return program
"""


@pytest.fixture
def only_scripts(monkeypatch, slow_stock):
    monkeypatch.setattr("msl.tuner.tuning.library_candidates", lambda *_: [])
    monkeypatch.setattr("msl.tuner.tuning.synthesized_candidates", lambda *_: [])


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_each_call_selects_the_file_that_was_predicted_for_it(
    workdir, check_recipes, slow_stock, target
):
    collectives = ["allreduce", "All-Gather", "reduce_scatter", "alltoall"]
    options = {"target": target, "quick": True, "sizes": [16, 1 << 14, 1 << 22]}
    manifest = tune(collectives, FOUR, "b", workers=1, **options)

    assert len(manifest["predictions"]) == 7
    assert len(manifest["files"]) == 4 if target == "msccl" else len(manifest["files"]) > 7
    for calls in manifest["predictions"]:
        call = "b", target, calls["collective"], calls["placement"] == "in-place"
        for row in calls["sizes"]:
            assert selected(*call, row["bytes"]) == ([row["file"]] if row["file"] else [])
            assert row["bound_us"] <= row["time_us"]
    for one, other in zip(manifest["files"], manifest["files"][1:], strict=False):
        if (one["collective"], one["placement"]) == (other["collective"], other["placement"]):
            assert one["max_bytes"] < other["min_bytes"]
    for file in manifest["files"][::3]:
        assert explain(Path("b", file["path"]).read_text(), target, runs=1) == []
    check_recipes("b")


def test_the_bundle_does_not_depend_on_the_workers_or_the_folder(workdir, slow_stock):
    for workers in 1, 3:
        options = {"sizes": [48, 3 << 14, 3 << 22], "placement": "in-place", "workers": workers}
        tune("allgather", "fully_connected(3)", f"b{workers}", **options)
    assert contents("b1") == contents("b3")


def test_more_files_never_predict_less_and_the_gaps_are_covered(workdir, slow_stock):
    def tuned(most):
        sizes = [4, 1 << 8, 1 << 20, 1 << 28]
        options = {"target": "azure", "placement": "in-place", "quick": True, "workers": 1}
        return tune("allreduce", FOUR, "b", sizes=sizes, max_files=most, **options)

    manifests = [tuned(most) for most in (1, 2, 3)]
    assert [len(manifest["files"]) for manifest in manifests] == [1, 2, 2]  # a third gains < 3%
    products = [prod(row["time_us"] for row in rows_of(manifest)) for manifest in manifests]
    assert products[0] > products[1] >= products[2]
    first, second = manifests[2]["files"]
    assert (first["min_bytes"], first["max_bytes"] + 1) == (4, second["min_bytes"])


def test_sizes_at_which_the_stock_library_wins_are_left_to_it(mslc, monkeypatch):
    def stock(collective, topology, size, target):
        return Baseline(1e-3 if size == 4096 else 1e6, "made up")

    monkeypatch.setattr(search, "baseline", stock)
    assert mslc("tune", "allgather", *SMALL, "--sizes", "2K,4K,8K", "--quick").status == 0
    found = [len(selected("b", "msccl", "allgather", True, size)) for size in (2048, 4096, 8192)]
    assert found == [1, 0, 1]


def test_no_file_as_written_is_predicted_slower_than_the_stock_library(workdir):
    options = {"target": "rccl", "placement": "in-place", "quick": True, "max_files": 2}
    rows = rows_of(tune("allgather", "mi300x", "b", **options))
    assert any(row["file"] for row in rows)
    assert all(row["time_us"] <= row["baseline_us"] for row in rows)


def test_a_range_wider_than_the_given_sizes_ends_where_the_file_stops_winning(mslc):
    options = {"target": "azure", "placement": "in-place", "quick": True, "max_files": 1}
    manifest = tune("allreduce", "dgx_a100", "b", sizes=[1 << 19], max_bytes=1 << 30, **options)
    [file] = manifest["files"]
    flags = "--topology", "dgx_a100", "--sizes", file["max_bytes"], "--json"
    [end] = json.loads(mslc("simulate", f"b/{file['path']}", *flags).out)
    assert end["time_us"] < 1.05 * end["baseline_us"]


def test_a_file_is_evaluated_as_it_will_be_written(workdir, monkeypatch, slow_stock):
    """Its threadblocks are changed, and slower, if its range runs past 32 MiB."""
    options = {"protocol": "Simple", "shards": 8, "paired": True}

    def only(calls, *_):
        return [
            CandidateRecipe(recipe(topology=calls.topology, target="rccl", **options), calls.sizes)
        ]

    def row(most):
        asked = {"target": "rccl", "placement": "in-place", "quick": True, "workers": 1}
        return rows_of(tune("allreduce", "mi300x", "b", sizes=[32 << 20], max_bytes=most, **asked))

    monkeypatch.setattr("msl.tuner.tuning.library_candidates", only)
    assert row(63 << 20) == row(32 << 20)


def test_a_quick_search_goes_on_if_the_machine_suits_none_of_its_few(workdir):
    options = {"target": "rccl", "placement": "in-place", "quick": True, "sizes": [1 << 20]}
    assert tune("allreduce", "dgx1", "b", **options)["files"]


def test_an_allreduce_on_a_ring_of_six_is_tuned_for_sizes_that_its_files_divide(workdir):
    options = {"placement": "in-place", "quick": True, "min_bytes": 1 << 20, "max_bytes": 1 << 22}
    manifest = tune("allreduce", "ring(6)", "b", **options)
    assert [row["bytes"] for row in rows_of(manifest)] == [3 << 19, 3 << 20]
    assert any(row["file"] for row in rows_of(manifest))


@pytest.mark.parametrize("target", ["msccl", "rccl"])
def test_the_notes_say_what_the_runtime_will_not_do(mslc, target):
    flags = "--topology", "mi300x", "--target", target, "--sizes", "1K", "--quick", "-o", "b"
    outcome = mslc("tune", "allgather", *flags)
    assert outcome.codes("warning") == (["wrong-gpu"] if target == "msccl" else [])
    assert ("the files that rccl ships turned off" in outcome.out) == (target == "rccl")
    assert manifest_of("b")["baseline"] in outcome.out
    assert ("none of the files that came with it" in outcome.err) == (target == "rccl")
    assert "baseline is stock RCCL" in outcome.out


@pytest.mark.parametrize(
    ("machine", "target"), [("dgx_a100", "msccl"), ("dgx_h100", "azure"), ("mi300x", "rccl")]
)
def test_the_default_runtime_runs_on_the_machine_s_gpus(workdir, machine, target):
    manifest = tune("allgather", machine, "b", sizes=[1024], quick=True, workers=1)
    assert (manifest["target"], manifest["hazards"]) == (target, [])


def test_a_machine_that_no_runtime_runs_on_needs_a_target(mslc):
    flags = "--topology", "dgx_b200", "--sizes", "1K", "--quick", "-o", "b"
    outcome = mslc("tune", "allgather", *flags)
    assert (outcome.codes("error"), os.listdir()) == (["wrong-gpu"], [])
    assert "--target" in outcome.err
    outcome = mslc("tune", "allgather", *flags, "--target", "azure", "-q")
    assert (outcome.status, outcome.codes("warning")) == (0, ["wrong-gpu"])


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_the_manifest_and_the_terminal_give_each_of_the_runtime_s_hazards(mslc, target):
    outcome = mslc("tune", "allreduce", *SMALL, "--quick", "--target", target)
    manifest = manifest_of("b")
    for hazard in runtime_hazards(target_named(target), msl.fully_connected(2)):
        assert hazard.message in outcome.err
        assert hazard.message in "\n".join(manifest["hazards"] + manifest["notes"])


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_an_alltoall_that_pytorch_never_selects_has_no_speedup(
    mslc, monkeypatch, slow_stock, target
):
    monkeypatch.setattr("msl.simulator.evidence.missing_evidence", lambda *_: None)
    outcome = mslc("tune", "alltoall", *SMALL, "--quick", "--target", target)
    manifest, is_skipped = manifest_of("b"), target != "rccl"
    assert ("unreachable" in manifest["predictions"][0]) == is_skipped
    assert {row["speedup"] is None for row in rows_of(manifest)} == {is_skipped}
    assert outcome.codes("warning") == (["never-selected"] if is_skipped else [])
    cells = [line.split()[-1] for line in outcome.out.splitlines() if "KiB" in line.split()[:2]]
    assert [cell == "-" for cell in cells] == [is_skipped]


def test_an_unreachable_gain_takes_no_file_from_a_reachable_one(workdir, slow_stock):
    options = {"sizes": [1024], "placement": "out-of-place", "quick": True, "max_files": 1}
    [file] = tune(["alltoall", "allreduce"], FOUR, "b", workers=1, **options)["files"]
    assert file["collective"] == "allreduce"


@pytest.mark.parametrize(("gain", "is_earned"), [(1.02, False), (1.04, True)])
def test_a_file_must_gain_three_percent(workdir, monkeypatch, slow_stock, gain, is_earned):
    options = {"sizes": [1024], "placement": "in-place", "quick": True, "workers": 1}
    [row] = rows_of(tune("allgather", FOUR, "b", **options))

    def stock(collective, *_):
        return Baseline(gain * row["time_us"] if collective == "allgather" else 1e6, "made up")

    monkeypatch.setattr(search, "baseline", stock)
    manifest = tune(["allgather", "allreduce"], FOUR, "b", **options)
    assert any(file["collective"] == "allgather" for file in manifest["files"]) == is_earned
    assert any("predicted to gain 3%" in note for note in manifest["notes"]) != is_earned


def test_one_file_serves_the_smallest_sizes_on_an_h100(workdir):
    options = {"max_bytes": 64, "placement": "in-place", "quick": True, "workers": 1}
    manifest = tune("allreduce", "dgx_h100", "b", **options)
    assert len(manifest["files"]) == 1 and all(row["file"] for row in rows_of(manifest))


def test_no_file_has_more_channels_than_allowed(mslc, check_recipes, slow_stock):
    def channels(*flags):
        asked = "--topology", "dgx_a100", "--sizes", "16M", "--placement", "in-place", "-o", "b"
        assert mslc("tune", "allgather", *asked, "--protocols", "Simple", *flags).status == 0
        return max(file["channels"] for file in manifest_of("b")["files"])

    assert channels("--quick") > 2 >= channels("--max-channels", 2)
    assert all("--max-channels 2" in file["recipe"] for file in manifest_of("b")["files"])
    check_recipes("b")


def test_if_it_wins_everywhere_the_best_file_is_written_with_a_note(mslc, monkeypatch):
    monkeypatch.setattr(search, "baseline", lambda *_: Baseline(1e-3, "made up"))
    outcome = mslc("tune", "allreduce", *SMALL, "--quick")
    assert "the stock library is predicted to win at every size" in outcome.err
    [file] = manifest_of("b")["files"]
    assert (outcome.status, file["min_bytes"], file["max_bytes"]) == (0, 1024, 1024)


def test_the_output_is_the_result_alone(mslc):
    outcome = mslc("tune", "allreduce", *SMALL, "--quick", "--json", "-q")
    assert (json.loads(outcome.out), outcome.err) == (manifest_of("b"), "")
    outcome = mslc("tune", "allreduce", *SMALL, "--quick")
    assert "Predicted: " in outcome.out
    assert "source b/env.sh" in outcome.err


def test_synthesis_serves_a_machine_that_the_library_does_not_fit(mslc, check_recipes, slow_stock):
    pytest.importorskip("scipy")
    assert mslc("topo", "star(4)", "-o", "my star.toml").status == 0
    flags = "--topology", "my star.toml", "--sizes", "1M", "--protocols", "simple", "-o", "b"
    assert mslc("tune", "allreduce", *flags, "--placement", "out-of-place").status == 0
    os.remove("my star.toml")
    assert manifest_of("b")["files"][0]["recipe"].startswith("mslc synth allreduce")
    check_recipes("b")
    outcome = mslc("tune", "allreduce", *flags, "--topology", "star(4)", "--quick")
    assert outcome.codes("error") == ["no-candidate"] and "no link" in outcome.err


def test_without_the_extra_the_rest_is_searched(mslc, monkeypatch):
    monkeypatch.setattr("msl.synthesis.arguments.find_spec", lambda module: None)
    outcome = mslc("tune", "alltoall", *SMALL)
    assert outcome.status == 0 and outcome.err.count("`synth` extra") == 1


def test_a_time_limit_gives_the_best_so_far(workdir, monkeypatch):
    ticks = count()

    class AfterThreeCandidates(TimeLimit):
        def has_passed(self):
            return next(ticks) >= 2

    monkeypatch.setattr(tuning, "TimeLimit", AfterThreeCandidates)
    manifest = tune("allreduce", FOUR, "b", sizes=[1 << 20], placement="in-place", time_limit=1e6)
    assert "the time limit ended the search after 3 of" in manifest["notes"][0]
    assert len(manifest["files"]) == 1


@pytest.mark.usefixtures("only_scripts")
class TestScripts:
    def test_a_script_s_own_parameters_are_varied(self, mslc, script, check_recipes):
        script(PARAMETERS, "my script.py", encoding="utf-16", newline="\r\n")
        flags = "--sizes", "1K", "--script", "'my script.py' --label=ours"
        outcome = mslc("tune", "allgather", *SMALL, *flags)
        assert "building" not in outcome.out and outcome.err.count("building") == 1
        files = manifest_of("b")["files"]
        assert {file["placement"] for file in files} == {"in-place", "out-of-place"}
        assert {file["protocol"] for file in files} == {"LL"}
        assert 'name="ours"' in Path("b", files[0]["path"]).read_text()
        check_recipes("b")

    def test_a_bare_script_is_varied_too(self, mslc, script, check_recipes):
        mslc("tune", "allreduce", *SMALL, "--sizes", "1K", "--script", script(program_text()))
        [file] = manifest_of("b")["files"]
        assert (file["protocol"], file["placement"]) == ("LL", "in-place")
        check_recipes("b")

    def test_a_script_is_held_to_the_channels_allowed(self, mslc, script, check_recipes):
        flags = "--sizes", "16M", "--max-channels", 1, "--script", script(program_text())
        assert mslc("tune", "allreduce", *SMALL, *flags).status == 0
        assert [file["channels"] for file in manifest_of("b")["files"]] == [1]
        check_recipes("b")

    def test_a_synthesizer_s_schedule_is_tried_with_protocols_and_instances(
        self, mslc, check_recipes
    ):
        Path("pair.json").write_text(json.dumps(sccl("Allgather", 2, [[[0, 0, 1], [1, 1, 0]]])))
        flags = "--script", "pair.json", "--placement", "out-of-place", "--sizes", "8,16M"
        assert mslc("tune", "allgather", *SMALL[:2], "-o", "b", *flags).status == 0
        small, large = manifest_of("b")["files"]
        assert (small["protocol"], large["protocol"]) == ("LL", "Simple")
        assert small["chunks"] < large["chunks"]
        check_recipes("b")

    def test_xml_competes_and_the_bundle_keeps_it(self, mslc, check_recipes):
        xml = mslc("compile", "allreduce_one_shot", "--ranks", 2, "--max-bytes", 64).out
        Path("old.xml.xz").write_bytes(lzma.compress(xml.encode()))
        assert mslc("tune", "allreduce", *SMALL, "--script", "old.xml.xz").status == 0
        os.remove("old.xml.xz")
        assert selected("b", "msccl", "allreduce", True, 1024)
        check_recipes("b")

    @pytest.mark.parametrize(
        ("text", "code"),
        [
            (program_text("chunk(0, Buffer.input, 0).copy(1)"), "wrong-result"),
            ("1 / 0", "script-exception"),
            ("def (", "syntax"),
            (PARAMETERS, "unsuited-script"),
        ],
    )
    def test_a_mistake_in_a_script_is_an_error(self, mslc, script, text, code):
        outcome = mslc("tune", "allreduce", *SMALL, "--script", script(text))
        assert (outcome.status, outcome.codes("error")[0], outcome.out) == (1, code, "")
        assert not os.path.exists("b")


def test_a_script_that_is_not_chosen_is_named_with_the_reason(mslc, script, slow_stock):
    back_and_forth = (
        "c = chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.input, 0))"
        + 9 * "\nc = c.copy(1 - c.rank)"
    )
    slow = script(program_text(back_and_forth))
    outcome = mslc("tune", "allreduce", *SMALL, "--sizes", "1M", "--quick", "--script", slow)
    assert "script.py was not chosen, as other choices are predicted faster" in outcome.err


@pytest.mark.parametrize(("collective", "target"), [("reduce", "azure"), ("gather", "rccl")])
def test_a_rooted_file_serves_both_placements_and_warns(
    mslc, monkeypatch, check_recipes, collective, target
):
    outcome = mslc("tune", collective, *SMALL, "--root", 1, "--target", target, "--quick")
    assert outcome.codes("warning") == ["fixed-root"]
    for file in manifest_of("b")["files"]:
        xml = Path("b", file["path"]).read_text()
        assert 'inplace="1" outofplace="1"' in xml
        assert explain(xml, target, root=1, runs=1) == []
    check_recipes("b")
    monkeypatch.setattr(os, "environ", {})
    with pytest.warns(RuntimeWarning, match="with root 1"):
        msl.activate("b")


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["broadcast"], 1, "give it with --root"),
        (["broadcast", "--root", "2"], 1, "not among the collective's 2 ranks"),
        (["allreduce", "--root", "0"], 1, "has none"),
        (["gather", "--root", "0"], 1, "use --target rccl"),
        (["gather", "--target", "mscclpp"], 1, "[unsupported]: plans are tuned for allreduce, "),
        (["alltoall", "--placement", "in-place"], 1, "refuses an alltoall in place"),
        (["allgather", "--sizes", "100"], 1, "multiples of 8"),
        (["allreduce", "--max-bytes", "2K"], 1, "1 MiB is outside"),
        (["allreduce", "--max-bytes", "2T"], 1, "sizes go up to 1 TiB"),
        (["allreduce", "--protocols", "LL128"], 1, "safe only over NVLink"),
        (["allreduce", "--topology", "fully_connected(1)"], 1, "nothing to tune"),
        (["allreduce", "--script", "absent.py"], 1, "'absent.py' is not a file"),
        (["allreduce", "--script", "my absent.py"], 1, "'my absent.py' is not a file, nor"),
        (["allreduce", "-o", "/dev/null/b"], 1, "Not a directory"),
        (["allreduce", "--protocols", "fast"], 2, "is none of Simple"),
        (["allreduce", "--time-limit", "nan"], 2, "seconds above 0"),
        (["allreduce", "--workers", "0"], 2, "from 1 up"),
        (["allreduce", "--min-bytes", "2K", "--max-bytes", "1K"], 2, "is above"),
        (["everything"], 2, "is none of"),
    ],
)
def test_a_bad_request_is_explained_and_writes_nothing(mslc, arguments, status, words):
    outcome = mslc("tune", *SMALL, *arguments)
    assert (outcome.status, outcome.out, os.listdir()) == (status, "", [])
    assert words in outcome.err


@pytest.mark.parametrize(
    "options",
    [
        *({"sizes": []}, {"sizes": [1.5]}, {"placement": "in"}, {"protocols": "LL"}),
        *({"time_limit": 0}, {"max_channels": 0}, {"against": 3, "target": "rccl"}),
    ],
)
def test_the_python_call_checks_its_options(workdir, options):
    with refused("bad-argument", ""):
        tune("allreduce", FOUR, "b", **options)
