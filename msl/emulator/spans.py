"""A collective's outputs as long runs of elements, each made from runs of the inputs."""

from collections import defaultdict
from typing import NamedTuple

from msl.diagnostics import bad_call
from msl.emulator.contract import Contract
from msl.ir import values

_MOST_TERMS = 1 << 14

Start = tuple[int, int]
"""A rank, and an element of its input or output."""


class Span(NamedTuple):
    length: int
    terms: list[Start]
    places: list[Start]
    """Every output that must hold the reduction of `terms`."""


def list_spans(contract: Contract, chunk_bytes: int, element_bytes: int) -> list[Span]:
    def elements(chunks: int) -> int:
        return chunks * chunk_bytes // element_bytes

    places: dict[tuple[values.Value, int], list[Start]] = defaultdict(list)
    for rank, contents in enumerate(contract.outputs):
        first = 0
        for index, value in enumerate([*contents[1:], None], 1):
            head = contents[first] if contents else None
            if not (isinstance(head, int) and value == head + index - first):
                if head is not None:
                    places[head, index - first].append((rank, elements(first)))
                first = index
    spans = []
    for (value, chunks), starts in places.items():
        terms = values.terms(value)
        if terms.total() > _MOST_TERMS:
            raise bad_call("limit", f"an output is a sum of over {_MOST_TERMS:,} inputs")
        sources = [(rank, elements(index)) for rank, index in sorted(terms.elements())]
        spans.append(Span(elements(chunks), sources, starts))
    return spans
