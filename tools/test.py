"""Runs the tests in parallel, setting up whatever they need first. Arguments go to pytest."""

import os
import sys
from collections.abc import Sequence

sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.realpath(__file__))))

from tools.bootstrap import CHECKOUT, run_module

_TAKE_NO_PATH = "-k", "-m", "-n", "-p"


def pytest_arguments(given: "Sequence[str]") -> "list[str]":
    """`given`, for a pytest that starts in the checkout rather than in the working directory."""
    serial = any(word.endswith("no:xdist") for word in given)
    arguments = [] if serial else ["-n", "auto"]
    for word in given:
        path, separator, test = word.partition("::")
        is_path = os.path.exists(path) and not (arguments and arguments[-1] in _TAKE_NO_PATH)
        arguments.append(os.path.abspath(path) + separator + test if is_path else word)
    return arguments


if __name__ == "__main__":
    arguments = pytest_arguments(sys.argv[1:])
    os.chdir(CHECKOUT)
    run_module("pytest", arguments, extras=["synth", "test"])
