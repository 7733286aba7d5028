"""Bundles of MSCCL++ plans: tuning them, and opening them in a job."""

import json
import os
import shutil
import subprocess
import weakref
from math import inf
from pathlib import Path

import pytest

import msl
from msl.backends.registry import backend_of, target_named
from msl.backends.target import MAX_SHARED_PACKET_BYTES
from msl.distributed.plans import load_plans
from msl.simulator.predict import Simulator
from msl.tuner import tune
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.candidates import (
    MAX_PLAN_TRANSFERS,
    QUICK,
    THOROUGH,
    library_candidates,
    skipped_plans,
)
from msl.tuner.evaluate import evaluate
from msl.tuner.plans import PlanForm
from msl.tuner.recipes import Recipe
from msl.tuner.search import Scores
from msl.tuner.shipped import load_from_bytes
from tests.support.command import program_text
from tests.support.language import refused
from tests.tuner.conftest import manifest_of, rows_of

SMALL = {"target": "mscclpp", "ranks": 2, "placement": "in-place", "quick": True, "workers": 1}


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    tune("allreduce", "dgx_h100", folder, sizes=[1 << 10, 1 << 23], switch=False, **SMALL)
    return folder


@pytest.fixture
def plans(tuned, workdir, monkeypatch):
    """A copy of the tuned bundle, in a folder that a shell must quote."""
    monkeypatch.setattr(os, "environ", dict(os.environ))
    return Path(shutil.copytree(tuned, workdir / "my $plans"))


def test_small_calls_get_packets_and_large_ones_plain_data(plans, check_recipes):
    manifest = manifest_of(plans)
    small, large = (json.loads((plans / file["path"]).read_text()) for file in manifest["files"])
    assert (small["protocol"], large["protocol"]) == ("LL", "Simple")
    assert (small["min_message_size"], large["max_message_size"]) == (1 << 10, 1 << 23)
    assert small["max_message_size"] < large["min_message_size"]
    codes = {condition["code"] for condition in manifest["conditions"]}
    assert {"any-tensors", "sums", "cuda-graph", "separate-executors"} <= codes
    assert "switch-hardware" not in codes
    check_recipes(plans)


def test_after_activate_each_call_runs_the_plan_that_was_predicted_for_it(plans):
    assert msl.activate(plans) == {"MSL_PLANS": str(plans / "manifest.json")}
    admitted = load_plans(None, ranks=2, by_size_alone=True)
    for row in rows_of(manifest_of(plans)):
        chosen = [plan.source for plan in admitted if not plan.why_not(row["bytes"], False)]
        assert chosen == [str(plans / row["file"])]


def test_env_sh_names_a_whole_bundle_only(plans):
    def sourced():
        command = ["bash", "-c", 'source "$0/env.sh" && printenv MSL_PLANS', plans]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout

    assert sourced() == f"{plans / 'manifest.json'}\n"
    next((plans / "plans").iterdir()).unlink()
    assert sourced() == ""


def test_activate_rejects_a_library_and_a_changed_plan(plans):
    with refused("bad-argument", "takes no library"):
        msl.activate(plans, library="libnccl.so.2")
    next((plans / "plans").iterdir()).write_text("{}")
    with refused("bad-bundle", "has changed"):
        msl.activate(plans)
    assert "MSL_PLANS" not in os.environ


def test_zero_copy_plans_are_kept_from_the_pytorch_class(mslc):
    machine = "--topology", "dgx_h100", "--ranks", 2, "--target", "mscclpp", "--no-switch"
    flags = "--sizes", "8M", "--placement", "in-place", "--protocols", "Simple", "--workers", 1
    outcome = mslc("tune", "allreduce", *machine, *flags, "--zero-copy", "--quick", "-o", "b")
    assert "zero-copy x" in outcome.out and "mscclpp.Executor yourself" in outcome.err
    with refused("unsafe-plan", "--zero-copy"):
        load_plans("b")


@pytest.mark.parametrize(
    ("options", "code", "words"),
    [
        ({"switch": True}, "unsupported", "needs one node with NVSwitch multicast"),
        ({"zero_copy": True, "target": "azure"}, "unsupported", "is for --target mscclpp"),
        ({"max_channels": 4}, "unsupported", "not for plans"),
        ({"against": "."}, "bad-argument", "no folder of its own"),
        ({"multiple_of": 3, "max_bytes": 1024}, "no-candidate", "every multiple of 12 bytes"),
    ],
)
def test_an_option_that_plans_cannot_meet_is_explained(workdir, options, code, words):
    with refused(code, words):
        tune("allreduce", "dgx_a100", "b", **SMALL | options)
    assert os.listdir() == []


def test_a_script_competes_as_a_plan(mslc, script, check_recipes, slow_stock, monkeypatch):
    monkeypatch.setattr("msl.tuner.tuning.library_candidates", lambda *_: [])
    options = {"sizes": [256], "protocols": ["LL"], "scripts": [script(program_text())]}
    [row] = rows_of(tune("allreduce", "dgx_h100", "b", **SMALL | options))
    [mine] = row["scripts"]
    assert mine["algorithm"].startswith("script.py packets x") and row["file"]
    assert mine["time_us"] == pytest.approx(row["time_us"], rel=0.03)
    check_recipes("b")


