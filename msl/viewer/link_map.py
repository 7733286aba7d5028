"""A machine as SVG, with each link coloured by how busy a call is predicted to keep it."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msl.diagnostics import spans
from msl.simulator.results import LinkLoad
from msl.topology import Topology
from msl.topology.wiring import Device, Vertex
from msl.viewer.markup import INK, MUTED, element, escaped, label, picture

MOST_GPUS = 32
_RAMP = "#f3c94f", "#e8912d", "#cf5446", "#932b6b", "#3d1a62"
"""Lightness falls steadily, so the order shows without colour too."""
_IDLE = "#d3d9e1"
_PITCH, _NODE_GAP, _LEVEL, _MARGIN = 58, 36, 92, 34
_GPU_HALF, _BAR_HALF = 20, 14
_MIN_WIDTH = 640


class _Box(NamedTuple):
    x: float
    y: float
    half_width: float
    half_height: float


Loads = dict[tuple[Vertex, Vertex], LinkLoad]


def vertex_name(vertex: Vertex) -> str:
    return f"GPU {vertex}" if isinstance(vertex, int) else str(vertex)


def format_bytes(size: float) -> str:
    power = min(4, max(0, int(size).bit_length() - 1) // 10)
    return f"{size / 1024**power:.4g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def link_map(topology: Topology, links: Sequence[LinkLoad], ranks: list[int], title: str) -> str:
    """Draws the nodes that hold `ranks`, or if they are too large, those ranks alone."""
    nodes = topology.node_ranks or (tuple(range(topology.ranks)),)
    gpus = [gpu for node in nodes if set(node) & set(ranks) for gpu in node]
    gpus = gpus if len(gpus) <= MOST_GPUS else ranks[:MOST_GPUS]
    loads = _loads(topology, links, gpus)
    node_of = {gpu: number for number, node in enumerate(nodes) for gpu in node}
    is_mesh = all(isinstance(end, int) for edge in loads for end in edge)
    on_circle = is_mesh and len(gpus) > 2 and node_of[gpus[0]] == node_of[gpus[-1]]
    boxes = _circle(gpus) if on_circle else _layers(gpus, node_of, loads)
    curves = {edge: _curve(boxes[edge[0]], boxes[edge[1]], on_circle) for edge in loads}
    top = min([b.y - b.half_height for b in boxes.values()] + [c.top for c in curves.values()])
    bottom = max(box.y + box.half_height for box in boxes.values())
    right = max(box.x + box.half_width for box in boxes.values())
    busiest = max((load.busy for load in links), default=0)
    full = next((share for share in (0.05, 0.1, 0.25, 0.5) if busiest <= share), 1.0)
    in_order = sorted(loads, key=lambda edge: loads[edge].busy)
    drawing = [
        *(_frames(boxes, node_of, top) if len(nodes) > 1 else ()),
        *(_arrow(curves[edge], loads[edge], full) for edge in in_order),
        *(_vertex(vertex, box) for vertex, box in boxes.items()),
    ]
    width = max(_MIN_WIDTH, right + 2 * _MARGIN)
    shift = f"translate({(width - right) / 2:.1f} {128 - top:.1f})"
    part = "" if len(gpus) == topology.ranks else f", GPUs {spans(gpus)} of {topology.ranks}"
    heading = label(title + part, 14, 24, "start", font_weight=600)
    body = heading + _legend(full) + element("g", "\n".join(drawing), transform=shift)
    return picture(body, width, bottom - top + 160, "Predicted load of each link", "link-map")


def _loads(topology: Topology, links: Sequence[LinkLoad], gpus: list[int]) -> Loads:
    """The links of `gpus` and of the devices that serve them, idle ones included."""
    graph, known = topology.graph, {(link.tail, link.head): link for link in links}
    drawn: dict[Vertex, None] = dict.fromkeys(gpus)
    frontier = list(drawn)
    homes = {graph.nodes[gpu]["node"] for gpu in gpus} | {None}
    while frontier:
        for other in graph.successors(frontier.pop()):
            if isinstance(other, Device) and other.node in homes and other not in drawn:
                drawn[other] = None
                frontier.append(other)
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
    boxes: dict[Vertex, _Box] = {
        gpu: _Box(_PITCH / 2 + place * _PITCH + gaps[node_of[gpu]], 0, _GPU_HALF, _GPU_HALF)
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
            left = min(box.x - max(box.half_width, _PITCH / 2 - 4) for box in below)
            right = max(box.x + max(box.half_width, _PITCH / 2 - 4) for box in below)
            row = round(max(abs(box.y) for box in below) / _LEVEL + 1) * way
            while any(left < b.x + b.half_width and b.x - b.half_width < right for b in rows[row]):
                row += way
            boxes[device] = _Box((left + right) / 2, row * _LEVEL, (right - left) / 2, _BAR_HALF)
            rows[row].append(boxes[device])


class _Curve(NamedTuple):
    """A quadratic curve; each point is x + y * 1j."""

    start: complex
    control: complex
    end: complex

    @property
    def top(self) -> float:
        return ((self.start + 2 * self.control + self.end) / 4).imag


def _curve(tail: _Box, head: _Box, on_circle: bool) -> _Curve:
    """The two directions of a link lie side by side."""
    start, end = complex(tail.x, tail.y), complex(head.x, head.y)
    if on_circle:
        way = (end - start) / abs(end - start)
        start, end = start + way * (28 + 4j), end - way * (28 - 4j)
    elif tail.y == head.y:
        way, inset = math.copysign(1, head.x - tail.x), 12 * (head.x > tail.x)
        rise = 26 + 0.42 * abs(end - start) - 14 * (head.x > tail.x)
        start, end = (point - (tail.half_height + 1) * 1j for point in (start, end))
        start, end = start + way * inset, end - way * inset
        return _Curve(start, (start + end) / 2 - rise * 1j, end)
    else:
        way, narrow = math.copysign(1, head.y - tail.y), min(tail, head, key=lambda b: b.half_width)
        x = narrow.x + 8 * way
        start = complex(x, tail.y + way * (tail.half_height + 2))
        end = complex(x, head.y - way * (head.half_height + 2))
    return _Curve(start, (start + end) / 2, end)


def _point(point: complex) -> str:
    return f"{point.real:.1f} {point.imag:.1f}"


def _arrow(curve: _Curve, load: LinkLoad, full: float) -> str:
    share = min(0.999, load.busy / full)
    colour = _RAMP[int(share * len(_RAMP))] if load.bytes else _IDLE
    width = 2.2 + 2.6 * share if load.bytes else 1.0
    way = (curve.end - curve.control) / abs(curve.end - curve.control)
    neck = curve.end - way * (5 + width)
    wings = (_point(neck + way * side * (2 + width * 0.7)) for side in (1j, -1j))
    path = f"M{_point(curve.start)}Q{_point(curve.control)} {_point(neck)}"
    use = f"{format_bytes(load.bytes)}, predicted {load.busy:.1%} busy" if load.bytes else "idle"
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
        return element("g", hint + _rectangle(box, 7, fill=INK) + text)
    name = vertex.name if len(vertex.name) * 6 < 2 * box.half_width else vertex.kind
    shape = _rectangle(box, 5, fill="#fff", stroke=MUTED)
    return element("g", hint + shape + label(name, box.x, box.y + 4, font_size=12))


def _rectangle(box: _Box, radius: int, **paint: str) -> str:
    x, y, across, down = box
    size = {"width": 2 * across, "height": 2 * down}
    return element("rect", x=x - across, y=y - down, rx=radius, **size, **paint)


def _frames(boxes: dict[Vertex, _Box], node_of: dict[int, int], top: float) -> Iterator[str]:
    members: dict[int, list[_Box]] = defaultdict(list)
    for vertex, box in boxes.items():
        if (node := node_of[vertex] if isinstance(vertex, int) else vertex.node) is not None:
            members[node].append(box)
    for node, inside in members.items():
        left = min(box.x - box.half_width for box in inside) - 12
        right = max(box.x + box.half_width for box in inside) + 12
        high, low = top - 34, max(box.y + box.half_height for box in inside) + 14
        frame = _Box((left + right) / 2, (high + low) / 2, (right - left) / 2, (low - high) / 2)
        yield _rectangle(frame, 10, fill="#f3f5f9")
        yield label(f"node {node}", left + 12, high + 21, "start", fill=MUTED, font_weight=600)


def _legend(full: float) -> str:
    parts = [label("Predicted share of the call that a link is busy", 14, 53, "start", fill=MUTED)]
    for number, colour in enumerate((_IDLE, *_RAMP)):
        x = 310 + 46 * number + 20 * bool(number)
        parts.append(element("rect", x=x, y=43, width=46, height=10, fill=colour))
        text, at = (f"{full * number / len(_RAMP):.0%}", x + 46) if number else ("idle", x + 23)
        parts.append(label(text, at, 68, fill=MUTED, font_size=11))
    return "".join(parts) + label("0", 376, 68, fill=MUTED, font_size=11)
