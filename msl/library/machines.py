"""Chooses an algorithm's machine, rings and order of ranks, and explains what cannot work there."""

from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import permutations
from types import TracebackType

from msl import MslError, Program, Topology, fully_connected
from msl.diagnostics import bad_call, plural, spans, warning
from msl.ir import Collective
from msl.ir.columns import filled, ints
from msl.ir.trace import DefaultProtocol, Moves, Sites, Trace
from msl.lang.program import add_warning, site_of
from msl.library.names import library_algorithm, library_names
from msl.support.units import checked_integer
from msl.topology import disjoint_rings
from msl.topology.load import as_topology

DEFAULT_LL = DefaultProtocol("LL")
DEFAULT_LL128 = DefaultProtocol("LL128")

_looking_for_others = ContextVar("looking_for_others", default=False)

_FIRST_CHECKED_LINKS = 128
_MAX_CHECKED_STATEMENTS = 1 << 16

early_check: ContextVar[Callable[[Trace], None] | None] = ContextVar("early_check", default=None)
"""Given the beginning of a large library program, raises MslError if its end cannot matter."""


def machine(topology: Topology | None, ranks: int | None, default_ranks: int = 8) -> Topology:
    """`topology`, or else `ranks` fully connected ranks."""
    if topology is None:
        return fully_connected(default_ranks if ranks is None else ranks)
    topology = as_topology(topology)
    if ranks is not None and ranks != topology.ranks:
        problem = f"ranks is {ranks}, but {topology.name} has {plural(topology.ranks, 'rank')}"
        raise bad_call("rank-mismatch", problem, "give one of the two")
    return topology


