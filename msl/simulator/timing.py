"""A call's time at any size, at a cost that does not grow with the size."""

from math import inf, isclose

from msl.backends.msccl.targets import Pieces
from msl.ir.schedule import SENDS
from msl.simulator.events import Call
from msl.simulator.lumping import Lumped, WireClass
from msl.simulator.work import Prices, Task

_PIECES_IN_A_RUN = 24_000
_USUAL_ITERATIONS, _MOST_ITERATIONS = 16, 128
_STEADY = 0.01


class Timing:
    """Times are those of the threadblocks, without the launch.

    A call of more than `simulated_iterations` is simulated until its pace is steady, and goes on
    at that pace.
    """

    def __init__(self, lumped: Lumped, prices: Prices, shares_wires: bool = True) -> None:
        self.lumped, self.prices = lumped, prices
        self._wires = self._limiting_wires() if shares_wires else []
        pieces = sum(op.chunks for block in lumped.blocks for op in block.operations)
        self._affordable = max(2, _PIECES_IN_A_RUN // (pieces + 1))
        self.simulated_iterations = min(_USUAL_ITERATIONS, self._affordable)
        self._times: dict[Pieces, float] = {}

    def time(self, cut: Pieces) -> float:
        if cut.iterations <= self.simulated_iterations:
            return self._simulated(cut)
        if self._full(self.simulated_iterations, cut.chunk_bytes) == inf:
            return inf
        known = self._settled(cut)
        if cut.iterations <= known:
            return self._simulated(cut)
        rest = cut.iterations - 1 - known + cut.last_chunk_bytes / cut.chunk_bytes
        return self._full(known, cut.chunk_bytes) + rest * self._pace(known, cut.chunk_bytes)

    def _settled(self, cut: Pieces) -> int:
        """Doubles the iterations while the pace still changes; FIFOs can take long to fill."""
        known, most = self.simulated_iterations, min(self._affordable, _MOST_ITERATIONS)
        while known < cut.iterations and 2 * known <= most:
            before, now = (self._pace(n, cut.chunk_bytes) for n in (known // 2, known))
            if isclose(before, now, rel_tol=_STEADY):
                break
            known *= 2
        return known

    def _pace(self, iterations: int, chunk_bytes: int) -> float:
        """The time that each of the second half of `iterations` adds."""
        half = iterations // 2
        added = self._full(iterations, chunk_bytes) - self._full(half, chunk_bytes)
        least = self.least_time(Pieces(1, chunk_bytes, chunk_bytes, 1))
        return max(added / (iterations - half), least)

    def _full(self, iterations: int, chunk_bytes: int) -> float:
        return self._simulated(Pieces(iterations, chunk_bytes, chunk_bytes, 1))

    def call(self, cut: Pieces) -> Call:
        full = [self.tasks(cut.chunk_bytes, 1)] * (cut.iterations - 1) if cut.iterations > 1 else []
        last = self.tasks(cut.last_chunk_bytes, cut.chunks_per_piece)
        return Call(self.lumped.blocks, self._wires, self.prices, [*full, last])

    def tasks(self, chunk_bytes: int, chunks_per_piece: int) -> list[list[Task]]:
        return self.prices.tasks(self.lumped.blocks, chunk_bytes, chunks_per_piece)

    def least_time(self, cut: Pieces) -> float:
        """The work of the busiest threadblock or wire, which no simulation can undercut."""
        loops = cut.iterations - 1 + cut.last_chunk_bytes / max(1, cut.chunk_bytes)
        busiest = max(
            (
                sum(piece.busy for task in tasks for piece in task.pieces)
                for tasks in self.tasks(cut.chunk_bytes, cut.chunks_per_piece)
            ),
            default=0.0,
        )
        sent = [
            sum(op.chunks for op in block.operations if SENDS[op.type]) * cut.chunk_bytes
            for block in self.lumped.blocks
        ]
        crossings = (
            sum(sent[block] * flows for block, flows in wire.flows) / self._capacity(wire)
            for wire in self._wires
        )
        return loops * max([busiest, *crossings])

    def _simulated(self, cut: Pieces) -> float:
        if cut not in self._times:
            self._times[cut] = self.call(cut).time
        return self._times[cut]

    def _limiting_wires(self) -> list[WireClass]:
        """Of the wires that carry the same flows, the narrowest; and only if they can fill it."""
        narrowest: dict[tuple[tuple[int, int], ...], WireClass] = {}
        for wire in sorted(filter(self.prices.can_fill, self.lumped.wires), key=self._capacity):
            narrowest.setdefault(wire.flows, wire)
        return list(narrowest.values())

    def _capacity(self, wire: WireClass) -> float:
        return self.prices.capacity(wire.bandwidth, wire.is_network)
