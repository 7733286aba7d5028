"""Works out the collective that a file claims to compute."""

from collections import Counter

from msl.backends.msccl.targets import collective_name
from msl.backends.msccl.verifier.accesses import locate
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.results import run_symbolically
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
from msl.ir.schedule import READS_SRC, Schedule
from msl.ir.slots import Slots
from msl.ir.values import Contents

_BLOCK_PER_RANK = {kind.name: kind for kind in (AllGather, ReduceScatter, AllToAll)}
_ROOTED = {kind.name: kind for kind in (Broadcast, Reduce, Gather, Scatter)}


def claim_fault(schedule: Schedule) -> str | None:
    """Why the file cannot be the collective that it names, whatever its steps compute."""
    name = collective_name(schedule.coll)
    if name in _BLOCK_PER_RANK and schedule.chunks_per_loop % schedule.ranks:
        return f"nchunksperloop does not split into {schedule.ranks} equal blocks"
    if name == "sendrecv" and not schedule.outofplace:
        return f'a {schedule.coll} is never in place, so it needs outofplace="1"'
    if name == "sendrecv" and not _sending_pairs(schedule):
        return f"a {schedule.coll} must join ranks in pairs, of which just one reads the input"
    return None


def _sending_pairs(schedule: Schedule) -> list[tuple[int, int]]:
    """Each (source, destination), or nothing if the ranks do not fall into such pairs."""
    blocks, steps = schedule.blocks, schedule.steps
    reads_input = READS_SRC[steps.type] & (steps.src_buffer == INPUT)
    sources = set(blocks.rank[schedule.block_of_steps()[reads_input]].tolist())
    links = zip(blocks.rank.tolist(), blocks.send_peer.tolist(), strict=True)
    pairs = sorted(
        {(a, b) if a in sources else (b, a) for a, b in links if 0 <= b < schedule.ranks}
    )
    are_disjoint = len({rank for pair in pairs for rank in pair}) == 2 * len(pairs)
    return pairs if are_disjoint and sources == {source for source, _ in pairs} else []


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
        return SendRecv(ranks, chunks, inplace, _sending_pairs(schedule))
    starts = [values.inputs(rank, 0, chunks) for rank in range(ranks)]
    return Tabulated(starts, [[None] * chunks] * ranks, inplace)


def outputs_with_all_inputs(execution: Execution, shape: Collective) -> list[Contents] | None:
    """Runs the file on the buffers of `shape`, with data on every rank; None if it leaves them."""
    slots = Slots(shape, execution.schedule.gpus.scratch_chunks)
    ranks = range(shape.ranks)
    operands, outside = locate(execution, slots)
    if outside:
        return None
    memory = slots.initial_contents()
    for rank in ranks:
        memory[slots.span(rank, INPUT)] = values.inputs(rank, 0, shape.size(rank, INPUT))
    run_symbolically(execution, operands, memory)
    return [memory[slots.span(rank, OUTPUT)] for rank in ranks]


def _likeliest_root(execution: Execution, shape: Rooted) -> int:
    """The rank whose data spreads, or at which data gathers."""
    ranks, outputs = range(shape.ranks), outputs_with_all_inputs(execution, shape)
    if outputs is None:
        return 0
    if isinstance(shape, Broadcast | Scatter):
        origins = (values.origin(value) for output in outputs for value in output)
        votes = Counter(origin[0] for origin in origins if origin)
        return max(ranks, key=votes.__getitem__)
    expected = shape.ends_with(shape.root)  # the same whichever rank is the root

    def closeness(rank: int) -> tuple[bool, int]:
        return outputs[rank] == expected, sum(map(values.term_count, filter(None, outputs[rank])))

    return max(ranks, key=closeness)
