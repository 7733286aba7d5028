"""How a candidate is built: in Python, and by the command that a bundle records for it."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msl.backends.registry import target_named
from msl.backends.synthesizers.formats import with_settings
from msl.backends.target import CompileOptions, Target
from msl.diagnostics import MslError
from msl.ir.trace import Trace
from msl.lang import Program
from msl.lang.program import trace_of
from msl.library.names import library_algorithm
from msl.loader.scripts import load_program
from msl.pipeline import Compiled, compile_trace, lift_file, on_machine, script_options
from msl.synthesis import Synthesized, synthesize
from msl.topology import Topology, load_topology
from msl.topology.physical import MachineTopology
from msl.topology.writing import machine_file_text
from msl.tuner.calls import IN_PLACE, OUT_OF_PLACE, Calls
from msl.tuner.plans import PlanForm
from msl.tuner.storage import SOURCES

Options = tuple[tuple[str, Any], ...]
Kind = Literal["library", "synthesized", "script", "xml"]
_VARY = Path(__file__).with_name("vary.py")


class Recipe(NamedTuple):
    """All that is needed to build one candidate's file. It is hashable, and prints as a label.

    `source` is a library name, a synthesis method or a path, as `kind` says. `options` are its
    parameters, of which `topology` stands for the recipe's own. `arguments` are the user's, and
    `overrides` are set on the program of a script that has no such parameter.
    """

    kind: Kind
    source: str
    options: Options
    collective: str
    topology: Topology
    target_name: str
    placement: str
    arguments: tuple[str, ...] = ()
    overrides: Options = ()
    limit: int | None = None
    """The largest size that it is for, if the compiler would repair its threadblocks above that."""
    max_channels: int | None = None
    form: PlanForm | None = None
    """Only a plan has one."""

    @classmethod
    def for_calls(cls, calls: Calls, kind: Kind, source: str, options: Options) -> "Recipe":
        where = calls.collective, calls.topology, calls.target.name, calls.placement
        return cls(kind, source, options, *where, max_channels=calls.max_channels)

    @property
    def target(self) -> Target:
        return target_named(self.target_name)

    def __str__(self) -> str:
        options = dict(self.options + self.overrides)
        name = os.path.basename(self.source)
        words = [f"synthesized by {name}" if self.kind == "synthesized" else name]
        implied = "protocol", "instances", "inplace", "topology", "ranks", "root"
        words += [f"{key}={value}" for key, value in self.options if key not in implied]
        if self.form is not None:
            words.append(self.form.words)
        elif "protocol" in options:
            words.append(options["protocol"])
        if "instances" in options:
            words.append(f"x{options['instances']}")
        return " ".join(words)

    def build(self, min_bytes: int, max_bytes: int) -> Compiled:
        """The verified file for an inclusive range of sizes; raises MslError if there is none."""
        return compile_trace(*self.traced(min_bytes, max_bytes))

    def traced(self, min_bytes: int, max_bytes: int) -> tuple[Trace, CompileOptions]:
        options = CompileOptions(
            self.target_name,
            min_bytes,
            max_bytes,
            one_placement=self.placement == OUT_OF_PLACE,
            max_channels=self.max_channels,
            zero_copy=self.form is not None and self.form.zero_copy,
            switch=self.form is not None and self.form.switch,
        )
        if self.kind == "xml":
            trace, options = lift_file(self.source, options)
            trace = with_settings(trace, self.protocol, self.instances)
        elif self.is_own and self.instances and (protocol := self.protocol):
            trace = with_settings(_shared_trace(self._unset()), protocol, self.instances)
        else:
            context = copy_context()
            context.run(script_options.set, lambda: options)
            trace = trace_of(context.run(self.program))
        if self.is_placed_by_compiler:
            trace = on_machine(trace, self.topology)
        return trace, options

    def _unset(self) -> "Recipe":
        """The recipe of the same moves, with no choice of how they are compiled."""
        options = dict(self.options) | {"protocol": "LL", "instances": 1}
        return self._replace(options=tuple(options.items()), limit=None, form=None)

    @property
    def is_own(self) -> bool:
        """Whether it is msl's algorithm, whose moves no protocol or instance count changes."""
        return self.kind in ("library", "synthesized")

    @property
    def protocol(self) -> str | None:
        """The protocol that the tuner sets; None if the user or the file does."""
        return dict(self.options + self.overrides).get("protocol")

    @property
    def is_placed_by_compiler(self) -> bool:
        """Whether it is a plan whose program takes no machine, which its compiler needs."""
        return self.form is not None and (
            bool(self.overrides) or "topology" not in dict(self.options)
        )

    @property
    def instances(self) -> int | None:
        """The instances that the tuner sets; None if the user or the file does."""
        return dict(self.options + self.overrides).get("instances")

    def with_instances(self, instances: int) -> "Recipe":
        def changed(options: Options) -> Options:
            return tuple((k, instances if k == "instances" else v) for k, v in options)

        return self._replace(options=changed(self.options), overrides=changed(self.overrides))

    def placed(self, placement: str) -> "Recipe":
        if placement == self.placement:
            return self
        options = dict(self.options) | {"inplace": placement == IN_PLACE}
        return self._replace(options=tuple(options.items()), placement=placement)

    def halved(self) -> "Recipe | None":
        """A library algorithm with half the instances, if it has several."""
        if self.kind != "library" or (instances := self.instances or 1) % 2:
            return None
        return self.with_instances(instances // 2)

    def command(self, min_bytes: int, max_bytes: int, machine: list[str], source: str) -> str:
        """The command that compiles `source` to its file. `machine` holds the topology's flags."""
        own = ["--target", self.target_name, "--min-bytes", str(min_bytes)]
        own += ["--max-bytes", str(max_bytes)]
        if self.placement == OUT_OF_PLACE and self.target.both_placements:
            own.append("--one-placement")
        if self.max_channels:
            own += ["--max-channels", str(self.max_channels)]
        if self.form is not None:
            own += ["--zero-copy"] if self.form.zero_copy else []
            own += ["--switch"] if self.form.switch else []
            own += machine if self.is_placed_by_compiler else []
        flags = self._flags(machine)
        if self.kind == "synthesized":
            words = ["synth", self.collective, "--method", self.source, *flags, *own]
        elif self.kind == "script":
            words = ["compile", source, *own, "--", *flags]
        else:
            words = ["compile", source, *flags, *own]
        return shlex.join(["mslc", *words])

    def _flags(self, machine: list[str]) -> list[str]:
        flags = [*self.arguments, *(w for k, v in self.options for w in _flag(k, v, machine))]
        if not self.overrides:
            return flags
        wrapped = ["--script", shlex.join([self.source, *flags])]
        return wrapped + [w for k, v in self.overrides for w in _flag(k, v, machine)]

    def synthesized(self, time_limit: float | None = None) -> Synthesized:
        """The algorithm, which all recipes that differ only in how it is compiled share."""
        settings = {key: value for key, value in self.options if key in ("root", "chunks")}
        settings |= {"target": self.target_name, "method": self.source}
        known = _synthesis_cache(self.topology)
        key = self.collective, *settings.items()
        if key not in known:
            found = synthesize(self.collective, self.topology, time_limit=time_limit, **settings)
            if found.timed_out:
                return found
            known[key] = found
        return known[key]

    def program(self) -> Program:
        options = dict(self.options)
        if self.kind == "library":
            program = library_algorithm(self.source)(**options | {"topology": self.topology})
            assert program is not None
            return program
        if self.kind == "synthesized":
            chosen = {key: options[key] for key in ("protocol", "instances", "inplace")}
            return self.synthesized().program(**chosen)
        with _machine_flags(self.topology if "topology" in options else None) as machine:
            return load_program(_VARY if self.overrides else self.source, self._flags(machine))


@lru_cache(maxsize=32)
def _shared_trace(recipe: Recipe) -> Trace:
    return trace_of(recipe.program())


@lru_cache(maxsize=4)
def _synthesis_cache(topology: Topology) -> dict[tuple[object, ...], Synthesized]:
    return {}


def _flag(name: str, value: Any, machine: list[str]) -> list[str]:
    spelled = name.replace("_", "-")
    if name == "topology":
        return machine
    if isinstance(value, bool):
        return [f"--{spelled}" if value else f"--no-{spelled}"]
    return [f"--{spelled}", str(value)]


@contextmanager
def _machine_flags(topology: Topology | None) -> Iterator[list[str]]:
    """The flags that give a script its machine, in a temporary machine file."""
    if topology is None:
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "machine.toml")
        path.write_text(machine_file_text(topology), encoding="utf-8")
        yield ["--topology", str(path)]


