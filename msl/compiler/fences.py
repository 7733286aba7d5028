"""Orders overwrites after sends that have no closing barrier.

Such a send may still be reading its source when it publishes or its next step starts. The source
is free once the peer has received it, or once a later step of the sending threadblock, which does
not touch the source, has ended.
"""

import numpy as np

from msl.compiler.analysis import Analysis
from msl.compiler.ordering import Ordered
from msl.compiler.sync import fusable_reduces
from msl.ir.columns import Ints, distinct, earliest, ints, sort_order

_SENDS_PER_PASS = 8192


def exposed_sends(analysis: Analysis) -> tuple[Ints, Ints]:
    """Pairs of a send and an overwrite of its source that does not follow from the receive."""
    dependencies, remote = analysis.dependencies, analysis.moves.remote
    pairs = distinct(dependencies.sends_overwritten, dependencies.overwriters)
    send, writer = dependencies.sends_overwritten[pairs], dependencies.overwriters[pairs]
    transfers = np.flatnonzero(remote)
    earlier = np.concatenate([dependencies.earlier, 2 * transfers])
    later = np.concatenate([dependencies.later, 2 * transfers + 1])
    order = sort_order(later)
    earlier, later = earlier[order], later[order]
    exposed = []
    for start in range(0, len(send), _SENDS_PER_PASS):
        receives = (2 * send[start : start + _SENDS_PER_PASS] + 1).tolist()
        overwrites = (2 * writer[start : start + _SENDS_PER_PASS] + 1).tolist()
        follows: dict[int, int] = {}  # for each end, a bit for each of these receives before it
        for bit, receive in enumerate(receives):
            follows[receive] = follows.get(receive, 0) | 1 << bit
        edges = slice(*np.searchsorted(later, [receives[0], max(overwrites) + 1]))
        for first, second in zip(earlier[edges].tolist(), later[edges].tolist(), strict=True):
            if first in follows:
                known = follows.get(second)
                follows[second] = known | follows[first] if known else follows[first]
        exposed += [
            start + bit for bit, end in enumerate(overwrites) if not follows.get(end, 0) >> bit & 1
        ]
    return send[ints(exposed)], writer[ints(exposed)]


def barrier_steps(steps: Ordered, send: Ints, writer: Ints) -> Ints:
    """For each pair of steps, the first that can stand between them as a barrier, or -1."""
    block, moment, count = steps.block.tolist(), steps.moment.tolist(), steps.count.tolist()
    operands = [
        (steps.src_buffer.tolist(), steps.src_offset.tolist()),
        (steps.dst_buffer.tolist(), steps.dst_offset.tolist()),
    ]
    src_buffer, src_offset = operands[0]
    # The loader may make one operation of a run of reduces, so all of it must leave the source be.
    run_end = (earliest(np.append(~fusable_reduces(steps)[0][1:], True)) + 1).tolist()

    def barrier(sender: int, overwriter: int) -> int:
        low, high = src_offset[sender], src_offset[sender] + count[sender]
        step = sender + 1
        while (
            step < len(block) and block[step] == block[sender] and moment[step] < moment[overwriter]
        ):
            if not any(
                buffer[each] == src_buffer[sender] and low - count[each] < offset[each] < high
                for each in range(step, run_end[step])
                for buffer, offset in operands
            ):
                return step
            step = run_end[step]
        return -1

    return ints([barrier(*pair) for pair in zip(send.tolist(), writer.tolist(), strict=True)])
