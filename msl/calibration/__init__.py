"""Fits a machine file to benchmark logs from the user's own cluster."""
