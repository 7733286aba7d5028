"""Reads a folder of published MSCCL++ plans, whose README.md lists each with its errors."""

import lzma
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

LARGE_FILE_BYTES = 1 << 20
"""Plans over this size are left to the benchmark, to keep the tests quick."""


class ListedPlan(NamedTuple):
    """A plan's file, with the codes of the errors and conditions that the README lists for it."""

    path: Path
    errors: set[str]
    conditions: set[str]

    def read(self) -> bytes:
        return read_plan_file(self.path)


def read_plan_file(path: Path) -> bytes:
    return lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes()


def published_plans(folder: Path) -> Iterator[ListedPlan]:
    for name, _, _, _, outcome, reason in _table_rows(folder, columns=6):
        needs = re.search(r"Needs: ([^.]*)", reason)
        conditions = {words.replace(" ", "-") for words in needs[1].split(", ")} if needs else set()
        yield ListedPlan(folder / name, _error_codes(outcome), conditions)


def trap_plans(folder: Path) -> Iterator[ListedPlan]:
    """The small plans that each show one trap of the executor. No conditions are listed."""
    for name, outcome, _, _ in _table_rows(folder, columns=4):
        yield ListedPlan(folder / "handmade" / name, _error_codes(outcome), set())


def _table_rows(folder: Path, columns: int) -> Iterator[list[str]]:
    for line in (folder / "README.md").read_text().splitlines():
        cells = [cell.strip(" `*") for cell in line.split("|")[1:-1]]
        if len(cells) == columns and ".json" in cells[0]:
            yield cells


def _error_codes(outcome: str) -> set[str]:
    words = outcome.removesuffix(" (skew)").replace("result", "wrong-result")
    return set(words.split(", ")) - {"ok"}
