"""Reads and writes the text of MSCCL XML."""
