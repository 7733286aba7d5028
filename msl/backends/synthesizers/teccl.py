"""Reads TE-CCL's schedules, whose sends are English sentences.

The file names no collective and no ranks. Its numbers are vertices of a graph with switches in it,
and in an alltoall, parts of one chunk can take different paths.
"""

import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from msl.backends.synthesizers.document import Node
from msl.backends.synthesizers.sends import Send, SendSchedule
from msl.diagnostics import Diagnostic, MslError, Site, plural, spans, warning
from msl.ir.collectives import AllGather, AllToAll, Collective
from msl.support.units import MAX_BUFFER_CHUNKS, MAX_RANKS, MAX_TOTAL_CHUNKS

_HOP = (
    r"(?P<sender>\d{1,9}) ?-> ?(?P<receiver>\d{1,9})"
    r"(?: with volume (?P<volume>\d{1,9}(?:\.\d+)?(?:e-\d{1,3})?))?"
    r" in epoch (?P<epoch>\d{1,9})(?: via switch.*)?"
)
_FLOW = re.compile(rf"Chunk (?P<chunk>\d{{1,9}}) from (?P<origin>\d{{1,9}}) traveled over {_HOP}")
_DEMAND = re.compile(r"Demand at (\d{1,9}) for chunk (\d{1,9}) from (\d{1,9})(?: met by .*)?")

_TOLERANCE = 1e-3
"""Volumes are a solver's floating-point numbers, rounded. This much of a chunk is noise."""
_PARTS = (*range(1, 17), 32, 64)
"""The ways to cut a chunk. A call's size must divide into them, which it seldom does into 117."""


class _Chunk(NamedTuple):
    """A chunk as the file names it: by the vertex at which it starts, and its number there."""

    origin: int
    number: int

    def __str__(self) -> str:
        return f"chunk {self.number} from {self.origin}"


class _Flow(NamedTuple):
    """One hop of a chunk, or in an alltoall, of a share of it."""

    chunk: _Chunk
    sender: int
    receiver: int
    volume: float | None
    epoch: int
    node: Node


class _Demand(NamedTuple):
    """A vertex that must get a chunk. `node` lists the hops that lead there."""

    chunk: _Chunk
    vertex: int
    node: Node


class _Path(NamedTuple):
    """A share of a chunk, and the flows that have carried it."""

    volume: float
    flows: tuple[_Flow, ...]


