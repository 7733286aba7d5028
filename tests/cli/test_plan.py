import io
import json
import re
import sys

import pytest

from msl.planner import plan_job
from msl.planner.schema import TABLE_OF
from tests.planner.jobs import EXPERTS, TINY, brief_tuning, toml  # noqa: F401
from tests.test_docs import ROOT, matches


@pytest.fixture
def small(script):
    return script(toml(**TINY, tp=2, pp=2, dp=2), "job.toml")


def test_the_report_is_the_python_calls(mslc, small):
    outcome, plan = mslc("plan", small), plan_job(small)
    assert (outcome.status, outcome.out) == (0, f"{plan}\n")
    assert "tp costs most" in outcome.out and "not modelled" in outcome.err
    data = json.loads(mslc("plan", small, "--json").out)
    assert data == plan.as_dict()
    assert data["groups"][0]["members"] == [[0, 1], [2, 3], [4, 5], [6, 7]]


def test_quiet_and_without_tuning(mslc, small):
    outcome = mslc("plan", small, "--no-tune", "-q")
    assert (outcome.err, "tuned" in outcome.out) == ("", False)


def test_a_bundle_is_written_for_the_target(mslc, small, workdir):
    data = json.loads(mslc("plan", small, "-o", "out", "--target", "rccl", "--json").out)
    paths = sorted(f"out/{file['path']}" for file in data["files"])
    assert paths == sorted(f"out/xml/{path.name}" for path in (workdir / "out/xml").iterdir())
    assert mslc("verify", *paths, "--target", "rccl").status == 0


def test_a_failed_check_prints_no_plan_and_writes_nothing(mslc, script, workdir):
    text = toml(**EXPERTS, ep=3)
    status, out, errors = mslc("plan", script(text, "job.toml"), "-o", "out")
    assert (status, out, (workdir / "out").exists()) == (1, "", False)
    assert errors.startswith(
        f"job.toml:{text.count(chr(10))}: error[bad-layout]: ep_divisibility: "
        "n_exp=8 not divisible by ep=3, remainder=2\n      nearest that pass: ep = 2; ep = 4\n"
    )
    data = json.loads(mslc("plan", "job.toml", "--json").out)
    assert (data["passed"], data["checks"][1]["nearest"]) == (False, [{"ep": 2}, {"ep": 4}])


def test_a_search_says_what_it_leaves_out(mslc, script):
    file = script(toml(), "job.toml")
    out = mslc("plan", file, "--search", "--top", "3", "-q").out
    assert out.count(" GiB ") == 3
    assert "overlap is not modelled" in out and "set tflops in [machine]" in out
    assert len(json.loads(mslc("plan", file, "--search", "--json").out)["layouts"]) == 20


def test_a_search_can_write_the_best_layouts_bundle(mslc, script, workdir):
    file = script(toml(**TINY, tp=[1, 2], pp=2, cp=1), "job.toml")
    data = json.loads(mslc("plan", file, "--search", "-o", "out", "--json").out)
    assert data["plan"]["degrees"] == data["layouts"][0]["degrees"]
    assert (workdir / "out" / data["plan"]["files"][0]["path"]).exists()
    assert " ms tuned\n" in mslc("plan", file, "--search", "-o", "out").out


def test_a_search_shows_its_progress_on_a_terminal(mslc, script, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    bars = []
    tqdm = pytest.importorskip("tqdm")
    monkeypatch.setattr(tqdm.tqdm, "close", lambda bar: bars.append((bar.n, bar.total)))
    monkeypatch.setattr(sys, "stderr", Terminal())
    out = mslc("plan", script(toml(), "job.toml"), "--search").out
    done, total = bars[0]
    assert out.splitlines()[0].endswith(f" of {total:,}") and done == total


@pytest.mark.parametrize(
    "flags",
    [
        ["--top", "3"],
        ["--search", "--top", "0"],
        ["-o", "x", "--no-tune"],
        ["-o", "-"],
        ["--max-channels", "0"],
        ["--search", "--against", "x"],
    ],
)
def test_wrong_usage(mslc, small, flags):
    assert mslc("plan", small, *flags).status == 2


def test_the_manuals_job_gives_what_the_manual_shows(mslc, script):
    page = (ROOT / "docs" / "planning.md").read_text()
    job, report, failure = re.findall(r"```(?:toml|text)\n(.*?)```", page, re.DOTALL)
    assert matches(report, mslc("plan", script(job, "job.toml"), "--no-tune").out)
    assert matches(failure, mslc("plan", script(job.replace("tp = 4", "tp = 3"), "job.toml")).err)
    assert [key for key in TABLE_OF if f"`{key}`" not in page] == []


def test_without_a_runtime_for_the_gpus_only_a_bundle_is_refused(mslc, script):
    file = script(toml(**TINY, topology="dgx_b200"), "job.toml")
    assert mslc("plan", file).status == 0
    assert mslc("plan", file, "-o", "out").codes("error") == ["wrong-gpu"]
    assert mslc("plan", file, "--no-tune", "--target", "azure").codes("warning") == ["wrong-gpu"]


def test_a_missing_file(mslc):
    assert mslc("plan", "absent.toml").codes("error") == ["no-input"]


def test_flags_replace_the_jobs_machine(mslc, small):
    out = mslc("plan", small, "--no-tune", "--topology", "fully_connected(4)", "--nodes", "2").out
    assert " on 2x" in out.splitlines()[0] and "across 2 nodes" in out