def test_packets_across_nodes_are_shared_in_small_calls_only_and_built_as_they_were_timed():
    machine, sizes = msl.load_topology("dgx_h100", 2), (1 << 14, 1 << 20)
    calls = Calls("allreduce", machine, target_named("mscclpp"), IN_PLACE, sizes)
    recipes = [candidate.recipe for candidate in library_candidates(calls, QUICK, ["LL"])]
    shared = next(recipe for recipe in recipes if recipe.form.is_shared)
    separate = shared._replace(form=PlanForm(packets=True))
    to_beat = dict.fromkeys(sizes, inf)
    small, large = (evaluate(r, calls, to_beat, explore=True) for r in (shared, separate))
    assert (*small.times, *large.times) == sizes
    assert small.largest + 1 == large.lowest_end
    for recipe, known, end in (shared, small, small.largest), (separate, large, large.lowest_end):
        built = backend_of("mscclpp").compile(*recipe.traced(0, end))
        assert Simulator(built, machine).time(min(known.times)) == min(known.times.values())


def test_unshared_packets_serve_a_small_call_if_their_range_runs_on(workdir):
    options = {"ranks": None, "protocols": ["LL"], "sizes": [1 << 19, 1 << 20], "nodes": 2}
    manifest = tune("allgather", "dgx_h100", "b", **SMALL | options)
    row, file = rows_of(manifest)[0], manifest["files"][0]
    assert row["bytes"] == 16 * MAX_SHARED_PACKET_BYTES < file["max_bytes"]
    assert file["algorithm"].endswith("ring packets x2")
    [written] = msl.simulator.simulate(
        Path("b", file["path"]), "dgx_h100", nodes=2, sizes=[1 << 19]
    )
    assert written.time_us == pytest.approx(row["time_us"], abs=1e-3)


def test_an_allreduce_in_place_gets_the_plans_of_its_own_search_from_fewer_builds(
    workdir, monkeypatch
):
    built, traced = [], Recipe.traced
    monkeypatch.setattr(Recipe, "traced", lambda *a: built.append(a[0].placement) or traced(*a))

    def tuned_for(placement):
        built.clear()
        options = SMALL | {"placement": placement, "ranks": None, "sizes": [1 << 10, 1 << 16]}
        manifest = tune("allreduce", msl.fully_connected(2).joined(2), "b", **options)
        return manifest["predictions"][0], built.count(IN_PLACE)

    (alone, own_builds), (beside, builds) = tuned_for(IN_PLACE), tuned_for(None)
    assert beside == alone and all(row["file"] for row in alone["sizes"])
    assert builds < own_builds


def test_a_plan_that_lacks_the_times_of_its_twin_is_not_chosen_by_them(workdir, monkeypatch):
    machine = msl.fully_connected(2).joined(2)
    options = SMALL | {"ranks": None, "sizes": [1 << 10, 1 << 16]}
    alone = tune("allreduce", machine, "b", **options)["predictions"][0]
    assume = Scores.assume_times_of

    def flatter_the_slowest(scores, twin):
        assume(scores, twin)
        times = scores.evaluations[scores.ranked(1 << 10)[-1].recipe].times
        times.update({size: time / 10 for size, time in times.items()})

    monkeypatch.setattr(Scores, "assume_times_of", flatter_the_slowest)
    both = tune("allreduce", machine, "b", **options | {"placement": None})
    assert both["predictions"][0] == alone


@pytest.mark.parametrize("speedup", [0.9, 1.01])
def test_an_allreduce_in_place_that_gains_too_little_is_judged_by_a_time(
    workdir, monkeypatch, speedup
):
    machine = msl.fully_connected(1).joined(2)
    options = SMALL | {"ranks": None, "sizes": [1 << 10]}
    alone = tune("allreduce", machine, "b", **options)
    time = alone["predictions"][0]["sizes"][0]["time_us"]
    monkeypatch.setattr(Scores, "_stock_time", lambda *_: speedup * time)
    both = tune("allreduce", machine, "b", **options | {"placement": None})
    assert both["predictions"][0]["sizes"][0]["time_us"] == time
    assert ("library is predicted to win" in " ".join(both["notes"])) == (speedup < 1)


def test_long_plans_are_skipped_by_name_only_where_compact_ones_stand_for_them():
    def listed(collective, nodes):
        machine, sizes = msl.load_topology("dgx_h100", nodes), (1 << 14, 1 << 22, 1 << 28)
        calls = Calls(collective, machine, target_named("mscclpp"), IN_PLACE, sizes)
        tried = library_candidates(calls, THOROUGH)
        return tried, skipped_plans(calls, THOROUGH, ["LL", "Simple"])

    tried, skipped = listed("allreduce", 16)
    assert "allreduce_hierarchical within=allpairs across=allpairs" in skipped
    assert max(each.transfers for each in tried) <= MAX_PLAN_TRANSFERS
    assert any("group_nodes=4" in str(each.recipe) for each in tried)
    for tried, skipped in listed("allreduce", 4), listed("allgather", 16):
        assert tried and not skipped


def test_a_released_plan_selects_without_its_operations_and_reads_them_again(tuned):
    path = tuned / manifest_of(tuned)["files"][0]["path"]
    plan = load_from_bytes(path.read_bytes(), path.name, target_named("mscclpp"))
    pairs, reason = plan.rank_pairs(), plan.why_not_selected(1, 1)
    operations = weakref.ref(plan.plan)
    plan.release()
    assert plan.why_not_selected(1, 1) == reason and operations() is None
    assert plan.rank_pairs() == pairs == [(0, 1), (1, 0)]
