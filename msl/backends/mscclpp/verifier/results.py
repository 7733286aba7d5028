"""What the caller's buffers start with and must end with."""

from collections import defaultdict
from collections.abc import Iterator

from msl.backends.findings import Finding
from msl.backends.mscclpp.limits import MAX_CALLER_CHUNKS
from msl.backends.mscclpp.plan import ExecutionPlan, Operation
from msl.backends.mscclpp.verifier.expand import Access, Windows
from msl.backends.mscclpp.verifier.memory import MISALIGNED, Cell, CellList, CellMemory
from msl.diagnostics import MslError, plural
from msl.ir import values
from msl.ir.collectives import (
    BUFFER_NAMES,
    INPUT,
    OUTPUT,
    AllGather,
    AllReduce,
    AllToAll,
    Broadcast,
    Collective,
    ReduceScatter,
    collective_called,
)
from msl.ir.values import Contents, Value
from msl.support.json_text import JsonPath


class Specification:
    """The collective that a plan must compute, if it is known, in the plan's own chunks."""

    def __init__(self, plan: ExecutionPlan, collective: Collective | None) -> None:
        self._plan = plan
        self.faults: list[Finding] = []
        self.collective: Collective | None = None
        self.root_is_open = False
        """Whether it is a broadcast whose root no call has shown yet."""
        total = sum(gpu.chunks[INPUT] + gpu.chunks[OUTPUT] for gpu in plan.gpus)
        if total > MAX_CALLER_CHUNKS:
            message = f"the buffers have {total:,} chunks, over msl's {MAX_CALLER_CHUNKS:,} in all"
            self.faults.append(plan.error("limit", message, ("gpus", 0, "input_chunks")))
        elif all(gpu.chunks[INPUT] and gpu.chunks[OUTPUT] for gpu in plan.gpus):
            try:
                self._adopt(collective or self._named_collective())
            except MslError as error:
                message = error.diagnostics[0].message
                self.faults.append(plan.error("limit", message, ("gpus", 0, "input_chunks")))
        self.windows: Windows = [
            (self._window(rank, INPUT), self._window(rank, OUTPUT)) for rank in range(plan.ranks)
        ]

    def _named_collective(self) -> Collective | None:
        kind = collective_called(self._plan.collective)
        if kind is None or kind not in (AllReduce, AllGather, ReduceScatter, AllToAll, Broadcast):
            return None
        self.root_is_open = kind is Broadcast  # the file does not name it, so the data must
        return kind(self._plan.ranks)

    def _adopt(self, collective: Collective | None) -> None:
        plan = self._plan
        if collective is None:
            return
        if collective.ranks != plan.ranks:
            message = f"the plan has {plural(plan.ranks, 'rank')}, not {collective.ranks}"
            self.faults.append(plan.error("load", message, ("gpus",)))
            return
        factor = plan.gpus[0].chunks[INPUT] // max(collective.size(0, INPUT), 1)
        if factor > 1:
            collective = collective.replicated(factor)
        for gpu in plan.gpus:
            needed = collective.size(gpu.rank, INPUT), collective.size(gpu.rank, OUTPUT)
            if gpu.chunks[: OUTPUT + 1] != needed:
                message = (
                    f"rank {gpu.rank} has {gpu.chunks[INPUT]:,} input and {gpu.chunks[OUTPUT]:,} "
                    f"output chunks, which do not fit {collective.name} on "
                    f"{plural(plan.ranks, 'rank')} as {needed[0]:,} and {needed[1]:,} would"
                )
                self.faults.append(plan.error("load", message, ("gpus", gpu.rank, "input_chunks")))
                return
        if collective.inplace != plan.inplace:
            collective = collective.placed(plan.inplace)
        self.collective = collective

    def _window(self, rank: int, buffer: int) -> tuple[int, int]:
        if self.collective:
            return self.collective.window(rank, buffer)
        return INPUT if self._plan.inplace else buffer, 0

    def starts_with(self, rank: int) -> Contents:
        if self.collective and not self.root_is_open:
            return self.collective.starts_with(rank)
        return values.inputs(rank, 0, self._plan.gpus[rank].chunks[INPUT])

    def initial_memory(self, chunk_bytes: int) -> CellMemory:
        memory: CellMemory = defaultdict(CellList)
        for rank in range(self._plan.ranks):
            storage, first = self.windows[rank][INPUT]
            buffer = memory[rank, storage]
            for index, value in enumerate(self.starts_with(rank), first):
                (cell,) = buffer.between(index * chunk_bytes, (index + 1) * chunk_bytes)
                cell.value, cell.origin = value, cell.start
        return memory

    def wrong_results(self, memory: CellMemory, chunk_bytes: int) -> list[Finding]:
        """What is wrong with the caller's buffers at the end of a call."""
        findings = []
        if self.collective:
            if self.root_is_open:
                self._find_root(memory)
            findings += self._compare(memory, chunk_bytes, OUTPUT)
        if not self._plan.inplace:
            findings += self._compare(memory, chunk_bytes, INPUT)
        return findings

    def _find_root(self, memory: CellMemory) -> None:
        """Takes the root of a broadcast to be the rank whose data rank 0 ends with."""
        assert self.collective
        origin = values.origin(memory[0, self.windows[0][OUTPUT][0]].cells[0].value)
        chunks, root = self.collective.chunk_factor, origin[0] if origin else 0
        self.collective = Broadcast(self._plan.ranks, chunks, self._plan.inplace, root)
        self.root_is_open = False

    def _mismatches(
        self, memory: CellMemory, chunk_bytes: int, buffer: int
    ) -> Iterator[tuple[int, int, Value, Cell]]:
        """The rank, index, expected value and first wrong cell of each wrong chunk."""
        for rank in range(self._plan.ranks):
            if buffer == OUTPUT and self.collective:
                expected = self.collective.ends_with(rank)
            else:
                expected = self.starts_with(rank)
            storage, first = self.windows[rank][buffer]
            contents = memory[rank, storage]
            for index, value in enumerate(expected):
                if value is None:
                    continue
                start = (first + index) * chunk_bytes
                for cell in contents.between(start, start + chunk_bytes):
                    if cell.value != value or cell.origin != start:
                        yield rank, index, value, cell
                        break

    def _compare(self, memory: CellMemory, chunk_bytes: int, buffer: int) -> list[Finding]:
        mismatches = list(self._mismatches(memory, chunk_bytes, buffer))
        if not mismatches:
            return []
        rank, index, expected, cell = mismatches[0]
        chunk = f"{BUFFER_NAMES[buffer]}[{index}] of rank {rank}"
        place: Operation | JsonPath = "gpus", rank
        details = [f"in {Access(rank, self.windows[rank][buffer][0], cell.start, cell.stop)}"]
        if cell.writer:
            place = cell.writer[0].step.operation
            details[0] += f", last written by {cell.writer[0].step}"
        if buffer == INPUT:
            code, problem = "input-overwritten", "is overwritten, but the plan is not in place"
        elif cell.value is None and cell.writer:
            code, problem = "wrong-result", "is computed from memory that was never written"
        elif cell.value in (MISALIGNED, expected):
            code, problem = "wrong-result", "holds bytes from other offsets in their chunks"
        else:
            code, problem = "wrong-result", values.fault(expected, cell.value)[1]
            details.append(f"expected: {values.describe(expected)}")
            details.append(f"found:    {values.describe(cell.value)}")
        finding = self._plan.error(code, f"{chunk} {problem}", place)
        for detail in details:
            finding = finding.with_detail(detail)
        return [finding.repeated(len(mismatches), "chunk")]
