"""Makes finished trees shallower by letting them trade parents, which loads no pair more."""

from collections.abc import Callable
from dataclasses import replace
from random import Random

from msl.bounds.graph import Arcs, farthest
from msl.synthesis.tree_forest import Forest, Tree

_TRIALS_FOR_AN_EDGE = 300
_MOST_TRIALS = 30_000
_TRIALS_FOR_A_TICK = 1000
_COST_OF_A_LEVEL = 3
"""A rank costs this many times what it would cost one level higher."""
_FIRST_TOLERANCE = 3
"""At first a trade may add up to this many times its cost; at the end, nothing (annealing)."""


def flatten(forest: Forest, tick: Callable[[], object]) -> None:
    """Leaves the trees as they are, in their regular pattern, unless the deepest can be lowered."""
    if forest.height <= _least_height(forest):
        return
    trees = [_Branches(tree) for tree in forest.trees]
    ranks, draw = forest.ranks, Random(0).random
    trials = min(_MOST_TRIALS, _TRIALS_FOR_AN_EDGE * len(trees) * ranks)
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


class _Branches:
    """A copy of a tree, with each rank's children."""

    def __init__(self, tree: Tree) -> None:
        self.tree = replace(tree, parent=dict(tree.parent), depth=dict(tree.depth))
        self.children: dict[int, list[int]] = {rank: [] for rank in tree.depth}
        for child, parent in tree.parent.items():
            self.children[parent].append(child)

    def move(self, child: int, parent: int) -> "_Move | None":
        """None if nothing would change, or if the tree would be torn."""
        if parent == self.tree.parent[child]:
            return None
        branch = [child]
        for rank in branch:
            branch += self.children[rank]
        return None if parent in branch else _Move(self, branch, parent)


class _Move:
    """Hangs `branch`, which begins with its top, under `parent`."""

    def __init__(self, branches: _Branches, branch: list[int], parent: int) -> None:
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


def _least_height(forest: Forest) -> int:
    tails, heads = map(list, zip(*forest.links, strict=True))
    ones = [1] * len(tails)
    graph = Arcs(forest.ranks, forest.ranks, tails, heads, ones)
    return farthest(graph, ones, [tree.root for tree in forest.trees])


def _alike_together(trees: list[Tree], chunks: int) -> list[Tree]:
    """Numbers the chunks anew, so that those with like trees can travel as one range."""
    trees.sort(key=lambda tree: (tree.root, sorted(tree.parent.items())))
    return [replace(tree, index=place % chunks) for place, tree in enumerate(trees)]
