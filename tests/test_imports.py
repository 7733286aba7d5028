"""Imports point down the table of packages in docs/architecture.md."""

import ast
import re
from pathlib import Path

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
    source = "import msl.ir\nfrom msl import load_program\ndef f():\n from msl.compiler import sync"
    assert not_downward("verifier", source, rows_by_package()) == ["compiler", "loader"]
