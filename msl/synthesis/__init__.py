"""Finds algorithms for a topology."""
