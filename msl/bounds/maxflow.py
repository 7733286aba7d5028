"""Exact maximum flow into one sink, from vertices that have a supply."""

from collections.abc import Collection, Iterable

ENDLESS = 1 << 4096
"""A supply or a demand that is larger than any graph can carry."""


class Flow:
    """A flow network, solved by augmenting paths in exact integers.

    The flow is kept between calls, so a query that is close to the last one costs little.
    `room[2 * i]` is the residual capacity of arc i, and `room[2 * i + 1]` what it carries.
    """

    def __init__(self, size: int, arcs: Iterable[tuple[int, int, int]] = ()) -> None:
        self.room: list[int] = []
        self.entering: list[list[tuple[int, int]]] = [[] for _ in range(size)]
        self.supply = [0] * size
        self.sink_side: Collection[int] = ()
        """After a pull that fell short, the vertices on the sink's side of the minimum cut."""
        self._ends: list[int] = []
        self._used: set[int] = set()
        for arc in arcs:
            self.add_arc(*arc)

    def add_arc(self, tail: int, head: int, capacity: int) -> int:
        edge = len(self.room)
        self.room += capacity, 0
        self._ends += head, tail
        self.entering[head].append((edge, tail))
        self.entering[tail].append((edge + 1, head))
        return edge // 2

    def fork(self, size: int) -> "Flow":
        """A copy with `size` vertices. Searches ignore the copied arcs until `join` is called."""
        fork = Flow(size)
        fork.room, fork._ends = self.room.copy(), self._ends.copy()
        return fork

    def join(self, origin: "Flow") -> None:
        """Lets searches use the arcs copied from `origin`. No arc may be added after this."""
        for vertex, edges in enumerate(origin.entering):
            own = self.entering[vertex]
            self.entering[vertex] = own + edges if own else edges

    def clear(self) -> None:
        """Takes all flow off the arcs. The supplies stay as they are."""
        room = self.room
        for edge in self._used:
            room[edge & ~1] += room[edge | 1]
            room[edge | 1] = 0
        self._used.clear()

    def pull(self, sinks: Iterable[int], wanted: int = ENDLESS) -> int:
        """Moves up to `wanted` from the other vertices' supplies to `sinks`; returns how much."""
        starts, moved = dict.fromkeys(sinks, -1), 0
        while moved < wanted and (more := self._search(dict(starts), wanted - moved)):
            moved += more
        return moved

    def _search(self, onward: dict[int, int], wanted: int) -> int:
        """One breadth-first search back from the sinks, augmenting from each supply that it meets.

        `onward` maps each vertex reached to its edge towards a sink, or to -1 for a sink.
        """
        room, supply, moved = self.room, self.supply, 0
        queue = list(onward)
        for vertex in queue:
            for edge, tail in self.entering[vertex]:
                if not room[edge] or tail in onward:
                    continue
                if supply[tail]:
                    amount = self._push(tail, edge, onward, wanted - moved)
                    moved += amount
                    if moved == wanted:
                        return moved
                    if not amount:
                        break
                if room[edge] and not supply[tail]:
                    onward[tail] = edge
                    queue.append(tail)
        self.sink_side = onward
        return moved

    def _push(self, source: int, edge: int, onward: dict[int, int], maximum: int) -> int:
        """Augments along the path from `source` that begins with `edge`; returns the amount."""
        room, path = self.room, []
        amount = min(maximum, self.supply[source])
        while edge >= 0:
            if room[edge] < amount and not (amount := room[edge]):
                return 0
            path.append(edge)
            edge = onward[self._ends[edge]]
        for edge in path:
            room[edge] -= amount
            room[edge ^ 1] += amount
        self._used.update(path)
        self.supply[source] -= amount
        return amount
