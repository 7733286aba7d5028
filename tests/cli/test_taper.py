"""The flags of a taper, which are an algorithm's own if it has parameters of those names."""

import json

import pytest

MACHINE = "--topology", "fully_connected(1)", "--nodes", "4"
TAPER = "--nodes-per-leaf", "2", "--oversubscription", "8:2"
BUILD = """
import sys
from msl import *
from msl.algorithms.allgather_ring import allgather_ring
def build(seen):
    print("seen", seen)
    return allgather_ring(4)
"""


def bound_us(outcome):
    assert outcome.status == 0, outcome.err
    return round(json.loads(outcome.out)[0]["bound_us"])


def simulate(mslc, *words):
    return mslc("simulate", *words, *MACHINE, "--sizes", "1000000", "--json")


def test_files_and_algorithms_get_the_taper(mslc):
    mslc("compile", "allgather_ring", "--ranks", "4", "-o", "ring.xml")
    assert bound_us(simulate(mslc, "ring.xml")) == 30
    for words in ("ring.xml", *TAPER), ("allgather_ring", *TAPER), (*TAPER, "allgather_ring"):
        assert bound_us(simulate(mslc, *words)) == 40


@pytest.mark.parametrize(
    "owner",
    [
        "@algorithm\ndef f(oversubscription: int, topology: Topology | None = None):\n"
        "    return build(oversubscription)",
        "import argparse\nparser = argparse.ArgumentParser()\n"
        "parser.add_argument('--oversubscription')\nbuild(parser.parse_args().oversubscription)",
    ],
)
def test_an_algorithm_keeps_its_own_flag(mslc, script, owner):
    name = script(BUILD + owner)
    alone = simulate(mslc, name, "--oversubscription", "7")
    assert (bound_us(alone), "seen 7" in alone.err) == (30, True)
    both = simulate(mslc, *TAPER[2:], name, "--oversubscription", "7", *TAPER[:2])
    assert (bound_us(both), "seen 7" in both.err) == (40, True)


def test_a_script_that_reads_its_own_arguments_is_warned_of(mslc, script):
    outcome = simulate(mslc, script(BUILD + "build(sys.argv[2])"), *TAPER[2:])
    assert (bound_us(outcome), outcome.codes("warning")) == (30, ["shared-flag"])


@pytest.mark.parametrize(
    "command", [["compile"], ["simulate", "--sizes", "1K"], ["view", "-o", "-"]]
)
def test_an_algorithm_that_takes_a_topology_sees_the_taper(mslc, script, command):
    takes = "@algorithm\ndef f(topology: Topology | None = None):\n    return build(topology.taper)"
    outcome = mslc(*command, script(BUILD + takes), *MACHINE, *TAPER)
    assert "seen Taper(nodes_per_leaf=2, oversubscription=4.0)" in outcome.err
    assert outcome.status == 0
    if "view" in command:
        assert "leaf 1 to spine" in outcome.out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["topo", "ring(2)", "--oversubscription", "1:2"], 2, "not a ratio from 1 up"),
        (["simulate", "allgather_ring", *MACHINE, "--oversubscription", "x"], 2, "not a ratio"),
        (["simulate", "allgather_ring", *MACHINE, *TAPER[:2]], 1, "needs its oversubscription"),
        (["compile", "allgather_ring", *TAPER], 2, "give --topology"),
        (["view", *TAPER, "allgather_ring", "-o", "-"], 2, "give --topology"),
    ],
)
def test_mistakes(mslc, words, status, message):
    outcome = mslc(*words)
    assert (outcome.status, message in outcome.err) == (status, True)


def test_a_bundles_recipe_keeps_the_taper(mslc, workdir):
    tuning = "tune", "allgather", "--quick", "--sizes", "4K", "--workers", "1", "-o", "bundle"
    manifest = json.loads(mslc(*tuning, *MACHINE, *TAPER, "--placement", "in", "--json").out)
    [machine] = (workdir / "bundle").rglob("*.toml")
    assert "nodes_per_leaf = 2\noversubscription = 4\n" in machine.read_text()
    assert all(machine.name in file["recipe"] for file in manifest["files"])


def test_a_missing_link_suggests_routing(mslc):
    mslc("compile", "allreduce_swing", "--ranks", "8", "-o", "swing.xml")
    for command in ["compile", "allreduce_swing"], ["simulate", "swing.xml", "--sizes", "1K"]:
        refused = mslc(*command, "--topology", "ring(8)")
        assert (refused.codes("error"), "routed(...)" in refused.err) == (["no-link"], True)
        assert mslc(*command, "--topology", "routed(ring(8))").status == 0
