"""A search of bounded length for one cycle through every vertex of a directed graph."""

from collections.abc import Sequence
from random import Random


class CycleSearch:
    """Searches that together take about `steps` steps at most, the same ones on every run."""

    def __init__(self, steps: int) -> None:
        self.steps_left = steps
        self._random = Random(0)

    def pick(self, count: int) -> int:
        """A number below `count`. Only `random()` is stable across versions of Python."""
        return int(self._random.random() * count)

    def cycle(self, successors: Sequence[Sequence[int]]) -> list[int] | None:
        """A Hamiltonian cycle from vertex 0, or None if this try finds none."""
        self.steps_left -= len(successors)
        if not all(successors) or len(set().union(*successors)) < len(successors):
            return None
        return self._by_backtracking(successors) or self._by_rotation(successors)

    def _by_backtracking(self, successors: Sequence[Sequence[int]]) -> list[int] | None:
        """Goes first to the vertex with the fewest ways left in, as it is the soonest stranded."""
        count = len(successors)
        ways_in = [0] * count
        for heads in successors:
            for head in heads:
                ways_in[head] += 1
        path: list[int] = []
        visited = [False] * count
        choices = [[0]]
        for _ in range(20 * count + 200):
            if not choices or self.steps_left < 0:
                break
            if not choices[-1]:
                choices.pop()
                if path:
                    visited[left := path.pop()] = False
                    for head in successors[left]:
                        ways_in[head] += 1
                continue
            path.append(here := choices[-1].pop())
            visited[here] = True
            if len(path) == count and 0 in successors[here]:
                return path
            self.steps_left -= 4 + len(successors[here])
            for head in successors[here]:
                ways_in[head] -= 1
            onward = [head for head in successors[here] if not visited[head] and ways_in[0]]
            onward.sort(key=lambda head: -ways_in[head] - self._random.random())
            choices.append([head for head in onward if not ways_in[head]][:1] or onward)
        return None

    def _by_rotation(self, successors: Sequence[Sequence[int]]) -> list[int] | None:
        """Grows a path on two-way edges, turning its end round when stuck; it suits large grids."""
        count = len(successors)
        heads = [set(each) for each in successors]
        neighbours = [[h for h in each if v in heads[h]] for v, each in enumerate(successors)]
        if min(map(len, neighbours)) < 2:
            return None
        path, visited = [0], {0}
        for _ in range(count * count):
            near = neighbours[path[-1]]
            self.steps_left -= len(near) + count // 32
            if fresh := [vertex for vertex in near if vertex not in visited]:
                path.append(min(fresh, key=lambda v: len(heads[v] - visited)))
                visited.add(path[-1])
            elif len(path) == count and path[0] in near:
                return path[path.index(0) :] + path[: path.index(0)]
            elif self.steps_left < 0:
                break
            elif not self.pick(8):
                path.reverse()
            else:
                pivot = path.index(near[self.pick(len(near))])
                path[pivot + 1 :] = path[:pivot:-1]
        return None
