"""The functions of torch.distributed that make and describe groups, for one process."""

from collections.abc import Mapping, Sequence

from msl.diagnostics import bad_call, spans
from msl.emulator.cluster import Cluster, Machines, checked_ranks, current_rank, world
from msl.emulator.group import ProcessGroup
from msl.emulator.runtime import Schedules
from msl.nccl.machine import Path
from msl.nccl.settings import VERSION, check_size
from msl.support.units import whole_number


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
    check_size(size := whole_number(world_size, "world_size", 1))
    if whole_number(rank, "rank", 0) >= size:
        raise bad_call("bad-argument", f"rank {rank} is out of range for a world_size of {size}")
    node_size = whole_number(ranks_per_node, "ranks_per_node", 1)
    cluster = Cluster(ranks_per_node=node_size, graph_dumps=graph_dumps)
    world.cluster = cluster.with_options(range(size), machine, env, schedules, target)
    world.size, world.rank = size, int(rank)


def destroy_process_group(group: ProcessGroup | None = None) -> None:
    """Ends the world. A group holds nothing that needs to be freed."""
    if group is None:
        world.size, world.rank, world.cluster = None, 0, Cluster()


def is_initialized() -> bool:
    return world.size is not None


def get_world_size(group: ProcessGroup | None = None) -> int:
    if group is not None:
        return _checked(group).size()
    if world.size is None:
        raise bad_call("bad-argument", "there is no world yet; call init_process_group first")
    return world.size


def new_group(ranks: Sequence[int] | None = None) -> ProcessGroup:
    """The group of `ranks` in rising order; by default, of the whole world."""
    everyone = range(get_world_size())
    listed = sorted(checked_ranks(everyone if ranks is None else ranks))
    world.check_holds(listed)
    return ProcessGroup(listed)


def get_process_group_ranks(group: ProcessGroup | None = None) -> list[int]:
    return list(range(get_world_size())) if group is None else _checked(group).ranks


def get_group_rank(group: ProcessGroup | None, global_rank: int) -> int:
    ranks = get_process_group_ranks(group)
    if global_rank not in ranks:
        raise bad_call("bad-argument", f"rank {global_rank} is not in the group of {spans(ranks)}")
    return ranks.index(global_rank)


def set_rank(rank: int) -> None:
    """Impersonates a global rank."""
    [rank] = checked_ranks([rank])
    world.check_holds([rank])
    world.rank = rank


def get_rank(group: ProcessGroup | None = None) -> int:
    """The rank being impersonated, or its place in `group`: -1 if it is not a member."""
    return current_rank() if group is None else _checked(group).rank()


def _checked(group: object) -> ProcessGroup:
    if not isinstance(group, ProcessGroup):
        raise bad_call("bad-argument", f"expected a ProcessGroup or None, not {group!r:.60}")
    return group
