"""Trace to Schedule: lay out, fuse, place, legalize, synchronize and replicate."""

from msl.compiler.scheduler import schedule_trace

__all__ = ["schedule_trace"]
