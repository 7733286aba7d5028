"""Checks what synthesis is asked for, before any solver is imported."""

from importlib.util import find_spec
from numbers import Real
from typing import NamedTuple

from msl.bounds.lower_bound import check_topology
from msl.diagnostics import Diagnostic, MslError, bad_call, plural
from msl.ir.collectives import COLLECTIVES, collective_called
from msl.support.units import checked_integer
from msl.topology import Topology

COPIES_OF = {
    "allgather": "allgather",
    "reduce_scatter": "allgather",
    "allreduce": "allgather",
    "alltoall": "alltoall",
    "broadcast": "broadcast",
    "reduce": "broadcast",
}
"""The collective that each is made of, played forwards, backwards or both."""

METHODS = "exact", "trees", "greedy", "flow"
_MAX_CHUNKS = 4095
_MAX_TRANSFERS = 1 << 22
_PACKAGES = {"scipy": "scipy", "pysat": "python-sat"}


class Counts(NamedTuple):
    """The chunks, steps and rounds that are asked for. None leaves a count to the method.

    For an allreduce they are those of one half: the reduce-scatter, or the allgather.
    """

    chunks: int | None
    steps: int | None
    rounds: int | None


def require_extra() -> None:
    """Raises MslError if the solvers are not installed."""
    if missing := [package for module, package in _PACKAGES.items() if not find_spec(module)]:
        message = f"synthesis needs {' and '.join(missing)}, from msl's `synth` extra"
        remedy = f"in msl's checkout: pip install '.[synth]'; or: pip install {' '.join(missing)}"
        raise MslError(Diagnostic("missing-extra", message, None, (remedy,)))


def checked_collective(collective: object, topology: Topology) -> str:
    kind = collective_called(collective) if isinstance(collective, str) else None
    if kind is None or kind.name not in COPIES_OF:
        problem = f"msl cannot synthesize {collective!r}; use {', '.join(COPIES_OF)}"
        raise bad_call("bad-argument", problem)
    check_topology(topology)
    return kind.name


def checked_root(collective: str, root: object) -> int:
    number = checked_integer(root, "root")
    if number and COPIES_OF[collective] != "broadcast":
        raise bad_call("bad-argument", f"{collective} has no root")
    return number


def checked_seconds(time_limit: object) -> float | None:
    if time_limit is None:
        return None
    if not isinstance(time_limit, Real) or not float(time_limit) >= 0:
        raise bad_call("bad-argument", f"the time limit must be seconds, not {time_limit!r}")
    return float(time_limit)


def checked_method(collective: str, method: object, fixes_steps: bool) -> str | None:
    """The method to use, or None if msl is to choose one."""
    if method is None:
        return "exact" if fixes_steps else None
    unsuited = "trees" if collective == "alltoall" else "flow"
    usable = [name for name in METHODS if name != unsuited]
    if method not in usable:
        problem = f"the method for {collective} is one of {', '.join(usable)}, not {method!r}"
        raise bad_call("bad-argument", problem)
    if fixes_steps and method != "exact":
        raise bad_call(
            "bad-argument", f"only the exact method takes steps and rounds, not {method}"
        )
    return str(method)


def checked_counts(
    collective: str, ranks: int, chunks: object, steps: object, rounds: object
) -> Counts:
    """The user's counts, which for an allreduce are divided between its halves."""
    units = (ranks, 2, 2) if collective == "allreduce" else (1, 1, 1)
    counts: list[int | None] = []
    for value, unit, what in zip((chunks, steps, rounds), units, Counts._fields, strict=True):
        number = None if value is None else checked_integer(value, what, minimum=1)
        if number and number % unit:
            raise bad_call(
                "bad-argument",
                f"the {what} of this allreduce must be a multiple of {unit}, not {number}",
                f"it is a reduce-scatter and then an allgather among {plural(ranks, 'rank')}",
            )
        counts.append(None if number is None else number // unit)
    each = Counts(*counts)
    if each.steps and each.rounds and each.rounds < each.steps:
        problem = f"a step takes at least one round, so {steps} steps cannot have {rounds}"
        raise bad_call("bad-argument", problem)
    if each.chunks:
        _check_chunks(collective, ranks, each.chunks, units[0])
    return each


def _check_chunks(collective: str, ranks: int, chunks: int, unit: int) -> None:
    COLLECTIVES[collective](ranks, chunks * unit)  # raises if the language allows no such buffer
    if chunks > _MAX_CHUNKS or (
        COPIES_OF[collective] != "broadcast" and chunks * ranks**2 > _MAX_TRANSFERS
    ):
        problem = f"{chunks * unit:,} chunks among {ranks:,} ranks are too many to search over"
        raise bad_call("limit", problem, "ask for fewer chunks, and use more instances")
