"""The constants of the timing model of MSCCL++ plans: a machine file's `[plan_costs]` table."""

from typing import NamedTuple


class PlanCosts(NamedTuple):
    """The simulator's constants for MSCCL++'s executor, and the timings that they were fitted to.

    The end of a name tells the unit: `_rate` is GB/s, `_bytes` is bytes and `_efficiency` is a
    share of a wire's bandwidth. Other numbers are microseconds.
    """

    status: str
    source: str
    launch: float
