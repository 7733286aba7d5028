"""Finds rings through all ranks that share no link."""

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import pairwise, permutations
from random import Random

from msl.diagnostics import bad_call
from msl.support.units import checked_integer
from msl.topology.topology import CopiesWiring, Topology, Wiring, is_fast_path, wiring_of

_MAX_STEPS = 3_000_000
_MAX_RETRIES = 150
_MAX_SEARCHED_MESH = 16
_LARGE_GRAPH = 20

Ring = list[int]
Needs = dict[tuple[int, int], dict[Hashable, int]]
"""For each hop that a ring may make, the wires that it takes and how many rings each carries."""


class _CycleSearch:
    """A randomized search for Hamiltonian cycles, with a budget of `steps` for all its tries.

    It is seeded, so every run finds the same cycles.
    """

    def __init__(self, steps: int) -> None:
        self.steps_left = steps
        self._random = Random(0)

    def pick(self, count: int) -> int:
        """A number below `count`. Only `random()` is stable across versions of Python."""
        return int(self._random.random() * count)

    def cycle(self, successors: Sequence[Sequence[int]]) -> list[int] | None:
        """A Hamiltonian cycle from vertex 0, or None if this try finds none."""
        self.steps_left -= len(successors)
        if not all(successors) or len(set().union(*successors)) < len(successors):
            return None
        return self._by_backtracking(successors) or self._by_rotation(successors)

    def _by_backtracking(self, successors: Sequence[Sequence[int]]) -> list[int] | None:
        """Depth-first search that first tries the vertex with the fewest edges left into it.

        That vertex is the likeliest to become unreachable, as in Warnsdorff's rule.
        """
        count = len(successors)
        ways_in = [0] * count
        for heads in successors:
            for head in heads:
                ways_in[head] += 1
        path: list[int] = []
        visited = [False] * count
        choices = [[0]]
        for _ in range(20 * count + 200):
            if not choices or self.steps_left < 0:
                break
            if not choices[-1]:
                choices.pop()
                if path:
                    visited[left := path.pop()] = False
                    for head in successors[left]:
                        ways_in[head] += 1
                continue
            path.append(here := choices[-1].pop())
            visited[here] = True
            if len(path) == count and 0 in successors[here]:
                return path
            self.steps_left -= 4 + len(successors[here])
            for head in successors[here]:
                ways_in[head] -= 1
            onward = [head for head in successors[here] if not visited[head] and ways_in[0]]
            onward.sort(key=lambda head: -ways_in[head] - self._random.random())
            choices.append([head for head in onward if not ways_in[head]][:1] or onward)
        return None

    def _by_rotation(self, successors: Sequence[Sequence[int]]) -> list[int] | None:
        """Posa's rotation-extension method on the two-way edges, which suits large grids."""
        count = len(successors)
        heads = [set(each) for each in successors]
        neighbours = [[h for h in each if v in heads[h]] for v, each in enumerate(successors)]
        if min(map(len, neighbours)) < 2:
            return None
        path, visited = [0], {0}
        for _ in range(count * count):
            near = neighbours[path[-1]]
            self.steps_left -= len(near) + count // 32
            if fresh := [vertex for vertex in near if vertex not in visited]:
                path.append(min(fresh, key=lambda v: len(heads[v] - visited)))
                visited.add(path[-1])
            elif len(path) == count and path[0] in near:
                return path[path.index(0) :] + path[: path.index(0)]
            elif self.steps_left < 0:
                break
            elif not self.pick(8):
                path.reverse()
            else:
                pivot = path.index(near[self.pick(len(near))])
                path[pivot + 1 :] = path[:pivot:-1]
        return None


