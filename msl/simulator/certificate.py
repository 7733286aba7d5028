"""The evidence for a bandwidth bound, in a form that a reader can add up."""

from collections import Counter
from fractions import Fraction
from typing import Any, Literal, NamedTuple

from msl.diagnostics import plural
from msl.simulator.capacity import exact
from msl.support.console import table_text
from msl.topology.topology import Vertex, Wire

_MOST_LINKS_SHOWN = 32


class Certificate(NamedTuple):
    """Any algorithm moves at least `traffic` times the size over `links` together.

    `groups` holds the ranks on the smaller side of a cut, those that a delivery serves, or each
    part of a partition.
    """

    kind: Literal["cut", "delivery", "partition", "distance"]
    reason: str
    groups: tuple[tuple[int, ...], ...]
    links: tuple[Wire, ...]
    traffic: Fraction

    @property
    def bandwidth(self) -> Fraction:
        """The GB/s of all the links."""
        counts = Counter(link.bandwidth for link in self.links)
        return sum((exact(bandwidth) * count for bandwidth, count in counts.items()), Fraction())

    @property
    def algbw(self) -> Fraction:
        return self.bandwidth / self.traffic

    def as_json(self) -> dict[str, Any]:
        links = [
            {"from": _name(tail), "to": _name(head), "kind": kind, "bandwidth": bandwidth}
            for tail, head, kind, bandwidth, _, _ in self.links
        ]
        return self._asdict() | {
            "groups": [list(group) for group in self.groups],
            "links": links,
            "traffic": str(self.traffic),
            "bandwidth": float(self.bandwidth),
        }

    def __str__(self) -> str:
        if len(self.links) <= _MOST_LINKS_SHOWN:
            rows = [(f"{_name(w.tail)} -> {_name(w.head)}", w.bandwidth) for w in self.links]
        else:
            counts = Counter((link.kind, link.bandwidth) for link in self.links)
            rows = [
                (f"{plural(count, 'link')} of {bandwidth:g} GB/s ({kind})", count * bandwidth)
                for (kind, bandwidth), count in counts.items()
            ]
        total = float(self.bandwidth)
        table = [(f"  {what}", f"{speed:g} GB/s") for what, speed in [*rows, ("in all", total)]]
        divisor = self.traffic if self.traffic.denominator == 1 else f"({self.traffic})"
        conclusion = f"so algbw is at most {total:g} / {divisor} = {float(self.algbw):.5g} GB/s"
        return "\n".join([f"{self.reason}, over:", table_text(table, "<>"), conclusion])


def _name(vertex: Vertex) -> str:
    return f"rank {vertex}" if isinstance(vertex, int) else str(vertex)
