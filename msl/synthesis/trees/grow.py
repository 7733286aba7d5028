"""Grows all trees a level at a time, and then lets them trade parents to lose depth.

By Edmonds' theorem the trees can be finished if, for each rank, those that lack it have
edge-disjoint paths to it. So one flow into a rank settles all its grafts at once: each tree whose
path is a single pair may take that pair, as the other paths remain.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from itertools import islice
from random import Random

from msl.bounds.graph import Arcs, farthest
from msl.synthesis.trees.forest import Forest, Graft, PartialTree, members_of

_TRIALS_FOR_AN_EDGE = 300
_MAX_TRIALS = 30_000
_TRIALS_FOR_A_TICK = 1000
_COST_OF_A_LEVEL = 3
"""A rank costs this many times what it would cost one level higher."""
_FIRST_TOLERANCE = 3
"""At first a trade may add up to this many times its cost; at the end, nothing (annealing)."""


def grow(forest: Forest, tick: Callable[[], object]) -> None:
    """Finishes the trees within the pairs' room. If `tick` raises, they are left partly grown."""
    while not forest.is_spanning:
        forest.next_round()
        if not _grow_level(forest, tick):
            assert forest.period < forest.ranks, "without symmetry, some tree can always grow"
            forest.break_symmetry()
            _grow_level(forest, tick)


def grow_hastily(forest: Forest) -> None:
    """Finishes the trees with no search, overloading the pairs evenly where it must."""
    while not forest.is_spanning:
        forest.next_round()
        if not sum(_graft_where_room(forest, child) for child in range(forest.period)):
            forest.refill()


def _grow_level(forest: Forest, tick: Callable[[], object]) -> bool:
    """Makes all the safe grafts of this round. Returns whether there were any."""

    def grafted(child: int) -> int:
        if not forest.offers(child):
            return 0
        tick()
        return graft_safely(forest, child)

    has_grown = False
    while sum(map(grafted, range(forest.period))):
        has_grown = True
    return has_grown


def graft_safely(forest: Forest, child: int) -> int:
    """Adds `child` to as many trees as leaves every tree a way to finish. Returns how many."""
    grafts = _ArrivalFlow(forest, child).grafts()
    for graft in grafts:
        forest.add(graft)
    # Each image of the grafts is safe alone, but together they can drain a cut that holds several.
    while grafts and forest.period < forest.ranks:
        shortage, blocked = _ArrivalFlow(forest, child).shortage()
        if not shortage:
            break
        inside = sum(1 << vertex for vertex in blocked if vertex < forest.ranks)
        for place in reversed(range(len(grafts))):
            if shortage > 0 and (waste := _waste(forest, grafts[place], inside)):
                forest.remove(grafts.pop(place))
                shortage -= waste
    return len(grafts)


def _waste(forest: Forest, graft: Graft, inside: int) -> int:
    """How many images of the graft enter `inside` for a tree that is in there already."""
    others = forest.shifted(graft.tree.members, graft.shift) & ~(1 << graft.child)
    return sum(
        bool(forest.shifted(others, shift) & inside)
        for shift in forest.shifts
        if inside >> (graft.child + shift) & 1
        and not inside >> (graft.parent + shift) % forest.ranks & 1
    )


def _graft_where_room(forest: Forest, child: int) -> int:
    room, grafted = forest.room[child], 0
    for tree, shift in forest.lacking(child):
        if offered := forest.shifted(tree.ready, shift) & forest.parents[child]:
            parent = max(members_of(offered), key=room.__getitem__)
            forest.add(Graft(tree, shift, parent, child))
            grafted += 1
    return grafted


class _ArrivalFlow:
    """The flow into `child` from the trees that lack it. Trees that are alike share a vertex."""

    def __init__(self, forest: Forest, child: int) -> None:
        self.forest = forest
        self.child = child
        self.room, parents = dict(forest.room[child]), forest.parents[child]
        alike: dict[tuple[int, int], list[tuple[PartialTree, int]]] = {}
        for tree, shift in forest.lacking(child):
            key = forest.shifted(tree.members, shift), forest.shifted(tree.ready, shift) & parents
            alike.setdefault(key, []).append((tree, shift))
        smallest_first = sorted(alike.items(), key=lambda item: item[0][0].bit_count())
        self.batches = {
            vertex: _Batch(members, offered, trees)
            for vertex, ((members, offered), trees) in enumerate(smallest_first, forest.ranks)
        }
        self.flow = forest.pairs.fork(forest.ranks + len(alike))
        self.wanted = sum(map(len, alike.values()))
        self.last_arc = {p: self.flow.add_arc(p, child, room) for p, room in self.room.items()}
        for parent in self.room:  # each has just been added again, to be open from the start
            self.flow.room[2 * forest.arc[parent, child]] = 0
        for vertex, batch in self.batches.items():
            self.flow.supply[vertex] = batch.waiting
            for parent in members_of(batch.offered):
                batch.first_arc[parent] = self.flow.add_arc(vertex, parent, self.wanted)

    def grafts(self) -> list[Graft]:
        """As many as can be made together. The forest is left as it is."""
        self._fill()
        found = [graft for batch in self.batches.values() for graft in self._direct(batch)]
        return found + [graft for vertex in self.batches for graft in self._exchanged(vertex)]

    def shortage(self) -> tuple[int, Collection[int]]:
        """How many trees cannot come, and the vertices that they cannot enter."""
        return self._fill(), self.flow.sink_side

    def _fill(self) -> int:
        """Matches trees to parents first, so that longer paths displace as few as they must."""
        flow = self.flow
        if not (missing := self.wanted - flow.pull([self.child], self.wanted)):
            return 0
        for vertex, batch in self.batches.items():
            for member in members_of(self.forest.exits(batch.members) & ~batch.offered):
                flow.add_arc(vertex, member, self.wanted)
        flow.join(self.forest.pairs)
        return missing - flow.pull([self.child], missing)

    def _direct(self, batch: "_Batch") -> Iterator[Graft]:
        room = self.flow.room
        for parent, first in batch.first_arc.items():
            carried = 2 * first + 1, 2 * self.last_arc[parent] + 1
            if amount := min(room[edge] for edge in carried):
                for edge in carried:
                    room[edge] -= amount
                yield from self._take(batch, parent, amount)

    def _exchanged(self, vertex: int) -> Iterator[Graft]:
        """A tree can also have a parent if the flow can be made to start there in its place."""
        flow, batch = self.flow, self.batches[vertex]
        for parent in batch.first_arc:
            if not (limit := min(batch.waiting, self.room[parent])):
                continue
            flow.supply[parent] = limit
            amount = flow.pull([vertex], limit)
            flow.supply[parent] = 0
            edge = 2 * self.last_arc[parent]
            roundabout = max(0, amount - flow.room[edge + 1])
            flow.room[edge] -= roundabout
            flow.room[edge + 1] -= amount - roundabout
            flow.supply[self.child] = roundabout
            flow.pull([parent], roundabout)
            yield from self._take(batch, parent, amount)

    def _take(self, batch: "_Batch", parent: int, amount: int) -> list[Graft]:
        self.room[parent] -= amount
        batch.waiting -= amount
        return [Graft(*image, parent, self.child) for image in islice(batch.images, amount)]


