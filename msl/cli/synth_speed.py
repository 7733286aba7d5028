"""Predicts the speed of a synthesized file, and finds the instances that fill its links.

Synthesis knows only the load on links. A threadblock moves far less than a fast link carries, so a
file that is optimal by link load can still be several times slower than the stock library.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msl.diagnostics import MslError, plural
from msl.pipeline import Compiled, executable_of
from msl.simulator.evidence import Comparison
from msl.simulator.predict import ELEMENT_BYTES, Simulator
from msl.support.units import format_size
from msl.synthesis import Synthesized
from msl.synthesis.result import phases_of

_LARGE_SIZE = 128 << 20
_MAX_INSTANCES = 32
_WORTHWHILE_GAIN = 1.05
_NEAR_LINK_LOAD = 0.9
_MAX_TRANSFERS = 1 << 16
"""Over all instances. A larger file takes longer to simulate than it took to find."""


class TimedFile(NamedTuple):
    """A compiled file with its prediction at one large size, in GB/s."""

    compiled: Compiled
    instances: int
    size: int
    algbw: float
    limit: str
    comparison: Comparison

    @property
    def max_bytes(self) -> int | None:
        return executable_of(self.compiled).signature.max_bytes

    def as_json(self) -> dict[str, object]:
        speedup, basis = self.comparison
        facts = {"bytes": self.size, "algbw": self.algbw, "limit": self.limit}
        return {**facts, "speedup": speedup, "basis": basis}


def timed_file(result: Synthesized, compiled: Compiled, instances: int) -> TimedFile | None:
    """The prediction near the largest size that the file admits; None if there can be none."""
    if _transfers(result) * instances > _MAX_TRANSFERS:
        return None
    executable = executable_of(compiled)
    signature = executable.signature
    try:
        simulator = Simulator(executable, result.topology)
        size = signature.max_bytes or _LARGE_SIZE
        size = max(min(size, _LARGE_SIZE), signature.min_bytes)
        unit = ELEMENT_BYTES * simulator.chunks_in_size
        size = size // unit * unit
        prediction = simulator.predict(size) if size else None
    except MslError:  # the file is still sound
        return None
    if prediction is None or prediction.algbw is None:
        return None
    comparison = simulator.compare(size)
    return TimedFile(compiled, instances, size, prediction.algbw, prediction.limit, comparison)


def faster_files(
    result: Synthesized, first: TimedFile, compile_with: Callable[[int], Compiled]
) -> Iterator[TimedFile]:
    """Doubles the instances for as long as that gains enough, and brings no new warning."""
    best = first
    while best.algbw < _NEAR_LINK_LOAD * result.algbw:
        instances = 2 * best.instances
        if instances > _MAX_INSTANCES or _transfers(result) * instances > _MAX_TRANSFERS:
            return
        try:
            compiled = compile_with(instances)
        except MslError:  # past a limit of the target
            return
        if _warning_codes(compiled) - _warning_codes(first.compiled):
            return
        doubled = timed_file(result, compiled, instances)
        if doubled is None or doubled.algbw < _WORTHWHILE_GAIN * best.algbw:
            return
        yield (best := doubled)


def speed_lines(
    result: Synthesized, written: TimedFile | None, best: TimedFile | None
) -> Iterator[str]:
    """What the written file is predicted to reach, and what keeps it from the link load."""
    if written is None or best is None:
        yield "the file was not timed, and link load ignores the speed of threadblocks: it may need"
        yield "more --instances, which `mslc simulate` and `mslc tune` can tell"
        return
    speedup, basis = written.comparison
    ratio = "" if speedup is None else f", {speedup:.2f}x the baseline"
    where = f"at {format_size(written.size)} with {plural(written.instances, 'instance')}"
    yield f"predicted {where}: {written.algbw:.4g} GB/s{ratio}"
    if best.instances > written.instances:
        advice = f"--instances {best.instances} is predicted at {best.algbw:.4g} GB/s"
        if best.max_bytes and best.max_bytes != written.max_bytes:
            advice += f", but admits only sizes up to {format_size(best.max_bytes)}"
        yield advice
    elif written.algbw < _NEAR_LINK_LOAD * result.algbw:
        yield f"that is {written.algbw / result.algbw:.0%} of the link load; limit: {written.limit}"
    yield basis


def _transfers(result: Synthesized) -> int:
    return len(phases_of(result).endpoints()[0])


def _warning_codes(compiled: Compiled) -> set[str]:
    return {warning.code for warning in compiled.warnings}
