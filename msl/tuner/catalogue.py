"""Which of the library's recipes are worth compiling for some calls, most promising first."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

from msl.ir.targets import MAX_ELEMENTS, PROTOCOLS
from msl.topology import Topology
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.deployment import resident_threadblocks, safe_protocols
from msl.tuner.families import Family, families
from msl.tuner.recipes import Options, Recipe

INSTANCES = 1, 2, 3, 4, 6, 8, 12, 16, 24, 32

# Round figures that only order the candidates; the simulator judges them.
_HOP_US = {"LL": 1.0, "LL128": 2.0, "Simple": 5.0}
_NETWORK_HOP_US = 4.0
_MESSAGE_US = 0.3
_EFFICIENCY = {"LL": 0.4, "LL128": 0.9, "Simple": 1.0}
_THREADBLOCK_BYTES_PER_US = 20e3


class Effort(NamedTuple):
    """For each size, the most promising recipes are tried until either limit is reached."""

    recipes: int
    messages: int
    """In all the schedules together, which is what compiling and simulating cost."""


QUICK = Effort(6, 40_000)
THOROUGH = Effort(1000, 500_000)


class Candidate(NamedTuple):
    recipe: Recipe
    sizes: tuple[int, ...]
    """Those at which it is tried."""


class _Outline(NamedTuple):
    family: Family
    protocol: str
    instances: int

    def messages(self, ranks: int) -> int:
        return ranks * self.instances * sum(stage.messages for stage in self.family.stages)


class _Speeds(NamedTuple):
    """Bytes in a microsecond: to one peer, to all of a node's, and over the network."""

    peer: float
    node: float
    network: float


def library_candidates(
    calls: Calls, effort: Effort, protocols: Sequence[str] = PROTOCOLS
) -> list[Candidate]:
    safe = safe_protocols(calls, protocols)
    every = product(families(calls.collective, calls.topology), safe, INSTANCES)
    outlines = [outline for outline in map(_Outline._make, every) if _may_fit(outline, calls)]
    speeds = _speeds(calls.topology)
    sizes: dict[int, list[int]] = {}
    standing: dict[int, int] = {}
    for size in calls.sizes:
        for place, number in enumerate(_shortlist(outlines, calls, size, speeds, effort)):
            sizes.setdefault(number, []).append(size)
            standing[number] = min(place, standing.get(number, place))
    return [
        Candidate(_recipe(outlines[number], calls), tuple(sizes[number]))
        for number in sorted(sizes, key=standing.__getitem__)
    ]


def call_options(calls: Calls) -> Options:
    """The parameters by which an algorithm is told the calls that it is for."""
    root: Options = () if calls.root is None else (("root", calls.root),)
    return ("topology", None), ("inplace", calls.placement == IN_PLACE), *root


def _recipe(outline: _Outline, calls: Calls) -> Recipe:
    family, protocol, instances = outline
    tuned = *family.options.items(), ("protocol", protocol), ("instances", instances)
    where = calls.collective, calls.topology, calls.target.name, calls.placement
    return Recipe("library", family.name, (*call_options(calls), *tuned), *where)


def _may_fit(outline: _Outline, calls: Calls) -> bool:
    family, instances, target = outline.family, outline.instances, calls.target
    blocks = instances * max(stage.peers for stage in family.stages)
    return (
        family.channels * instances <= target.channels
        and blocks <= min(target.max_threadblocks, resident_threadblocks(calls.topology))
        and outline.messages(1) < MAX_ELEMENTS
    )


def _shortlist(
    outlines: list[_Outline], calls: Calls, size: int, speeds: _Speeds, effort: Effort
) -> Iterator[int]:
    """A family's further variants give way to other families, as the estimates are rough."""
    times = {
        number: _rough_time(outline, size, speeds)
        for number, outline in enumerate(outlines)
        if calls.divides(size, outline.family.chunks * outline.instances)
    }
    cost = {number: outlines[number].messages(calls.topology.ranks) for number in times}
    # One that is over the whole budget is tried alone, and only if no cheaper one is near it.
    for number in times:
        times[number] *= max(1, cost[number] / effort.messages) ** 0.5
    seen: dict[int, int] = {}
    for number in sorted(times, key=times.__getitem__):
        family = id(outlines[number].family)
        times[number] *= 1.1 ** seen.setdefault(family, 0)
        seen[family] += 1
    spent = taken = 0
    for number in sorted(times, key=times.__getitem__):
        if not taken or (taken < effort.recipes and spent + cost[number] <= effort.messages):
            spent, taken = spent + cost[number], taken + 1
            yield number


def _rough_time(outline: _Outline, size: int, speeds: _Speeds) -> float:
    family, protocol, instances = outline
    time = 0.0
    for hops, sent, peers, messages, remote in family.stages:
        links = speeds.network if remote else min(speeds.node, speeds.peer * peers)
        speed = min(links, _THREADBLOCK_BYTES_PER_US * peers * instances) * _EFFICIENCY[protocol]
        time += hops * (_HOP_US[protocol] + _NETWORK_HOP_US * remote) + size * sent / speed
        time += _MESSAGE_US * (messages / peers + peers * instances / 16)
    return time


def _speeds(topology: Topology) -> _Speeds:
    """As rank 0 sees them."""
    node_size = topology.ranks // (topology.node_count or 1)
    first_wires: dict[object, float] = {}
    peer = network = 0.0
    for other in range(1, min(topology.ranks, node_size + 1)):
        if path := topology.link(0, other) and topology._wiring.path(0, other):
            speed = 1e3 * min(wire.bandwidth for wire in path)
            if other < node_size:
                peer, first_wires[path[0].head] = max(peer, speed), speed
            else:
                network = speed
    fallback = peer or network or _THREADBLOCK_BYTES_PER_US
    return _Speeds(peer or fallback, sum(first_wires.values()) or fallback, network or fallback)
