"""Progress bars, shown only on a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress(what: str, total: int | None, shown: bool = True) -> Iterator[Callable[[int], object]]:
    """Gives a function that advances the bar by a number of units."""
    if not (shown and sys.stderr and sys.stderr.isatty()):
        yield lambda units: None
        return
    from tqdm import tqdm

    with tqdm(desc=what, total=total, leave=False, delay=0.3, unit="") as bar:
        yield bar.update
