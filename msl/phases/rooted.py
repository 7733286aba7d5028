"""The phases that spread from, or sum at, the first rank of each group."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msl.lang.program import Ref
from msl.phases.arguments import (
    Data,
    Groups,
    check_equally_long,
    checked_groups,
    chosen_method,
    member_ranges,
)

_PARTIAL_SUMS = "partial sums of reduce"


class _TreeShape(NamedTuple):
    """The shape of a broadcast or reduce tree whose root is the group's first member."""

    parent: Callable[[int], int]
    """By position in the group; a parent comes before its children."""
    pipelined: bool
    """Whether each chunk travels as a message of its own."""

    def pieces(self, whole: Ref) -> list[Ref]:
        return whole.split(whole.size) if self.pipelined else [whole]


_TREES = {
    "chain": _TreeShape(lambda member: member - 1, pipelined=True),
    # Clearing the lowest bit keeps each subtree consecutive, so few edges leave a node.
    "binomial": _TreeShape(lambda member: member & (member - 1), pipelined=False),
}


def broadcast(
    data: Data,
    groups: Groups,
    *,
    method: str = "chain",
    into: Data | None = None,
    ch: int | None = None,
) -> dict[int, Ref]:
    """Copies the range of each group's first rank to the others, and returns every rank's copy.

    A copy lands in `into`, or else in the rank's range in `data`, or, if it has none, at the
    root's address. `method` is chain, which passes each chunk on by itself, or binomial.
    """
    tree = chosen_method(method, _TREES)
    result: dict[int, Ref] = {}
    for group in checked_groups(groups):
        [source] = member_ranges(data, group[:1], "data")
        if into is None:
            places = [_range_or(source, data, rank) for rank in group]
        else:
            places = member_ranges(into, group, "into")
        check_equally_long([source, *places])
        held = [tree.pieces(source)]
        for member, rank in enumerate(group[1:], start=1):
            arrivals = zip(held[tree.parent(member)], tree.pieces(places[member]), strict=True)
            held.append([piece.copy(rank, at.buffer, at.index, ch=ch) for piece, at in arrivals])
            result[rank] = _joined(held[member])
        result[source.rank] = source.copy(source.rank, places[0].buffer, places[0].index)
    return dict(sorted(result.items()))


def reduce(
    data: Data,
    groups: Groups,
    *,
    method: str = "chain",
    into: Data | None = None,
    keep: bool = False,
    ch: int | None = None,
) -> dict[int, Ref]:
    """Sums each group's ranges on its first rank, and returns the sums: only roots have one.

    A sum replaces the root's range unless `into` names another. The other ranges are left with
    partial sums, unless `keep` has those made in scratch, which costs a local copy. `method` is
    chain, which sums each chunk by itself, or binomial.
    """
    tree = chosen_method(method, _TREES)
    result: dict[int, Ref] = {}
    for group in checked_groups(groups):
        sums = member_ranges(data, group, "data")
        [place] = sums[:1] if into is None else member_ranges(into, group[:1], "into")
        check_equally_long([sums[0], place])
        held = [tree.pieces(whole) for whole in sums]
        arrivals = zip(held[0], tree.pieces(place), strict=True)
        held[0] = [piece.copy(at.rank, at.buffer, at.index) for piece, at in arrivals]
        relays = {tree.parent(child) for child in range(1, len(group))} - {0}
        for member in sorted(relays) if keep else ():
            held[member] = [piece.copy(piece.rank, _PARTIAL_SUMS) for piece in held[member]]
        # Smaller subtrees first: they are ready sooner, and a rank adds in program order.
        for member in sorted(range(1, len(group)), key=lambda m: (m - tree.parent(m), -m)):
            parent = tree.parent(member)
            addends = zip(held[parent], held[member], strict=True)
            held[parent] = [total.reduce(addend, ch=ch) for total, addend in addends]
        result[place.rank] = _joined(held[0])
    return result


def _range_or(default: Ref, data: Data, rank: int) -> Ref:
    has_range = rank in data if isinstance(data, Mapping) else rank < len(data)
    return member_ranges(data, [rank], "data")[0] if has_range else default


def _joined(pieces: Sequence[Ref]) -> Ref:
    return pieces[0] if len(pieces) == 1 else pieces[0].group(pieces[-1])
