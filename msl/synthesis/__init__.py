"""Finds algorithms for a topology. The methods need the `synth` extra."""

from msl.synthesis.driver import frontier, synthesize
from msl.synthesis.result import Frontier, Synthesized

__all__ = ["Frontier", "Synthesized", "frontier", "synthesize"]
