"""The budgets of an attempt, and the errors for a program that exceeds the target's limits."""

from dataclasses import dataclass, field

import numpy as np

from msl.backends.msccl.targets import MAX_ELEMENTS, MAX_PEERS_PER_CHANNEL, TARGETS, MscclTarget
from msl.diagnostics import Diagnostic, MslError, plural
from msl.ir.columns import Flags, Ints, distinct, filled, totals
from msl.ir.trace import Trace
from msl.support.units import MAX_BUFFER_CHUNKS


class Unfit(MslError):
    """An attempt exceeds a limit of the target."""

    def __init__(self, diagnostic: Diagnostic, is_step_count: bool = False) -> None:
        super().__init__(diagnostic)
        self.is_step_count = is_step_count

    @property
    def cause(self) -> str:
        """The limit, as the reason for having done something else."""
        return "otherwise " + self.diagnostics[0].message.partition(", and no ")[0]


@dataclass(eq=False, repr=False)
class Plan:
    """Budgets are those of one instance."""

    moves: int
    channels: int
    blocks: int
    resident_blocks: int
    """A second budget, which is met only if that costs little."""
    block_length: int
    pieces_in_flight: int
    fusion_channels: int
    """The channels that may be used merely to keep steps fused; 0 turns fusion off."""
    keep_labels: bool
    keep_channels: bool = True
    serial: bool = False
    """Unfused steps, in one global order in every threadblock: this cannot deadlock."""
    one_at_a_time: bool = False
    """Serial, and each step waits for its rank's previous one alone, so that none needs a `nop`."""
    cost: Ints = field(init=False)
    """The steps, `nop`s included, that each end of each move is expected to take."""
    crowded: Flags = field(init=False)
    """Fused transfers that must leave room in their FIFO for the others of their level."""
    unfused: Flags = field(init=False)
    parted: frozenset[tuple[int, int]] = frozenset()
    """The (rank, label) threadblocks whose receives are taken away from their sends."""

    def __post_init__(self) -> None:
        self.cost = filled(2 * self.moves, 1)
        self.crowded = np.zeros(self.moves, dtype=bool)
        self.unfused = np.zeros(self.moves, dtype=bool)


_FEWER_PEERS = "let each rank talk to fewer peers, as a hierarchical algorithm does"
_FEWER_STEPS = "move the data in fewer, wider ranges"


def check_hard_limits(trace: Trace, target: MscclTarget) -> None:
    """Refuses at once what no placement of these transfers can fit."""
    if trace.instances > target.channels:
        problem = f"{trace.instances} instances need a channel each, but {_channel_limit(target)}"
        raise _unfit(trace, problem, f"use at most {plural(target.channels, 'instance')}")
    moves, ranks = trace.moves, trace.collective.ranks
    pairs = distinct(moves.src_rank, moves.dst_rank)
    pairs = pairs[moves.remote[pairs]]
    peers = np.maximum(totals(moves.src_rank[pairs], ranks), totals(moves.dst_rank[pairs], ranks))
    _check(
        trace,
        target,
        peers,
        target.max_threadblocks,
        "threadblocks, one for each peer",
        _FEWER_PEERS,
    )


def _channel_limit(target: MscclTarget) -> str:
    if target.channels < TARGETS[target.name].channels:
        return f"--max-channels is {target.channels}"
    return f"{target.name} has {target.channels} channels"


def has_room_for_steps(trace: Trace) -> bool:
    """Whether a step for each move of each instance, fused where possible, is within the limit."""
    moves, ranks = trace.moves, trace.collective.ranks
    steps = np.maximum(totals(moves.src_rank, ranks), totals(moves.dst_rank, ranks))
    return int(steps.max()) * trace.instances < MAX_ELEMENTS - ranks


def check_threadblocks(trace: Trace, target: MscclTarget, blocks: Ints) -> None:
    what = f"threadblocks of at most {target.max_steps} steps"
    _check(trace, target, blocks, target.max_threadblocks, what, _FEWER_STEPS)


def check_awaited(trace: Trace, target: MscclTarget, awaited: Ints) -> None:
    what = "threadblocks that others wait for (`depid`)"
    _check(trace, target, awaited, target.awaitable_threadblocks, what, _FEWER_PEERS)


def check_elements(trace: Trace, target: MscclTarget, elements: Ints) -> None:
    """`elements` counts the threadblocks and steps of each rank."""
    limit = MAX_ELEMENTS - 1 - trace.collective.ranks
    try:
        _check(trace, target, elements, limit, "threadblocks and steps", _FEWER_STEPS)
    except Unfit as error:
        why = f"a rank reads at most {MAX_ELEMENTS:,} XML elements, with one for each rank"
        [problem] = error.diagnostics
        raise Unfit(problem._replace(details=(why, *problem.details)), is_step_count=True) from None


def check_scratch(trace: Trace, target: MscclTarget) -> None:
    chunks = trace.moves.scratch_sizes(trace.collective.ranks)
    _check(trace, target, chunks, MAX_BUFFER_CHUNKS, "scratch chunks", "reuse scratch")


def block_too_long(trace: Trace, target: MscclTarget, rank: int, length: int) -> Unfit:
    problem = (
        f"rank {rank} needs a threadblock of {length:,} steps, but {target.name} allows "
        f"{target.max_steps}, and no channel or threadblock is left to spread them over"
    )
    return _unfit(trace, problem, _advice(trace, _FEWER_STEPS))


def out_of_channels(trace: Trace, plan: Plan, move: int) -> Unfit:
    src, dst = trace.moves.src_rank[move], trace.moves.dst_rank[move]
    problem = (
        f"no channel is left from rank {src} to rank {dst}: each of "
        f"{plural(trace.instances, 'instance')} has {plural(plan.channels, 'channel')}, "
        f"and a channel takes {MAX_PEERS_PER_CHANNEL} peers of a rank"
    )
    return _unfit(trace, problem, _advice(trace, _FEWER_PEERS))


def _check(
    trace: Trace, target: MscclTarget, each: Ints, limit: int, what: str, remedy: str
) -> None:
    """`each` is one instance's need on each rank."""
    rank = int(each.argmax())
    need, instances = int(each[rank]), trace.instances
    if need * instances > limit:
        split = f" ({need:,} in each of {instances} instances)" if instances > 1 else ""
        problem = f"rank {rank} needs {need * instances:,} {what}{split}, "
        problem += f"but {target.name} allows {limit:,}"
        if need <= limit:
            remedy = f"use at most {plural(limit // need, 'instance')}, or {remedy}"
        raise _unfit(trace, problem, remedy)


def _advice(trace: Trace, remedy: str) -> str:
    return f"use fewer instances, or {remedy}" if trace.instances > 1 else remedy


def _unfit(trace: Trace, problem: str, remedy: str) -> Unfit:
    return Unfit(Diagnostic("limit", problem, trace.site, (remedy,)))
