"""One greedy run: whenever links into a rank fall idle, match them with chunks that it lacks.

A set of chunks is an integer with a bit for each.
"""

import heapq
from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from msl.ir.columns import grouped, ints
from msl.support.deadline import Clock
from msl.synthesis.plan import Plan


class Links(NamedTuple):
    """Links that share nothing. A chunk occupies one for its `ticks`."""

    src: list[int]
    dst: list[int]
    ticks: list[int]


def match_over_time(
    links: Links, group: list[int], origins: Sequence[int], chunks: int, rng: Random, clock: Clock
) -> tuple[Plan, int]:
    """A plan, and the tick at which it ends. Each chunk enters each `group` of ranks only once."""
    src, dst, ticks = links
    ranks, total = len(group), len(origins) * chunks
    into: list[list[int]] = [[] for _ in range(ranks)]
    onward: list[list[int]] = [[] for _ in range(ranks)]
    for link in range(len(src)):
        into[dst[link]].append(link)
        onward[src[link]].append(dst[link])
    held, lacks = [0] * ranks, [(1 << total) - 1] * ranks
    group_lacks = lacks.copy()
    for number, origin in enumerate(origins):
        held[origin] = ((1 << chunks) - 1) << number * chunks
        lacks[origin] ^= held[origin]
        group_lacks[group[origin]] ^= held[origin]

    free_at = [0] * len(src)
    arrivals: dict[int, list[tuple[int, int]]] = {}
    times: list[int] = []
    sends: list[int] = []
    now, woken, unsent = 0, list(range(ranks)), (1 << total) - 1
    while True:
        rng.shuffle(woken)
        for rank in woken:
            clock.check()
            home, offers, once, twice = group[rank], [], 0, 0
            for link in into[rank]:
                offer = held[src[link]] & lacks[rank]
                twice |= once & offer
                once |= offer
                if group[src[link]] != home:
                    offer &= group_lacks[home]
                if offer and free_at[link] <= now:
                    offers.append((ticks[link], offer.bit_count(), rng.random(), link, offer))
            offers.sort()
            rare = unsent, ~twice
            for chunk, taker in _match([o[4] for o in offers], rare, total, rng).items():
                link, rest = offers[taker][3], ~(1 << chunk)
                unsent &= rest
                lacks[rank] &= rest
                group_lacks[home] &= rest
                free_at[link] = end = now + ticks[link]
                if end not in arrivals:
                    heapq.heappush(times, end)
                arrivals.setdefault(end, []).append((rank, chunk))
                sends += chunk, link, now
        if not times:
            break
        now = heapq.heappop(times)
        reached = set()
        for rank, chunk in arrivals.pop(now):
            held[rank] |= 1 << chunk
            reached.add(rank)
        woken = [r for r in sorted(reached.union(*(onward[r] for r in reached))) if lacks[r]]
    sent, used, start = ints(sends).reshape(-1, 3).T
    number_of_origin, index = np.divmod(sent, chunks)
    ends = ints(src)[used], ints(dst)[used]
    return Plan(chunks, ints(origins)[number_of_origin], index, *ends, grouped(start)[0]), now


def _match(offers: list[int], rare: Sequence[int], total: int, rng: Random) -> dict[int, int]:
    """A largest matching, from chunks to the offers that hold them. It favours each `rare` set."""
    taker: dict[int, int] = {}
    untaken, seen = -1, 0

    def place(offer: int) -> bool:
        nonlocal untaken, seen
        if free := offers[offer] & untaken:
            for chunks in rare:
                free = free & chunks or free
            chunk = (free & (2 << int(rng.random() * total)) - 1 or free).bit_length() - 1
            taker[chunk] = offer
            untaken ^= 1 << chunk
            return True
        while rest := offers[offer] & ~seen:
            chunk = rest.bit_length() - 1
            seen |= 1 << chunk
            if place(taker[chunk]):
                taker[chunk] = offer
                return True
        return False

    for offer in range(len(offers)):
        if place(offer):
            seen = 0
    return taker
