"""Reads the schedules of other synthesizers: SCCL, TACCL and TE-CCL.

No runtime loads these files. Each lists which chunk goes from where to where, and becomes a Trace.
"""
