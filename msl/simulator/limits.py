"""The load on each wire, and what holds a call back, in words."""

from math import inf

from msl.diagnostics import plural
from msl.ir.columns import totals
from msl.ir.schedule import SENDS
from msl.simulator.placed import Placed
from msl.simulator.results import LinkLoad
from msl.support.units import short_figure
from msl.topology.topology import Device, Vertex

_FULL = 0.8
"""The share of the time from which a wire counts as the limit, whatever else is slow."""


def link_loads(placed: Placed, size: int) -> tuple[LinkLoad, ...]:
    """Every wire that carries data, the busiest first."""
    routes, operations = placed.routes, placed.operations
    sent = totals(operations.block, len(routes.latency), operations.count * SENDS[operations.type])
    chunks = totals(routes.wire, len(routes.wires), sent[routes.block]).tolist()
    flows = totals(routes.wire, len(routes.wires)).tolist()
    chunk_bytes, time = size / placed.chunks_in_size, placed.time(size)
    loads = [
        LinkLoad(
            wire.tail,
            wire.head,
            count * chunk_bytes,
            count
            * chunk_bytes
            / placed.prices.capacity(wire.bandwidth, wire.kind == "network")
            / time,
            crossing,
        )
        for wire, count, crossing in zip(routes.wires, chunks, flows, strict=True)
    ]
    return tuple(sorted(loads, key=lambda load: -load.busy))


def limiting_resource(placed: Placed, size: int) -> str:
    """Found by asking what the call would take without each resource's cost."""
    if (time := placed.time(size)) == inf:
        cause = (
            placed.other_hang(size) or "threadblocks wait for each other; `mslc verify` shows which"
        )
        return f"hangs: {cause}"
    prices = placed.prices
    if time <= prices.calibration.least_call:
        return f"launch-bound: the host issues a call every {short_figure(time)} us"
    if prices.costs.launch >= time / 2:
        launch = f"{prices.protocol} takes {short_figure(prices.costs.launch)} us to start"
        least = min(each.launch for each in prices.calibration.protocols.values())
        return f"launch-bound: {launch}" + "; use another protocol" * (
            least < prices.costs.launch / 2
        )
    empty = placed.time(1)
    if empty >= 0.6 * time:
        advice = "fewer hops" if placed.schedule.protocol == "LL" else "LL or fewer hops"
        return f"latency-bound: an empty call takes {short_figure(empty)} us; {advice} would help"
    busiest = next(iter(link_loads(placed, size)), None)
    if busiest and (busiest.busy >= _FULL or _is_mostly_sharing(placed, size)):
        load = f"{plural(busiest.flows, 'flow')}, and is full {busiest.busy:.0%} of the time"
        return f"link-bound: {wire_name(busiest.tail, busiest.head)} carries {load}"
    has_room = (
        2 * placed.most_blocks <= min(placed.resident_blocks, placed.target.max_threadblocks)
        and 2 * placed.schedule.channels <= placed.target.channels
    )
    if has_room:
        return "threadblock-bound: more instances would help"
    remedy = "" if placed.schedule.protocol == "Simple" else "; Simple moves more in each"
    return f"threadblock-bound: there is no room for twice the instances{remedy}"


def _is_mostly_sharing(placed: Placed, size: int) -> bool:
    """Whether sharing wires adds more than the threadblocks' own work. It takes a second run."""
    unshared = placed.prices.call(placed.unshared.time(placed.cut(size)))
    return placed.time(size) - unshared >= unshared - placed.time(1)


def wire_name(tail: Vertex, head: Vertex) -> str:
    for end in tail, head:
        if isinstance(end, Device) and end.kind == "nic":
            return str(end)
    start, finish = (f"GPU {end}" if isinstance(end, int) else str(end) for end in (tail, head))
    return f"the link from {start} to {finish}"
