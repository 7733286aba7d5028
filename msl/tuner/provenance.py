"""The command that rebuilds each file, and the inputs that the bundle keeps for it."""

import os
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path

from msl.diagnostics import MslError
from msl.pipeline import Compiled
from msl.topology import Topology, load_topology
from msl.topology.physical import MachineTopology
from msl.topology.writing import machine_file_text
from msl.tuner.recipes import VARY, Recipe
from msl.tuner.storage import SOURCES


class Provenance:
    """`flags` name the topologies that need no file. `parts` are the files kept so far."""

    def __init__(self, flags: Mapping[Topology, list[str]] | None = None) -> None:
        self.parts: dict[str, bytes] = {}
        self._flags = flags or {}

    def command(self, recipe: Recipe, least: int, most: int, built: Compiled) -> str | None:
        """To be run in the bundle's folder. None if no machine file leads to the same bytes."""
        machine: list[str] = []
        if "topology" in dict(recipe.options):
            # A script was given a machine file during the search, so it gets one again.
            named = recipe.kind in ("library", "synthesized") and recipe.topology in self._flags
            if named:
                machine = self._flags[recipe.topology]
            elif (text := _faithful_machine_file(recipe, least, most, built)) is not None:
                machine = ["--topology", self._keep(f"{recipe.topology.name}.toml", text)]
            else:
                return None
        source = recipe.source
        if recipe.overrides or recipe.kind == "xml":
            path = VARY if recipe.overrides else Path(source)
            source = self._keep(path.name, path.read_bytes())
        return recipe.command(least, most, machine, source)

    def _keep(self, name: str, data: bytes) -> str:
        plain = re.sub(r"^[.-]|[^\w.-]", "_", os.path.basename(name)[-80:], flags=re.ASCII)
        path, number = f"{SOURCES}/{plain}", 1
        while self.parts.setdefault(path, data) != data:
            number += 1
            path = f"{SOURCES}/{number}-{plain}"
        return path


def _faithful_machine_file(recipe: Recipe, least: int, most: int, built: Compiled) -> bytes | None:
    try:
        data = machine_file_text(recipe.topology).encode()
        if isinstance(recipe.topology, MachineTopology):
            return data
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "machine.toml")
            path.write_bytes(data)
            again = recipe._replace(topology=load_topology(path)).build(least, most)
    except MslError:
        return None
    return data if again.xml == built.xml else None
