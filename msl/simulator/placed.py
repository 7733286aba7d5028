"""A schedule laid on a machine's wires, ready to be timed at any size."""

from math import inf

from msl.backends.msccl.execution import connect
from msl.backends.msccl.hazards import network_hang
from msl.backends.msccl.targets import (
    MAX_ITERATIONS,
    Pieces,
    Target,
    blocks_in_size,
    collective_name,
    cut_into_pieces,
    resident_threadblocks,
)
from msl.ir.operations import Operations
from msl.ir.schedule import Schedule
from msl.simulator.costs import costs_of
from msl.simulator.lumping import lump
from msl.simulator.routes import find_routes
from msl.simulator.timing import Timing
from msl.simulator.work import Prices
from msl.topology import Topology
from msl.topology.machine import Calibration


class Placed:
    """Sizes are bytes as nccl-tests prints them."""

    def __init__(
        self, schedule: Schedule, operations: Operations, target: Target, topology: Topology
    ) -> None:
        self.schedule, self.operations, self.target = schedule, operations, target
        self.collective = collective_name(schedule.coll)
        self.resident_blocks = resident_threadblocks(topology)
        self.connections = connect(schedule)
        self.routes = find_routes(schedule, operations, topology)
        self.lumped = lump(operations, self.connections, self.routes)
        self.blocks_in_size = blocks_in_size(self.collective, schedule.ranks)
        self.chunks_in_size = schedule.chunks_per_loop * self.blocks_in_size
        self.most_blocks = schedule.most_blocks()
        crosses_nodes = bool(self.routes.leaves_node.any())
        self._network_hang = crosses_nodes and network_hang(schedule.protocol, schedule.coll)
        self.price_with(costs_of(topology))

    def price_with(self, calibration: Calibration) -> None:
        self.prices = Prices(calibration, self.schedule.protocol)
        self.timing = Timing(self.lumped, self.prices)
        self.unshared = Timing(self.lumped, self.prices, shares_wires=False)
        """As if every connection had wires of its own, and of any width."""

    def cut(self, size: int) -> Pieces:
        return cut_into_pieces(self.schedule, self.target, max(1, -(-size // self.chunks_in_size)))

    def other_hang(self, size: int) -> str | None:
        """Why the call hangs, if for a cause that the simulation does not see."""
        if self.cut(size).iterations > MAX_ITERATIONS and len(self.operations.wait_owner):
            return f"it needs over {MAX_ITERATIONS:,} loop iterations"
        return self._network_hang or None

    def time(self, size: int) -> float:
        return inf if self.other_hang(size) else self.prices.call(self.timing.time(self.cut(size)))

    def floor(self, size: int) -> float:
        return self.prices.call(self.timing.least_time(self.cut(size)))
