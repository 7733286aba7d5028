"""The predicted views of MSCCL++ plans."""

import json

import pytest

from msl import load_topology
from msl.loader.sources import load_executable
from msl.simulator.predict import Simulator
from msl.viewer import view
from msl.viewer.chart import format_time
from tests.backends.mscclpp.plans import move, plan, staged_pull
from tests.viewer.browsing import count
from tests.viewer.pages import files_in

SIZE = 1 << 20


@pytest.fixture
def saved(script):
    return lambda document: script(json.dumps(document), "plan.json")


def test_a_plan_has_a_timeline_link_loads_and_times(visit, saved):
    path, machine = saved(staged_pull(4)), load_topology("polaris")
    timeline = Simulator(load_executable(path), machine).timeline(SIZE)
    tab = visit(view(path, topology=machine, size=SIZE, sizes=[1 << 10, SIZE]).html)
    summary = tab.text_content("#summary")
    assert format_time(timeline.time_us) in summary and "borrows the constants of" in summary
    tab.click("text=Timeline")
    assert count(tab, ".content [data-step]") == len(timeline.start)
    assert count(tab, ".critical rect") == len(timeline.critical)
    tab.click("text=Link load")
    assert "of 12 links in use" in tab.text_content("#figure")
    tab.click("text=Time against size")
    assert format_time(timeline.time_us) in tab.text_content("#figure tbody tr:last-child")


def test_a_plan_that_the_machine_cannot_run_is_drawn_with_the_reason(saved):
    document = plan("test", 4, (4, 4, 0), lambda r: [[move("glres", f"i{r}@*", f"o{r}@*")]])
    [file] = files_in(view(saved(document), topology="polaris").html)
    assert "needs NVSwitch multicast" in json.dumps(file)
