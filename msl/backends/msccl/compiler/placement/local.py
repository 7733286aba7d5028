"""Places the copies and reduces that stay within one rank."""

from collections.abc import Sequence

import numpy as np

from msl.backends.msccl.compiler.levels import Analysis, chain_heads
from msl.backends.msccl.compiler.placement.connections import ConnectionGraph, DraftThreadblock
from msl.backends.msccl.compiler.placement.manual import Label
from msl.backends.msccl.compiler.strategy import Strategy
from msl.ir.columns import Ints, entries, filled, grouped, ints, sort_order, totals
from msl.ir.trace import UNSET

_MAX_SPREAD_BLOCKS = 8
"""Spreading opens threadblocks for local steps only while a rank has fewer than this."""
_FEW_BLOCKS = 16
_LATER_LEVELS = -1
"""In place of a level, for all but the first."""


class LocalPlacer:
    """Chooses the threadblocks of local steps, once the transfers have theirs.

    A local step goes next to a step that it depends on or that depends on it, which saves a wait.
    Steps of one level go to different threadblocks, so that they run in parallel.
    """

    def __init__(
        self,
        strategy: Strategy,
        graph: ConnectionGraph,
        block_of_end: Ints,
        blocks: list[DraftThreadblock],
    ) -> None:
        self._strategy, self._graph = strategy, graph
        self._block_of_end, self._blocks = block_of_end, blocks
        self._on_rank: dict[int, list[DraftThreadblock]] = {}
        for block in blocks:
            self._on_rank.setdefault(block.rank, []).append(block)
        self._busy_level: dict[int, int] = {}
        self._apart: dict[tuple[int, int], DraftThreadblock] = {}
        self._turn: dict[int, int] = {}

    def place_labelled(self, analysis: Analysis, labelled: dict[Label, DraftThreadblock]) -> None:
        moves = analysis.moves
        rows = np.flatnonzero(~moves.remote & (moves.send_label != UNSET))
        group, first = grouped(moves.dst_rank[rows], moves.send_label[rows])
        costs = totals(group, len(first), self._strategy.cost[2 * rows + 1]).tolist()
        numbers = []
        for move, cost in zip(rows[first].tolist(), costs, strict=True):
            rank, label = int(moves.dst_rank[move]), int(moves.send_label[move])
            block = labelled.get((rank, label)) or self._open(rank)
            block.label = label
            block.load += cost
            numbers.append(block.number)
        self._block_of_end[2 * rows + 1] = ints(numbers)[group]

    def place_rest(self, analysis: Analysis) -> None:
        """Places each run of reduces, and each other local step, as a whole."""
        moves, level, block_of_end = analysis.moves, analysis.levels.level, self._block_of_end
        rows = np.flatnonzero(~moves.remote & (block_of_end[1::2] == UNSET))
        if not len(rows):
            return
        head = chain_heads(analysis.levels.continues)
        runs = rows[head[rows] == rows]
        runs = runs[sort_order(level[runs])]
        run_of = filled(len(moves), UNSET)
        run_of[runs] = np.arange(len(runs))
        run_of = run_of[head]
        costs = totals(run_of[rows], len(runs), self._strategy.cost[2 * rows + 1]).tolist()
        bounds, neighbour_blocks, neighbour_runs = self._neighbours(analysis, run_of, len(runs))

        spreads, apart = analysis.trace.spread, self._ranks_that_copy_apart(analysis)
        busiest = self._busiest_blocks(analysis) if apart else set()
        may_leave = ((level[runs] == 0) | ~moves.reduces[runs]).tolist()
        chosen: list[int] = []
        ranks, levels = moves.dst_rank[runs].tolist(), level[runs].tolist()
        for run, (rank, run_level, cost) in enumerate(zip(ranks, levels, costs, strict=True)):
            room = self._strategy.block_length - cost
            for edge in range(bounds[run], bounds[run + 1]):
                other = neighbour_runs[edge]
                block = self._blocks[neighbour_blocks[edge] if other == UNSET else chosen[other]]
                if block.load <= room and self._busy_level.get(block.number) != run_level:
                    break
            else:
                block = (
                    rank in apart and self._block_apart(rank, run_level, room)
                ) or self._any_block(rank, room)
            # A step of level 0 needs no data, so it can run ahead of the others.
            if spreads and not run_level and block.load and self._has_spare(rank):
                block = self._open(rank)
            elif rank in apart and block.number in busiest and may_leave[run]:
                # Later copies share one, or a chain of many hops would open one at each.
                block = self._block_apart(rank, run_level and _LATER_LEVELS, room) or block
            block.load += cost
            self._busy_level[block.number] = run_level
            chosen.append(block.number)
        block_of_end[2 * rows + 1] = ints(chosen)[run_of[rows]]

    def _ranks_that_copy_apart(self, analysis: Analysis) -> set[int]:
        """A threadblock that also copies delays its transfers in each iteration.

        With Simple's large pieces, that shows only on a rank whose data takes few threadblocks.
        """
        trace = analysis.trace
        return {
            rank
            for rank in range(trace.collective.ranks if trace.spread else 0)
            if trace.protocol != "Simple" or len(self._on_rank.get(rank, ())) < _FEW_BLOCKS
        }

    def _busiest_blocks(self, analysis: Analysis) -> set[int]:
        """The threadblocks that move the most chunks of their rank, and so set its pace."""
        ends = np.flatnonzero(self._block_of_end != UNSET)
        chunks = totals(
            self._block_of_end[ends], len(self._blocks), analysis.moves.count[ends >> 1]
        )
        rank = ints([block.rank for block in self._blocks])
        most = filled(analysis.trace.collective.ranks, 0)
        np.maximum.at(most, rank, chunks)
        return set(np.flatnonzero(chunks == most[rank]).tolist())

    def _neighbours(
        self, analysis: Analysis, run_of: Ints, runs: int
    ) -> tuple[Sequence[int], Sequence[int], Sequence[int]]:
        """Lists for each run the threadblocks and earlier runs with which it has a dependency.

        The writer of its source comes first, then other producers from the latest, then consumers
        from the earliest. Returns where each run's entries start, their threadblocks, and their
        runs.
        """
        dependencies, level = analysis.dependencies, analysis.levels.level
        own = np.concatenate([dependencies.later, dependencies.earlier]) >> 1
        other = np.concatenate([dependencies.earlier, dependencies.later])
        is_consumer = np.arange(len(own)) >= len(dependencies.later)
        run, other_run = run_of[own], run_of[other >> 1]
        kept = np.flatnonzero((run != UNSET) & (other_run < run))
        own, other, is_consumer, run = own[kept], other[kept], is_consumer[kept], run[kept]
        is_source = other == 2 * dependencies.src_writer[own] + 1
        distance = np.abs(level[other >> 1] - level[own])
        order = sort_order(run, is_consumer, ~is_source, distance)
        bounds = np.searchsorted(run[order], np.arange(runs + 1))
        other = other[order]
        return entries(bounds), entries(self._block_of_end[other]), entries(run_of[other >> 1])

    def _has_spare(self, rank: int) -> bool:
        strategy = self._strategy
        return len(self._on_rank.get(rank, ())) < min(
            _MAX_SPREAD_BLOCKS, strategy.blocks, strategy.resident_blocks
        )

    def _block_apart(self, rank: int, level: int, room: int) -> DraftThreadblock | None:
        """A threadblock for only the local steps of this rank and level, if one can be spared."""
        block = self._apart.get((rank, level))
        if block and block.load <= room:
            return block
        budget = min(self._strategy.blocks, self._strategy.resident_blocks)
        if len(self._on_rank.get(rank, ())) >= budget:
            return None
        block = self._apart[rank, level] = self._open(rank)
        return block

    def _any_block(self, rank: int, room: int) -> DraftThreadblock:
        """Picks the rank's threadblocks round-robin, starting with those that do not send."""
        blocks = self._on_rank.setdefault(rank, [])
        if rank not in self._turn:
            blocks.sort(key=lambda block: block.outgoing is not None)
        turn = self._turn.setdefault(rank, 0)
        for tried in range(turn, turn + len(blocks)):
            if blocks[tried % len(blocks)].load <= room:
                self._turn[rank] = tried + 1
                return blocks[tried % len(blocks)]
        if len(blocks) < self._strategy.blocks or not blocks:
            return self._open(rank)
        return min(blocks, key=lambda block: block.load)

    def _open(self, rank: int) -> DraftThreadblock:
        block = self._graph.open_local(rank)
        block.number = len(self._blocks)
        self._blocks.append(block)
        self._on_rank.setdefault(rank, []).append(block)
        return block
