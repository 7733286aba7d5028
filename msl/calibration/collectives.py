"""Works out which collective a run timed. Before 2025, nccl-tests did not print its name."""

import re
from collections.abc import Iterator, Sequence
from math import inf
from typing import NamedTuple

from msl.calibration.runs import Run
from msl.diagnostics import Diagnostic, warning
from msl.topology.timings_file import STOCK_COLLECTIVES

_ROUNDING = 0.0051
"""The most by which a printed bandwidth differs from the real one, below 1,000 GB/s."""
_CHECKED_OUT_OF_PLACE_ONLY = "alltoall", "sendrecv"


class _Columns(NamedTuple):
    """What the first columns of a table show of its collective."""

    is_divided: bool
    """Whether `count` is one rank's share of the size."""
    has_root: bool
    reduces: bool


_CANDIDATES = {
    _Columns(False, False, True): ("allreduce", "sendrecv"),
    _Columns(False, False, False): ("sendrecv",),
    _Columns(False, True, True): ("reduce",),
    _Columns(False, True, False): ("broadcast",),
    _Columns(True, False, True): ("reduce_scatter",),
    _Columns(True, False, False): ("allgather", "alltoall"),
    _Columns(True, True, False): ("gather", "scatter"),
}


def stock_collective(name: str) -> str | None:
    """The collective that a name such as `all_reduce_perf` or `AllReduce` means."""
    plain = re.sub(r"[-_]|perf(_mpi)?$", "", name.lower())
    return next((each for each in STOCK_COLLECTIVES if each.replace("_", "") == plain), None)


def name_collectives(
    runs: Sequence[Run], given: str | None, found: list[Diagnostic]
) -> Iterator[tuple[Run, str]]:
    """Each run of nccl-tests with its collective. `given` is the user's word, for unnamed runs.

    Raises MslError if a run is ambiguous, or if `given` fits none. Adds any guess to `found`.
    """
    likely = [_likely(run) for run in runs]
    is_given_likely = any(given in candidates for candidates in likely)
    if given and runs and not any(given in _possible(run) for run in runs):
        shown = runs[0].test or " or ".join(likely[0]) or "no known collective"
        raise runs[0].error(f"--collective says {given}, but the log shows {shown}")
    for run, candidates in zip(runs, likely, strict=True):
        if given and given in candidates:
            yield run, given
        elif given and not is_given_likely and given in _possible(run):
            message = f"this is taken for {given}, as told, though it looks like {candidates[0]}"
            found.append(warning("doubtful-log", message, run.site))
            yield run, given
        elif len(candidates) > 1:
            problem = f"the log does not say whether this is {' or '.join(candidates)}"
            raise run.error(problem, "name it with --collective")
        elif not candidates:
            message = f"this run is left out, as {run.test or 'it'} is no collective that msl times"
            found.append(warning("run-left-out", message, run.site))
        else:
            if not (_program(run) or run.confirmation):
                message = f"the log does not name this test; its columns show {candidates[0]}"
                found.append(Diagnostic("inferred", message, run.site, severity="note"))
            yield run, candidates[0]


def share_ranks(run: Run) -> int | None:
    """The number of ranks that the size is divided among, if the count is a share of it."""
    row = max(run.rows, key=lambda each: each.size)
    if not (row.elements and row.element_bytes):
        return None
    ranks = row.size // (row.elements * row.element_bytes)
    return ranks if ranks > 1 else None


def bus_ratio(run: Run) -> tuple[float, float]:
    """The bounds on busbw over algbw that their rounded values leave."""
    timings = (timing for row in run.rows for timing in row.timings.values())
    usable = [(each.algbw, each.busbw) for each in timings if 0 < each.busbw + each.algbw < inf]
    algbw, busbw = max(usable, default=(0.0, 0.0))
    slack = _ROUNDING * (10 if max(algbw, busbw) >= 1000 else 1)
    if algbw <= slack:
        return 0.0, inf
    return (busbw - slack) / (algbw + slack), (busbw + slack) / (algbw - slack)


def _program(run: Run) -> str | None:
    """The test's name, or else the one that the commands before it show."""
    named = {name for line in run.commands for name in re.findall(r"\b(\w+_perf)(?:_mpi)?\b", line)}
    return run.test or (named.pop() if len(named) == 1 else None)


def _possible(run: Run) -> tuple[str, ...]:
    """The collectives that the test's name, or else its first columns, leave open."""
    if run.test and run.test.removesuffix("_mpi").endswith("_perf"):
        name = stock_collective(run.test)
        return (name,) if name else ()
    row = max(run.rows, key=lambda each: each.size)
    has_root = row.root is not None and row.root >= 0
    columns = _Columns(share_ranks(run) is not None, has_root, row.op not in (None, "none"))
    if columns.is_divided and not has_root and row.op is None and _has_ratio_of_one(run):
        return ()  # hypercube_perf
    either = (columns.is_divided,) if row.element_bytes and row.elements else (False, True)
    return tuple(
        name for each in either for name in _CANDIDATES.get(columns._replace(is_divided=each), ())
    )


def _has_ratio_of_one(run: Run) -> bool:
    """Whether busbw is algbw, and clearly not the share of it that leaves each rank."""
    low, high = bus_ratio(run)
    return 1 - 1 / (share_ranks(run) or 1) < low <= 1 <= high


def _likely(run: Run) -> tuple[str, ...]:
    """The possible collectives, narrowed by each hint that leaves any."""
    candidates = _possible(run)
    for hinted in _hints(run):
        candidates = tuple(name for name in candidates if name in hinted) or candidates
    return candidates


def _hints(run: Run) -> Iterator[Sequence[str | None]]:
    if program := _program(run):
        yield [stock_collective(program)]
    low, high = bus_ratio(run)
    if low > 1:
        yield ["allreduce"]
    elif high < 4 / 3 and len(run.gpus) > 2:  # the ratio of an allreduce on three ranks
        yield ["sendrecv"]
    row = run.rows[-1]
    if row.op is None and run.columns and "#wrong" not in run.columns:
        # Old tests had headers of their own, and only alltoall's has a column that stays blank.
        yield ["alltoall" if "redop" in run.columns else "allgather"]
    if row.in_place and row.in_place.wrong is not None:
        yield [name for name in STOCK_COLLECTIVES if name not in _CHECKED_OUT_OF_PLACE_ONLY]
    elif row.out_of_place and row.out_of_place.wrong is not None:
        yield _CHECKED_OUT_OF_PLACE_ONLY
