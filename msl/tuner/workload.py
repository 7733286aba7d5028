"""Turns a job's logged calls into the calls to tune for, and counts those that a bundle serves."""

from collections import Counter
from collections.abc import Mapping, Sequence
from math import log2
from typing import Any

from msl.backends.executable import Executable
from msl.backends.target import Target
from msl.diagnostics import bad_call, plural
from msl.distributed.plans import ELEMENT_TYPES
from msl.ir.collectives import COLLECTIVES
from msl.support.units import format_size
from msl.topology import Topology
from msl.tuner.call_log import SEND_OR_RECEIVE, CallLog, LoggedCall
from msl.tuner.calls import (
    Calls,
    Demand,
    checked_collectives,
    is_rooted,
    loads_plans,
    placements,
    served,
    why_not_tuned,
)

_MAX_EXACT_SIZES = 32
"""With more sizes than this, one sample stands for each group of neighbours."""
_SAMPLES_PER_DOUBLING = 2
_XML_OPERATORS = "sum", "prod", "max", "min"


class Workload:
    """The logged calls, split into those that a file could serve and those that none could.

    `collectives` limits those that are tuned, unless it is empty. `bounds` are inclusive.
    """

    def __init__(
        self,
        log: CallLog,
        collectives: Sequence[str],
        topology: Topology,
        target: Target,
        bounds: tuple[int, int],
        placement: str | None,
        element_bytes: int,
        root: int | None,
    ) -> None:
        self.log = log
        self._topology, self._target = topology, target
        self._bounds, self._placement, self._root = bounds, placement, root
        self._asked = list(collectives) and checked_collectives(
            collectives, topology, target, element_bytes, root
        )
        self._excluded: Counter[str] = Counter()
        self._eligible: Counter[LoggedCall] = Counter()
        for call, count in log.counts.items():
            if reason := self._why_excluded(call):
                self._excluded[reason] += count
            else:
                self._eligible[call] = count
        if not self._eligible:
            reasons = (f"{plural(n, 'call')}: {why}" for why, n in self._excluded.most_common(5))
            raise bad_call("no-calls", "no file could serve any call of the log", *reasons)
        present = {call.collective for call in self._eligible}
        names = [name for name in self._asked or COLLECTIVES if name in present]
        has_root = any(map(is_rooted, names))
        self._names = checked_collectives(
            names, topology, target, element_bytes, root if has_root else None
        )
        self._check_roots()
        self.notes = self._notes(element_bytes)

    def _why_excluded(self, call: LoggedCall) -> str | None:
        name, target = call.collective, self._target
        if name == SEND_OR_RECEIVE:
            return "sends and receives are not tuned, and PyTorch makes its alltoall from those"
        if name not in COLLECTIVES:
            return f"no file serves {name}"
        if reason := why_not_tuned(name, target):
            return reason
        if self._asked and name not in self._asked:
            return f"{name} is not among the collectives that were named"
        if call.ranks != self._topology.ranks:
            tuned = f"the bundle is for {self._topology.ranks} (see --ranks and --nodes)"
            return f"they are on groups of {plural(call.ranks, 'rank')}, and {tuned}"
        if is_rooted(name) and self._root is None:
            return f"a {name} is tuned only with --root"
        operators = ("sum",) if loads_plans(target) else _XML_OPERATORS
        if call.operator not in (None, *operators):
            return f"their operator is {call.operator}, which selects no file on {target.name}"
        if loads_plans(target) and call.type not in (None, *ELEMENT_TYPES):
            return f"plans do not take {call.type}"
        tuned_placements = placements(name, target, self._placement)
        if not any(call.inplace in served(each) for each in tuned_placements):
            return (
                f"{name} {'in' if call.inplace else 'out of'} place is not tuned (see --placement)"
            )
        low, high = self._bounds
        if call.size == 0:
            return "they are empty"
        if not low <= call.size <= high:
            return f"their sizes are outside {format_size(low)} to {format_size(high)}"
        return None

    def _check_roots(self) -> None:
        for call in self._eligible:
            if call.root not in (None, self._root):
                problem = (
                    f"the log has a {call.collective} with root {call.root}, which a file for "
                    f"root {self._root} would corrupt, as the runtime ignores the root"
                )
                raise bad_call("fixed-root", problem, "leave that collective out")

    def _notes(self, element_bytes: int) -> list[str]:
        notes = [
            f"the log has no {name} that a file could serve"
            for name in self._asked
            if name not in self._names
        ]
        if hidden := sum(count for call, count in self._eligible.items() if call.type is None):
            assumed = f"elements of {plural(element_bytes, 'byte')} (see --element-bytes)"
            if loads_plans(self._target):
                assumed = "a type that plans take"
            notes.append(
                f"the log gives {plural(hidden, 'call')} as int8, as many releases do with every "
                f"allgather and broadcast; they are taken to have {assumed}"
            )
        return notes

    def calls_to_tune(self) -> list[Calls]:
        """One Calls for each collective and placement that the log has."""
        found = []
        for name in self._names:
            for placement in placements(name, self._target, self._placement):
                counts: Counter[tuple[int, int]] = Counter()
                for call, count in self._eligible.items():
                    if call.collective == name and call.inplace in served(placement):
                        counts[call.size, call.element_bytes] += count
                if counts:
                    found.append(self._calls(name, placement, counts))
        return found

    def _calls(self, name: str, placement: str, counts: Counter[tuple[int, int]]) -> Calls:
        samples = _samples({size for size, _ in counts})
        demands = tuple(
            Demand(size, element_bytes, count, samples[size])
            for (size, element_bytes), count in sorted(counts.items())
        )
        return Calls(
            name,
            self._topology,
            self._target,
            placement,
            sizes=tuple(sorted(set(samples.values()))),
            element_bytes=max(demands, key=lambda demand: demand.calls).element_bytes,
            root=self._root if is_rooted(name) else None,
            reach=demands[-1].size,
            demands=demands,
        )

    def coverage(self, files: Mapping[str, Executable]) -> dict[str, Any]:
        """The manifest's record of how many logged calls select a file, and why the rest do not."""
        unserved = self._excluded.copy()
        for call, count in self._eligible.items():
            if reason := _why_unserved(call, list(files.values())):
                unserved[reason] += count
        logged = self.log.counts.total()
        reasons = sorted(unserved.items(), key=lambda item: (-item[1], item[0]))
        return {
            "logged": logged,
            "served": logged - unserved.total(),
            "unserved": [{"calls": count, "reason": reason} for reason, count in reasons],
        }


