"""The public functions of synthesis. They check their arguments before they import a solver."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msl.backends.registry import target_named
from msl.support import console as bars
from msl.support.arguments import public_call
from msl.support.deadline import Deadline
from msl.support.units import checked_integer
from msl.synthesis import arguments
from msl.synthesis.result import Frontier, Synthesized
from msl.topology import Topology
from msl.topology.load import MachineLike, as_topology

if TYPE_CHECKING:
    from msl.synthesis.methods import Synthesis

_CHUNKS_ON_THE_FRONTIER = {"allgather": 6, "alltoall": 6, "broadcast": 12}


@public_call
def synthesize(
    collective: str,
    topology: MachineLike,
    *,
    nodes: int = 1,
    target: str = "msccl",
    method: str | None = None,
    chunks: int | None = None,
    steps: int | None = None,
    rounds: int | None = None,
    root: int = 0,
    time_limit: float | None = None,
    pcie: bool = False,
    seed: int = 0,
    progress: bool = False,
) -> Synthesized:
    """Finds an algorithm. `method` is exact, trees, greedy or flow; by default msl chooses.

    `steps` or `rounds` ask for the exact method. Counts that are left out are chosen to suit
    `target`. After `time_limit` seconds the best so far is returned. Raises MslError with the code
    `impossible` if no schedule has the counts, and `out-of-time` if there is no answer yet.
    """
    topology = as_topology(topology, nodes)
    name = arguments.checked_collective(collective, topology)
    method = arguments.checked_method(name, method, steps is not None or rounds is not None)
    counts = arguments.checked_counts(name, topology.ranks, chunks, steps, rounds)
    with _synthesis(name, topology, target, root, time_limit, pcie, seed, progress) as synthesis:
        return synthesis.run(method, counts)


@public_call
def frontier(
    collective: str,
    topology: MachineLike,
    *,
    nodes: int = 1,
    chunks: int | None = None,
    steps: int | None = None,
    root: int = 0,
    time_limit: float | None = None,
    pcie: bool = False,
    progress: bool = False,
) -> Frontier:
    """The exact method's best trades of steps for bandwidth, with at most `chunks` and `steps`.

    `chunks` defaults to 6 for each source, and to 12 for a broadcast or reduce.
    """
    topology = as_topology(topology, nodes)
    name = arguments.checked_collective(collective, topology)
    limits = arguments.checked_counts(name, topology.ranks, chunks, steps, None)
    with _synthesis(name, topology, "msccl", root, time_limit, pcie, 0, progress) as synthesis:
        usual = _CHUNKS_ON_THE_FRONTIER[synthesis.problem.kind]
        return synthesis.frontier(limits.chunks or usual, limits.steps)


@contextmanager
def _synthesis(
    name: str,
    topology: Topology,
    target: str,
    root: int,
    time_limit: float | None,
    pcie: bool,
    seed: int,
    show_progress: bool,
) -> Iterator["Synthesis"]:
    root, seconds = arguments.checked_root(name, root), arguments.checked_seconds(time_limit)
    runtime, seed = target_named(target), checked_integer(seed, "seed")
    arguments.require_extra()
    from msl.synthesis.methods import Synthesis
    from msl.synthesis.problem import Problem

    kind, repeats = arguments.COPIES_OF[name], 2 if name == "allreduce" else 1
    with bars.progress(f"synthesizing {name}", None, show_progress) as advance:
        deadline = Deadline(seconds)
        yield Synthesis(
            name,
            Problem(kind, topology, runtime, root, bool(pcie), seed, deadline, advance, repeats),
        )
