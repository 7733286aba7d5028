"""A machine as SVG, with each link coloured by how busy a call is predicted to keep it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from msl.diagnostics import spans
from msl.simulator.network import vertex_name
from msl.simulator.results import LinkLoad
from msl.support.units import format_size
from msl.topology import Topology
from msl.topology.topology import Device, Vertex
from msl.viewer.markup import (
    INK,
    LEVEL_COLOURS,
    LINE_HEIGHT,
    MUTED,
    element,
    escaped,
    label,
    picture,
    text_block,
    wrapped,
)
from msl.viewer.status import FileStatus

MAX_GPUS = 32
_RAMP = "#f3c94f", "#e8912d", "#cf5446", "#932b6b", "#3d1a62"
"""Lightness falls steadily, so the order shows without colour too."""
_IDLE = "#d3d9e1"
_NODE_GAP, _LEVEL, _MARGIN = 36, 92, 34
_WIDE_PITCH, _NARROW_PITCH = 76, 58
_GPU_HALF, _BAR_HALF = 20, 14
_MIN_WIDTH = 640


class _Box(NamedTuple):
    """A rectangle, given by its centre."""

    x: float
    y: float
    half_width: float
    half_height: float


class _Curve(NamedTuple):
    """A cubic Bezier curve; each point is x + y * 1j."""

    start: complex
    leaving: complex
    arriving: complex
    end: complex

    @property
    def middle(self) -> complex:
        return (self.start + 3 * self.leaving + 3 * self.arriving + self.end) / 8


Edge = tuple[Vertex, Vertex]
Loads = dict[Edge, LinkLoad]


def link_map(
    topology: Topology,
    links: Sequence[LinkLoad],
    ranks: list[int],
    title: str,
    status: FileStatus | None = None,
) -> str:
    """Draws the nodes that hold `ranks`, or if they are too large, those ranks alone."""
    nodes = topology.node_ranks or (tuple(range(topology.ranks)),)
    gpus = [gpu for node in nodes if set(node) & set(ranks) for gpu in node]
    if len(gpus) > MAX_GPUS:
        gpus = [gpu for gpu in gpus if gpu in ranks[:MAX_GPUS]]
    loads = _loads(topology, links, gpus)
    node_of = {gpu: number for number, node in enumerate(nodes) for gpu in node}
    is_mesh = all(isinstance(end, int) for edge in loads for end in edge)
    on_circle = is_mesh and len(gpus) > 2 and node_of[gpus[0]] == node_of[gpus[-1]]
    if on_circle:
        boxes = _circle(gpus)
        curves = {edge: _chord(boxes[edge[0]], boxes[edge[1]]) for edge in loads}
    else:
        boxes = _with_room_for_arcs(_layers(gpus, node_of, loads), loads)
        arcs = _arcs(boxes, loads)
        curves = {e: arcs.get(e) or _upright(boxes[e[0]], boxes[e[1]]) for e in loads}
    heights = [box.y + side * box.half_height for box in boxes.values() for side in (-1, 1)]
    heights += [curve.middle.imag for curve in curves.values()]
    top, bottom = min(heights), max(heights)
    right = max(box.x + box.half_width for box in boxes.values())
    busiest = max((load.busy for load in links), default=0)
    full = next((share for share in (0.05, 0.1, 0.25, 0.5) if busiest <= share), 1.0)
    in_order = sorted(loads, key=lambda edge: loads[edge].busy)
    drawing = [
        *(_frames(boxes, curves, node_of, top) if len(nodes) > 1 else ()),
        *(_vertex(vertex, box) for vertex, box in boxes.items()),
        # Last, so that a link that has to cross a bar is still seen.
        *(_arrow(curves[edge], loads[edge], full) for edge in in_order),
    ]
    width = max(_MIN_WIDTH, right + 2 * _MARGIN)
    shift = f"translate({(width - right) / 2:.1f} {128 - top:.1f})"
    part = "" if len(gpus) == topology.ranks else f", GPUs {spans(gpus)} of {topology.ranks}"
    heading, headroom = _heading(title + part, status, width - 28)
    body = heading + _legend(full) + element("g", "\n".join(drawing), transform=shift)
    description = "Predicted load of each link"
    return picture(body, width, bottom - top + 160, description, "link-map", headroom)


def _heading(title: str, status: FileStatus | None, width: float) -> tuple[str, int]:
    """The title and what is wrong with the file, and how far they reach above one line."""
    lines, caveat = wrapped(title, width), wrapped(status.codes if status else "", width)
    headroom = LINE_HEIGHT * len([*lines, *caveat][1:])
    heading = text_block(lines, 14, 24 - headroom, font_weight=600)
    if status and caveat:
        y = 24 - headroom + LINE_HEIGHT * len(lines)
        heading += text_block(caveat, 14, y, fill=LEVEL_COLOURS[status.level])
    return heading, headroom


def _serving(topology: Topology, gpus: list[int]) -> list[Vertex]:
    """`gpus`, and each device that has one of them among its nearest GPUs."""
    import networkx

    from_drawn = networkx.bfs_layers(topology.graph, gpus)
    from_any = networkx.bfs_layers(topology.graph, list(range(topology.ranks)))
    serving: set[Vertex] = set()
    for near_drawn, near_any in zip(from_drawn, from_any, strict=False):
        serving |= set(near_drawn) & set(near_any)
    return [*gpus, *(v for v in topology.graph if isinstance(v, Device) and v in serving)]


def _loads(topology: Topology, links: Sequence[LinkLoad], gpus: list[int]) -> Loads:
    """The links of `gpus` and of the devices that serve them, idle ones included."""
    graph, known = topology.graph, {(link.tail, link.head): link for link in links}
    drawn = dict.fromkeys(_serving(topology, gpus))
    loads: Loads = {}
    for tail in drawn:
        for head in filter(drawn.__contains__, graph.successors(tail)):
            loads[tail, head] = known.get((tail, head)) or LinkLoad(tail, head, 0, 0, 0)
    for device in drawn:  # one that only stands for a pair's own wire is not worth a box
        if isinstance(device, Device) and graph.in_degree[device] == graph.out_degree[device] == 1:
            [tail], [head] = graph.predecessors(device), graph.successors(device)
            if tail != head and (tail, device) in loads and (device, head) in loads:
                joined = [loads.pop((tail, device)), loads.pop((device, head))]
                joined += [loads[tail, head]] if (tail, head) in loads else []
                loads[tail, head] = max(joined, key=lambda load: load.busy)
    return loads


def _circle(gpus: list[int]) -> dict[Vertex, _Box]:
    radius, turn = max(190, 11 * len(gpus)), 2 * math.pi / len(gpus)
    return {
        gpu: _Box(
            _GPU_HALF + radius * (1 + math.sin((place + 0.5) * turn)),
            -radius * math.cos((place + 0.5) * turn),
            _GPU_HALF,
            _GPU_HALF,
        )
        for place, gpu in enumerate(gpus)
    }


def _layers(gpus: list[int], node_of: dict[int, int], loads: Loads) -> dict[Vertex, _Box]:
    """GPUs in a row, NICs and the network below, the rest above; a bar spans what it serves."""
    gaps = {node: n * _NODE_GAP for n, node in enumerate(dict.fromkeys(map(node_of.get, gpus)))}
    pitch = _WIDE_PITCH if len(gpus) <= MAX_GPUS // 2 else _NARROW_PITCH
    boxes: dict[Vertex, _Box] = {
        gpu: _Box((place + 0.5) * pitch + gaps[node_of[gpu]], 0, pitch / 2 - 9, _GPU_HALF)
        for place, gpu in enumerate(gpus)
    }
    rows: dict[int, list[_Box]] = defaultdict(list)
    while True:
        served: dict[Vertex, list[_Box]] = defaultdict(list)
        for near, far in [*loads, *(edge[::-1] for edge in loads)]:
            if near in boxes and far not in boxes:
                served[far].append(boxes[near])
        if not served:
            return boxes
        for device, below in served.items():
            is_nic = isinstance(device, Device) and device.kind == "nic"
            way = 1 if is_nic or below[0].y > 0 else -1
            left = min(box.x - max(box.half_width, pitch / 2 - 4) for box in below)
            right = max(box.x + max(box.half_width, pitch / 2 - 4) for box in below)
            row = round(max(abs(box.y) for box in below) / _LEVEL + 1) * way
            while any(left < b.x + b.half_width and b.x - b.half_width < right for b in rows[row]):
                row += way
            boxes[device] = _Box((left + right) / 2, row * _LEVEL, (right - left) / 2, _BAR_HALF)
            rows[row].append(boxes[device])


def _arc_side(y: float, boxes: dict[Vertex, _Box]) -> int:
    """Where the links within the row at `y` go: 1 is below it and -1 above."""
    if y == 0:
        return -1 if any(box.y > 0 for box in boxes.values()) else 1
    return 1 if y > 0 else -1


def _arc_height(tail: _Box, head: _Box) -> float:
    """The arc to the right encloses the one that comes back."""
    span = abs(head.x - tail.x)
    return 3 * math.sqrt(span) + 0.2 * span + (8 if head.x > tail.x else 0)


def _with_room_for_arcs(boxes: dict[Vertex, _Box], loads: Loads) -> dict[Vertex, _Box]:
    """Moves the rows apart until each clears the arcs of the one before it."""
    highest: dict[tuple[float, int], float] = defaultdict(float)
    for tail, head in ((boxes[tail], boxes[head]) for tail, head in loads):
        if tail.y == head.y:
            row = tail.y, _arc_side(tail.y, boxes)
            highest[row] = max(highest[row], _arc_height(tail, head))
    moved = {0.0: 0.0}
    for side in 1, -1:
        rows = sorted({box.y for box in boxes.values() if box.y * side >= 0}, key=abs)
        for inner, outer in pairwise(rows):
            moved[outer] = moved[inner] + side * max(_LEVEL, highest[inner, side] + 54)
    return {vertex: box._replace(y=moved[box.y]) for vertex, box in boxes.items()}


def _arcs(boxes: dict[Vertex, _Box], loads: Loads) -> dict[Edge, _Curve]:
    """The links within a row. Each end has its own place on its box, so that arcs nest."""
    edges = [(tail, head) for tail, head in loads if boxes[tail].y == boxes[head].y]
    ends: dict[Vertex, list[tuple[bool, float, bool, int]]] = defaultdict(list)
    for number, (tail, head) in enumerate(edges):
        for own, other in (tail, head), (head, tail):
            ends[own].append((boxes[other].x > boxes[own].x, -boxes[other].x, own == head, number))
    ports: dict[tuple[int, bool], complex] = {}
    for vertex, in_order in ends.items():
        box = boxes[vertex]
        gap = min(12, 2 * box.half_width / len(in_order))
        y = box.y + _arc_side(box.y, boxes) * (box.half_height + 2)
        for place, (_, _, is_head, number) in enumerate(sorted(in_order)):
            ports[number, is_head] = complex(box.x + gap * (place - (len(in_order) - 1) / 2), y)
    arcs = {}
    for number, (tail, head) in enumerate(edges):
        start, end = ports[number, False], ports[number, True]
        # A cubic curve gets three quarters of the way to its control points.
        rise = _arc_side(boxes[tail].y, boxes) * _arc_height(boxes[tail], boxes[head]) * 4j / 3
        arcs[tail, head] = _Curve(start, start + rise, end + rise, end)
    return arcs


def _chord(tail: _Box, head: _Box) -> _Curve:
    """A link across the circle. Its two directions lie side by side."""
    start, end = complex(tail.x, tail.y), complex(head.x, head.y)
    way = (end - start) / abs(end - start)
    return _straight(start + way * (28 + 4j), end - way * (28 - 4j))


def _upright(tail: _Box, head: _Box) -> _Curve:
    """A link between rows. Its two directions lie side by side."""
    way, narrow = math.copysign(1, head.y - tail.y), min(tail, head, key=lambda b: b.half_width)
    x = narrow.x + 8 * way
    start = complex(x, tail.y + way * (tail.half_height + 2))
    return _straight(start, complex(x, head.y - way * (head.half_height + 2)))


def _straight(start: complex, end: complex) -> _Curve:
    return _Curve(start, (start + end) / 2, (start + end) / 2, end)


def _point(point: complex) -> str:
    return f"{point.real:.1f} {point.imag:.1f}"


def _arrow(curve: _Curve, load: LinkLoad, full: float) -> str:
    share = min(0.999, load.busy / full)
    colour = _RAMP[int(share * len(_RAMP))] if load.bytes else _IDLE
    width = 2.2 + 2.6 * share if load.bytes else 1.0
    way = (curve.end - curve.arriving) / abs(curve.end - curve.arriving)
    neck = curve.end - way * (5 + width)
    wings = (_point(neck + way * side * (2 + width * 0.7)) for side in (1j, -1j))
    path = f"M{_point(curve.start)}C{_point(curve.leaving)} {_point(curve.arriving)} {_point(neck)}"
    carried = format_size(load.bytes, rounded=True)
    use = f"{carried}, predicted {load.busy:.1%} busy" if load.bytes else "idle"
    parts = (
        element("title", escaped(f"{vertex_name(load.tail)} to {vertex_name(load.head)}: {use}")),
        element("path", d=path, fill="none", stroke=colour, stroke_width=width),
        element("path", d=f"M{_point(curve.end)}L{'L'.join(wings)}z", fill=colour),
    )
    return element("g", "".join(parts), class_="wire" if load.bytes else "wire idle")


def _vertex(vertex: Vertex, box: _Box) -> str:
    hint = element("title", escaped(vertex_name(vertex)))
    if isinstance(vertex, int):
        text = label(str(vertex), box.x, box.y + 12, fill="#fff", font_size=15, font_weight=600)
        text += label("GPU", box.x, box.y - 5, fill="#c3ccd8", font_size=9)
        return element("g", hint + _rectangle(box, 7, fill=INK) + text, class_="gpu")
    name = vertex.name if len(vertex.name) * 7 < 2 * box.half_width else vertex.kind
    shape = _rectangle(box, 5, fill="#fff", stroke=MUTED)
    return element("g", hint + shape + label(name, box.x, box.y + 4, font_size=12), class_="device")


def _rectangle(box: _Box, radius: int, **paint: str) -> str:
    x, y, across, down = box
    size = {"width": 2 * across, "height": 2 * down}
    return element("rect", x=x - across, y=y - down, rx=radius, **size, **paint)


def _frames(
    boxes: dict[Vertex, _Box], curves: dict[Edge, _Curve], node_of: dict[int, int], top: float
) -> Iterator[str]:
    members: dict[int, dict[Vertex, _Box]] = defaultdict(dict)
    for vertex, box in boxes.items():
        if (node := node_of[vertex] if isinstance(vertex, int) else vertex.node) is not None:
            members[node][vertex] = box
    for node, inside in members.items():
        left = min(box.x - box.half_width for box in inside.values()) - 12
        right = max(box.x + box.half_width for box in inside.values()) + 12
        depths = [box.y + box.half_height for box in inside.values()]
        depths += [curve.middle.imag for edge, curve in curves.items() if inside.keys() >= {*edge}]
        high, low = top - 34, max(depths) + 14
        frame = _Box((left + right) / 2, (high + low) / 2, (right - left) / 2, (low - high) / 2)
        yield _rectangle(frame, 10, fill="#f3f5f9", class_="node")
        yield label(f"node {node}", left + 12, high + 21, "start", fill=MUTED, font_weight=600)


def _legend(full: float) -> str:
    parts = [label("Predicted share of the call that a link is busy", 14, 53, "start", fill=MUTED)]
    for number, colour in enumerate((_IDLE, *_RAMP)):
        x = 310 + 46 * number + (20 if number else 0)
        parts.append(element("rect", x=x, y=43, width=46, height=10, fill=colour))
        text, at = (f"{full * number / len(_RAMP):.0%}", x + 46) if number else ("idle", x + 23)
        parts.append(label(text, at, 68, fill=MUTED, font_size=11))
    return "".join(parts) + label("0", 376, 68, fill=MUTED, font_size=11)
