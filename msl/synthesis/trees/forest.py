"""Partly grown spanning trees on a graph of ranks."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import compress
from operator import or_
from typing import NamedTuple

import numpy as np

from msl.bounds.maxflow import Flow
from msl.synthesis.transfers import Transfers


@dataclass(eq=False)
class PartialTree:
    """The part so far of the tree of chunk `index` of `root`. Sets of ranks are bit sets."""

    root: int
    index: int
    parent: dict[int, int]
    depth: dict[int, int]
    members: int
    ready: int
    """The members that may take a child in this round."""

    @property
    def height(self) -> int:
        return max(self.depth.values())


class Graft(NamedTuple):
    """A new edge: `child` joins under `parent` in the image of `tree` shifted by `shift`."""

    tree: PartialTree
    shift: int
    parent: int
    child: int


class Forest:
    """Trees for the roots below `period`; those of the others are their images, shifted.

    `room[child][parent]` is the trees that may still cross a pair; full pairs are left out.
    `parents[child]` has the same parents as bits, and `pairs` the same room as arcs. Trees grow no
    deeper than `round`.
    """

    def __init__(
        self,
        ranks: int,
        links: Mapping[tuple[int, int], int],
        roots: Sequence[int],
        trees: int,
        period: int,
    ) -> None:
        self.ranks = ranks
        self.links = links
        self.chunks = trees
        self.period = period
        self.round = 0
        self.room: list[dict[int, int]] = [{} for _ in range(ranks)]
        self.parents = [0] * ranks
        self._exits: dict[int, int] = {}
        self.pairs = Flow(ranks)
        self.arc = {pair: self.pairs.add_arc(*pair, 0) for pair in links}
        self.refill()
        self.trees = [
            PartialTree(root, index, {}, {root: 0}, 1 << root, 1 << root)
            for root in roots
            if root < period
            for index in range(trees)
        ]

    @property
    def shifts(self) -> range:
        return range(0, self.ranks, self.period)

    @property
    def is_spanning(self) -> bool:
        return all(len(tree.depth) == self.ranks for tree in self.trees)

    @property
    def height(self) -> int:
        return max(tree.height for tree in self.trees)

    def refill(self) -> None:
        """Adds each pair's full capacity to its room."""
        for (parent, child), amount in self.links.items():
            self._widen(parent, child, amount)

    def _widen(self, parent: int, child: int, amount: int) -> None:
        if amount > 0:
            self._exits.clear()
        room = self.room[child][parent] = self.room[child].get(parent, 0) + amount
        self.pairs.room[2 * self.arc[parent, child]] = room
        self.parents[child] |= 1 << parent
        if not room:
            del self.room[child][parent]
            self.parents[child] ^= 1 << parent

    def next_round(self) -> None:
        self.round += 1
        self._exits.clear()
        for tree in self.trees:
            tree.ready = tree.members

    def shifted(self, ranks: int, shift: int) -> int:
        """A set of ranks, with each moved on by `shift`."""
        return (ranks << shift | ranks >> (self.ranks - shift)) & ((1 << self.ranks) - 1)

    def lacking(self, child: int) -> Iterator[tuple[PartialTree, int]]:
        """Each tree and shift whose image has yet to reach `child`."""
        for shift in self.shifts:
            rank = (child - shift) % self.ranks
            yield from ((tree, shift) for tree in self.trees if rank not in tree.depth)

    def offers(self, child: int) -> bool:
        """Whether some tree that lacks `child` has a parent ready for it."""
        parents = self.parents[child]
        return any(self.shifted(tree.ready, s) & parents for tree, s in self.lacking(child))

    def exits(self, members: int) -> int:
        """The members that have room towards a rank outside, or had it earlier in this round."""
        if members not in self._exits:
            bits = f"{members:0{self.ranks}b}"[::-1]
            outward = reduce(or_, compress(self.parents, map("0".__eq__, bits)), 0)
            self._exits[members] = members & outward
        return self._exits[members]

    def add(self, graft: Graft) -> None:
        tree, shift, parent, child = graft
        for image in self.shifts:
            self._widen((parent + image) % self.ranks, child + image, -1)
        parent, child = (parent - shift) % self.ranks, (child - shift) % self.ranks
        tree.parent[child], tree.depth[child] = parent, tree.depth[parent] + 1
        tree.members |= 1 << child
        if tree.depth[child] < self.round:
            tree.ready |= 1 << child

    def remove(self, graft: Graft) -> None:
        tree, shift, parent, child = graft
        for image in self.shifts:
            self._widen((parent + image) % self.ranks, child + image, 1)
        child = (child - shift) % self.ranks
        del tree.parent[child], tree.depth[child]
        tree.members &= ~(1 << child)
        tree.ready &= ~(1 << child)

    def break_symmetry(self) -> None:
        """Makes every image a tree of its own."""
        self.trees = [self._image(tree, shift) for shift in self.shifts for tree in self.trees]
        self.period = self.ranks

    def _image(self, tree: PartialTree, shift: int) -> PartialTree:
        def moved(rank: int) -> int:
            return (rank + shift) % self.ranks

        return PartialTree(
            moved(tree.root),
            tree.index,
            {moved(child): moved(parent) for child, parent in tree.parent.items()},
            {moved(rank): depth for rank, depth in tree.depth.items()},
            self.shifted(tree.members, shift),
            self.shifted(tree.ready, shift),
        )

    def transfers(self) -> Transfers:
        sends = (
            (tree.root, tree.index, parent, child, tree.depth[child] - 1)
            for tree in self.trees
            for child, parent in tree.parent.items()
        )
        images = (np.arange(self.ranks) + np.array(self.shifts)[:, None]) % self.ranks
        return Transfers.of(self.chunks, sends).with_images(images)


def min_period(ranks: int, links: Mapping[tuple[int, int], int]) -> int:
    """The smallest shift of all ranks that leaves the graph as it is."""

    def keeps(shift: int) -> bool:
        return all(
            links.get(((src + shift) % ranks, (dst + shift) % ranks)) == amount
            for (src, dst), amount in links.items()
        )

    return next(shift for shift in range(1, ranks + 1) if ranks % shift == 0 and keeps(shift))


def members_of(ranks: int) -> Iterator[int]:
    """The ranks in a bit set."""
    while ranks:
        lowest = ranks & -ranks
        yield lowest.bit_length() - 1
        ranks ^= lowest
