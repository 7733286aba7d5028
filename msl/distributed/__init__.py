"""Runs a compiled file with one process for each rank: on torch.distributed, or through MSCCL++."""

from msl.distributed.collective import ScheduledCollective
from msl.distributed.communicator import PlanCommunicator
from msl.distributed.nccl_library import register_plans
from msl.distributed.running import run
from msl.distributed.trials import RunReport, RunRow

__all__ = [
    "PlanCommunicator",
    "RunReport",
    "RunRow",
    "ScheduledCollective",
    "register_plans",
    "run",
]
