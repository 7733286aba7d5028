"""Runs a schedule with one process for each rank, on torch.distributed."""

from msl.distributed.collective import ScheduledCollective
from msl.distributed.running import run
from msl.distributed.trials import RunReport, RunRow

__all__ = ["RunReport", "RunRow", "ScheduledCollective", "run"]
