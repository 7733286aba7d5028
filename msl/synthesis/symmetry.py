"""Symmetries of a network that move every rank, so that a few ranks' chunks can stand for all.

The group is built of commuting permutations, one at a time. Each is found by backtracking, cycle
by cycle, with a digest for each rank of how it is linked to the ranks placed so far.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array, diags

from msl.ir.columns import Column, Flags, Ints, distinct, filled, grouped
from msl.support.deadline import Deadline
from msl.synthesis.network import Network, row_of

_MAX_FIRST_MOVES = 12
_PLACEMENTS_FOR_EACH_ORBIT = 4


class _SearchStyle(NamedTuple):
    """An order in which to try permutations. Several are used, as one choice rules out others."""

    long_cycles_first: bool
    evenly: bool
    """Whether every rank must move as rank 0 does, as in a shift round a torus."""


_STYLES = _SearchStyle(True, True), _SearchStyle(True, False), _SearchStyle(False, False)


@dataclass(frozen=True, eq=False)
class Symmetry:
    """A group of permutations of the ranks that map the network to itself.

    `images[g, r]` is where element g takes rank r. Element 0 is the identity.
    """

    network: Network
    images: Ints

    @property
    def order(self) -> int:
        return len(self.images)

    @cached_property
    def leaders(self) -> list[int]:
        """The lowest rank of each orbit."""
        return sorted(set(self.images.min(axis=0).tolist()))

    @cached_property
    def wires(self) -> tuple[Any, Ints]:
        """What a leader's chunk on each pair, with its images, adds to one wire of each kind.

        The result is a matrix of pairs by kinds, and the wire that stands for each kind.
        """
        network = self.network
        src, dst = network.src, network.dst
        to_leader = self.images.argmin(axis=0)[src]
        orbit = network.pair[self.images[to_leader, src], self.images[to_leader, dst]]
        pairs = np.arange(len(src))
        member = csr_array((np.ones(len(src)), (pairs, orbit)), shape=(len(src), len(src)))
        by_orbit = (network.routes.T @ member).tocsr()
        by_orbit.sort_indices()
        kinds: dict[tuple[bytes, bytes], int] = {}
        for wire in np.argsort(network.bandwidth, kind="stable").tolist():
            counts = by_orbit.data[by_orbit.indptr[wire] : by_orbit.indptr[wire + 1]]
            kinds.setdefault((row_of(by_orbit, wire).tobytes(), counts.tobytes()), wire)
        typical = np.array(sorted(kinds.values()))
        return (member @ by_orbit[typical].T).tocsr(), typical

    @cached_property
    def keeps_wires(self) -> bool:
        """Whether each wire's image is a wire as wide. If not, the symmetry may cost rounds."""
        network = self.network
        users = network.routes.T.tocsr()
        wires = {
            (bandwidth, tuple(sorted(row_of(users, wire).tolist())))
            for wire, bandwidth in enumerate(network.bandwidth.tolist())
        }
        moved = network.pair[self.images[:, network.src], self.images[:, network.dst]].tolist()
        return all(
            (bandwidth, tuple(sorted(image[pair] for pair in pairs))) in wires
            for image in moved
            for bandwidth, pairs in wires
        )


def no_symmetry(network: Network) -> Symmetry:
    return Symmetry(network, np.arange(network.ranks)[None, :])


def find_symmetry(network: Network, deadline: Deadline) -> Symmetry:
    """A large group, though not always the largest; when time is up, the one found so far."""
    colours = _pair_colours(network)
    images = _grown(colours, deadline, _STYLES[0])
    for style in _STYLES[1:]:
        if len(images) < network.ranks:
            images = max(images, _grown(colours, deadline, style), key=len)
    return Symmetry(network, images)


def _pair_colours(network: Network) -> Column:
    """A digest for each pair of ranks: their distance, their route, and the wires they share."""
    ranks, routes = network.ranks, network.routes
    speed = np.unique(network.bandwidth, return_inverse=True)[1]
    kind = grouped(speed, routes.sum(axis=0).astype(np.int64))[0]
    weight = (_random_words(int(kind.max()) + 1)[kind] >> 40).astype(np.float64)
    route = np.zeros((ranks, ranks))
    route[network.src, network.dst] = routes @ weight
    features = [network.hops, route]
    for pairs in network.incidence:
        touches = ((pairs @ routes) > 0).astype(np.float64)
        features.append((touches @ diags(weight) @ touches.T).toarray())
    columns = [way.astype(np.int64).ravel() for f in features for way in (f, f.T)]
    colour = grouped(*columns)[0]
    return _random_words(int(colour.max()) + 1)[colour].reshape(ranks, ranks)


