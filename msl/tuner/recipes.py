"""How a candidate is built, in Python and as the command that gives the same bytes."""

import os
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

from msl.backends.msccl.targets import MscclTarget, target_named
from msl.backends.target import CompileOptions
from msl.ir.trace import Trace
from msl.lang import Program
from msl.lang.program import trace_of
from msl.library.names import library_algorithm
from msl.loader.scripts import load_program
from msl.pipeline import Compiled, compile_trace, lift_file, script_options
from msl.synthesis import Synthesized, synthesize
from msl.topology import Topology
from msl.topology.writing import machine_file_text
from msl.tuner.calls import OUT_OF_PLACE, Calls

Options = tuple[tuple[str, Any], ...]
Kind = Literal["library", "synthesized", "script", "xml"]
VARY = Path(__file__).with_name("vary.py")


class Recipe(NamedTuple):
    """`source` is a library name, a synthesis method or a path, as `kind` says.

    `options` are its parameters, of which `topology` stands for the recipe's own. `arguments` are
    the user's own, and `overrides` are set on the program of a script that has no such parameter.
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
    """If set, it is only for sizes up to this, above which its threadblocks would be changed."""
    max_channels: int | None = None

    @classmethod
    def for_calls(cls, calls: Calls, kind: Kind, source: str, options: Options) -> "Recipe":
        where = calls.collective, calls.topology, calls.target.name, calls.placement
        return cls(kind, source, options, *where, max_channels=calls.max_channels)

    @property
    def target(self) -> MscclTarget:
        return target_named(self.target_name)

    def __str__(self) -> str:
        options = dict(self.options + self.overrides)
        name = os.path.basename(self.source)
        words = [f"synthesized by {name}" if self.kind == "synthesized" else name]
        implied = "protocol", "instances", "inplace", "topology", "ranks", "root"
        words += [f"{key}={value}" for key, value in self.options if key not in implied]
        words += [options["protocol"]] if "protocol" in options else []
        words += [f"x{options['instances']}"] if "instances" in options else []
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
        )
        if self.kind == "xml":
            return lift_file(self.source, options)
        context = copy_context()
        context.run(script_options.set, lambda: options)
        return trace_of(context.run(self.program)), options

    def halved(self) -> "Recipe | None":
        """A library algorithm with half the instances, if it has several."""
        options = dict(self.options)
        if self.kind != "library" or options.get("instances", 1) % 2:
            return None
        return self._replace(
            options=(*(options | {"instances": options["instances"] // 2}).items(),)
        )

    def command(self, min_bytes: int, max_bytes: int, machine: list[str], source: str) -> str:
        """`machine` are the flags that name the topology, and `source` is what to compile."""
        own = ["--target", self.target_name, "--min-bytes", str(min_bytes)]
        own += ["--max-bytes", str(max_bytes)]
        if self.placement == OUT_OF_PLACE and self.target.both_placements:
            own.append("--one-placement")
        if self.max_channels:
            own += ["--max-channels", str(self.max_channels)]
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
        figures = {key: value for key, value in self.options if key in ("root", "chunks")}
        figures |= {"target": self.target_name, "method": self.source}
        known, key = _found_for(self.topology), (self.collective, *figures.items())
        if key not in known:
            found = synthesize(self.collective, self.topology, time_limit=time_limit, **figures)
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
            return load_program(VARY if self.overrides else self.source, self._flags(machine))


@lru_cache(maxsize=4)
def _found_for(topology: Topology) -> dict[tuple[object, ...], Synthesized]:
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
    """A script takes its machine by flag, so that it needs a file."""
    if topology is None:
        yield []
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "machine.toml")
        path.write_text(machine_file_text(topology), encoding="utf-8")
        yield ["--topology", str(path)]
