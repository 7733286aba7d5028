"""Finds the library's algorithms by name."""

import os
from importlib import import_module
from importlib.util import find_spec

from msl.lang.algorithm import Algorithm

_LIBRARY = "msl.algorithms"


def library_names() -> list[str]:
    spec = find_spec(_LIBRARY)
    folders = (spec.submodule_search_locations or []) if spec else []
    files = (name for folder in folders if os.path.isdir(folder) for name in os.listdir(folder))
    return sorted(name[:-3] for name in files if name.endswith(".py") and name[0] != "_")


def library_algorithm(name: str) -> Algorithm:
    function: Algorithm = getattr(import_module(f"{_LIBRARY}.{name}"), name)
    return function
