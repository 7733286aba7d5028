"""Finds races: two accesses to one chunk, at least one of them a write, that nothing orders."""

import numpy as np

from msl.backends.findings import Finding
from msl.backends.msccl.verifier.accesses import Accesses, OperandSlots
from msl.backends.msccl.verifier.deadlock import Execution
from msl.backends.msccl.verifier.findings import first_of
from msl.backends.msccl.verifier.happens_before import HappensBefore
from msl.diagnostics import Diagnostic
from msl.ir.columns import Flags, Ints, changes, distinct, earliest, entries, filled, ints, shifted
from msl.ir.reachability import reaches
from msl.ir.schedule import ADD, NOBODY, READS_SRC, SEND, WRITES_DST


class Races:
    """The race check of one call.

    It tests only neighbours: if each access is ordered with the writes just before and after it in
    one execution, then by transitivity all pairs are.
    """

    def __init__(
        self, execution: Execution, accesses: Accesses, happens_before: HappensBefore
    ) -> None:
        self._execution, self._accesses, self._happens_before = execution, accesses, happens_before
        self._operation = execution.operations.of_step[accesses.step]
        slot = np.append(accesses.slot, NOBODY)
        next_write = earliest(accesses.writes)
        self._reads = np.flatnonzero(~accesses.writes & (slot[next_write] == accesses.slot))
        self._overwrites = next_write[self._reads]

    def find(self) -> list[Finding]:
        """A fault for the first race, which counts the others."""
        accesses, operations = self._accesses, self._execution.operations
        previous = self._previous_writes()
        after_write = np.flatnonzero(previous >= 0)
        early = np.concatenate([previous[after_write], self._reads])
        late = np.concatenate([after_write, self._overwrites])
        first, second = self._operation[early], self._operation[late]

        # Threads of one operation are not ordered, so it may reuse a chunk only in the same place.
        racing = (first == second) & (
            (accesses.position[early] != accesses.position[late])
            | (operations.fused_steps[first] > 1)
        )
        rest = np.flatnonzero(operations.block[first] != operations.block[second])
        rest = rest[~self._happens_before.within_rank(first[rest], second[rest])]
        if len(rest):
            overtakes = accesses.position[early[rest]] > accesses.position[late[rest]]
            overtakes &= self._happens_before.in_one_chain(first[rest], second[rest])
            racing[rest] = overtakes | ~self._happens_before.through_messages(
                first[rest], second[rest]
            )
        return self._report(early[racing], late[racing], "race", "are not ordered")

    def find_after_unfenced_sends(self, operands: OperandSlots) -> list[Finding]:
        """Overwrites that may overtake a send that ends without a barrier."""
        execution, happens_before = self._execution, self._happens_before
        by_send = execution.operations.type[self._operation[self._reads]] == SEND
        early, late = self._reads[by_send], self._overwrites[by_send]
        pairs = distinct(self._operation[early], self._operation[late])
        early, late = early[pairs], late[pairs]
        send, write = self._operation[early], self._operation[late]
        barrier = self._next_barriers(send, operands)
        receiver = filled(len(execution.sender) + 1, NOBODY)
        receiver[execution.sender] = np.arange(len(execution.sender))
        safe: Flags = np.zeros(len(send), dtype=bool)
        for proof, test in (
            (barrier, happens_before.within_rank),
            (receiver[send], self._feeds),
            (receiver[send], happens_before.through_messages),
            (barrier, happens_before.through_messages),
        ):
            rows = np.flatnonzero(~safe & (proof != NOBODY) & (proof != write))
            safe[rows] = test(proof[rows], write[rows])
        words = "are ordered only by the end of a send, which has no barrier in this protocol"
        return self._report(early[~safe], late[~safe], "unfenced-send", words)

    def _previous_writes(self) -> Ints:
        """For each access, the write of its slot before it; -1 if there is none."""
        accesses = self._accesses
        return np.where(changes(accesses.slot), -1, shifted(accesses.last_write, -1))

    def _feeds(self, first: Ints, second: Ints) -> Flags:
        """Whether each `second` takes data from its `first`, however indirectly.

        Where there is no race, a read follows the write that it sees, so this implies order.
        """
        if not len(first):
            return np.zeros(0, dtype=bool)
        accesses, execution = self._accesses, self._execution
        previous = self._previous_writes()
        adds = execution.schedule.steps.type[accesses.step] == ADD
        reads = np.flatnonzero((~accesses.writes | adds) & (previous >= 0))
        receives = np.flatnonzero(execution.sender != NOBODY)
        sources = np.append(self._operation[previous[reads]], execution.sender[receives])
        targets = np.append(self._operation[reads], receives)
        edges = distinct(execution.time[targets], sources)
        edges = edges[sources[edges] != targets[edges]]
        return reaches(len(execution.sender), sources[edges], targets[edges], first, second)

    def _next_barriers(self, sends: Ints, operands: OperandSlots) -> Ints:
        """For each send, its block's next operation that does not touch the chunks being sent."""
        operations = self._execution.operations
        block, kind = entries(operations.block), self._execution.schedule.steps.type
        starts, ends = entries(operations.first_step), entries(operations.last_step + 1)
        count = entries(operands.count)
        used = [
            entries(np.where(uses[kind], first, -1 << 32))
            for uses, first in ((READS_SRC, operands.src), (WRITES_DST, operands.dst))
        ]

        def next_barrier(send: int) -> int:
            low = used[0][starts[send]]
            high, op = low + count[starts[send]], send + 1
            while op < len(block) and block[op] == block[send]:
                steps = range(starts[op], ends[op])
                touches = any(low - count[s] < first[s] < high for first in used for s in steps)
                if count[starts[op]] and not touches:
                    return op
                op += 1
            return NOBODY

        return ints([next_barrier(send) for send in entries(sends)])

    def _report(self, early: Ints, late: Ints, code: str, words: str) -> list[Finding]:
        schedule, accesses = self._execution.schedule, self._accesses
        pairs = distinct(accesses.step[early], accesses.step[late])

        def describe(index: int) -> Finding:
            rows = int(early[pairs[index]]), int(late[pairs[index]])
            steps = tuple(int(accesses.step[row]) for row in rows)
            notes = tuple(
                (
                    schedule.site_of(step),
                    f"{schedule.step_name(step)}: {'writes' if accesses.writes[row] else 'reads'} "
                    f"{accesses.name(schedule, row)}",
                )
                for row, step in zip(rows, steps, strict=True)
            )
            rank = schedule.blocks.rank[self._execution.operations.block[self._operation[rows[0]]]]
            message = f"two accesses to {accesses.name(schedule, rows[1])} of rank {rank} {words}"
            return Finding(Diagnostic(code, message, notes[1][0], notes=notes), steps)

        return first_of(np.ones(len(pairs), dtype=bool), "pair", describe)
