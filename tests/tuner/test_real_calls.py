"""Tuning for the calls that a job makes: `--multiple-of`, `--calls` and `--ranks`."""

from pathlib import Path

import pytest

from msl import load_topology
from msl.topology.groups import parts_for_groups
from msl.tuner import tune
from tests.support.language import refused
from tests.tuner.conftest import logged, manifest_of, rows_of, selected

QUICK = {"target": "azure", "quick": True, "workers": 1, "protocols": ["Simple"]}
PAIR = "fully_connected(2)"

pytestmark = pytest.mark.usefixtures("workdir", "slow_stock")


def unserved_batches(row_bytes, batches):
    sizes = (row_bytes * batch for batch in batches)
    return [size for size in sizes if not selected("b", "azure", "allreduce", True, size)]


def test_every_multiple_selects_a_file():
    row, batches = 4 * 90, range(2000, 2016)
    sizes = {"min_bytes": 1 << 19, "max_bytes": 1 << 20, "placement": "in-place"}
    tune("allreduce", PAIR, "b", **sizes, **QUICK)
    assert len(unserved_batches(row, batches)) >= 8
    manifest = tune("allreduce", PAIR, "b", multiple_of=90, **sizes, **QUICK)
    assert unserved_batches(row, batches) == []
    assert [each["bytes"] for each in rows_of(manifest)] == [row * 2048]


def test_a_log_gives_the_calls_and_the_rest_are_accounted_for(mslc):
    served = 3 * logged(count=90) + logged(count=180)
    others = 2 * logged(op=4) + logged(ranks=4) + logged("Send")
    Path("job.log").write_text(served + others)
    flags = "--topology", PAIR, "--target", "azure", "--quick", "--workers", 1, "-o", "b"
    outcome = mslc("tune", "--calls", "job.log", "--protocols", "LL", *flags)

    manifest = manifest_of("b")
    [calls] = manifest["predictions"]
    assert (calls["collective"], calls["placement"]) == ("allreduce", "in-place")
    assert [(row["bytes"], row["calls"]) for row in calls["sizes"]] == [(360, 3), (720, 1)]
    assert unserved_batches(360, [1, 2]) == []
    assert "serves 4 of the 8 logged calls (50.0%)" in outcome.out
    assert "2 (25.0%): their operator is avg" in outcome.out
    assert "1 (12.5%): they are on groups of 4 ranks" in outcome.out


@pytest.mark.parametrize("commoner", ["AllReduce", "AllGather"])
def test_the_only_file_goes_to_the_commoner_call(commoner):
    Path("job.log").write_text(logged() + logged("AllGather") + 9 * logged(commoner))
    manifest = tune([], PAIR, "b", calls="job.log", max_files=1, **QUICK)
    assert [file["collective"] for file in manifest["files"]] == [commoner.lower()]
    assert (manifest["calls"]["logged"], manifest["calls"]["served"]) == (11, 10)


@pytest.mark.parametrize(
    ("log", "options", "code", "words"),
    [
        (logged(ranks=8), {}, "no-calls", "see --ranks"),
        (logged(datatype=4), {"target": "mscclpp"}, "no-calls", "plans do not take int64"),
        (logged(op=2), {"target": "mscclpp"}, "no-calls", "operator is max"),
        (logged("Broadcast"), {"root": 1}, "fixed-root", "with root 0"),
        (logged(), {"sizes": [64]}, "bad-argument", "--calls gives the sizes"),
    ],
)
def test_a_log_that_cannot_be_tuned_for_is_explained(log, options, code, words):
    Path("job.log").write_text(log)
    with refused(code, words):
        tune([], PAIR, "b", calls="job.log", **options)


def test_a_part_of_a_node_gets_files_for_its_own_ranks(check_recipes):
    options = {"ranks": 2, "sizes": [1024], "placement": "in-place"}
    manifest = tune("allgather", "dgx_a100", "b", **options, **QUICK)
    assert [file["ranks"] for file in manifest["files"]] == [2]
    assert "on 2 of the 8 GPUs of DGX_A100" in manifest["predictions"][0]["title"]
    check_recipes("b")


@pytest.mark.parametrize(("ranks", "words"), [(32, "more --nodes"), (12, "nor whole nodes")])
def test_a_group_must_fit_the_machine(ranks, words):
    with refused("bad-argument", words):
        parts_for_groups(load_topology("dgx_a100", 2), ranks)
