"""Collectives on real numbers in one process, bit for bit as the runtimes compute them."""
