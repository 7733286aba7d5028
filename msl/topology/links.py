"""A topology as a table of links between ranks."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msl.diagnostics import bad_call
from msl.quantities import rank_count, whole_number

Row = Sequence[float] | Mapping[int, float]


class Switch(NamedTuple):
    """A cap on all traffic from `sources` to `destinations` together."""

    sources: Sequence[int]
    destinations: Sequence[int]
    bandwidth: float
    name: str


class Topology:
    """Ranks and the links between them.

    `links[dst][src]` is a relative bandwidth, 0 or absent where there is no link; a row is a list
    or a dict. `node_count` is the number of hosts, or None if that is not known.
    """

    def __init__(
        self,
        name: str,
        links: Sequence[Row],
        switches: Iterable[tuple[Sequence[int], Sequence[int], float, str]] = (),
        *,
        node_count: int | None = None,
    ) -> None:
        for dst in range(rank_count(len(links))):
            _check_row(links, dst)
        self.name = name
        self.links = links
        self.switches = [Switch(*switch) for switch in switches]
        self.node_count = None if node_count is None else whole_number(node_count, "node_count", 1)
        for switch in self.switches:
            if switch.bandwidth <= 0:
                problem = f"switch {switch.name!r} has bandwidth {switch.bandwidth}"
                raise bad_call("bad-argument", f"{problem}; it must be above 0")

    @property
    def ranks(self) -> int:
        return len(self.links)

    def link(self, src: int, dst: int) -> float:
        """The relative bandwidth from `src` to `dst`; 0 if there is no link."""
        try:
            return self.links[dst][src] if src >= 0 and dst >= 0 else 0
        except LookupError:
            return 0

    def sources(self, dst: int) -> Iterator[int]:
        """The ranks that can send to `dst`."""
        return (src for src in range(self.ranks) if self.link(src, dst))

    def destinations(self, src: int) -> Iterator[int]:
        """The ranks that `src` can send to."""
        return (dst for dst in range(self.ranks) if self.link(src, dst))

    def __repr__(self) -> str:
        return f"<Topology {self.name}: {self.ranks} ranks>"


def _check_row(links: Sequence[Row], dst: int) -> None:
    try:
        row = links[dst]
        if min(row.values() if isinstance(row, Mapping) else row, default=0) >= 0:
            return
    except KeyError:  # a dict of rows may leave some out
        return
    except (TypeError, ValueError):
        pass
    raise bad_call("bad-argument", f"links[{dst}] must be a list or dict of bandwidths from 0 up")
