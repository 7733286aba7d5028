"""What each piece costs its threadblock and its wires."""

from typing import NamedTuple

from msl.ir.schedule import ADD, READS_SRC, RECEIVES, SENDS
from msl.simulator.lumping import BlockClass, Operation, WireClass
from msl.topology.machine import Calibration

BYTES_PER_MICROSECOND = 1000.0
"""At 1 GB/s."""

_PAYLOAD_SHARE = {"Simple": 1.0, "LL": 0.5, "LL128": 120 / 128}
_HANDED_ON = {"Simple": 0.5, "LL": 0.0, "LL128": 0.0}
"""The share of a piece that a receiver must wait for. Simple has two slices; the others flag each
line, so one pass of the threads is enough."""


class Piece(NamedTuple):
    bytes: float
    busy: float
    """The threadblock's time for it, if nothing holds it up."""
    grain: float
    """The time for the first part that can be handed on, and also for the last."""


class Task(NamedTuple):
    """An operation in one iteration."""

    waits: tuple[tuple[int, int], ...]
    receives: bool
    sends: bool
    pieces: tuple[Piece, ...]


class Prices:
    """A machine's constants, applied to one protocol."""

    def __init__(self, calibration: Calibration, protocol: str) -> None:
        self.calibration = calibration
        self.protocol = protocol
        self.costs = calibration.protocols[protocol]

    def call(self, kernel: float) -> float:
        """The time of a call whose threadblocks take `kernel`."""
        return max(self.calibration.least_call, self.costs.launch + kernel)

    def latency(self, of_wires: float, leaves_node: bool) -> float:
        return of_wires + self.costs.hop + self.costs.network_hop * leaves_node

    def capacity(self, bandwidth: float, is_network: bool) -> float:
        """Bytes of payload in a microsecond."""
        machine = self.calibration
        efficiency = machine.network_efficiency if is_network else machine.link_efficiency
        return bandwidth * efficiency * _PAYLOAD_SHARE[self.protocol] * BYTES_PER_MICROSECOND

    def can_fill(self, wire: WireClass) -> bool:
        demand = sum(flows for _, flows in wire.flows) * self.costs.send_rate
        return demand * BYTES_PER_MICROSECOND > self.capacity(wire.bandwidth, wire.is_network)

    def tasks(self, blocks: list[BlockClass], chunk: float, per_piece: int) -> list[list[Task]]:
        """One iteration of every class, on `chunk` bytes of each chunk."""
        known: dict[tuple[int, ...], tuple[bool, bool, tuple[Piece, ...]]] = {}

        def task(operation: Operation) -> Task:
            if (shape := operation[:3]) not in known:
                whole, rest = divmod(operation.chunks, per_piece)
                pieces = (self._piece(operation, per_piece * chunk),) * whole
                pieces += (self._piece(operation, rest * chunk),) * bool(rest)
                known[shape] = bool(RECEIVES[operation.type]), bool(SENDS[operation.type]), pieces
            return Task(operation.waits, *known[shape])

        return [[task(operation) for operation in block.operations] for block in blocks]

    def _piece(self, operation: Operation, size: float) -> Piece:
        machine, costs, kind = self.calibration, self.costs, operation.type
        if not (SENDS[kind] or RECEIVES[kind]):
            operands = operation.fused_steps + (kind == ADD)
            busy = operands * size / (machine.local_rate * BYTES_PER_MICROSECOND)
            return Piece(size, machine.local_overhead + busy, 0.0)
        # A fused step makes one pass over the data, at the pace of its slower half.
        per_byte = max(int(SENDS[kind]) / costs.send_rate, int(RECEIVES[kind]) / costs.recv_rate)
        per_byte += int(RECEIVES[kind] and READS_SRC[kind]) / machine.local_rate / 2
        per_byte /= BYTES_PER_MICROSECOND
        whole, grain = (max(n, costs.least_bytes) for n in (size, size * _HANDED_ON[self.protocol]))
        return Piece(size, costs.overhead + whole * per_byte, costs.overhead + grain * per_byte)
