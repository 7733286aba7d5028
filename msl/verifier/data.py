"""What one placement of a call reads, writes and ends with."""

from functools import cached_property

from msl.ir.collectives import OUTPUT, Collective
from msl.ir.values import Contents
from msl.verifier import results
from msl.verifier.findings import Finding
from msl.verifier.memory import Slots, list_accesses, locate
from msl.verifier.precedence import Precedence
from msl.verifier.progress import Execution
from msl.verifier.races import Races


class DataChecks:
    """`undefined` are the faults that leave the result undefined; `wrong` are the others."""

    def __init__(self, execution: Execution, collective: Collective) -> None:
        self.collective = collective
        self.wrong: list[Finding] = []
        self.outputs: list[Contents] = []
        self._races: Races | None = None
        slots = Slots(execution.schedule, collective)
        self._operands, self.undefined = locate(execution, slots)
        if self.undefined:
            return
        accesses = list_accesses(execution, self._operands)
        self.wrong += results.forbidden_accesses(execution, slots, accesses)
        races = Races(execution, accesses, Precedence(execution))
        self.undefined = races.find()
        if self.undefined:
            return
        self._races, memory = races, slots.initial_contents()
        self.undefined = results.unwritten_reads(execution, accesses, memory)
        results.run_symbolically(execution, self._operands, memory)
        self.outputs = [memory[slots.span(rank, OUTPUT)] for rank in range(collective.ranks)]
        self.wrong += results.wrong_results(execution, slots, accesses, self.outputs)

    @cached_property
    def unfenced(self) -> list[Finding]:
        """The further races there are if sends end without a barrier."""
        return self._races.find_after_unfenced_sends(self._operands) if self._races else []
