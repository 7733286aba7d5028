"""Process groups whose ranks are all in one process, and the functions that make them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msl.diagnostics import bad_call, spans
from msl.emulator.groups.buffers import (
    ResultRows,
    ResultSlots,
    address,
    arrays_in,
    blocks_in,
    check_alike,
    copy_list_into,
    entries,
    flat,
    output_list,
    separate,
)
from msl.emulator.groups.cluster import (
    Cluster,
    Machines,
    Schedules,
    checked_ranks,
    current_rank,
    world,
)
from msl.emulator.groups.dispatch import CallRecord, Dispatcher
from msl.emulator.numerics import OPERATORS, Array, element_type, kind_of, operator_named
from msl.nccl.graphs import Nodes
from msl.nccl.machine import Machine, Path
from msl.nccl.settings import VERSION, check_size
from msl.support.arguments import public_call
from msl.support.units import checked_integer

GROUP_OPERATORS = (*OPERATORS, "avg")
TreeStructure = Iterable[Iterable[int]]


class ProcessGroup:
    """A communicator over some global `ranks`, which runs NCCL 2.19.3 or one of `schedules`.

    Every argument of a collective is a list with an item for each of `ranks`, and the first is
    filled. Options that are not given are those of `init_process_group`.
    """

    @public_call
    def __init__(
        self,
        ranks: Sequence[int],
        *,
        machine: Machines | None = None,
        env: Mapping[str, object] | None = None,
        schedules: Schedules | None = None,
        target: str | None = None,
    ) -> None:
        listed = checked_ranks(ranks)
        self._join(listed, world.cluster.with_options(listed, machine, env, schedules, target))

    def _join(self, ranks: list[int], cluster: Cluster) -> None:
        self._ranks = ranks
        self._cluster = cluster
        self._dispatcher = Dispatcher(cluster.machine_of(ranks), cluster)
        self._restructured: dict[Nodes, Dispatcher] = {}
        self.last_call: CallRecord | None = None
        """What ran the latest collective."""

    @property
    def ranks(self) -> list[int]:
        return list(self._ranks)

    @property
    def machine(self) -> Machine:
        return self._dispatcher.communicator.machine

    def size(self) -> int:
        return len(self._ranks)

    def rank(self) -> int:
        """The place in the group of the rank being impersonated; -1 if it is not a member."""
        return self._ranks.index(current_rank()) if current_rank() in self._ranks else -1

    def all_reduce(
        self,
        tensors: Any,
        op: object = "sum",
        tree_structure: TreeStructure | None = None,
        *,
        inplace: bool = True,
    ) -> None:
        """Overwrites each of `tensors` with the reduction of them all.

        `tree_structure` lists each node's global ranks. `inplace` matters to schedules alone.
        """
        op = operator_named(op, GROUP_OPERATORS)
        arrays = arrays_in(tensors, self.size(), "tensors")
        check_alike(arrays, "tensors[{}]")
        element_type(arrays[0].dtype)
        slots = ResultSlots(tensors, arrays, "tensors[{}]")
        buffers = [flat(array) for array in arrays]
        self.last_call = self._structured(tree_structure).all_reduce(buffers, op, inplace)
        slots.fill(buffers, None)

    def reduce_scatter(
        self, out: Any, lists: Any, op: object = "sum", *, inplace: bool | None = None
    ) -> None:
        """`out[r]` becomes the reduction over `j` of `lists[j][r]`.

        The call is in place if each `out[r]` is `lists[r][r]`, or if `inplace` says so.
        """
        op = operator_named(op, GROUP_OPERATORS)
        blocks = _blocks(lists, self.size(), sizes=True)
        element_type(blocks[0][0].dtype)
        own = [row[rank] for rank, row in enumerate(blocks)]
        filled = output_list(out, lists)
        separate(filled)
        slots = ResultSlots(filled, own, "out[{}]")
        if inplace is None:
            inplace = _coincide(map(address, slots.arrays), map(address, own))
        given = [[flat(block) for block in row] for row in blocks]
        results, self.last_call = self._dispatcher.reduce_scatter(given, op, inplace)
        slots.fill(results, kind_of(lists))
        copy_list_into(filled, out)

    def all_gather(self, out: Any, tensors: Any, *, inplace: bool | None = None) -> None:
        """`out[r][j]` becomes `tensors[j]`.

        The call is in place if each `tensors[r]` is `out[r][r]`, or if `inplace` says so.
        """
        arrays = arrays_in(tensors, self.size(), "tensors")
        check_alike(arrays, "tensors[{}]")
        filled = output_list(out, tensors)
        rows = ResultRows(filled, [arrays] * self.size())
        if inplace is None:
            places = (rows.address(r, r * array.nbytes, r) for r, array in enumerate(arrays))
            inplace = _coincide(places, map(address, arrays))
        results, self.last_call = self._dispatcher.all_gather(list(map(flat, arrays)), inplace)
        rows.fill(results, kind_of(tensors))
        copy_list_into(filled, out)

    def all_to_all(self, out: Any, lists: Any, *, inplace: bool | None = None) -> None:
        """`out[r][j]` becomes `lists[j][r]`, and the blocks may differ in size.

        The call is in place if `out` holds the very arrays of `lists`, or if `inplace` says so.
        """
        blocks = _blocks(lists, self.size(), sizes=False)
        rows = ResultRows(out, list(zip(*blocks, strict=True)))
        if inplace is None:
            places = (rows.address(rank, 0, 0) for rank in range(self.size()))
            inplace = _coincide(places, (address(row[0]) for row in blocks))
        given = [[flat(block) for block in row] for row in blocks]
        results, self.last_call = self._dispatcher.all_to_all(given, inplace)
        rows.fill(results, kind_of(lists))

    def _structured(self, tree_structure: TreeStructure | None) -> Dispatcher:
        """The dispatcher for a machine whose nodes hold the ranks that `tree_structure` lists."""
        if tree_structure is None:
            return self._dispatcher
        places = {rank: place for place, rank in enumerate(self._ranks)}
        try:
            held = [[places[r] for r in map(int, node) if r in places] for node in tree_structure]
        except (TypeError, ValueError):
            held = []
        nodes = tuple(tuple(node) for node in held if node)
        if sorted(place for node in nodes for place in node) != list(range(self.size())):
            wanted = f"a list of each node's ranks, with each of {spans(self._ranks)} once"
            raise bad_call("bad-argument", f"tree_structure must be {wanted}")
        if nodes not in self._restructured:
            machine = self._cluster.machine_of(self._ranks, nodes)
            self._restructured[nodes] = Dispatcher(machine, self._cluster)
        return self._restructured[nodes]

    def __repr__(self) -> str:
        return f"ProcessGroup({self._ranks})"


def group_in(cluster: Cluster, ranks: list[int]) -> ProcessGroup:
    """The group of `ranks`, which are checked already, with the options of `cluster`."""
    group = ProcessGroup.__new__(ProcessGroup)
    group._join(ranks, cluster)
    return group


def _blocks(lists: Any, ranks: int, sizes: bool) -> list[list[Array]]:
    """Returns each rank's block for each rank. With `sizes`, all must be equally large."""
    rows = enumerate(entries(lists, ranks, "lists"))
    blocks = [blocks_in(row, ranks, f"lists[{rank}]") for rank, row in rows]
    check_alike([row[0] for row in blocks], "lists[{}][0]", sizes)
    for rank, row in enumerate(blocks):
        check_alike(row, f"lists[{rank}][{{}}]", sizes)
    return blocks


