"""Verifies a Schedule: that it loads, cannot hang, has no race and computes its collective."""
