"""Reads the file that `NCCL_GRAPH_DUMP_FILE` makes NCCL write."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from msl.diagnostics import ArgumentError, file_error, spans
from msl.nccl.graphs import BadField, NcclGraph, NodeGraphs, checked_graph, with_known_paths
from msl.nccl.settings import VERSION, VERSION_ADVICE
from msl.support.inputs import lines_of
from msl.support.safe_xml import Element, line_of, parse_xml

LATER_RELEASES = "NCCL 2.21 or later"

_CODE = "bad-graph-dump"
_MAX_BYTES = 4 << 20
_RING, _TREE, _NVLS = "0", "1", "3"
_HOST_BIT = 56
"""Later versions of NCCL keep a host's number in the bits of a device's from this one up."""


class Dump(NamedTuple):
    """What one node's graph dump holds: its graphs, and whether NCCL found NVLS usable."""

    graphs: NodeGraphs
    has_nvls: bool
    is_later: bool
    """Whether it shows itself to be of `LATER_RELEASES`."""


def read_dump(path: str, devices: Sequence[int] | None, version_is_given: bool) -> Dump:
    """Reads one dump. `devices` are those of the node's ranks, in rank order, if they are known."""
    root = _parsed(path)
    graphs = {graph.get("id", "").strip(): graph for graph in root.findall("graph")}
    if len(graphs) < len(root.findall("graph")):
        raise _bad_dump("two graphs have the same id", path, root)
    for number, kind in (_RING, "ring"), (_TREE, "tree"):
        if number not in graphs:
            raise _bad_dump(f'the {kind} graph, with id="{number}", is missing', path, root)
    hexadecimal = [gpu for gpu in root.iter("gpu") if "x" in gpu.get("dev", "").lower()]
    if hexadecimal and not version_is_given:
        problem = f"{LATER_RELEASES} is not emulated, only NCCL {VERSION}"
        details = "only those write devices in hexadecimal", VERSION_ADVICE
        raise file_error("not-emulated", problem, path, line_of(hexadecimal[0]), *details)
    ring, tree = (_orderings(graphs[number], path) for number in (_RING, _TREE))
    listed = sorted(ring[0] if ring else ())
    if devices is not None and sorted(devices) != listed:
        problem = f"this dump is of devices {spans(listed)}, but devices is {list(devices)}"
        raise _bad_dump(problem, path, graphs[_RING])
    places = {device: place for place, device in enumerate(devices or listed)}
    both = NodeGraphs(
        _graph(graphs[_RING], ring, places, path, is_ring=True),
        _graph(graphs[_TREE], tree, places, path, is_ring=False),
    )
    has_nvls = _NVLS in graphs and _number(graphs[_NVLS].get("nchannels", "0")) != 0
    return Dump(both, has_nvls, bool(hexadecimal))


def _bad_dump(problem: str, path: str, element: Element) -> ArgumentError:
    return file_error(_CODE, problem, path, line_of(element))


def _parsed(path: str) -> Element:
    # A parser accepts a declaration only at the very start, and a paste may have moved it.
    text = re.sub(r"<\?xml[^>]*>", "", "".join(lines_of(path, _MAX_BYTES)))
    root = parse_xml(text, path, _CODE)
    if root.tag != "graphs":
        problem = f"a graph dump has the root <graphs>, not <{root.tag}>"
        if root.tag == "system":
            problem += "; Machine.from_topology reads a topology dump"
        raise _bad_dump(problem, path, root)
    if _number(root.get("version", "1")) != 1:
        raise _bad_dump(f"this dump has version {root.get('version')!r:.40}, not 1", path, root)
    return root


def _orderings(graph: Element, path: str) -> list[list[int]]:
    """The device numbers of each channel of a graph."""
    orderings = []
    for channel in graph.findall("channel"):
        ordering = []
        for gpu in channel.findall("gpu"):
            text = gpu.get("dev", "").strip()
            if not re.fullmatch("[0-9]{1,9}|0[xX][0-9a-fA-F]{1,16}", text):
                raise _bad_dump(f"dev is {text!r:.40}; it must be a device's number", path, gpu)
            ordering.append(int(text, 16 if "x" in text.lower() else 10) % (1 << _HOST_BIT))
        orderings.append(ordering)
    if _number(graph.get("nchannels", "")) != len(orderings):
        stated = graph.get("nchannels")
        problem = f"nchannels is {stated!r:.40}, but the graph has {len(orderings)} channels"
        raise _bad_dump(problem, path, graph)
    return orderings


def _graph(
    graph: Element, orderings: list[list[int]], places: dict[int, int], path: str, is_ring: bool
) -> NcclGraph:
    """The checked graph, with each device replaced by its place in the node."""
    for ordering, channel in zip(orderings, graph.findall("channel"), strict=True):
        if not ordering or sorted(ordering) != sorted(places):
            problem = f"a channel must list each of the node's GPUs once, not {ordering!r:.100}"
            raise _bad_dump(problem, path, channel)
    fields = {
        key: _number(text) for key in NcclGraph._fields if (text := graph.get(key)) is not None
    }
    fields["orderings"] = [[places[device] for device in ordering] for ordering in orderings]
    try:
        return checked_graph(with_known_paths(fields), len(places), is_ring)
    except BadField as bad:
        raise _bad_dump(str(bad), path, graph) from None


def _number(text: str) -> Any:
    """The number that `text` spells, or else the text."""
    try:
        return float(text)
    except ValueError:
        return text.strip()
