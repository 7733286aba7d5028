"""Checks a schedule against the target's limits, and words the error for each limit."""

from dataclasses import replace
from math import ceil

import numpy as np

from msl.backends.msccl.compiler.counting import minimum, peers, unmergeable
from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.targets import MAX_ELEMENTS, MAX_PEERS_PER_CHANNEL, TARGETS, MscclTarget
from msl.diagnostics import Diagnostic, MslError, plural, warning
from msl.ir.columns import Ints, totals
from msl.ir.trace import Trace
from msl.support.units import MAX_BUFFER_CHUNKS

_THREE_STEPS = "alltoall_three_step"
_FEWER_STEPS = "move the data in fewer, wider ranges"


class Unfit(MslError):
    """The error for a schedule that exceeds a limit of the target.

    `limit` says what was exceeded. It is the diagnostic's message, unless that says more. If it
    was the limit on XML elements, `elements` is how many were needed, and `steps_fit` says whether
    fewer threadblocks would have been enough.
    """

    def __init__(
        self,
        diagnostic: Diagnostic,
        elements: int | None = None,
        limit: str | None = None,
        steps_fit: bool = False,
    ) -> None:
        super().__init__(diagnostic)
        self.elements, self.steps_fit = elements, steps_fit
        self.limit = limit or diagnostic.message

    @property
    def cause(self) -> str:
        """The limit, worded as the reason why the compiler did something else."""
        return f"otherwise {self.limit}"


def check_hard_limits(trace: Trace, target: MscclTarget) -> None:
    """Raises Unfit for the limits that need no lay out, and so no time."""
    if trace.instances > MAX_ELEMENTS:
        problem = f"{trace.instances:,} instances need more steps than a rank can load"
        raise _unfit(trace, problem, "use fewer instances")
    what = "threadblocks, one for each peer"
    _check(
        trace,
        target,
        peers(trace),
        1,
        target.max_threadblocks,
        what,
        _fewer_peers(trace),
        "at least ",
    )


def check_counts(trace: Trace, target: MscclTarget, copies: int) -> None:
    """Raises Unfit if counting the laid-out moves shows that no strategy can fit."""
    check_scratch(trace, target)
    if not block_length(trace, target, copies):
        problem = (
            f"{trace.instances:,} instances take turns in {plural(copies, 'set')} of threadblocks, "
            f"but {target.name} allows {target.max_steps} steps in one"
        )
        raise _unfit(trace, problem, "use fewer instances")
    try:
        check_moves(trace, target, copies, trace.fuse)
    except Unfit:  # only now is it worth finding out what merging could save
        check_moves(replace(trace, moves=unmergeable(trace.moves)), target, copies, trace.fuse)


def check_moves(trace: Trace, target: MscclTarget, copies: int, fuses: bool) -> None:
    """Raises Unfit if these moves, as they are, are too many for any placement."""
    steps, blocks = minimum(trace, target, block_length(trace, target, copies), fuses)
    check_elements(trace, target, copies, blocks, steps, "at least ")
    check_threadblocks(trace, target, copies, blocks, "at least ")


