"""What a bundle is predicted to do, judged from its files as they are written."""

from collections.abc import Mapping
from math import inf
from typing import Any

from msl.ir.selection import collective_name, why_not_selected
from msl.simulator.baseline import baseline
from msl.simulator.bounds import lower_bound
from msl.simulator.costs import calibration_of
from msl.simulator.model import Simulator
from msl.sources import Loaded
from msl.tuner.calls import Calls, served


def predictions(calls: Calls, files: Mapping[str, Loaded]) -> dict[str, Any]:
    """For each size, the file that the runtime would select; without one, the stock library."""
    topology, target = calls.topology, calls.target
    bound = lower_bound(calls.collective, topology, root=calls.root or 0)
    simulators: dict[str, Simulator] = {}
    rows = []
    for size in calls.sizes:
        printed = calls.printed(size)
        stock = baseline(calls.collective, topology, printed, target)
        path = next((path for path in files if _selects(calls, size, files[path])), None)
        if path and path not in simulators:
            simulators[path] = Simulator(files[path], topology)
        time = simulators[path].time(printed) if path else stock.time_us
        rows.append(
            {
                "bytes": size,
                "file": path,
                "time_us": _rounded(time),
                "baseline_us": _rounded(stock.time_us),
                "baseline": stock.name,
                "speedup": _rounded(stock.time_us / time),
                "bound_us": _rounded(bound.time_us(printed)),
            }
        )
    return {
        "title": str(calls),
        "collective": calls.collective,
        "ranks": topology.ranks,
        "placement": calls.placement,
        "machine": topology.name,
        "calibration": calibration_of(topology),
        "sizes": rows,
    }


def _selects(calls: Calls, size: int, file: Loaded) -> bool:
    schedule, inplace = file.schedule, served(calls.placement)[0]
    if (collective_name(schedule.coll), schedule.ranks) != (calls.collective, calls.topology.ranks):
        return False
    return not why_not_selected(schedule, calls.target, size, calls.element_bytes, inplace)


def _rounded(time_us: float) -> float | None:
    return round(time_us, 3) if time_us < inf else None