def cluster(
    topology: Topology | None, nodes: int | None, gpus_per_node: int | None
) -> tuple[Topology, list[list[int]]]:
    """For algorithms with two levels: the machine, and each node's ranks.

    `nodes` joins that many copies of a topology, unless `nodes` x `gpus_per_node` is already its
    size. One that does not know its nodes is cut into them, by default in two. Without a topology
    there are 2 nodes of 8 GPUs, all linked.
    """
    for name, value in ("nodes", nodes), ("gpus_per_node", gpus_per_node):
        if value is not None:
            checked_integer(value, name, minimum=1)
    if topology is None:
        gpus_per_node = gpus_per_node or 8
        topology = fully_connected((nodes or 2) * gpus_per_node)
        topology.node_count = nodes or 2
    topology = machine(topology, None)
    if nodes and nodes * (gpus_per_node or 0) != topology.ranks:
        topology = topology.joined(nodes)
    ranks = topology.ranks
    groups = [list(node) for node in topology.node_ranks or ()]
    size = gpus_per_node or (len(groups[0]) if groups else max(1, ranks // 2))
    if len(groups) <= 1:
        groups = [list(range(ranks)[first : first + size]) for first in range(0, ranks, size)]
    if {len(group) for group in groups} != {size}:
        sizes = [n for n in range(1, ranks + 1) if ranks % n == 0]
        sizes = sizes if topology.node_count in (None, 1) else [len(groups[0])]
        problem = f"the {plural(ranks, 'rank')} of {topology.name} do not form nodes of {size}"
        raise bad_call("rank-mismatch", problem, f"gpus_per_node can be {spans(sizes)}")
    return topology, groups


class _LibraryProgram(Program):
    """A Program whose error for a missing link names the algorithms that work without it."""

    _links = 0

    def _check_link(self, src: int, dst: int) -> None:
        """Also runs the early check each time that the links double, while that costs little."""
        super()._check_link(src, dst)
        self._links = links = self._links + 1
        is_due = links >= _FIRST_CHECKED_LINKS and links.bit_count() == 1
        is_due &= self._recording.statements <= _MAX_CHECKED_STATEMENTS
        if is_due and early_check.get():
            moves, sites, _ = self._recording.freeze(self._memory.stores, self._unset_is_label)
            self._check_early(moves, sites)

    def will_send(self, rank: int, peers: list[int]) -> None:
        """Shows the early check some links that a large program uses only near its end."""
        if self.topology.ranks >= _FIRST_CHECKED_LINKS:
            zeros = filled(len(peers), 0)
            moves = Moves(*[zeros] * len(Moves.fields))  # type: ignore[arg-type]
            moves = moves.replace(src_rank=zeros + rank, dst_rank=ints(peers))
            self._check_early(moves, Sites([None], ints([0])))

    def _check_early(self, moves: Moves, sites: Sites) -> None:
        if (check := early_check.get()) and not _looking_for_others.get():
            settings = self.name, self.collective, moves, sites, str(self.protocol), self.instances
            check(Trace(*settings, topology=self.topology, site=self._site))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        super().__exit__(kind, error, traceback)
        if error is None and not _looking_for_others.get():
            self._warn_of_pcie()
        if not isinstance(error, MslError) or error.code != "no-link" or _looking_for_others.get():
            return
        [missing] = error.diagnostics
        remedy = f"no other {self.collective.name} of the library fits either; add that link"
        if others := _others_that_work(self.name, self.collective, self.topology):
            remedy = f"on this topology, use {' or '.join(others)}"
        raise MslError(missing._replace(details=(*missing.details, remedy))) from None

    def _warn_of_pcie(self) -> None:
        """Warns of transfers over PCIe, which a real machine uses where it has no fast link."""
        topology = self.topology
        first = (topology.node_ranks or [()])[0]
        receivers = self._memory.receivers
        used = [(src, dst) for src, dst in permutations(first, 2) if dst in receivers[src]]
        slow = [pair for pair in used if not topology.is_fast(*pair)]
        if slow and any(topology.is_fast(*pair) for pair in permutations(first, 2)):
            message = (
                f"{len(slow)} of the {len(used)} connections inside a node go over PCIe, such as "
                f"from rank {slow[0][0]} to rank {slow[0][1]}"
            )
            remedy = "the ring and chain algorithms keep to the fast links where those form a ring"
            self._warnings.append(warning("uses-pcie", message, self._site, remedy))


# A partial has no frame, so diagnostics point at the algorithm's own `with` line.
library_program = partial(_LibraryProgram, stage_input=True)
"""A Program that may work in its out-of-place input."""


def _collective_of(algorithm: str) -> str:
    if algorithm.startswith("reduce_scatter_"):
        return "reduce_scatter"
    return algorithm.partition("_")[0]


def _others_that_work(name: str, collective: Collective, topology: Topology) -> list[str]:
    """The library's other algorithms for this collective that can be built on `topology`."""
    root = {} if collective.root is None else {"root": collective.root}
    working = []
    token = _looking_for_others.set(True)
    try:
        for other in library_names():
            if other != name and _collective_of(other) == collective.name:
                with suppress(MslError):
                    library_algorithm(other)(topology=topology, **root)
                    working.append(other)
    finally:
        _looking_for_others.reset(token)
    return working


def machine_and_rings(
    topology: Topology | None, ranks: int | None, rings: int | None, instances: int, laps: int = 2
) -> tuple[Topology, list[list[int]]]:
    """Returns the machine, and the order of the ranks in each of `rings` rings that share no link.

    By default there is one ring if no topology is given, and otherwise as many as fit the default
    targets when the data goes `laps` times round each.
    """
    if rings is not None:
        rings = checked_integer(rings, "rings", minimum=1)
    chosen = machine(topology, ranks)
    max_rings = rings or _rings_that_fit(
        chosen.ranks, checked_integer(instances, "instances", minimum=1), laps
    )
    searches = chosen.ranks > 1 and (topology is not None or rings not in (None, 1))
    if not (found := _rings_if_any(chosen, max_rings) if searches else []):
        # If this is no ring, the attempt to use it names a missing link and what works instead.
        return chosen, [list(range(chosen.ranks))]
    if rings is not None and len(found) < rings:
        problem = f"rings is {rings}, but {chosen.name} gives only {plural(len(found), 'ring')}"
        raise bad_call("bad-argument", problem, f"use rings={len(found)}")
    return chosen, found


def channel_of(number: int, rings: list[list[int]]) -> int | None:
    """The channel of ring `number`: each ring has its own, and the compiler places a lone one."""
    return number if len(rings) > 1 else None


def in_ring_order(topology: Topology, node_ranks: list[list[int]]) -> list[list[int]]:
    """Each node's ranks, all in the order of a ring in the first node, on fast links if it can."""
    first = node_ranks[0]
    for linked in topology.is_fast, topology.link:
        links = [[int(src != dst and bool(linked(src, dst))) for src in first] for dst in first]
        if found := _rings_if_any(Topology("node", links), 1):
            return [[node[place] for place in found[0]] for node in node_ranks]
    return node_ranks


def warn_of_dropped_rings(program: Program, rings: int, laps: int = 2) -> None:
    """Warns if the default number of `rings` is lower than it would be with one instance."""
    topology, instances = program.topology, program.instances
    if instances == 1 or rings < _rings_that_fit(topology.ranks, instances, laps):
        return
    available = len(_rings_if_any(topology, _rings_that_fit(topology.ranks, 1, laps)))
    if rings < available:
        message = (
            f"{instances} instances leave room for only {rings} of the {available} rings, "
            "so some links stay idle"
        )
        most = _rings_that_fit(topology.ranks, available, laps)
        remedy = f"use at most {plural(most, 'instance')}, or choose with rings="
        add_warning(program, warning("dropped-rings", message, site_of(program), remedy))


def _rings_that_fit(ranks: int, instances: int, laps: int) -> int:
    from msl.backends.room import copies_that_fit  # late, as it loads the compiler

    return max(1, copies_that_fit(ranks, laps * (ranks - 1)) // instances)


def _rings_if_any(topology: Topology, max_rings: int) -> list[list[int]]:
    try:
        return disjoint_rings(topology, max_rings)
    except MslError as error:
        if error.code != "no-link":
            raise
        return []


def chain_from(topology: Topology, root: int, inwards: bool = False) -> list[int]:
    """All ranks along links that lead away from `root`, or, if `inwards`, towards it."""
    try:
        ring = disjoint_rings(topology, 1)[0]
    except MslError as error:
        if error.code != "no-link":
            raise
        return _walk(topology, root, inwards)
    return _starting_at(ring[::-1] if inwards else ring, root)


def tree_order(topology: Topology, root: int) -> list[int]:
    """For 2^k ranks, an order in which a binomial tree joins ranks that differ in one bit."""
    ranks = range(topology.ranks)
    if topology.ranks.bit_count() == 1:
        return [rank ^ root for rank in ranks]
    return _starting_at(list(ranks), root)


def _starting_at(ring: list[int], first: int) -> list[int]:
    start = ring.index(first)
    return ring[start:] + ring[:start]


def _walk(topology: Topology, root: int, inwards: bool) -> list[int]:
    """Builds a chain greedily, for a line or an odd mesh, which has a chain but no ring.

    At a dead end it takes an unlinked rank, so that the algorithm reports the missing link.
    """
    neighbours = topology.sources if inwards else topology.destinations
    chain = [root]
    left = set(range(topology.ranks)) - {root}
    while left:
        chain.append(min(left.intersection(neighbours(chain[-1])) or left))
        left.remove(chain[-1])
    return chain
