"""The constants of the timing model of MSCCL++ plans: a machine file's `[plan_costs]` table."""

from typing import NamedTuple


class PlanCosts(NamedTuple):
    """The simulator's constants for MSCCL++'s executor, and the timings that they were fitted to.

    The end of a name tells the unit: `_rate` is GB/s and `_efficiency` is a share of a wire's
    bandwidth. Other numbers are microseconds. Rates are those of a threadblock of 1,024 threads.
    """

    status: str
    source: str
    ranks: int
    """The largest number of ranks that the timings were taken on."""
    launch: float
    """The time of a call that does nothing, in a CUDA graph."""
    operation: float
    """The time to begin any operation."""
    load: float
    """The time that each local source adds to an operation, however small it is."""
    hop: float
    """What a store or a signal to a peer takes beyond its wires' latency; a load takes it twice."""
    fence: float
    """The time that a signal waits for its threadblock's earlier stores, unless it is relaxed."""
    barrier: float
    """The time for a barrier or a semaphore to reach another threadblock of the GPU."""
    port_saving: float
    """How much less of the network's `latency` a port has than the stock library does."""
    request: float
    """The time for which each request keeps the proxy busy."""
    copy_engine: float
    """What a port's transfer within a node takes beyond its wires' latency."""
    local_rate: float
    """For reading plain local data."""
    packet_rate: float
    """For reading each source of a packet operation, in payload."""
    read_rate: float
    """For reading from peers or through the switch."""
    write_rate: float
    """For writing to peers or through the switch, flags included."""
    link_efficiency: float
    switch_efficiency: float
    """In place of `link_efficiency`, for what the switch reduces or multicasts."""


FITTED_PLAN_FIELDS = PlanCosts._fields[PlanCosts._fields.index("launch") :]
"""The constants that a fit may change. All are positive, and an efficiency is at most 1."""
