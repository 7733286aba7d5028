"""The collective that a file claims, and the placements that it admits."""

from collections import Counter

from msl.ir import values
from msl.ir.collectives import (
    INPUT,
    OUTPUT,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    Gather,
    Reduce,
    ReduceScatter,
    Rooted,
    Scatter,
    SendRecv,
)
from msl.ir.custom import Tabulated
from msl.ir.schedule import RECEIVES, SENDS, Schedule
from msl.ir.targets import TARGETS, Target
from msl.verifier.memory import Slots, locate
from msl.verifier.progress import Execution
from msl.verifier.results import run_symbolically

_BLOCK_PER_RANK = {kind.name: kind for kind in (AllGather, ReduceScatter, AllToAll)}
_ROOTED = {kind.name: kind for kind in (Broadcast, Reduce, Gather, Scatter)}


def placements(schedule: Schedule, target: Target) -> list[bool]:
    """For each kind of call that selects the file, whether it is in place."""
    if schedule.coll == "alltoall" and not target.inplace_alltoall:
        return [False]
    if not target.both_placements or schedule.inplace == schedule.outofplace is False:
        return [schedule.inplace]
    return [False] * schedule.outofplace + [True] * schedule.inplace


def collective_name(coll: str) -> str:
    """The collective that `coll` stands for on any runtime; `custom` if its result is not known."""
    names = (target.collective_named(coll) for target in TARGETS.values())
    return "sendrecv" if coll == "recv" else next(filter(None, names), "custom")


def splits_into_blocks(schedule: Schedule) -> bool:
    has_blocks = collective_name(schedule.coll) in _BLOCK_PER_RANK
    return not has_blocks or schedule.chunks_per_loop % schedule.ranks == 0


def claimed_collective(execution: Execution, inplace: bool) -> Collective:
    """The file's collective. A root or a peer, which the XML does not hold, is inferred."""
    schedule = execution.schedule
    if schedule.collective:
        return schedule.collective.placed(inplace)
    name, ranks, chunks = collective_name(schedule.coll), schedule.ranks, schedule.chunks_per_loop
    if name == "allreduce":
        return AllReduce(ranks, chunks, inplace)
    if name in _BLOCK_PER_RANK:
        return _BLOCK_PER_RANK[name](ranks, chunks // ranks, inplace)
    if name in _ROOTED:
        kind = _ROOTED[name]
        return kind(
            ranks, chunks, inplace, _likeliest_root(execution, kind(ranks, chunks, inplace))
        )
    if name == "sendrecv":
        rank, kinds = schedule.blocks.rank[execution.operations.block], execution.operations.type
        senders, receivers = (set(rank[does[kinds]].tolist()) for does in (SENDS, RECEIVES))
        if len(senders) == len(receivers) == 1:
            return SendRecv(ranks, chunks, inplace, [(senders.pop(), receivers.pop())])
    starts = [values.inputs(rank, 0, chunks) for rank in range(ranks)]
    return Tabulated(starts, [[None] * chunks] * ranks, inplace)


def _likeliest_root(execution: Execution, shape: Rooted) -> int:
    """Runs the file with data on every rank, and sees whose data spreads, or where data gathers."""
    slots, ranks = Slots(execution.schedule, shape), range(shape.ranks)
    operands, outside = locate(execution, slots)
    if outside:
        return 0
    memory = slots.initial_contents()
    for rank in ranks:
        memory[slots.span(rank, INPUT)] = values.inputs(rank, 0, shape.size(rank, INPUT))
    run_symbolically(execution, operands, memory)
    outputs = [memory[slots.span(rank, OUTPUT)] for rank in ranks]
    if isinstance(shape, Broadcast | Scatter):
        origins = (values.origin(value) for output in outputs for value in output)
        votes = Counter(origin[0] for origin in origins if origin)
        return max(ranks, key=votes.__getitem__)
    expected = shape.ends_with(shape.root)  # the same whichever rank is the root

    def closeness(rank: int) -> tuple[bool, int]:
        return outputs[rank] == expected, sum(map(values.term_count, filter(None, outputs[rank])))

    return max(ranks, key=closeness)
