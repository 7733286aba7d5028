"""Runs `mslc` from the checkout, setting up whatever it needs first."""

import os
import sys

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from tools.bootstrap import run_module

if __name__ == "__main__":
    run_module("msl", sys.argv[1:])
