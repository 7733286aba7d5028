"""Which trees can reach a rank now, and still leave every tree a way to be finished.

The trees can be finished if, for each rank, those that lack it have separate paths to it
(Edmonds). So one flow into a rank settles all its grafts at once: each tree whose path is a single
pair may take that pair, as the other paths remain.
"""

from collections.abc import Collection, Iterator
from itertools import islice

from msl.synthesis.tree_forest import Forest, Graft, Tree, members_of


class Arrival:
    """The flow into `child` from the trees that lack it. Trees that are alike share a vertex."""

    def __init__(self, forest: Forest, child: int) -> None:
        self.forest = forest
        self.child = child
        self.room, parents = dict(forest.room[child]), forest.parents[child]
        alike: dict[tuple[int, int], list[tuple[Tree, int]]] = {}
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
            if not (most := min(batch.waiting, self.room[parent])):
                continue
            flow.supply[parent] = most
            amount = flow.pull([vertex], most)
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

    def __init__(self, members: int, offered: int, images: list[tuple[Tree, int]]) -> None:
        self.members = members
        self.offered = offered
        self.images = iter(images)
        self.waiting = len(images)
        self.first_arc: dict[int, int] = {}
