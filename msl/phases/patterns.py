"""Who sends which parts to whom, for each method.

Members and parts are numbered by position in the group, and member i owns part i. A pattern that
spreads each part from its owner, run backwards, sums each part at its owner.
"""

from collections.abc import Callable, Iterator
from itertools import permutations
from typing import NamedTuple

Transfer = tuple[int, int, int, int]
"""The sender, the receiver, the first part and the part after the last."""
Pattern = Callable[[int], Iterator[Transfer]]


class Method(NamedTuple):
    """The pair of patterns that one method uses for allgather and for reduce-scatter."""

    spread: Pattern
    collect: Pattern
    stages_in_scratch: bool = False
    """Whether single parts wait in scratch, so that all can arrive at once."""


def _ring(members: int, head_start: int = 0) -> Iterator[Transfer]:
    for part in range(members):
        for sender in range(part + head_start, part + head_start + members - 1):
            yield sender % members, (sender + 1) % members, part, part + 1


def _ring_to_owners(members: int) -> Iterator[Transfer]:
    """Not `_ring` backwards: it must turn the same way, as links may be one-way."""
    return _ring(members, head_start=1)


def _doubling(members: int) -> Iterator[Transfer]:
    """Recursive doubling. Members beyond a power of two share a neighbour's hypercube corner."""
    corners = 1 << (members.bit_length() - 1)
    surplus = members - corners
    first = [corner + min(corner, surplus) for corner in range(corners + 1)]
    for host in first[:surplus]:
        yield host + 1, host, host + 1, host + 2
    for bit in range(corners.bit_length() - 1):
        for corner in range(corners):
            low = corner >> bit << bit
            yield first[corner], first[corner ^ (1 << bit)], first[low], first[low + (1 << bit)]
    for host in first[:surplus]:
        yield host, host + 1, 0, host + 1
        if host + 2 < members:
            yield host, host + 1, host + 2, members


def _bruck(members: int) -> Iterator[Transfer]:
    """Bruck's allgather, with no final rotation: a range that wraps round is two transfers."""
    for bit in range((members - 1).bit_length()):
        distance = 1 << bit
        for sender in range(members):
            receiver = (sender - distance) % members
            end = sender + min(distance, members - distance)
            yield sender, receiver, sender, min(end, members)
            if end > members:
                yield sender, receiver, 0, end - members


def _all_pairs(members: int) -> Iterator[Transfer]:
    for owner, peer in permutations(range(members), 2):
        yield owner, peer, owner, owner + 1


def _all_pairs_to_owners(members: int) -> Iterator[Transfer]:
    """In forward order, so that an owner adds its peers' parts in the order of the peers."""
    return ((peer, owner, first, end) for owner, peer, first, end in _all_pairs(members))


def _backwards(pattern: Pattern) -> Pattern:
    def collect(members: int) -> Iterator[Transfer]:
        for sender, receiver, first, end in reversed(list(pattern(members))):
            yield receiver, sender, first, end

    return collect


_HYPERCUBE = Method(_doubling, _backwards(_doubling))
METHODS = {
    "ring": Method(_ring, _ring_to_owners),
    "halving": _HYPERCUBE,
    "doubling": _HYPERCUBE,
    "bruck": Method(_bruck, _backwards(_bruck)),
    "allpairs": Method(_all_pairs, _all_pairs_to_owners, stages_in_scratch=True),
}
