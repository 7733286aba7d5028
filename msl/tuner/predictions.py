"""What a bundle is predicted to do, worked out from its files as they are written."""

from collections.abc import Mapping
from math import inf
from typing import Any

from msl.backends.executable import Executable
from msl.backends.target import Target
from msl.bounds.lower_bound import lower_bound
from msl.diagnostics import plural
from msl.simulator.baseline import baseline
from msl.simulator.costs import calibration_of
from msl.simulator.predict import Simulator
from msl.tuner.calls import Calls, served
from msl.tuner.shipped import ShippedFolder


def predictions(
    calls: Calls, files: Mapping[str, Executable], shipped: ShippedFolder | None = None
) -> dict[str, Any]:
    """For each size, what the runtime would select with the bundle, and what without it."""
    topology, target = calls.topology, calls.target
    bound = lower_bound(calls.collective, topology, root=calls.root or 0)
    bundle = _Selector(calls, dict(sorted(files.items())))
    displaced = _Selector(calls, {f.name: f.executable for f in shipped.files} if shipped else {})
    unreachable = target.why_frameworks_skip(calls.collective)
    rows = []
    for size in calls.sizes:
        printed = calls.printed(size)
        library = baseline(calls.collective, topology, printed, target)
        time, path = bundle.select(size) or (library.time_us, None)
        baseline_time, shipped_name = displaced.select(size) or (library.time_us, None)
        rows.append(
            {
                "bytes": size,
                "file": path,
                "time_us": _rounded(time),
                "baseline_us": _rounded(baseline_time),
                "baseline": f"the files that {target.name} ships" if shipped_name else library.name,
                "baseline_file": shipped_name,
                "speedup": None if unreachable else _rounded(baseline_time / time),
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
        **({"unreachable": unreachable} if unreachable else {}),
        "sizes": rows,
    }


def baseline_sentence(target: Target, shipped: ShippedFolder | None) -> str:
    """The sentence that says what the speedups are relative to."""
    if shipped and shipped.files:
        return (
            f"Speedups are over {target.name} as it ships: the {plural(len(shipped.files), 'file')}"
            " given with --against, and the library for calls that select none."
        )
    if shipped:
        return (
            f"Speedups are over the library with the files that {target.name} ships turned off, "
            "as none of those given with --against is usable."
        )
    if target.ships_files:
        return (
            f"Speedups are over the library with the files that {target.name} ships turned off, "
            "though they are on by default; --against DIR compares with them."
        )
    return "Speedups are over the stock library, with no file loaded."


class _Selector:
    """A runtime's choice among some files, which are given in the order of their names."""

    def __init__(self, calls: Calls, files: Mapping[str, Executable]) -> None:
        self._calls, self._files = calls, files
        self._simulators: dict[str, Simulator] = {}

    def select(self, size: int) -> tuple[float, str] | None:
        """The file's time and name. If the runtime's order is not known, it is the fastest."""
        names = [name for name, file in self._files.items() if self._matches(size, file)]
        if self._calls.target.has_file_order:
            names = names[:1]
        return min(((self._time(name, size), name) for name in names), default=None)

    def _matches(self, size: int, file: Executable) -> bool:
        calls = self._calls
        kind = file.signature.collective, file.signature.ranks
        if kind != (calls.collective, calls.topology.ranks):
            return False
        inplace = served(calls.placement)[0]
        return not file.why_not_selected(size, calls.element_bytes, inplace)

    def _time(self, name: str, size: int) -> float:
        if name not in self._simulators:
            self._simulators[name] = Simulator(self._files[name], self._calls.topology)
        return self._simulators[name].time(self._calls.printed(size))


def _rounded(value: float) -> float | None:
    return round(value, 3) if value < inf else None
