"""Naive second readings of the runtimes, and random inputs to try on them."""
