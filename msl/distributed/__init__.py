"""Runs a schedule with one process for each rank, on torch.distributed."""

from msl.distributed.collective import ScheduledCollective
from msl.distributed.report import RunReport, RunRow
from msl.distributed.running import run

__all__ = ["RunReport", "RunRow", "ScheduledCollective", "run"]
