"""The intermediate representations: collectives, the Trace, the Schedule and the Dataflow."""

from msl.ir.collectives import (
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Scatter,
    SendRecv,
)
from msl.ir.custom import Custom
from msl.ir.schedule import Schedule
from msl.ir.trace import Trace

__all__ = [
    "AllGather",
    "AllReduce",
    "AllToAll",
    "Broadcast",
    "Collective",
    "Custom",
    "Gather",
    "Reduce",
    "ReduceScatter",
    "Scatter",
    "Schedule",
    "SendRecv",
    "Trace",
]
