"""Trace to Schedule. `scheduler.schedule_trace` lists the stages in order."""
