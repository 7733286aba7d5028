"""Tells rounding from a bug, given the ranks' inputs and an observed result."""
