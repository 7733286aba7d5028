"""`python -m msl` is `mslc`."""

from msl.cli import run

run()