def copies_with_room(trace: Trace, target: MscclTarget) -> int:
    """One copy of the threadblocks for each instance, or else the fewest for the fewest turns."""
    if trace.instances == 1:
        return 1
    room = min(target.channels, target.max_threadblocks // max(1, int(peers(trace).max())))
    return ceil(trace.instances / ceil(trace.instances / room))


def block_length(trace: Trace, target: MscclTarget, copies: int) -> int:
    """The steps that one instance may put in a threadblock."""
    return target.max_steps // ceil(trace.instances / copies)


def turns_warning(trace: Trace, target: MscclTarget, copies: int) -> Diagnostic:
    message = (
        f"{trace.instances:,} instances take turns in {plural(copies, 'set')} of threadblocks, "
        f"so they are no faster than {copies}"
    )
    most_peers = int(peers(trace).max())
    if most_peers * target.channels > target.max_threadblocks:
        cause = (
            f"each would need {most_peers} threadblocks, one for each peer, "
            f"but {target.name} allows {target.max_threadblocks}"
        )
    elif target.channels < TARGETS[target.name].channels:
        cause = f"each would need a channel, but --max-channels is {target.channels}"
    else:
        cause = f"each would need a channel, but {target.name} has {target.channels} channels"
    return warning("instances-joined", message, trace.site, cause)


def has_room_for_steps(trace: Trace) -> bool:
    """Whether a rank could load one step for each of its moves in every instance."""
    moves, ranks = trace.moves, trace.collective.ranks
    steps = np.maximum(totals(moves.src_rank, ranks), totals(moves.dst_rank, ranks))
    return int(steps.max()) * trace.instances < MAX_ELEMENTS - ranks


def check_threadblocks(
    trace: Trace, target: MscclTarget, copies: int, blocks: Ints, qualifier: str = ""
) -> None:
    what = f"threadblocks of at most {target.max_steps} steps"
    remedy = _fewer_steps(trace)
    _check(trace, target, blocks, copies, target.max_threadblocks, what, remedy, qualifier)


def check_awaited(trace: Trace, target: MscclTarget, copies: int, awaited: Ints) -> None:
    what = "threadblocks that others wait for (`depid`)"
    _check(trace, target, awaited, copies, target.awaitable_threadblocks, what, _fewer_peers(trace))


def check_elements(
    trace: Trace, target: MscclTarget, copies: int, blocks: Ints, steps: Ints, qualifier: str = ""
) -> None:
    """`blocks` and `steps` are those of one instance on each rank."""
    limit, instances = MAX_ELEMENTS - 1 - trace.collective.ranks, trace.instances
    elements = blocks * copies + steps * instances
    rank = int(elements.argmax())
    if elements[rank] <= limit:
        return
    problem = (
        f"rank {rank} needs {qualifier}{elements[rank]:,} threadblocks and steps"
        f"{f' for {instances:,} instances' if instances > 1 else ''}, "
        f"but {target.name} allows {limit:,}"
    )
    why = f"a rank reads at most {MAX_ELEMENTS:,} XML elements, with one for each rank"
    remedy = _with_fewer_instances(limit // int(blocks[rank] + steps[rank]), _fewer_steps(trace))
    most_steps = int(steps.max()) * instances
    steps_fit = most_steps + ceil(most_steps / target.max_steps) <= limit
    diagnostic = Diagnostic("limit", problem, trace.site, (why, remedy))
    raise Unfit(diagnostic, int(elements[rank]), steps_fit=steps_fit)


def check_scratch(trace: Trace, target: MscclTarget) -> None:
    chunks = trace.moves.scratch_sizes(trace.collective.ranks)
    what = "scratch chunks"
    _check(trace, target, chunks, trace.instances, MAX_BUFFER_CHUNKS, what, "reuse scratch")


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
    return _unfit(trace, problem, _advice(trace, _fewer_peers(trace)))


def _check(
    trace: Trace,
    target: MscclTarget,
    needs: Ints,
    copies: int,
    limit: int,
    what: str,
    remedy: str,
    qualifier: str = "",
) -> None:
    """Raises Unfit if `copies` times a rank's need exceed `limit`."""
    rank = int(needs.argmax())
    need = int(needs[rank])
    if need * copies > limit:
        split = f" ({need:,} in each of {copies} instances)" if copies > 1 else ""
        problem = f"rank {rank} needs {qualifier}{need * copies:,} {what}{split}, "
        problem += f"but {target.name} allows {limit:,}"
        raise _unfit(trace, problem, _with_fewer_instances(limit // need, remedy))


def _with_fewer_instances(most: int, remedy: str) -> str:
    return f"use at most {plural(most, 'instance')}, or {remedy}" if most else remedy


def _fewer_peers(trace: Trace) -> str:
    example = _THREE_STEPS if _has_three_step_form(trace) else "a hierarchical algorithm"
    return f"let each rank talk to fewer peers, as {example} does"


def _fewer_steps(trace: Trace) -> str:
    return (
        f"{_FEWER_STEPS}, as {_THREE_STEPS} does" if _has_three_step_form(trace) else _FEWER_STEPS
    )


def _has_three_step_form(trace: Trace) -> bool:
    """Whether this is another alltoall, on enough ranks for that one to need less."""
    collective = trace.collective
    is_large = collective.ranks > MAX_PEERS_PER_CHANNEL
    return collective.name == "alltoall" and is_large and trace.name != _THREE_STEPS


def _advice(trace: Trace, remedy: str) -> str:
    return f"use fewer instances, or {remedy}" if trace.instances > 1 else remedy


def _unfit(trace: Trace, problem: str, remedy: str) -> Unfit:
    return Unfit(Diagnostic("limit", problem, trace.site, (remedy,)))
