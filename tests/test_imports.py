"""Imports point down the table of packages in docs/architecture.md."""

import ast
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import networkx
import pytest

import msl

ROOT = Path(__file__).resolve().parents[1]
FRONT = "__init__", "__main__"


def rows_by_package():
    text = (ROOT / "docs" / "architecture.md").read_text()
    table = text.partition("| Package | Job |")[2].partition("\n\n")[0]
    cells = re.findall(r"(?m)^\| (.*?) \|", table)
    return {name: row for row, cell in enumerate(cells) for name in re.findall(r"`(\w+)[/.]", cell)}


def imported_packages(source):
    """A name taken from `msl` itself counts for the package that defines it."""
    for node in ast.walk(ast.parse(source)):
        modules = []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module == "msl":
            modules = [home_of(alias.name) for alias in node.names if alias.name != "__version__"]
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            modules = [node.module]
        yield from (module.split(".")[1] for module in modules if module.startswith("msl."))


def home_of(name):
    return getattr(msl, name).__module__ if name in msl.__all__ else f"msl.{name}"


def not_downward(package, source, rows):
    others = set(imported_packages(source)) - {package}
    return sorted(other for other in others if rows[other] <= rows[package])


def test_imports_point_down_the_table():
    rows, wrong, seen = rows_by_package(), {}, set()
    for base, folder in (ROOT / "msl", "."), (ROOT, "algorithms"), (ROOT, "topologies"):
        for path in (base / folder).rglob("*.py"):
            package = path.relative_to(base).parts[0].removesuffix(".py")
            if package not in FRONT:
                seen.add(package)
                if others := not_downward(package, path.read_text(), rows):
                    wrong[str(path.relative_to(ROOT))] = others
    assert wrong == {}
    assert seen == set(rows)


def test_upward_and_sideways_imports_are_found():
    source = "import msl.ir\nfrom msl import load_program\ndef f():\n from msl.bounds import cuts"
    assert not_downward("lang", source, rows_by_package()) == ["bounds", "loader"]


def modules_and_imports():
    """Each module of msl, with those that it imports anywhere: late and for types alone too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
        for path in (ROOT / "msl").rglob("*.py")
    }
    return {name: imported_modules(path.read_text(), paths) for name, path in paths.items()}


def imported_modules(source, known):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            found.update(member if member in known else node.module for member in members)
    # `msl` itself imports nothing until a name is asked of it.
    return found & set(known) - {"msl"}


def circles(imports):
    groups = networkx.strongly_connected_components(networkx.DiGraph(imports))
    return sorted(sorted(group) for group in groups if len(group) > 1)


def test_no_files_import_each_other_in_a_circle():
    assert circles(modules_and_imports()) == []


def test_a_circle_through_a_late_import_is_found():
    sources = {"msl.a": "from msl import b", "msl.b": "def f():\n from msl.a import x", "msl.c": ""}
    imports = {name: imported_modules(source, sources) for name, source in sources.items()}
    assert circles(imports) == [["msl.a", "msl.b"]]


def test_only_the_modules_that_model_msccl_import_its_back_end():
    importers = {
        name
        for name, imported in modules_and_imports().items()
        if not name.startswith("msl.backends.msccl")
        and any(other.startswith("msl.backends.msccl") for other in imported)
    }
    assert importers == {
        "msl.backends.registry",
        "msl.emulator.groups.cluster",
        "msl.simulator.fifo",
        "msl.simulator.one_sided",
        "msl.simulator.plan_tasks",
        "msl.simulator.textbook",
    }


@pytest.mark.parametrize("name", ["msl.msl", "msl.tests", "msl.tools", "msl.docs"])
def test_a_checkout_adds_only_the_algorithms_and_the_machines_to_the_package(name):
    assert find_spec("msl.algorithms") and find_spec("msl.topologies")
    assert find_spec(name) is None


def test_tools_import_no_tests():
    for path in (ROOT / "tools").rglob("*.py"):
        assert not re.search(r"(?m)^\s*(from|import) tests\b", path.read_text()), path


def test_compiling_xml_starts_without_what_other_commands_need():
    code = "import sys, msl.cli; msl.cli.main(['compile', '-q', 'allreduce_ring']); "
    code += "print(*sys.modules, file=sys.stderr)"
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    )
    loaded = set(done.stderr.split())
    assert "msl.backends.msccl.compiler.scheduler" in loaded
    unneeded = {"msl.emulator", "msl.simulator", "msl.backends.mscclpp.plan", "networkx", "scipy"}
    unneeded |= {"msl.ir.dataflow", "msl.topology.nvidia_smi", "msl.topology.rocm_smi"}
    unneeded |= {"msl.topology.subsets", "msl.backends.msccl.verifier.recognition", "json"}
    assert loaded & unneeded == set()
