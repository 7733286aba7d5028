"""Shortest distances between many GPUs at once."""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush

from msl.simulator.capacity import Arcs


def arrivals(
    graph: Arcs, lengths: Sequence[int], sources: Iterable[int]
) -> Iterator[tuple[int, int, int]]:
    """(distance, GPU, a bit for each source at that distance from it), nearest first.

    Sources that reach a vertex together travel on together, so a regular graph costs little more
    than it would for one source.
    """
    known = [0] * graph.size
    due = {0: {source: 1 << source for source in sources}}
    distances = [0]
    while distances:
        distance = heappop(distances)
        for vertex, bits in due.pop(distance).items():
            if not (bits := bits & ~known[vertex]):
                continue
            known[vertex] |= bits
            if vertex < graph.ranks:
                yield distance, vertex, bits
            for arc in graph.leaving[vertex]:
                head, later = graph.heads[arc], distance + lengths[arc]
                if bits & ~known[head]:
                    if later not in due:
                        due[later] = {}
                        heappush(distances, later)
                    due[later][head] = due[later].get(head, 0) | bits


def farthest(graph: Arcs, lengths: Sequence[int], sources: Iterable[int]) -> int:
    """The greatest distance from a source to a GPU."""
    return max(distance for distance, _, _ in arrivals(graph, lengths, sources))


def hop_lengths(graph: Arcs) -> list[int]:
    """Lengths by which a trip from GPU to GPU is 1, however many switches it passes."""
    return [int(tail < graph.ranks) for tail in graph.tails]
