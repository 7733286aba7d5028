"""Files of version 1 still open whole.

The release that introduced version 1 made `machine-as-read.json` (of `topo --json`),
`job-as-planned.json` (of `plan --no-tune --json`, only its groups, traffic and memory) and
`trace.json`. Never write them again. A bundle of that release is in tests/tuner/bundle_v1.
"""

import copy
import json
import tomllib
from contextlib import chdir
from pathlib import Path

import pytest

from msl import MslError
from msl.planner import plan_job
from tools.pin_surface import key_paths

SAMPLES = Path(__file__).with_name("formats_v1")
JOB = tomllib.loads((SAMPLES / "job.toml").read_text(encoding="utf-8"))
TABLE_OF = {key: table for table in JOB if table != "version" for key in JOB[table]}


def stored(name):
    return json.loads((SAMPLES / name).read_text(encoding="utf-8"))


def without_additions(today, released):
    """`today`, less the keys that `released` lacks."""
    if isinstance(today, dict) and isinstance(released, dict):
        return {
            key: without_additions(today[key], released[key]) for key in today if key in released
        }
    if isinstance(today, list) and isinstance(released, list) and len(today) == len(released):
        return list(map(without_additions, today, released))
    return today


def printed_json(outcome):
    assert outcome.status == 0, outcome.err
    return json.loads(outcome.out)


def test_only_added_keys_are_ignored():
    today = {"rows": [{"a": 1, "new": 2}], "sizes": [1, 2]}
    released = {"rows": [{"a": 0, "lost": 3}], "sizes": [1]}
    assert without_additions(today, released) == {"rows": [{"a": 1}], "sizes": [1, 2]}


def test_a_machine_file_keeps_every_value(mslc):
    released = stored("machine-as-read.json")
    today = printed_json(mslc("topo", SAMPLES / "machine.toml", "--json"))["machine"]
    assert without_additions(today, released) == released


def test_a_machine_file_keeps_every_value_when_written_again(mslc):
    released = stored("machine-as-read.json")
    assert mslc("topo", SAMPLES / "machine.toml", "-o", "again.toml").status == 0
    today = printed_json(mslc("topo", "again.toml", "--json"))["machine"]
    assert without_additions(today, released) == released


def test_a_job_file_gives_the_same_groups_traffic_and_memory(mslc):
    released = stored("job-as-planned.json")
    today = printed_json(mslc("plan", SAMPLES / "job.toml", "--no-tune", "--json"))
    assert without_additions(today, released) == released


def planned(job, **changes):
    """The plan, or the error's code. A key that is changed to None is left out."""
    job = copy.deepcopy(job)
    for key, value in changes.items():
        table = job[TABLE_OF[key]]
        if value is None:
            del table[key]
        else:
            table[key] = value
    with chdir(SAMPLES):
        try:
            return plan_job(job, tune=False).as_dict()
        except MslError as error:
            return error.code


def test_no_key_of_a_job_file_is_ignored():
    def without_effect(keys, **changes):
        whole = planned(JOB, **changes)
        assert whole["passed"]
        return [key for key in keys if planned(JOB, **changes, **{key: None}) == whole]

    # Some keys matter only with other values of these three.
    keys = without_effect(
        without_effect(TABLE_OF), recompute="none", zero=1, sequence_parallel=True
    )
    # The job replaces every figure of its config, and dp follows from the other degrees.
    assert keys == ["config", "dp"]
    assert planned(JOB, dp=4) == "bad-layout"
    from_config = planned(JOB | {"model": {"config": "config.json"}, "parallel": {}})
    layer = 4 * 128 * 128 + 3 * 128 * 256 + 2 * 128
    assert from_config["parameters"] == 2 * layer + 2 * 512 * 128


@pytest.mark.parametrize("phase", ["M", "X", "s", "f"])
def test_a_trace_keeps_the_keys_of_each_kind_of_event(mslc, phase):
    def keys(trace):
        events = [event for event in trace["traceEvents"] if event["ph"] == phase]
        assert events
        return set(key_paths(trace | {"traceEvents": events}))

    machine = "--topology", "fully_connected(2)"
    outcome = mslc(
        "simulate", SAMPLES / "traced.xml", *machine, "--sizes", "1K", "--trace", "t.json"
    )
    assert outcome.status == 0, outcome.err
    today = json.loads(Path("t.json").read_text(encoding="utf-8"))
    assert today["otherData"]["version"] == 1
    assert keys(stored("trace.json")) - keys(today) == set()
