"""A saving is stated only for calls whose two times both rest on measurements."""

import pytest

from msl.planner import plan_job
from msl.simulator.baseline import baseline
from tests.planner.jobs import TINY, tables

PAIR = TINY | {"tp": 2, "dp": 1, "split_vocabulary": False, "topology": "mi300x"}


def planned(monkeypatch, measured, caveat="", **keys):
    """A plan in which every file gains, and the stock times of `measured` were measured."""

    def stock(collective, *call):
        found = baseline(collective, *call)
        return found._replace(time_us=1000.0, is_measured=collective in measured, caveat=caveat)

    monkeypatch.setattr("msl.planner.traffic.baseline", stock)
    plan = plan_job(tables(**PAIR | keys))
    assert all(call.file and "the baseline is" in call.basis for call in plan.groups[0].calls)
    return plan, {call.collective: call for call in plan.groups[0].calls}


def test_only_the_gains_with_evidence_are_counted(monkeypatch):
    plan, calls = planned(monkeypatch, ["allgather"])
    gather, scatter = calls["allgather"], calls["reduce_scatter"]
    assert (gather.speedup, scatter.speedup) == (1000 / gather.tuned_us, None)
    assert plan.saving_us == pytest.approx(gather.counts[0] * (1000 - gather.tuned_us))
    report = str(plan)
    share = f"{plan.saving_us / plan.stock_us:.0%}"
    assert f"save {share} of the stock time, counting only the gains that rest on" in report
    assert f"tp allgather: {gather.basis}\n" in report and scatter.basis in report


@pytest.mark.parametrize(
    ("measured", "caveat", "machine", "cause"),
    [
        ([], "", "mi300x", "the baseline does not rest on measurements"),
        (["allreduce"], "", "fully_connected(2)", "no such file was timed"),
        (["allreduce"], "the constants are doubtful", "mi300x", "the constants are doubtful"),
    ],
)
def test_no_saving_is_shown_without_evidence(monkeypatch, measured, caveat, machine, cause):
    plan, calls = planned(monkeypatch, measured, caveat, topology=machine, sequence_parallel=False)
    assert plan.tuned_us < plan.stock_us / 2
    assert (plan.saving_us, calls["allreduce"].speedup) == (None, None)
    assert "no saving is shown" in str(plan) and cause in str(plan) and "to save" not in str(plan)
    assert plan.as_dict()["saving_us"] is None