def _random_words(count: int) -> Column:
    """Odd 64-bit numbers for hashing, which are the same in every run."""
    return np.random.PCG64(count).random_raw(count) | np.uint64(1)


def _grown(colours: Column, deadline: Deadline, style: _SearchStyle) -> Ints:
    """The images of a group that is extended by one permutation at a time, while any is found."""
    images = np.arange(len(colours))[None, :]
    while True:
        orbits = len(colours) // len(images)
        lengths = [length for length in range(2, orbits + 1) if orbits % length == 0]
        lengths.sort(reverse=style.long_cycles_first)
        for length, first in product(lengths, _first_moves(colours, images)):
            moves = (colours == colours[0, first]) | (not style.evenly)
            if (
                found := _PermutationSearch(colours, moves, images, length, deadline).run(first)
            ) is not None:
                break
        else:
            return images
        powers = [images]
        for _ in range(length - 1):
            powers.append(found[powers[-1]])
        images = np.concatenate(powers)


def _first_moves(colours: Column, images: Ints) -> list[int]:
    """Where rank 0 might go: to the first and last rank of each relation to it."""
    alike = colours.sum(axis=1) == colours[0].sum()
    alike[images[:, 0]] = False
    ranks = np.flatnonzero(alike)
    relation = np.unique(colours[0, ranks], return_inverse=True)[1]
    firsts, lasts = ranks[distinct(relation)], ranks[::-1][distinct(relation[::-1])]
    return list(dict.fromkeys([*sorted(firsts), *sorted(lasts)]))[:_MAX_FIRST_MOVES]


class _PartialPermutation(NamedTuple):
    """Part of a permutation. A rank may go where its digest `before` equals the digest `after`."""

    image: Ints
    touched: Flags
    before: Column
    after: Column
    start: int
    """The first rank of the cycle that is being built."""
    last: int
    placed: int
    closing: int
    """The element of the group that a whole cycle amounts to; -1 until one has closed."""


class _PermutationSearch:
    """A backtracking search for a symmetry that commutes with `images`.

    It must move their orbits in cycles of `length`.
    """

    def __init__(
        self, colours: Column, moves: Flags, images: Ints, length: int, deadline: Deadline
    ) -> None:
        self.colours = colours
        self.images = images
        self.length = length
        self.deadline = deadline
        self.moves = moves
        self.salt = _random_words(len(colours))

    def run(self, first: int) -> Ints | None:
        ranks, digest = len(self.colours), self.colours.sum(axis=1)
        empty = _PartialPermutation(
            filled(ranks, -1), np.zeros(ranks, bool), digest, digest, 0, 0, 0, -1
        )
        stack = [self._extended(empty, [first])]
        budget = _PLACEMENTS_FOR_EACH_ORBIT * ranks // len(self.images) + 2 * len(self.images)
        while stack and budget and not self.deadline.has_passed():
            if (partial := next(stack[-1], None)) is None:
                stack.pop()
                continue
            budget -= 1
            if (image := partial.image).min() < 0:
                stack.append(self._extended(partial, self._choices(partial)))
            elif np.array_equal(self.colours[np.ix_(image, image)], self.colours):
                return image
        return None

    def _choices(self, partial: _PartialPermutation) -> list[int]:
        fits = self.moves[partial.last] & (partial.after == partial.before[partial.last])
        if (partial.placed + 1) % self.length == 0:
            ends = self.images[:, partial.start]
            ends = ends if partial.closing < 0 else ends[[partial.closing]]
            return [int(rank) for rank in ends[fits[ends]]]
        fits &= ~partial.touched
        fits[self.images[:, partial.last]] = False
        return sorted(np.flatnonzero(fits).tolist(), key=lambda rank: rank < partial.last)

    def _extended(
        self, partial: _PartialPermutation, choices: list[int]
    ) -> Iterator[_PartialPermutation]:
        moved = self.images[:, partial.last]
        salt = self.salt[moved, None]
        before = partial.before + (self.colours[moved] * salt).sum(axis=0)
        touched = partial.touched.copy()
        touched[moved] = True
        for choice in choices:
            places = self.images[:, choice]
            after = partial.after + (self.colours[places] * salt).sum(axis=0)
            if before[partial.last] != after[choice] or (np.sort(before) != np.sort(after)).any():
                continue
            image = partial.image.copy()
            image[moved] = places
            start, last, closing = partial.start, choice, partial.closing
            if (partial.placed + 1) % self.length == 0:
                closing = int(np.argmax(self.images[:, start] == choice))
                start = last = int(touched.argmin())
            yield _PartialPermutation(
                image, touched, before, after, start, last, partial.placed + 1, closing
            )
