"""Packs spanning trees, which gives the best bandwidth for allgather and its kin."""
