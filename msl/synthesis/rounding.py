"""From shares of a block to whole chunks on paths, keeping the busiest wire low."""

from collections import Counter
from itertools import pairwise

from msl.support.deadline import Clock
from msl.synthesis.flow import Path, Shares
from msl.synthesis.plan import Plan, Send
from msl.synthesis.symmetry import Symmetry

_POWERS = 4, 12, 32
"""The sum of the wires' times to a rising power stands for the longest of them."""
_MOST_PASSES = 6

Usage = list[tuple[int, float]]


class Rounder:
    def __init__(self, symmetry: Symmetry, shares: Shares, clock: Clock) -> None:
        self.symmetry, self.shares, self.clock = symmetry, shares, clock
        weights, typical = symmetry.wires
        network = symmetry.network
        kinds, ends = weights.indices.tolist(), weights.indptr.tolist()
        times = (weights.data / network.width[typical][weights.indices]).tolist()
        self.usage: dict[Path, Usage] = {}
        """The time that a chunk on each path, with its images, takes on each kind of wire."""
        for path in (path for paths in shares.values() for path in paths):
            clock.check()
            used: dict[int, float] = {}
            for pair in (network.pair[hop] for hop in pairwise(path)):
                for entry in range(ends[pair], ends[pair + 1]):
                    used[kinds[entry]] = used.get(kinds[entry], 0) + times[entry]
            self.usage[path] = list(used.items())
        self.busy = [0.0] * len(typical)

    def plan(self, chunks: int) -> Plan:
        chosen = {ends: _largest_remainders(paths, chunks) for ends, paths in self.shares.items()}
        self.busy = [0.0] * len(self.busy)
        for path in (path for paths in chosen.values() for path in paths):
            self._add(path, 1)
        best, least = dict(chosen), max(self.busy)
        for power in _POWERS:
            for _ in range(_MOST_PASSES):
                if not self._improve(chosen, power):
                    break
                if max(self.busy) < least * (1 - 1e-9):
                    best, least = dict(chosen), max(self.busy)
        sends: list[Send] = [
            (origin, goal * chunks + index, src, dst, step)
            for (origin, goal), paths in best.items()
            for index, path in enumerate(sorted(paths))
            for step, (src, dst) in enumerate(pairwise(path))
        ]
        return self.symmetry.spread(Plan.of(chunks, sends), personal=True)

    def _improve(self, chosen: dict[tuple[int, int], list[Path]], power: int) -> bool:
        """Moves single chunks to other paths of their pair. Returns whether any moved."""
        busy, scale, moved = self.busy, max(self.busy), False

        def cost(path: Path) -> float:
            return sum(
                ((busy[kind] + time) / scale) ** power - (busy[kind] / scale) ** power
                for kind, time in self.usage[path]
            )

        for ends, choices in self.shares.items():
            if len(choices) == 1:
                continue
            if self.clock.is_up():
                break
            for path in Counter(chosen[ends]):
                self._add(path, -1)
                better = min(choices, key=cost)
                if cost(better) < cost(path) * (1 - 1e-6):
                    chosen[ends] = [*chosen[ends], better]
                    chosen[ends].remove(path)
                    path, moved = better, True
                self._add(path, 1)
        return moved

    def _add(self, path: Path, chunks: int) -> None:
        for kind, time in self.usage[path]:
            self.busy[kind] += chunks * time


def _largest_remainders(shares: dict[Path, float], chunks: int) -> list[Path]:
    chosen = [path for path, share in shares.items() for _ in range(int(share * chunks))]
    by_remainder = sorted(shares, key=lambda path: -(shares[path] * chunks % 1))
    return (chosen + by_remainder * chunks)[:chunks]
