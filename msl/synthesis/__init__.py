"""Finds algorithms for a topology. The methods need the `synth` extra."""

from msl.synthesis.result import Frontier, Synthesized
from msl.synthesis.search import frontier, synthesize

__all__ = ["Frontier", "Synthesized", "frontier", "synthesize"]