class _Layout(NamedTuple):
    """The ranks and addresses of a collective in which each GPU has `chunks` for a destination."""

    gpus: list[int]
    """The vertex of each rank."""
    chunks: int
    is_alltoall: bool
    parts: int = 1

    @property
    def block(self) -> int:
        return self.chunks * self.parts

    @property
    def input_size(self) -> int:
        return self.block * len(self.gpus) if self.is_alltoall else self.block

    def collective(self) -> Collective:
        return (AllToAll if self.is_alltoall else AllGather)(len(self.gpus), self.block)

    def address(self, origin_rank: int, number: int) -> int:
        """That of a chunk's first part. Addresses count through the ranks' inputs."""
        if self.is_alltoall:
            within, destination = divmod(number, len(self.gpus))
            number = destination * self.chunks + within
        return origin_rank * self.input_size + number * self.parts

    def chunk_name(self, address: int) -> str:
        rank, index = divmod(address, self.input_size)
        destination, within = divmod(index // self.parts, self.chunks)
        number = within * len(self.gpus) + destination if self.is_alltoall else within
        return str(_Chunk(self.gpus[rank], number))

    def inputs(self, rank: int) -> list[int]:
        return list(range(rank * self.input_size, (rank + 1) * self.input_size))

    def outputs(self, rank: int) -> list[int]:
        shift = rank * self.block if self.is_alltoall else 0
        starts = (origin * self.input_size + shift for origin in range(len(self.gpus)))
        return [start + index for start in starts for index in range(self.block)]


def read_teccl(root: Node) -> SendSchedule:
    if (listed := _member_ending(root, "-flows")) is None:
        raise root.error("lacks the key '7-Flows'")
    flows = [_flow(node.string(), node) for node in listed.items()]
    if not flows:
        raise listed.error("is empty")
    demands = list(_demands(_member_ending(root, "-chunk paths")))
    layout = _layout(flows, demands, listed)
    flows_of: dict[_Chunk, list[_Flow]] = defaultdict(list)
    for flow in flows:
        flows_of[flow.chunk].append(flow)
    site, warnings = Site(root.file), []
    if layout.is_alltoall:
        demand_of = {demand.chunk: demand for demand in demands}
        paths = [_paths(own, layout, demand_of.get(chunk)) for chunk, own in flows_of.items()]
        layout, is_exact = _with_parts(layout, [path.volume for own in paths for path in own])
        if not is_exact:
            message = f"the volumes are rounded to multiples of 1/{layout.parts} of a chunk"
            warnings.append(warning("rounded", message, site))
        hops = [hop for own in paths for hop in _hops_of_paths(own, layout)]
    else:
        hops = [hop for own in flows_of.values() for hop in _hops_of_tree(own, layout)]
    collective, ranks = layout.collective(), range(len(layout.gpus))
    return SendSchedule(
        name=f"teccl_{collective.name}",
        collective=collective,
        inputs=list(map(layout.inputs, ranks)),
        outputs=list(map(layout.outputs, ranks)),
        steps=_steps(hops, layout),
        node=listed,
        chunk_name=layout.chunk_name,
        warnings=(_inference(layout, flows, site), *warnings),
    )


def _member_ending(root: Node, ending: str) -> Node | None:
    """Releases of TE-CCL number and capitalize their keys differently."""
    found = [node for key, node in root.members().items() if key.lower().endswith(ending)]
    if len(found) > 1:
        raise found[1].error(f"repeats {found[0].place}, and only one of them can be meant")
    return found[0] if found else None


def _flow(sentence: str, node: Node) -> _Flow:
    if not (match := _FLOW.fullmatch(" ".join(sentence.split()))):
        raise node.is_not('such as "Chunk 0 from 1 traveled over 1->2 in epoch 0"')
    chunk = _Chunk(int(match["origin"]), int(match["chunk"]))
    volume = float(match["volume"]) if match["volume"] else None
    return _Flow(
        chunk, int(match["sender"]), int(match["receiver"]), volume, int(match["epoch"]), node
    )


def _demands(paths: Node | None) -> Iterator[_Demand]:
    for key, node in (paths.members() if paths else {}).items():
        if not (match := _DEMAND.fullmatch(" ".join(key.split()))):
            raise node.error('is not such as "Demand at 2 for chunk 0 from 1 met by epoch 0"')
        vertex, number, origin = map(int, match.groups())
        yield _Demand(_Chunk(origin, number), vertex, node)


def _layout(flows: list[_Flow], demands: list[_Demand], listed: Node) -> _Layout:
    """A vertex is a GPU if a chunk starts or is demanded there.

    In an alltoall each chunk is demanded once. Where the demands do not tell, its volumes do.
    """
    chunks = {flow.chunk for flow in flows} | {demand.chunk for demand in demands}
    gpus = {chunk.origin for chunk in chunks} | {demand.vertex for demand in demands}
    # Nothing ends at a switch, so a vertex that never sends is a GPU whose own flows are missing.
    gpus |= {flow.receiver for flow in flows} - {flow.sender for flow in flows}
    ranks, is_alltoall = len(gpus), any(flow.volume is not None for flow in flows)
    if demands and ranks > 2:
        is_alltoall = len({demand.chunk for demand in demands}) == len(demands)
    for flow in () if is_alltoall else flows:
        if flow.volume is not None and abs(flow.volume - 1) > _TOLERANCE:
            raise flow.node.error("sends a share of a chunk, which an allgather cannot do")
    last = max(chunk.number for chunk in chunks)
    layout = _Layout(sorted(gpus), (last // ranks if is_alltoall else last) + 1, is_alltoall)
    if ranks > MAX_RANKS or _max_parts(layout) < 1:
        words = f"has {plural(ranks, 'GPU')} and a chunk {last:,}, which is over msl's limits"
        raise listed.error(words, code="limit")
    for demand in demands if is_alltoall else ():
        if demand.vertex != (meant := layout.gpus[demand.chunk.number % ranks]):
            raise demand.node.error(f"is no demand of an alltoall, where that chunk is for {meant}")
    return layout


def _max_parts(layout: _Layout) -> int:
    ranks = len(layout.gpus)
    return min(MAX_BUFFER_CHUNKS, MAX_TOTAL_CHUNKS // ranks) // (ranks * layout.chunks)


def _inference(layout: _Layout, flows: list[_Flow], site: Site) -> Diagnostic:
    gpus = layout.gpus
    message = (
        f"TE-CCL names no collective; this is read as an {layout.collective().name} on "
        f"{plural(len(gpus), 'rank')}, with {plural(layout.block, 'chunk')} in a block"
    )
    details = [f"vertices {spans(gpus)} are ranks {spans(range(len(gpus)))}"]
    if switches := {flow.sender for flow in flows} - set(gpus):
        details.append(f"no chunk starts or ends at {spans(switches)}, so each is a switch")
    return warning("inferred", message, site, *details)


def _in_data_order(flows: list[_Flow], attempt: Callable[[_Flow], bool]) -> None:
    """Makes each flow of one chunk, by epoch, but only once its sender has the data.

    `attempt` makes a flow if it can. It is given the flow with the epoch in which that happens.
    """
    waiting: dict[int, deque[_Flow]] = defaultdict(deque)
    for flow in sorted(flows, key=lambda flow: flow.epoch):
        waiting[flow.sender].append(flow)
        senders = [flow.sender]
        while senders:
            queue = waiting[senders.pop()]
            while queue and attempt(queue[0]._replace(epoch=flow.epoch)):
                senders.append(queue.popleft().receiver)
    if stuck := [queue[0] for queue in waiting.values() if queue]:
        flow = min(stuck, key=lambda flow: flow.epoch)
        lack = "never gets it" if flow.volume is None else "does not get that much of it"
        raise flow.node.error(
            f"sends {flow.chunk} on from {flow.sender}, which {lack}", code="unwritten"
        )


class _Hop(NamedTuple):
    """Some parts of a chunk, sent from one GPU to another. `flow` is the last on their way."""

    flow: _Flow
    sender: int
    parts: range


def _hops_of_tree(flows: list[_Flow], layout: _Layout) -> list[_Hop]:
    """The hops of an allgather's chunk. What leaves a switch comes from the GPU that fed it."""
    origin, gpus, hops = flows[0].chunk.origin, set(layout.gpus), []
    supplier = {origin: origin}

    def attempt(flow: _Flow) -> bool:
        if flow.sender not in supplier:
            return False
        if flow.receiver in gpus:
            hops.append(_Hop(flow, supplier[flow.sender], range(1)))
        supplier[flow.receiver] = flow.receiver if flow.receiver in gpus else supplier[flow.sender]
        return True

    _in_data_order(flows, attempt)
    return hops


def _paths(flows: list[_Flow], layout: _Layout, demand: _Demand | None) -> list[_Path]:
    """The ways in which an alltoall's chunk reaches its destination.

    Equal sentences may be listed once, though two shares of a chunk make that hop. The demand's
    own list of hops then says how often each flow occurs.
    """
    chunk = flows[0].chunk
    destination = layout.gpus[chunk.number % len(layout.gpus)]
    try:
        return _decomposed(flows, destination)
    except MslError:
        flow_like = {flow[:-1]: flow for flow in flows}
        listed = [flow[:-1] for flow in _flows_of_demand(demand)] if demand else []
        if set(listed) != set(flow_like):
            raise
    return _decomposed([flow_like[key] for key in listed], destination)


def _flows_of_demand(demand: _Demand) -> Iterator[_Flow]:
    subject = f"Chunk {demand.chunk.number} from {demand.chunk.origin} traveled over"
    for path in demand.node.items():
        for hop in path.items():
            for sentence in hop.items()[1:]:
                yield _flow(f"{subject} {sentence.string()}", sentence)


def _decomposed(flows: list[_Flow], destination: int) -> list[_Path]:
    """Follows the shares of a chunk. Each vertex sends on first what it got first."""
    chunk = flows[0].chunk
    shares: dict[int, deque[_Path]] = defaultdict(deque, {chunk.origin: deque([_Path(1.0, ())])})
    held: dict[int, float] = defaultdict(float, {chunk.origin: 1.0})

    def attempt(flow: _Flow) -> bool:
        wanted, queue = 1.0 if flow.volume is None else flow.volume, shares[flow.sender]
        if wanted > held[flow.sender] + _TOLERANCE:
            return False
        taken = []
        while queue and wanted > 0:
            share = queue.popleft()
            if share.volume > wanted:
                queue.appendleft(share._replace(volume=share.volume - wanted))
            taken.append(_Path(min(share.volume, wanted), (*share.flows, flow)))
            wanted -= share.volume
        shares[flow.receiver] += taken
        moved = sum(share.volume for share in taken)
        held[flow.sender] -= moved
        held[flow.receiver] += moved
        return True

    _in_data_order(flows, attempt)
    if held[destination] < 1 - _TOLERANCE:
        words = f"is the last flow of {chunk}, of which only {held[destination]:.3g} reaches"
        raise flows[-1].node.error(f"{words} its destination, {destination}", code="wrong-result")
    return list(shares[destination])


def _with_parts(layout: _Layout, volumes: Iterable[float]) -> tuple[_Layout, bool]:
    """Cuts the chunks so that each volume is some parts. Also returns whether that is exact."""
    distinct, allowed = set(volumes), [parts for parts in _PARTS if parts <= _max_parts(layout)]
    for parts in allowed:
        if all(abs(volume - round(volume * parts) / parts) < _TOLERANCE / 2 for volume in distinct):
            return layout._replace(parts=parts), True
    return layout._replace(parts=allowed[-1]), False


def _hops_of_paths(paths: list[_Path], layout: _Layout) -> Iterator[_Hop]:
    """Deals a chunk's parts out to its paths, and leaves the switches out of those."""
    totals, gpus = list(accumulate((path.volume for path in paths), initial=0.0)), set(layout.gpus)
    bounds = [round(total / totals[-1] * layout.parts) for total in totals]
    for path, (start, stop) in zip(paths, pairwise(bounds), strict=True):
        sender = None
        for flow in path.flows:
            sender = flow.sender if flow.sender in gpus else sender
            if flow.receiver in gpus and sender is not None:
                yield _Hop(flow, sender, range(start, stop))


def _steps(hops: list[_Hop], layout: _Layout) -> list[list[Send]]:
    """A step for each hop, since a hop may forward what another of its epoch has brought."""
    rank_of = {vertex: rank for rank, vertex in enumerate(layout.gpus)}
    steps = []
    for flow, sender, parts in sorted(hops, key=lambda hop: hop.flow.epoch):
        first = layout.address(rank_of[flow.chunk.origin], flow.chunk.number)
        ends = rank_of[sender], rank_of[flow.receiver]
        steps.append([Send(first + part, *ends, flow.node) for part in parts])
    return steps