def disjoint_rings(topology: Topology, most: int | None = None) -> list[Ring]:
    """Directed rings through all ranks that share no link beyond its width; at least one.

    They keep to fast links if those hold a ring. Over several nodes, each visits a node's ranks
    together and leaves by a NIC of its own. The search is bounded, and so may miss some.
    """
    # Without a limit from the caller, `_pack_rings` stops at what the links' widths can carry.
    max_rings = sys.maxsize if most is None else checked_integer(most, "most", minimum=1)
    if topology.ranks == 1:
        return [[0]]
    wiring = wiring_of(topology)
    if isinstance(wiring, CopiesWiring):
        rings = _across_nodes(wiring, max_rings)
    else:
        rings = _on_fast_links(topology, max_rings) if len(topology.node_ranks or ()) < 2 else []
    rings = rings or _on_any_links(topology)
    if not rings:
        problem = f"found no ring through all {topology.ranks} ranks of {topology.name}"
        raise bad_call("no-link", problem)
    return rings


def _hops(ring: Ring) -> list[tuple[int, int]]:
    return list(pairwise([*ring, ring[0]]))


def _on_fast_links(topology: Topology, max_rings: int) -> list[Ring]:
    ranks, wiring = topology.ranks, wiring_of(topology)
    in_order = list(range(ranks))
    if all(topology.is_fast(*hop) and not wiring.relays(*hop) for hop in _hops(in_order)):
        # One ring already fills every port of a switch.
        if max_rings == 1 or all(len(wiring.path(*hop)) > 1 for hop in _hops(in_order)):
            return [in_order]
        if ranks > _MAX_SEARCHED_MESH and _is_full_mesh(topology):
            return _walecki_rings(ranks)[:max_rings]
    pairs = [(src, dst) for src in in_order for dst in topology.destinations(src) if src != dst]
    return _pack_rings(ranks, _fast_needs(wiring, pairs), max_rings)


def _is_full_mesh(topology: Topology) -> bool:
    every = range(topology.ranks)
    if topology.switches or not all(topology.link(*pair) for pair in permutations(every, 2)):
        return False
    if any(wiring_of(topology).relays(*pair) for pair in permutations(every, 2)):
        return False
    if topology.node_count is None:  # without nodes, no link is PCIe or the network
        return True
    return all(topology.is_fast(*pair) for pair in permutations(every, 2))


