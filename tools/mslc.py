"""Runs `mslc` from the checkout, setting up whatever it needs first."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from tools.bootstrap import run_module

_SYNTHESIZING = "synth", "tune", "plan"

if __name__ == "__main__":
    command = next((word for word in sys.argv[1:] if not word.startswith("-")), None)
    run_module("msl", sys.argv[1:], extras=["synth"] if command in _SYNTHESIZING else [])