class _Batch:
    """Trees with the same members, of which the same are `offered` as parents.

    They are taken in order, so that neighbouring chunks stay together and travel as one range.
    """

    def __init__(self, members: int, offered: int, images: list[tuple[PartialTree, int]]) -> None:
        self.members = members
        self.offered = offered
        self.images = iter(images)
        self.waiting = len(images)
        self.first_arc: dict[int, int] = {}


def flatten(forest: Forest, tick: Callable[[], object]) -> None:
    """Lowers the trees by simulated annealing, in which two trees trade the parents of a rank.

    The trees keep their regular pattern unless the deepest of them gets shallower.
    """
    if forest.height <= _min_height(forest):
        return
    trees = [_EditableTree(tree) for tree in forest.trees]
    ranks, draw = forest.ranks, Random(0).random
    trials = min(_MAX_TRIALS, _TRIALS_FOR_AN_EDGE * len(trees) * ranks)
    for trial in range(trials):
        if not trial % _TRIALS_FOR_A_TICK:
            tick()
        one, other = trees[int(draw() * len(trees))], trees[int(draw() * len(trees))]
        child, shift = int(draw() * ranks), forest.shifts[int(draw() * len(forest.shifts))]
        twin = (child + shift) % ranks
        if one is other or child == one.tree.root or twin == other.tree.root:
            continue
        moves = (
            one.move(child, (other.tree.parent[twin] - shift) % ranks),
            other.move(twin, (one.tree.parent[child] + shift) % ranks),
        )
        if moves[0] and moves[1]:
            percent = 100 + int(100 * _FIRST_TOLERANCE * (1 - trial / trials) * draw() * draw())
            before, after = moves[0].before + moves[1].before, moves[0].after + moves[1].after
            if 100 * after <= percent * before:
                moves[0].make()
                moves[1].make()
    if max(branches.tree.height for branches in trees) < forest.height:
        forest.trees = _alike_together([branches.tree for branches in trees], forest.chunks)


class _EditableTree:
    """A copy of a tree, with each rank's children."""

    def __init__(self, tree: PartialTree) -> None:
        self.tree = replace(tree, parent=dict(tree.parent), depth=dict(tree.depth))
        self.children: dict[int, list[int]] = {rank: [] for rank in tree.depth}
        for child, parent in tree.parent.items():
            self.children[parent].append(child)

    def move(self, child: int, parent: int) -> "_Move | None":
        """The move of `child` under `parent`; None if it changes nothing or makes a cycle."""
        if parent == self.tree.parent[child]:
            return None
        branch = [child]
        for rank in branch:
            branch += self.children[rank]
        return None if parent in branch else _Move(self, branch, parent)


class _Move:
    """A move of the subtree `branch`, which begins with its top, to a new `parent`.

    `before` and `after` are the costs of its ranks' depths.
    """

    def __init__(self, branches: _EditableTree, branch: list[int], parent: int) -> None:
        self.branches = branches
        self.branch = branch
        self.parent = parent
        depth = branches.tree.depth
        self.drop = depth[parent] + 1 - depth[branch[0]]
        self.before: int = sum(_COST_OF_A_LEVEL ** depth[rank] for rank in branch)
        self.after: int = sum(_COST_OF_A_LEVEL ** (depth[rank] + self.drop) for rank in branch)

    def make(self) -> None:
        tree, children, top = self.branches.tree, self.branches.children, self.branch[0]
        children[tree.parent[top]].remove(top)
        children[self.parent].append(top)
        tree.parent[top] = self.parent
        for rank in self.branch:
            tree.depth[rank] += self.drop


def _min_height(forest: Forest) -> int:
    tails, heads = map(list, zip(*forest.links, strict=True))
    ones = [1] * len(tails)
    graph = Arcs(forest.ranks, forest.ranks, tails, heads, ones)
    return farthest(graph, ones, [tree.root for tree in forest.trees])


def _alike_together(trees: list[PartialTree], chunks: int) -> list[PartialTree]:
    """Numbers the chunks anew, so that those with like trees can travel as one range."""
    trees.sort(key=lambda tree: (tree.root, sorted(tree.parent.items())))
    return [replace(tree, index=place % chunks) for place, tree in enumerate(trees)]
