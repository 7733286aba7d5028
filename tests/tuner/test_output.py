"""What `mslc tune` says beside its files: the evidence, a script's best variant, and CSV."""

import csv
import io
import json
import os

import pytest

from msl.simulator.results import Baseline
from msl.tuner import predictions, search
from tests.support.command import program_text
from tests.tuner.conftest import manifest_of, rows_of

ONE_SIZE = "--sizes", "1K", "--placement", "in-place", "--protocols", "LL", "--quick", "-o", "b"
ON_A_PAIR = "allreduce", "--topology", "fully_connected(2)", "--workers", 1, *ONE_SIZE
SLOW = "c = chunk(0, Buffer.input, 0).reduce(chunk(1, Buffer.input, 0))" + 3 * (
    "\nc = c.copy(1 - c.rank)"
)


@pytest.mark.parametrize(
    ("machine", "stock", "lack"),
    [
        ("mi300x", Baseline(1e3, "yours", True), None),
        ("mi300x", Baseline(1e3, "yours", False), "the baseline does not rest on measurements"),
        ("mi300x", Baseline(1e3, "yours", True)._replace(caveat="it is odd"), "it is odd"),
        ("fully_connected(4)", Baseline(1e3, "yours", True), "no such file was timed"),
    ],
)
def test_a_speedup_is_shown_only_if_both_sides_can_bear_it(mslc, monkeypatch, machine, stock, lack):
    for module in search, predictions:
        monkeypatch.setattr(module, "baseline", lambda *_: stock)
    flags = "--topology", machine, "--ranks", 2, "--workers", 1, *ONE_SIZE
    lines = mslc("tune", "allgather", *flags).out.splitlines()
    [row] = rows_of(manifest_of("b"))
    assert "the baseline is yours" in row["basis"]
    assert lines[3] == f"Predicted: {row['basis']}."
    if lack:
        assert (row["speedup"], lines[2].split()[-1]) == (None, "-")
        assert f"no speedup is shown, as {lack}" in row["basis"]
    else:
        assert float(lines[2].split()[-1]) == pytest.approx(1e3 / row["time_us"], rel=1e-3)


def test_a_script_that_loses_is_shown_beside_the_winner(mslc, script, slow_stock):
    name = script(program_text(SLOW), "=mine.py")
    outcome = mslc("tune", *ON_A_PAIR, "--script", name, "--csv", "b/times.csv")
    [row] = rows_of(manifest_of("b"))
    [mine] = row["scripts"]
    assert mine["time_us"] > row["time_us"]
    assert outcome.out.splitlines()[2].split()[-1] == f"{mine['time_us']:.1f}"
    with open("b/times.csv", newline="") as file:
        [cells] = csv.DictReader(file)
    assert (cells["script1"], float(cells["script1_time_us"])) == ("'=mine.py", mine["time_us"])

    _, protocol, instances = mine["algorithm"].split()
    script(program_text(SLOW, options=f", {instances[1:]}, {protocol!r}"), "best.py")
    flags = "--topology", "fully_connected(2)", "--sizes", "1K", "--json"
    [alone] = json.loads(mslc("simulate", "best.py", *flags).out)
    assert mine["time_us"] == pytest.approx(alone["time_us"], abs=1e-3)


def test_csv_can_take_the_place_of_the_tables(mslc, slow_stock):
    outcome = mslc("tune", *ON_A_PAIR, "--csv", "-")
    [cells], [row] = csv.DictReader(io.StringIO(outcome.out)), rows_of(manifest_of("b"))
    assert (cells["bytes"], cells["file"], cells["speedup"]) == ("1024", row["file"], "")
    assert (float(cells["time_us"]), cells["basis"]) == (row["time_us"], row["basis"])


@pytest.mark.parametrize("flags", [["-", "--json"], ["b/manifest.json"], ["absent/times.csv"]])
def test_a_csv_that_cannot_be_written_stops_the_search_before_it_starts(mslc, flags):
    outcome = mslc("tune", *ON_A_PAIR, "--csv", *flags)
    assert outcome.status != 0 and os.listdir() == []