def _samples(sizes: set[int]) -> dict[int, int]:
    """For each size, the one at which it is simulated.

    Of a group of neighbours that is the one with the most factors of two, as the most files
    can be timed there.
    """
    if len(sizes) <= _MAX_EXACT_SIZES:
        return {size: size for size in sizes}
    samples = {size: size for size in (min(sizes), max(sizes))}
    groups: dict[int, list[int]] = {}
    for size in sorted(sizes - samples.keys()):
        groups.setdefault(int(_SAMPLES_PER_DOUBLING * log2(size)), []).append(size)
    for group in groups.values():
        samples |= dict.fromkeys(group, max(group, key=lambda size: size & -size))
    return samples


def _why_unserved(call: LoggedCall, files: Sequence[Executable]) -> str | None:
    signatures = ((file, file.signature) for file in files)
    in_range = [
        file
        for file, signature in signatures
        if (signature.collective, signature.ranks) == (call.collective, call.ranks)
        and call.inplace in signature.inplace
        and signature.min_bytes <= call.size <= (signature.max_bytes or call.size)
    ]
    if not in_range:
        return (
            "no file's range holds their sizes: none that fits is predicted to gain there, or "
            "others gain more from the files allowed"
        )
    if all(file.why_not_selected(call.size, call.element_bytes) for file in in_range):
        return "their sizes do not divide into the chunks of the file for their range"
    return None
