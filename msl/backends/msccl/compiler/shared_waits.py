"""Saves `nop`s by letting one step do the waiting for all those of its rank and level.

Before:  a waits for x1, y1, z1;  b waits for x2, y2, z2;  c waits for x3, y3, z3
After:   a waits for x3, y3, z3;  b and c wait for a
"""

import numpy as np

from msl.ir.columns import Ints, distinct, filled, grouped, totals


def share_waits(
    earlier: Ints, later: Ints, block: Ints, moment: Ints, rank: Ints, level: Ints
) -> tuple[Ints, Ints]:
    """Adds dependencies that imply most of those given, as (earlier steps, later steps).

    The other arguments have a row for each step. Every new dependency follows `moment`, so a
    schedule in serial order still cannot deadlock.
    """
    steps = len(block)
    crossing = np.flatnonzero(block[earlier] != block[later])
    waits = crossing[distinct(later[crossing], block[earlier[crossing]])]
    needs_nops = totals(later[waits], steps) > 1
    members = np.flatnonzero(needs_nops)
    members = members[np.argsort(moment[members])]
    group, first = grouped(rank[members], level[members])
    leader = filled(steps, 0)
    leader[members] = members[first][group]

    handed = crossing[needs_nops[later[crossing]]]
    handed = handed[moment[earlier[handed]] < moment[leader[later[handed]]]]
    followers = members[leader[members] != members]
    return (
        np.concatenate([earlier, earlier[handed], leader[followers]]),
        np.concatenate([later, leader[later[handed]], followers]),
    )
