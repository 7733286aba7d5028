"""Aligned tables, and progress bars that show only on a terminal."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

in_command = ContextVar("in_command", default=False)
"""Whether `mslc` is the caller, for which wrong flags end the process as argparse has it."""


def table_text(rows: Sequence[Sequence[str]], alignment: str) -> str:
    """Rows as aligned columns. `alignment` has `<` (left) or `>` (right) for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, alignment, widths, strict=True)).rstrip()
        for row in rows
    )
    return "\n".join(lines)


@contextmanager
def progress(what: str, total: int | None, shown: bool = True) -> Iterator[Callable[[int], object]]:
    """Shows a progress bar, and yields a function that advances it by a number of units."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda units: None
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=total, leave=False, delay=0.3, unit="") as bar:
        yield bar.update
