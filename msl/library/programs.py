"""Chooses an algorithm's machine, and explains what cannot work on it."""

from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import TracebackType

from msl import MslError, Program, Topology, fully_connected
from msl.diagnostics import bad_call, plural
from msl.quantities import whole_number

_looking_for_others = ContextVar("looking_for_others", default=False)


def machine(topology: Topology | None, ranks: int | None, default_ranks: int = 8) -> Topology:
    """`topology`, or else `ranks` fully connected ranks."""
    if topology is None:
        return fully_connected(default_ranks if ranks is None else ranks)
    if not isinstance(topology, Topology):
        raise bad_call("bad-argument", f"topology must be a Topology, not {topology!r}")
    if ranks is not None and ranks != topology.ranks:
        problem = f"ranks is {ranks}, but {topology.name} has {plural(topology.ranks, 'rank')}"
        raise bad_call("rank-mismatch", problem, "give one of the two")
    return topology


def cluster(
    topology: Topology | None, nodes: int | None, gpus_per_node: int | None
) -> tuple[Topology, list[list[int]]]:
    """For algorithms with two levels: the machine, and each node's ranks.

    A topology of one node is copied `nodes` times; one that does not know its nodes is cut into
    them. Without a topology there are 2 nodes of 8 GPUs, all linked.
    """
    for name, value in ("nodes", nodes), ("gpus_per_node", gpus_per_node):
        if value is not None:
            whole_number(value, name, least=1)
    topology = machine(topology, None, (nodes or 2) * (gpus_per_node or 8))
    if topology.node_count == 1 and nodes and gpus_per_node in (None, topology.ranks):
        topology = topology.joined(nodes)
    groups = [list(ranks) for ranks in topology.node_ranks or ()]
    if not groups or (len(groups) == 1 and gpus_per_node):
        size = gpus_per_node or max(1, topology.ranks // (nodes or 2))
        groups = [list(range(topology.ranks)[r : r + size]) for r in range(0, topology.ranks, size)]
    sizes = {len(group) for group in groups}
    if len(sizes) > 1 or nodes not in (None, len(groups)) or gpus_per_node not in (None, *sizes):
        problem = f"the {plural(topology.ranks, 'rank')} of {topology.name} do not form such nodes"
        remedy = "nodes must be equal, and nodes x gpus_per_node must be the number of ranks"
        raise bad_call("rank-mismatch", problem, remedy)
    return topology, groups


class _LibraryProgram(Program):
    """If a link is missing, it names the algorithms that need none such."""

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if not isinstance(error, MslError) or error.code != "no-link" or _looking_for_others.get():
            return
        [missing] = error.diagnostics
        remedy = f"no other {self.collective.name} of the library fits either; add that link"
        if others := _others_that_work(self.name, self.collective.name, self.topology):
            remedy = f"on this topology, use {' or '.join(others)}"
        raise MslError(missing._replace(details=(*missing.details, remedy))) from None


# A partial has no frame, so diagnostics point at the algorithm's own `with` line.
library_program = partial(_LibraryProgram, stage_input=True)
"""A Program that may work in its out-of-place input."""


def _others_that_work(name: str, collective: str, topology: Topology) -> list[str]:
    from msl.loader import library_algorithm, library_names

    token, working = _looking_for_others.set(True), []
    try:
        for other in library_names():
            if other != name and other.startswith(f"{collective}_"):
                with suppress(MslError):
                    built = library_algorithm(other)(topology=topology)
                    working += [other] * bool(built and built.collective.name == collective)
    finally:
        _looking_for_others.reset(token)
    return working
