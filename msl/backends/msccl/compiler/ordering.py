"""The order stage: turns the ends of moves into steps, and sorts each threadblock's by time."""

import numpy as np

from msl.backends.msccl.compiler import limits
from msl.backends.msccl.compiler.levels import Analysis, chain_heads, times_left
from msl.backends.msccl.compiler.placement.manual import is_labelled
from msl.backends.msccl.compiler.placement.place import Placement
from msl.backends.msccl.compiler.strategy import Strategy
from msl.backends.msccl.targets import MscclTarget
from msl.ir import schedule
from msl.ir.columns import Flags, Ints, Table, filled, sort_order, totals
from msl.ir.trace import UNSET

# The type of a receiving step, indexed by
# 4 * (sends on) + 2 * (reduces) + (its result is read only by that send).
_RECEIVE_TYPES = np.array(
    [schedule.RECV] * 2
    + [schedule.RECV_ADD] * 2
    + [schedule.RECV_SEND] * 2
    + [schedule.RECV_ADD_KEEP_SEND, schedule.RECV_ADD_SEND]
)


class StepOrder(Table):
    """A table of steps without waits, sorted by threadblock and then in execution order."""

    block: Ints
    end: Ints
    forwarded: Ints
    """The move that a fused step sends on, or UNSET."""
    moment: Ints
    """The step's place in one order of all steps that respects every dependency."""
    type: Ints
    src_buffer: Ints
    src_offset: Ints
    dst_buffer: Ints
    dst_offset: Ints
    count: Ints
    writes_own_source: Flags

    def step_of_ends(self, moves: int) -> Ints:
        """The step that performs each end of `moves` moves, or UNSET."""
        step = filled(2 * moves, UNSET)
        step[self.end] = np.arange(len(self))
        fused = np.flatnonzero(self.forwarded != UNSET)
        step[2 * self.forwarded[fused]] = fused
        return step


def order(
    analysis: Analysis, placement: Placement, strategy: Strategy, target: MscclTarget
) -> StepOrder:
    """Sorts the steps by threadblock and time. Raises Unfit if a rank has too many.

    Steps of one time go in the order of their chains, on which both ends of a connection agree. A
    threadblock without fused steps takes its receives, then its local steps, then its sends. Unless
    it sends and receives at one level, that equals the serial order, which sorts whole moves by
    level. A schedule that is in serial order throughout cannot deadlock, because the first
    unfinished move is next in line at both of its ends.
    """
    moves, levels, fused = analysis.moves, analysis.levels, placement.fused
    remote = moves.remote
    end = np.flatnonzero(np.stack([remote & ~fused, np.ones_like(remote)], axis=1))
    move, block = end >> 1, placement.block_of_end[end]
    ranks, rank = analysis.trace.collective.ranks, placement.blocks.rank
    needs = totals(rank, ranks), totals(rank[block], ranks)
    limits.check_elements(analysis.trace, target, strategy.copies, *needs)
    local, sends = ~remote[move], end & 1 == 0
    receives = ~local & ~sends
    chain = _chain_order(analysis, fused)[move]
    if strategy.serial:
        by_time = sort_order(levels.level[move], ~local, chain)
    else:
        fuses = totals(placement.block_of_end[0::2][fused], len(placement.blocks)) > 0
        turn = np.where(fuses[block], 1 + local, local + 2 * sends)
        by_time = sort_order(levels.level[move] + receives, turn, chain)
    moment = sort_order(block[by_time])
    rows = by_time[moment]
    end, move, local, sends = end[rows], move[rows], local[rows], sends[rows]

    onward = filled(len(moves), UNSET)
    onward[levels.forwards[fused]] = np.flatnonzero(fused)
    forwarded = np.where(sends, UNSET, onward[move])
    reduces = moves.reduces[move]
    kind = 4 * (forwarded != UNSET) + 2 * reduces + analysis.dependencies.read_once[move]
    step_type = np.where(
        local, np.where(reduces, schedule.ADD, schedule.COPY), _RECEIVE_TYPES[kind]
    )
    step_type[sends] = schedule.SEND
    # An operand that a step ignores repeats the one that it uses.
    reads_src = sends | local
    src_buffer = np.where(reads_src, moves.src_buffer[move], moves.base_buffer[move])
    src_offset = np.where(reads_src, moves.src_offset[move], moves.base_offset[move])
    writes = schedule.WRITES_DST[step_type]
    return StepOrder(
        block=block[rows],
        end=end,
        forwarded=forwarded,
        moment=moment,
        type=step_type,
        src_buffer=src_buffer,
        src_offset=src_offset,
        dst_buffer=np.where(writes, moves.dst_buffer[move], src_buffer),
        dst_offset=np.where(writes, moves.dst_offset[move], src_offset),
        count=moves.count[move],
        writes_own_source=analysis.dependencies.writes_own_source[move],
    )


def _chain_order(analysis: Analysis, fused: Flags) -> Ints:
    """Returns a sort key that all the moves of a chain share.

    Chains that other moves wait for come first, and labelled ones keep the script's order.
    """
    moves, levels, dependencies = analysis.moves, analysis.levels, analysis.dependencies
    head = chain_heads(np.where(fused, levels.forwards, levels.continues))
    if (
        analysis.trace.spread
        and (levels.forwards != UNSET).any()
        and not is_labelled(analysis.trace)
    ):
        return head - times_left(moves, dependencies, levels)[head] * len(moves)
    is_urgent = (moves.send_label != UNSET) | (moves.recv_label != UNSET)
    is_urgent[head[dependencies.earlier >> 1]] = True
    return np.where(is_urgent[head], head, head + len(moves))
