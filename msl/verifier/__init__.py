"""Judges a Schedule: does it load, finish, keep free of races and compute its collective?"""

from msl.verifier.findings import Finding
from msl.verifier.judge import Verifier

__all__ = ["Finding", "Verifier"]
