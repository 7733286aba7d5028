"""Decodes Chakra traces without msl's schema, and runs their dependencies as ASTRA-sim does."""

import io
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import networkx
from google.protobuf import empty_pb2, proto, unknown_fields, wrappers_pb2

SUM, SEND, RECEIVE = 4, 5, 6


class Node(NamedTuple):
    """A decoded node. An attribute is its field's number, which gives its type, and its value."""

    id: int
    name: str
    type: int
    dependencies: list[int]
    attributes: dict[str, tuple[int, int]]
    duration: int

    def __getitem__(self, name):
        return self.attributes[name][1]


def fields(data):
    found = defaultdict(list)
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(data)):
        found[field.field_number].append(field.data)
    return found


def packed_integers(data):
    """Each varint is decoded as the one field of a message."""
    ends = [n + 1 for n, byte in enumerate(data) if byte < 0x80]
    pieces = (data[start:end] for start, end in zip([0, *ends], ends, strict=False))
    return [wrappers_pb2.UInt64Value.FromString(b"\x08" + piece).value for piece in pieces]


def attributes(encoded):
    decoded = {}
    for attribute in map(fields, encoded):
        (name,) = attribute.pop(1)
        ((number, (value,)),) = attribute.items()
        decoded[name.decode()] = number, value
    return decoded


def decode(path):
    """The file's metadata and its nodes."""
    stream, messages = io.BytesIO(Path(path).read_bytes()), []
    while (message := proto.parse_length_prefixed(empty_pb2.Empty, stream)) is not None:
        messages.append(fields(message.SerializeToString()))
    nodes = [
        Node(
            sum(m[1]),
            m[2][0].decode(),
            m[3][0],
            packed_integers(b"".join(m[5])),
            attributes(m[10]),
            sum(m[7]),
        )
        for m in messages[1:]
    ]
    return attributes(messages[0][2]), nodes


def replay(ranks):
    """The graph of all ranks' nodes. Raises AssertionError if the simulator would not finish."""
    graph, ends = networkx.DiGraph(), {SEND: defaultdict(list), RECEIVE: defaultdict(list)}
    for rank, nodes in enumerate(ranks):
        assert nodes and [node.id for node in nodes] == list(range(len(nodes)))
        for node in nodes:
            assert all(earlier < node.id for earlier in node.dependencies)
            graph.add_node((rank, node.id))
            graph.add_edges_from(
                ((rank, earlier), (rank, node.id)) for earlier in node.dependencies
            )
            if node.type != SUM:
                pair = (rank, node["comm_dst"]) if node.type == SEND else (node["comm_src"], rank)
                ends[node.type][*pair, node["comm_tag"]].append(
                    ((rank, node.id), node["comm_size"])
                )
    assert ends[SEND].keys() == ends[RECEIVE].keys()
    for key, sends in ends[SEND].items():
        receives = ends[RECEIVE][key]
        assert [size for _, size in sends] == [size for _, size in receives]
        graph.add_edges_from((a, b) for (a, _), (b, _) in zip(sends, receives, strict=True))
    assert networkx.is_directed_acyclic_graph(graph)
    return graph