def _walecki_rings(ranks: int) -> list[Ring]:
    """Walecki's decomposition of a full mesh into cycles, each taken in both directions.

    The ranks are renumbered so that the first ring is in rank order.
    """
    rim = (ranks - 1) // 2 * 2
    zigzag = [(step + 1) // 2 if step % 2 else -step // 2 for step in range(rim)]
    cycles = [[rim, *((turn + place) % rim for place in zigzag)] for turn in range(rim // 2)]
    if ranks % 2 == 0:  # the rank left over goes on each zigzag's diameter; no two of them meet
        for cycle in cycles:
            cycle.insert(rim // 2 + 1, rim + 1)
    number = {vertex: rank for rank, vertex in enumerate(cycles[0])}
    rings = [[number[vertex] for vertex in cycle] for cycle in cycles]
    return [way for ring in rings for way in (ring, [ring[0], *ring[:0:-1]])]


def _fast_needs(wiring: Wiring, pairs: list[tuple[int, int]]) -> Needs:
    paths = ((pair, wiring.path(*pair)) for pair in pairs if not wiring.relays(*pair))
    return {
        pair: {wire[:2]: wire.width for wire in path} for pair, path in paths if is_fast_path(path)
    }


def _across_nodes(wiring: CopiesWiring, max_rings: int) -> list[Ring]:
    """Packs rings through one node and a vertex that stands for the network, and repeats them."""
    size = network = wiring.local.ranks
    if not wiring.path(0, size):
        return []
    pairs = list(permutations(range(size), 2))
    needs = _fast_needs(wiring.local, pairs)
    gates: Needs = {}
    for rank in range(size):
        nic = wiring.uplinks[rank].nic if wiring.uplinks else rank
        gates[rank, network], gates[network, rank] = {("out", nic): 1}, {("in", nic): 1}
    if size > 1:  # a ring leaves all but one of a node's ranks by a fast link
        max_rings = min(max_rings, sum(_exit_widths(size, needs)) // (size - 1))
    rings = _pack_rings(size + 1, needs | gates, max_rings) if max_rings else []
    if not rings:
        slow: Needs = {pair: {} for pair in pairs if wiring.local.path(*pair)}
        rings = _pack_rings(size + 1, slow | gates, 1)
    paths = [ring[ring.index(network) + 1 :] + ring[: ring.index(network)] for ring in rings]
    firsts = range(0, wiring.ranks, size)
    return [[first + rank for first in firsts for rank in path] for path in paths]


def _on_any_links(topology: Topology) -> list[Ring]:
    """One ring on links of any kind. Each hop prefers a fast link, and then a short route."""
    ring, left = [0], list(range(1, topology.ranks))
    while onward := [rank for rank in left if topology.link(ring[-1], rank)]:
        fast = next((rank for rank in onward if topology.is_fast(ring[-1], rank)), None)
        ring.append(fast or min(onward, key=lambda rank: _distance(topology, ring[-1], rank)))
        left.remove(ring[-1])
    if not left and topology.link(ring[-1], 0):
        return [ring]
    every = range(topology.ranks)
    needs: Needs = {(s, d): {} for s in every for d in topology.destinations(s) if s != d}
    return _pack_rings(topology.ranks, needs, 1)


def _distance(topology: Topology, src: int, dst: int) -> tuple[bool, int]:
    path = wiring_of(topology).path(src, dst)
    return path[0].kind == "network", len(path)


def _exit_widths(count: int, needs: Needs) -> list[int]:
    """How many rings can leave each vertex."""
    exits: list[dict[Hashable, int]] = [{} for _ in range(count)]
    for (src, _), wires in needs.items():
        exits[src].update(list(wires.items())[:1] or [(None, 1)])
    return [sum(wires.values()) for wires in exits]


def _has_unequal_sides(count: int, needs: Needs) -> bool:
    """Whether every hop changes between two sides of unequal size, as in an odd mesh.

    A ring alternates between the sides, so there is none, and a search would only time out.
    """
    neighbours: list[list[int]] = [[] for _ in range(count)]
    for src, dst in needs:
        neighbours[src].append(dst)
        neighbours[dst].append(src)
    side, reached = {0: True}, [0]
    for here in reached:
        for there in neighbours[here]:
            if there not in side:
                side[there] = not side[here]
                reached.append(there)
            elif side[there] == side[here]:
                return False
    return 2 * sum(side.values()) != count


def _pack_rings(count: int, needs: Needs, max_rings: int) -> list[Ring]:
    """Packs up to `max_rings` rings through `count` vertices into the widths of the wires.

    It adds rings while one fits. When none does, it removes a few at random and tries again.
    """
    if _has_unequal_sides(count, needs):
        return []
    widths = {wire: width for wires in needs.values() for wire, width in wires.items()}
    max_rings = min(max_rings, *_exit_widths(count, needs))
    in_order = list(range(count))
    rings = [in_order] if all(hop in needs for hop in _hops(in_order)) else []
    best = list(rings)
    search = _CycleSearch(_MAX_STEPS)
    retries = _MAX_RETRIES
    while len(best) < max_rings and retries and search.steps_left > 0:
        load = Counter(wire for ring in rings for hop in _hops(ring) for wire in needs[hop])
        full = {wire for wire, rings_on in load.items() if rings_on >= widths[wire]}
        successors: list[list[int]] = [[] for _ in range(count)]
        for (src, dst), wires in needs.items():
            if full.isdisjoint(wires):
                successors[src].append(dst)
        search.steps_left -= len(needs) + len(rings) * count
        # In a large graph, pairing each ring with its reverse keeps the rest easy to search.
        back = [0, *rings[-1][:0:-1]] if rings and count > _LARGE_GRAPH else None
        fits = back is not None and all(dst in successors[src] for src, dst in _hops(back))
        ring = back if fits else search.cycle(successors)
        added = Counter(wire for hop in _hops(ring) for wire in needs[hop]) if ring else Counter()
        if ring and not (rings and any(load[w] + more > widths[w] for w, more in added.items())):
            rings.append(ring)
            best = max(best, list(rings), key=len)
        else:
            retries -= 1
            for _ in range(min(len(rings), 1 + search.pick(3))):
                rings.pop(search.pick(len(rings)))
    return sorted(best)
