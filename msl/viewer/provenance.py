"""What each row that the shown ranks handle holds, and which other rows it was made from."""

from collections.abc import Sequence
from typing import NamedTuple

from msl.ir import values
from msl.ir.collectives import INPUT, OUTPUT
from msl.ir.dataflow import Dataflow, Instruction, SymbolicMemory, interpret
from msl.ir.values import Value


class Node(NamedTuple):
    """The value of one row, and the numbers of the nearest recorded nodes that it came from."""

    value: Value | None
    parents: tuple[int, ...]


class Buffers(NamedTuple):
    """The nodes of a rank's input and output, and what the output should be."""

    input: range
    output: range
    expected: values.Contents


class Provenance(SymbolicMemory[Node]):
    """A graph with a node for each row of each input, operation and output of the shown ranks.

    It is recorded by interpreting the dataflow as far as that runs. A node's parents skip over the
    other ranks, so the graph is small however many of those there are.
    """

    def __init__(self, dataflow: Dataflow, ranks: Sequence[int]) -> None:
        slots = dataflow.slots()
        super().__init__(slots, [Node(value, ()) for value in slots.initial_contents()], _sum)
        self.inplace = slots.collective.inplace
        self.nodes: list[Node] = []
        self.first_node: dict[int, int] = {}
        """For each shown operation that runs and moves data, the first of its nodes."""
        self._shown_ranks = set(ranks)
        inputs = []
        for rank in ranks:
            span, first = slots.span(rank, INPUT), len(self.nodes)
            self.cells[span] = self._record(self.cells[span])
            inputs.append(range(first, len(self.nodes)))
        interpret(dataflow.instructions(), self, {})
        self.buffers = []
        for rank, input_nodes in zip(ranks, inputs, strict=True):
            first = len(self.nodes)
            self.nodes += self.cells[slots.span(rank, OUTPUT)]
            output_nodes = range(first, len(self.nodes))
            self.buffers.append(
                Buffers(input_nodes, output_nodes, slots.collective.ends_with(rank))
            )

    def total(self, instruction: Instruction, terms: list[list[Node]]) -> list[Node]:
        total = super().total(instruction, terms)
        if instruction.rank not in self._shown_ranks:
            return total
        self.first_node[instruction.operation] = len(self.nodes)
        return self._record(total)

    def _record(self, rows: list[Node]) -> list[Node]:
        """Adds `rows` to the graph, and returns their values with the new nodes as parents."""
        first = len(self.nodes)
        self.nodes += rows
        return [Node(row.value, (number,)) for number, row in enumerate(rows, first)]


def _sum(left: Node, right: Node) -> Node:
    value = values.add(left.value, right.value)
    if left.parents and right.parents:
        return Node(value, tuple(dict.fromkeys(left.parents + right.parents)))
    return Node(value, left.parents or right.parents)
