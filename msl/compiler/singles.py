"""Lanes for the transfers that are neither labelled nor fused."""

import numpy as np

from msl.compiler.limits import out_of_channels
from msl.compiler.plan import Plan
from msl.compiler.wiring import Lane, Pair, Wiring
from msl.ir.columns import Ints, changes, ints, sort_order
from msl.ir.trace import UNSET, Trace


def place_singles(
    trace: Trace,
    level: Ints,
    channel: Ints,
    recv_cost: Ints,
    plan: Plan,
    wiring: Wiring,
    lane_of: Ints,
) -> None:
    """Gives a lane to each transfer without one. Those of one pair share a lane if they fit."""
    moves = trace.moves
    rows = np.flatnonzero(moves.remote & (lane_of == UNSET))
    if not len(rows):
        return
    src, dst, hint = moves.src_rank[rows], moves.dst_rank[rows], channel[rows]
    # Taking the pairs by distance fills every rank's channels evenly.
    distance = (dst - src) % trace.collective.ranks
    order = sort_order(hint == UNSET, distance, src, hint, level[rows])
    rows, src, dst, hint = rows[order], src[order], dst[order], hint[order]
    firsts = np.flatnonzero(changes(src, dst, hint))
    sizes = np.diff(firsts, append=len(rows))
    send_costs, recv_costs = plan.cost[2 * rows], recv_cost[rows]
    groups = zip(
        zip(src[firsts].tolist(), dst[firsts].tolist(), strict=True),
        hint[firsts].tolist(),
        np.add.reduceat(send_costs, firsts).tolist(),
        np.add.reduceat(recv_costs, firsts).tolist(),
        strict=True,
    )
    most, lanes, long_groups = plan.block_length, [], []
    for number, (pair, wanted, sends, receives) in enumerate(groups):
        fits_one = sends <= most >= receives
        lane = _lane_for(pair, wanted, sends, receives, plan, wiring) if fits_one else None
        if lane:
            lane.sender.load += sends
            lane.receiver.load += receives
        else:
            long_groups.append((number, pair, wanted, max(sends, receives)))
        lanes.append(lane.number if lane else UNSET)
    lane_of[rows] = np.repeat(ints(lanes), sizes)

    for number, pair, wanted, total in long_groups:
        share = -(-total // -(-total // most))
        lane, taken = None, 0
        for row in range(firsts[number], firsts[number] + sizes[number]):
            sends, receives = int(send_costs[row]), int(recv_costs[row])
            if lane is None or taken >= share or not _has_room(lane, sends, receives, most):
                full: Lane | None = lane if taken >= share else None
                lane, taken = _lane_for(pair, wanted, sends, receives, plan, wiring, full), 0
            lane = lane or min(_shareable(pair, wiring), key=_load, default=None)
            if lane is None:
                raise out_of_channels(trace, plan, int(rows[row]))
            lane.sender.load += sends
            lane.receiver.load += receives
            lane_of[rows[row]] = lane.number
            taken += max(sends, receives)


def _lane_for(
    pair: Pair,
    hint: int,
    sends: int,
    receives: int,
    plan: Plan,
    wiring: Wiring,
    full: Lane | None = None,
) -> Lane | None:
    """The hinted lane, or else the least loaded one with room, or else a new one."""
    if hint != UNSET and wiring.is_free(pair, hint):
        return wiring.open(pair, hint)
    if pair in wiring.between:
        roomy = [
            lane
            for lane in _shareable(pair, wiring)
            if _has_room(lane, sends, receives, plan.block_length)
            and (full is None or _load(lane) < _load(full) // 2)
        ]
        if roomy:
            return min(roomy, key=lambda lane: (lane.sender.channel != hint, _load(lane)))
    for channel in range(plan.channels):
        if wiring.is_free(pair, channel):
            return wiring.open(pair, channel)
    return None


def _shareable(pair: Pair, wiring: Wiring) -> list[Lane]:
    return [lane for lane in wiring.between[pair] if not lane.pinned]


def _has_room(lane: Lane, sends: int, receives: int, most: int) -> bool:
    return lane.sender.load + sends <= most and lane.receiver.load + receives <= most


def _load(lane: Lane) -> int:
    return max(lane.sender.load, lane.receiver.load)