def _coincide(places: Iterable[int | None], others: Iterable[int | None]) -> bool:
    """Whether two lists of addresses are equal, with none missing."""
    return all(a is not None and a == b for a, b in zip(places, others, strict=True))


@public_call
def init_process_group(
    backend: str = "nccl",
    world_size: int = 1,
    rank: int = 0,
    *,
    machine: Machines | None = None,
    ranks_per_node: int = 8,
    graph_dumps: Path = ".",
    env: Mapping[str, object] | None = None,
    schedules: Schedules | None = None,
    target: str | None = None,
) -> None:
    """Starts a world in which `rank` is impersonated. Later groups and meshes inherit the options.

    A group that `machine` does not describe looks in `graph_dumps` for a file named after its
    ranks, such as `ncclgraph_0_1_2_3.xml`, and without one takes the default machine.
    """
    if is_initialized():
        raise bad_call("bad-argument", "the world is initialized already; destroy it first")
    if str(backend).lower() != "nccl":
        raise bad_call("not-emulated", f"{backend} is not emulated, only NCCL {VERSION}")
    check_size(size := checked_integer(world_size, "world_size", 1))
    if checked_integer(rank, "rank", 0) >= size:
        raise bad_call("bad-argument", f"rank {rank} is out of range for a world_size of {size}")
    node_size = checked_integer(ranks_per_node, "ranks_per_node", 1)
    cluster = Cluster(ranks_per_node=node_size, graph_dumps=graph_dumps)
    world.cluster = cluster.with_options(range(size), machine, env, schedules, target)
    world.size, world.rank = size, int(rank)


@public_call
def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Ends the world. A group holds nothing that needs to be freed."""
    if group is None:
        world.size = None
        world.rank = 0
        world.cluster = Cluster()


@public_call
def is_initialized() -> bool:
    return world.size is not None


@public_call
def get_world_size(group: ProcessGroup | None = None) -> int:
    if group is not None:
        return _checked(group).size()
    if world.size is None:
        raise bad_call("bad-argument", "there is no world yet; call init_process_group first")
    return world.size


@public_call
def new_group(ranks: Sequence[int] | None = None) -> ProcessGroup:
    """The group of `ranks` in rising order; by default, of the whole world."""
    everyone = range(get_world_size())
    listed = sorted(checked_ranks(everyone if ranks is None else ranks))
    world.check_holds(listed)
    return ProcessGroup(listed)


@public_call
def get_process_group_ranks(group: ProcessGroup | None = None) -> list[int]:
    return list(range(get_world_size())) if group is None else _checked(group).ranks


@public_call
def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    ranks = get_process_group_ranks(group)
    if global_rank not in ranks:
        raise bad_call("bad-argument", f"rank {global_rank} is not in the group of {spans(ranks)}")
    return ranks.index(global_rank)


@public_call
def set_rank(rank: int) -> None:
    """Impersonates a global rank."""
    [rank] = checked_ranks([rank])
    world.check_holds([rank])
    world.rank = rank


@public_call
def get_rank(group: ProcessGroup | None = None) -> int:
    """The rank being impersonated, or its place in `group`: -1 if it is not a member."""
    return current_rank() if group is None else _checked(group).rank()


def _checked(group: object) -> ProcessGroup:
    if not isinstance(group, ProcessGroup):
        raise bad_call("bad-argument", f"expected a ProcessGroup or None, not {group!r:.60}")
    return group
