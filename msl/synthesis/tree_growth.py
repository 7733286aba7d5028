"""Grows all trees together, a level at a time."""

from collections.abc import Callable

from msl.synthesis.tree_forest import Forest, Graft, members_of
from msl.synthesis.tree_grafts import Arrival


def grow(forest: Forest, tick: Callable[[], object]) -> None:
    """Finishes the trees within the pairs' room. If `tick` raises, they are left partly grown."""
    while not forest.is_whole:
        forest.next_round()
        if not _grow_level(forest, tick):
            assert forest.period < forest.ranks, "without symmetry, some tree can always grow"
            forest.break_symmetry()
            _grow_level(forest, tick)


def grow_hastily(forest: Forest) -> None:
    """Finishes the trees with no search, overloading the pairs evenly where it must."""
    while not forest.is_whole:
        forest.next_round()
        if not sum(_graft_where_room(forest, child) for child in range(forest.period)):
            forest.refill()


def _grow_level(forest: Forest, tick: Callable[[], object]) -> bool:
    def grafted(child: int) -> int:
        if not forest.offers(child):
            return 0
        tick()
        return _graft_safely(forest, child)

    has_grown = False
    while sum(map(grafted, range(forest.period))):
        has_grown = True
    return has_grown


def _graft_safely(forest: Forest, child: int) -> int:
    grafts = Arrival(forest, child).grafts()
    for graft in grafts:
        forest.add(graft)
    # Each image of the grafts is safe alone, but together they can drain a cut that holds several.
    while grafts and forest.period < forest.ranks:
        shortage, starved = Arrival(forest, child).shortage()
        if not shortage:
            break
        inside = sum(1 << vertex for vertex in starved if vertex < forest.ranks)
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
