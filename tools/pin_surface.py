"""Describes the public surface of a checkout, for tests/released to hold later code to.

Run it at each release, and store what it prints:

    python tools/pin_surface.py CHECKOUT > tests/released/surface.json

It needs the synth and torch extras. msl is imported late, so that CHECKOUT decides which one.
"""

import argparse
import dis
import inspect
import io
import json
import pkgutil
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch

Description = dict[str, Any]

PUBLIC_PACKAGES = (
    "msl",
    "msl.calibration",
    "msl.distributed",
    "msl.emulator",
    "msl.export",
    "msl.parallel",
    "msl.phases",
    "msl.planner",
    "msl.simulator",
    "msl.synthesis",
    "msl.tuner",
    "msl.viewer",
)
# The manual names these, though no public `__all__` does.
OTHER_FUNCTIONS = (
    "msl.compat.install",
    "msl.topology.disjoint_rings",
    "msl.topology.summary.summary_data",
    "msl.topology.summary.summary_text",
    "msl.topology.writing.machine_file_text",
)
# The special methods that a caller uses through syntax.
OPERATORS = (
    *("__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__"),
    *("__add__", "__sub__", "__mul__", "__matmul__"),
)

JOB = """
version = 1
model = { layers = 2, width = 256, ffn_width = 512, heads = 4, vocabulary = 1024 }
training = { sequence = 512, batch = 4 }
machine = { topology = "amd4", memory = "16 GiB", target = "rccl" }
parallel = { tp = 4, split_vocabulary = false }
"""
# Each command that prints JSON, in each of its shapes. `write_inputs` makes their files.
JSON_COMMANDS = (
    "list",
    "topo dgx_a100",
    "topo ring(4)",
    "verify good.xml faulty.xml absent.xml",
    "emulate good.xml --size 4K",
    "emulate good.xml --size 4K --observed arrays/output_0.npy arrays/input_1.npy",
    "run good.xml --sizes 1K",
    "simulate good.xml --topology fully_connected(2) --sizes 1M --bound",
    "synth allgather --topology ring(4)",
    "synth allgather --topology ring(3) --frontier",
    "tune allgather --topology amd4 --target rccl --quick --sizes 1M --workers 1 -o bundle",
    "plan job.toml --no-tune",
    "plan job.toml --search --top 1",
    "plan failing.toml",
)
# The keys of these objects are data, such as file names.
KEYED_BY_DATA = "checksums", "dropped", "origins"


def describe_names() -> dict[str, Description]:
    """Each public function and class, and each public member of those classes, by its path."""
    paths = [f"{name}.{each}" for name in PUBLIC_PACKAGES for each in import_module(name).__all__]
    library = pkgutil.iter_modules(import_module("msl.algorithms").__path__)
    paths += [f"msl.algorithms.{module.name}.{module.name}" for module in library]
    names = {}
    for path in (*paths, *OTHER_FUNCTIONS):
        module, _, name = path.rpartition(".")
        names.update(describe(path, getattr(import_module(module), name)))
    return names


def describe(path: str, value: Any) -> dict[str, Description]:
    if inspect.isclass(value):
        return describe_class(path, value)
    if callable(value):
        return {path: {"kind": "function", "parameters": parameters(value)}}
    return {path: {"kind": "attribute"}}


def describe_class(path: str, cls: type) -> dict[str, Description]:
    package = cls.__module__.partition(".")[0]
    own = [base for base in cls.__mro__ if base.__module__.partition(".")[0] == package]
    bases = [base.__name__ for base in cls.__mro__ if base.__module__ == "builtins"]
    description: Description = {"kind": "class", "bases": bases}
    if any("__init__" in vars(base) or "__new__" in vars(base) for base in own):
        description["parameters"] = parameters(cls)
    if hasattr(cls, "_fields"):
        description["fields"] = list(cls._fields)
    members = {path: description}
    for name in sorted({name for base in own for name in member_names(base)}):
        if name.startswith("_") and name not in OPERATORS:
            continue
        member = getattr(cls, name, None)
        if inspect.isfunction(member) or inspect.ismethod(member):
            members[f"{path}.{name}"] = {"kind": "function", "parameters": parameters(member)}
        else:  # to a caller, a field and a property are the same
            members[f"{path}.{name}"] = {"kind": "attribute"}
    return members


def member_names(cls: type) -> Iterator[str]:
    """What the class defines or declares, and what its constructor sets."""
    yield from vars(cls)
    yield from inspect.get_annotations(cls)
    constructor = vars(cls).get("__init__")
    if inspect.isfunction(constructor):
        instructions = dis.get_instructions(inspect.unwrap(constructor))
        yield from (each.argval for each in instructions if each.opname == "STORE_ATTR")


