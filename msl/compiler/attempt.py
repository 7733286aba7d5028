"""One schedule of one instance, built as a Plan says."""

from dataclasses import dataclass

import numpy as np

from msl.compiler import limits
from msl.compiler.analysis import Analysis
from msl.compiler.assembly import assemble, step_costs
from msl.compiler.fences import barrier_steps
from msl.compiler.ordering import Ordered, order_steps
from msl.compiler.placement import Placement, place
from msl.compiler.plan import Plan
from msl.compiler.sync import one_after_another, synchronize
from msl.ir.columns import Ints, distinct, totals
from msl.ir.schedule import NOBODY, Schedule
from msl.ir.targets import Target


@dataclass(eq=False, repr=False)
class Attempt:
    schedule: Schedule
    placement: Placement
    steps: Ordered
    step_costs: Ints
    unfenced_sends: Ints
    """Moves whose source is overwritten too early on this target, and so must be copied first."""
    may_deadlock: bool


def build(
    analysis: Analysis, exposed: tuple[Ints, Ints], header: Schedule, plan: Plan, target: Target
) -> Attempt:
    """`exposed` pairs sends that need a barrier with the moves that overwrite their source."""
    trace, moves = analysis.trace, analysis.moves
    placement = place(analysis, plan)
    blocks = placement.blocks
    blocks_per_rank = totals(blocks.rank, header.ranks)
    limits.check_threadblocks(trace, target, blocks_per_rank)
    steps = order_steps(analysis, placement, plan.serial)
    rank = blocks.rank[steps.block]
    limits.check_elements(trace, target, blocks_per_rank + totals(rank, header.ranks))

    step_of = steps.step_of_ends(len(moves))
    if plan.one_at_a_time:
        earlier, later = one_after_another(steps, rank)
    else:
        earlier, later = (
            step_of[analysis.dependencies.earlier],
            step_of[analysis.dependencies.later],
        )
    unfenced = exposed[0]
    if len(unfenced):
        overwrite = step_of[2 * exposed[1] + 1]
        barrier = barrier_steps(steps, step_of[2 * exposed[0]], overwrite)
        earlier = np.concatenate([earlier, barrier[barrier >= 0]])
        later = np.concatenate([later, overwrite[barrier >= 0]])
        unfenced = unfenced[barrier < 0]
    waits = synchronize(steps, rank, earlier, later, hoist=trace.chain_reduces)

    two_way = (blocks.send_peer != NOBODY) & (blocks.recv_peer != NOBODY)
    return Attempt(
        schedule=assemble(header, moves, blocks, steps, waits),
        placement=placement,
        steps=steps,
        step_costs=step_costs(steps, waits),
        unfenced_sends=unfenced[distinct(unfenced)],
        may_deadlock=not plan.serial and bool(two_way.any() or len(exposed[0])),
    )
