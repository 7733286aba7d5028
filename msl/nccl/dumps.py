"""Reads the file that `NCCL_GRAPH_DUMP_FILE` makes NCCL write."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lxml import etree

from msl.diagnostics import ArgumentError, Site, spans
from msl.nccl.graphs import BadField, Graph, NodeGraphs, checked_graph
from msl.nccl.settings import VERSION, check_version, refusal
from msl.support.inputs import lines_of

_MAX_BYTES = 4 << 20
_RING, _TREE, _NVLS = "0", "1", "3"
_HOST_BIT = 56

Element = etree._Element


class Dump(NamedTuple):
    graphs: NodeGraphs
    has_nvls: bool


def read_dump(path: str, devices: Sequence[int] | None, version_is_given: bool) -> Dump:
    root = _parsed(path)
    graphs = {graph.get("id", "").strip(): graph for graph in root.findall("graph")}
    if len(graphs) < len(root.findall("graph")):
        raise _mistake("two graphs have the same id", path, root)
    for number, kind in (_RING, "ring"), (_TREE, "tree"):
        if number not in graphs:
            raise _mistake(f'the {kind} graph, with id="{number}", is missing', path, root)
    for gpu in root.iter("gpu"):
        if "x" in gpu.get("dev", "").lower() and not version_is_given:
            advice = f'to run {VERSION} on these graphs, pass version="{VERSION}"'
            clue = "only those write devices in hexadecimal"
            check_version("2.21 or later", _site(path, gpu), clue, advice)
    ring, tree = (_orderings(graphs[number], path) for number in (_RING, _TREE))
    listed = sorted(ring[0] if ring else ())
    if devices is not None and sorted(devices) != listed:
        problem = f"this dump is of devices {spans(listed)}, but devices is {list(devices)}"
        raise _mistake(problem, path, graphs[_RING])
    places = {device: place for place, device in enumerate(devices or listed)}
    both = NodeGraphs(
        _graph(graphs[_RING], ring, places, path, is_ring=True),
        _graph(graphs[_TREE], tree, places, path, is_ring=False),
    )
    return Dump(both, _NVLS in graphs and _number(graphs[_NVLS].get("nchannels", "0")) != 0)


def _mistake(problem: str, path: str, element: Element) -> ArgumentError:
    return refusal("bad-graph-dump", problem, _site(path, element))


def _site(path: str, element: Any) -> Site:
    return Site(path, element.sourceline or 0)


def _parsed(path: str) -> Element:
    # The text is decoded already, so that a declared encoding no longer applies.
    text = re.sub(r"<\?xml[^>]*>", "", "".join(lines_of(path, _MAX_BYTES)))
    parser = etree.XMLParser(resolve_entities=False, no_network=True, remove_comments=True)
    try:
        root = etree.fromstring(text.encode(), parser)
    except etree.XMLSyntaxError as error:
        problem = f"this is not well-formed XML: {error.msg[:200]!r}"
        raise refusal("bad-graph-dump", problem, Site(path, error.lineno or 0)) from None
    for element in root.iter(etree.Element):
        element.tag = etree.QName(element).localname
    if root.tag != "graphs":
        hint = "; Machine.from_topology reads a topology dump" * (root.tag == "system")
        raise _mistake(f"a graph dump has the root <graphs>, not <{root.tag}>{hint}", path, root)
    if _number(root.get("version", "1")) != 1:
        raise _mistake(f"this dump has version {root.get('version')!r:.40}, not 1", path, root)
    return root


def _orderings(graph: Element, path: str) -> list[list[int]]:
    orderings = []
    for channel in graph.findall("channel"):
        ordering = []
        for gpu in channel.findall("gpu"):
            text = gpu.get("dev", "").strip()
            if not re.fullmatch("[0-9]{1,9}|0[xX][0-9a-fA-F]{1,16}", text):
                raise _mistake(f"dev is {text!r:.40}; it must be a device's number", path, gpu)
            ordering.append(int(text, 16 if "x" in text.lower() else 10) % (1 << _HOST_BIT))
        orderings.append(ordering)
    if _number(graph.get("nchannels", "")) != len(orderings):
        stated = graph.get("nchannels")
        problem = f"nchannels is {stated!r:.40}, but the graph has {len(orderings)} channels"
        raise _mistake(problem, path, graph)
    return orderings


def _graph(
    graph: Element, orderings: list[list[int]], places: dict[int, int], path: str, is_ring: bool
) -> Graph:
    for ordering, channel in zip(orderings, graph.findall("channel"), strict=True):
        if not ordering or sorted(ordering) != sorted(places):
            problem = f"a channel must list each of the node's GPUs once, not {ordering!r:.100}"
            raise _mistake(problem, path, channel)
    fields = {key: _number(text) for key in Graph._fields if (text := graph.get(key)) is not None}
    fields["orderings"] = [[places[device] for device in ordering] for ordering in orderings]
    try:
        return checked_graph(fields, len(places), is_ring)
    except BadField as mistake:
        raise _mistake(str(mistake), path, graph) from None


def _number(text: str) -> Any:
    """The number that `text` spells, or else the text."""
    try:
        return float(text)
    except ValueError:
        return text.strip()