def parameters(function: Callable[..., Any]) -> list[list[str | None]]:
    """Each parameter's name, its kind, and the `repr` of its default or None."""
    return [
        [each.name, each.kind.name.lower(), default_text(each)]
        for each in inspect.signature(function).parameters.values()
    ]


def default_text(parameter: inspect.Parameter) -> str | None:
    if parameter.default is parameter.empty:
        return None
    return re.sub(r" at 0x[0-9a-f]+", "", repr(parameter.default))


def mslc(*arguments: str) -> str:
    """What the command prints on standard output."""
    from msl.cli import main as mslc_main

    # A real file, since mslc redirects a script's prints by file descriptor.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as out:
        with redirect_stdout(out), redirect_stderr(io.StringIO()):
            mslc_main(arguments)
        out.seek(0)
        return out.read()


def describe_flags() -> dict[str, Description]:
    """Each spelling of each command's flags, and its positional arguments by number."""
    flags = {}
    for command in re.findall(r"(?m)^  (\w+) ", mslc("--help")):
        with patch.object(
            argparse.ArgumentParser, "format_help", autospec=True, return_value=""
        ) as format_help:
            mslc(command, "--help")
        parser = format_help.call_args.args[0]
        positional = [action for action in parser._actions if not action.option_strings]
        for action in parser._actions:
            for name in action.option_strings or [f"argument {positional.index(action) + 1}"]:
                flags[f"{command} {name}"] = {
                    "values": 1 if action.nargs is None else action.nargs,
                    "required": action.required,
                    "choices": None if action.choices is None else list(action.choices),
                }
    return flags


def write_inputs() -> None:
    """Writes the files that `JSON_COMMANDS` read into the working directory."""
    xml = mslc("compile", "allreduce_allpairs", "--ranks", "2")
    Path("good.xml").write_text(xml, encoding="utf-8")
    Path("faulty.xml").write_text(xml.replace('hasdep="1"', 'hasdep="0"'), encoding="utf-8")
    Path("job.toml").write_text(JOB, encoding="utf-8")
    Path("failing.toml").write_text(JOB.replace("tp = 4", "tp = 3"), encoding="utf-8")
    mslc("emulate", "good.xml", "--size", "4K", "--save", "arrays")


def json_keys(command: str) -> list[str]:
    printed = mslc(*command.split(), "--json")
    if not printed:
        raise RuntimeError(f"`mslc {command} --json` printed no result")
    return key_paths(json.loads(printed))


def key_paths(value: Any, prefix: str = "") -> list[str]:
    """The path of every key in `value`, such as `.rows[].bytes`."""
    paths = set()
    if isinstance(value, list):
        for item in value:
            paths.update(key_paths(item, f"{prefix}[]"))
    elif isinstance(value, dict):
        for key, item in value.items():
            path = f"{prefix}.*" if prefix.endswith(KEYED_BY_DATA) else f"{prefix}.{key}"
            paths.update([path, *key_paths(item, path)])
    return sorted(paths)


def documented_codes(checkout: Path) -> list[str]:
    """The codes in the manual's tables, in the columns headed Error, Warning or Finding."""
    codes = set()
    for page in (checkout / "docs").glob("*.md"):
        for table in re.findall(r"(?m)(?:^\|.*\n)+", page.read_text(encoding="utf-8")):
            rows = (line.split("|") for line in table.splitlines())
            for heading, *cells in zip(*rows, strict=False):
                if re.match(r" (Error|Warning|Finding)\b", heading):
                    codes.update(re.findall(r"`([a-z-]+)`", " ".join(cells)))
    return sorted(codes)


def surface_text(checkout: Path) -> str:
    """JSON with a line for each entry, so that two releases are easy to compare."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        keys = {command: json_keys(command) for command in JSON_COMMANDS}
    sections: dict[str, dict[str, Any]] = {
        "names": describe_names(),
        "flags": describe_flags(),
        "json": keys,
    }
    parts = [f'"codes": {json.dumps(documented_codes(checkout))}']
    for title, entries in sections.items():
        lines = (f"  {json.dumps(key)}: {json.dumps(entry)}" for key, entry in entries.items())
        parts.append(f'"{title}": {{\n' + ",\n".join(lines) + "\n}")
    return "{\n" + ",\n".join(parts) + "\n}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="a checkout of the released commit")
    checkout = parser.parse_args().checkout.resolve()
    if not (checkout / "msl" / "__init__.py").is_file():
        parser.error(f"{checkout} is not a checkout of msl")
    sys.path.insert(0, str(checkout))
    print(surface_text(checkout))


if __name__ == "__main__":
    main()
