"""Checks a schedule against the target's limits, and words the error for each limit."""

import numpy as np

from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.targets import MAX_ELEMENTS, MAX_PEERS_PER_CHANNEL, TARGETS, MscclTarget
from msl.diagnostics import Diagnostic, MslError, plural
from msl.ir.columns import Ints, distinct, totals
from msl.ir.trace import Trace
from msl.support.units import MAX_BUFFER_CHUNKS

_FEWER_PEERS = "let each rank talk to fewer peers, as a hierarchical algorithm does"
_FEWER_STEPS = "move the data in fewer, wider ranges"


class Unfit(MslError):
    """The error for a schedule that exceeds a limit of the target.

    `limit` says what was exceeded. It is the diagnostic's message, unless that says more.
    """

    def __init__(
        self, diagnostic: Diagnostic, is_step_count: bool = False, limit: str | None = None
    ) -> None:
        super().__init__(diagnostic)
        self.is_step_count = is_step_count
        self.limit = limit or diagnostic.message

    @property
    def cause(self) -> str:
        """The limit, worded as the reason why the compiler did something else."""
        return f"otherwise {self.limit}"


def check_hard_limits(trace: Trace, target: MscclTarget) -> None:
    """Raises Unfit if no placement of these transfers could fit, which saves trying any."""
    if trace.instances > target.channels:
        problem = f"{trace.instances} instances need a channel each, but {_channel_limit(target)}"
        raise _unfit(trace, problem, f"use at most {plural(target.channels, 'instance')}")
    moves, ranks = trace.moves, trace.collective.ranks
    pairs = distinct(moves.src_rank, moves.dst_rank)
    pairs = pairs[moves.remote[pairs]]
    peers = np.maximum(totals(moves.src_rank[pairs], ranks), totals(moves.dst_rank[pairs], ranks))
    what = "threadblocks, one for each peer"
    _check(trace, target, peers, target.max_threadblocks, what, _FEWER_PEERS)


def _channel_limit(target: MscclTarget) -> str:
    if target.channels < TARGETS[target.name].channels:
        return f"--max-channels is {target.channels}"
    return f"{target.name} has {target.channels} channels"


def has_room_for_steps(trace: Trace) -> bool:
    """Whether a rank could load one step for each of its moves in every instance."""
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
    limit = (
        f"rank {rank} needs a threadblock of {length:,} steps, "
        f"but {target.name} allows {target.max_steps}"
    )
    message = f"{limit}, and no channel or threadblock is left to spread them over"
    remedy = _advice(trace, _FEWER_STEPS)
    return Unfit(Diagnostic("limit", message, trace.site, (remedy,)), limit=limit)


def out_of_channels(trace: Trace, strategy: Strategy, move: int) -> Unfit:
    src, dst = trace.moves.src_rank[move], trace.moves.dst_rank[move]
    problem = (
        f"no channel is left from rank {src} to rank {dst}: each of "
        f"{plural(trace.instances, 'instance')} has {plural(strategy.channels, 'channel')}, "
        f"and a channel takes {MAX_PEERS_PER_CHANNEL} peers of a rank"
    )
    return _unfit(trace, problem, _advice(trace, _FEWER_PEERS))


def _check(
    trace: Trace, target: MscclTarget, needs: Ints, limit: int, what: str, remedy: str
) -> None:
    """Raises Unfit if all instances together exceed `limit`. `needs` is one's need on each rank."""
    rank = int(needs.argmax())
    need, instances = int(needs[rank]), trace.instances
    if need * instances > limit:
        split = f" ({need:,} in needs of {instances} instances)" if instances > 1 else ""
        problem = f"rank {rank} needs {need * instances:,} {what}{split}, "
        problem += f"but {target.name} allows {limit:,}"
        if need <= limit:
            remedy = f"use at most {plural(limit // need, 'instance')}, or {remedy}"
        raise _unfit(trace, problem, remedy)


def _advice(trace: Trace, remedy: str) -> str:
    return f"use fewer instances, or {remedy}" if trace.instances > 1 else remedy


def _unfit(trace: Trace, problem: str, remedy: str) -> Unfit:
    return Unfit(Diagnostic("limit", problem, trace.site, (remedy,)))
