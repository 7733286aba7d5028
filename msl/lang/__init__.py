"""The language: a script's copies and reduces become a checked Trace."""

from msl.lang.algorithm import algorithm
from msl.lang.memory import Buffer
from msl.lang.program import Program, Ref, chunk

__all__ = ["Buffer", "Program", "Ref", "algorithm", "chunk"]