class RebuildCommands:
    """The commands that rebuild a bundle's files, and the inputs that it keeps for them.

    `flags` name the topologies that need no machine file. `parts` are the inputs kept so far.
    """

    def __init__(self, flags: Mapping[Topology, list[str]] | None = None) -> None:
        self.parts: dict[str, bytes] = {}
        self._flags = flags or {}

    def command(
        self, recipe: Recipe, min_bytes: int, max_bytes: int, built: Compiled
    ) -> str | None:
        """The command that gives `built` when it is run in the bundle's folder.

        None if no machine file leads to the same bytes.
        """
        machine: list[str] = []
        if "topology" in dict(recipe.options) or recipe.is_placed_by_compiler:
            # A script was given a machine file during the search, so it gets one again.
            named = recipe.is_own and recipe.topology in self._flags
            if named:
                machine = self._flags[recipe.topology]
            elif (text := _faithful_machine_file(recipe, min_bytes, max_bytes, built)) is not None:
                machine = ["--topology", self._keep(f"{recipe.topology.name}.toml", text)]
            else:
                return None
        source = recipe.source
        if recipe.overrides or recipe.kind == "xml":
            path = _VARY if recipe.overrides else Path(source)
            source = self._keep(path.name, path.read_bytes())
        return recipe.command(min_bytes, max_bytes, machine, source)

    def _keep(self, name: str, data: bytes) -> str:
        """Adds an input to the bundle under a plain, unused name, and returns its path."""
        plain = re.sub(r"^[.-]|[^\w.-]", "_", os.path.basename(name)[-80:], flags=re.ASCII)
        path, number = f"{SOURCES}/{plain}", 1
        while self.parts.setdefault(path, data) != data:
            number += 1
            path = f"{SOURCES}/{number}-{plain}"
        return path


def _faithful_machine_file(
    recipe: Recipe, min_bytes: int, max_bytes: int, built: Compiled
) -> bytes | None:
    """A machine file from which the recipe gives `built` again; None if there is none."""
    try:
        data = machine_file_text(recipe.topology).encode()
        if isinstance(recipe.topology, MachineTopology):
            return data
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "machine.toml")
            path.write_bytes(data)
            again = recipe._replace(topology=load_topology(path)).build(min_bytes, max_bytes)
    except MslError:
        return None
    return data if again.text == built.text else None
