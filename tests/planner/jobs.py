"""Jobs for the tests, as flat keys that are sorted into their tables."""

import json
from pathlib import Path

import pytest

from msl.planner.job_file import read_job
from msl.planner.schema import TABLE_OF
from msl.simulator.baseline import baseline
from msl.tuner.candidates import Effort

EXAMPLES = Path(__file__).resolve().parents[2] / "docs" / "jobs"
MIB, GIB = 1 << 20, 1 << 30

DENSE = {
    "layers": 8,
    "width": 4096,
    "ffn_width": 14336,
    "heads": 32,
    "vocabulary": 32000,
    "sequence": 4096,
    "batch": 64,
    "topology": "dgx_a100",
    "memory": "80 GiB",
}
EXPERTS = {"experts": 8, "top_k": 2}
TINY = {"layers": 2, "width": 64, "ffn_width": 128, "heads": 8, "vocabulary": 64, "sequence": 32}


@pytest.fixture(autouse=True, scope="module")
def brief_tuning():
    """Few and small candidates, as no test depends on finding the very best."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("msl.planner.call_classes._EFFORT", Effort(recipes=3, messages=200))
        yield


@pytest.fixture
def slow_library(monkeypatch):
    """Makes every file a gain, so that only the rule under test can leave a call without one."""

    def slowed(*call):
        stock = baseline(*call)
        return stock._replace(time_us=10 * stock.time_us)

    monkeypatch.setattr("msl.planner.traffic.baseline", slowed)


def tables(**keys):
    """A key that is None is left out."""
    job = {"version": 1}
    for key, value in (DENSE | keys).items():
        if value is not None:
            job.setdefault(TABLE_OF[key], {})[key] = value
    return job


def job(**keys):
    return read_job(tables(**keys)).job


def toml(**keys):
    lines = ["version = 1"]
    for name, table in list(tables(**keys).items())[1:]:
        lines += [f"[{name}]", *(f"{key} = {json.dumps(value)}" for key, value in table.items())]
    return "\n".join(lines) + "\n"
