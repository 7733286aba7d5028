"""A trace together with what the placement passes need to know about it."""

from dataclasses import dataclass, replace

from msl.compiler.dependencies import Dependencies, find_dependencies
from msl.compiler.levels import Levels, assign_levels
from msl.ir.trace import Moves, Trace


@dataclass(eq=False, repr=False)
class Analysis:
    trace: Trace
    dependencies: Dependencies
    levels: Levels

    @property
    def moves(self) -> Moves:
        return self.trace.moves

    def with_moves(self, moves: Moves) -> "Analysis":
        return self if moves is self.moves else analyse(replace(self.trace, moves=moves))


def analyse(trace: Trace) -> Analysis:
    dependencies = find_dependencies(trace)
    levels = assign_levels(trace.moves, dependencies, trace.chain_reduces)
    return Analysis(trace, dependencies, levels)
