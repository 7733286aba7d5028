"""Trace to the JSON of an execution plan. `stages.compile_plan` lists the passes in order."""
