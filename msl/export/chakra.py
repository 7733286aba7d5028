"""Writes a rank's nodes as a Chakra execution trace, as ASTRA-sim's custom collectives read it.

A file is a `GlobalMetadata` and then the `Node`s, each a protobuf message after its length.
"""

import io
from collections.abc import Sequence
from functools import cache
from typing import Any

from msl.diagnostics import bad_call
from msl.export.graph import Kind, Node

SUFFIX = ".et"

_SCHEMA = "1.0.2-chakra.0.0.4"
_NODE_TYPES = {
    Kind.SUM: (4, "COMP_NODE"),
    Kind.SEND: (5, "COMM_SEND_NODE"),
    Kind.RECEIVE: (6, "COMM_RECV_NODE"),
}

_DESCRIPTOR = """
name: "msl_chakra.proto" package: "msl_chakra" syntax: "proto3"
message_type {
  name: "Attribute"
  oneof_decl { name: "value" }
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "int32_val" number: 7 type: TYPE_INT32 oneof_index: 0 }
  field { name: "int64_val" number: 9 type: TYPE_INT64 oneof_index: 0 }
  field { name: "string_val" number: 29 type: TYPE_STRING oneof_index: 0 }
}
message_type {
  name: "GlobalMetadata"
  field { name: "attr" number: 2 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Attribute" }
}
message_type {
  name: "Node"
  field { name: "id" number: 1 type: TYPE_UINT64 }
  field { name: "name" number: 2 type: TYPE_STRING }
  field { name: "type" number: 3 type: TYPE_INT32 }
  field { name: "data_deps" number: 5 label: LABEL_REPEATED type: TYPE_UINT64 }
  field { name: "duration_micros" number: 7 type: TYPE_UINT64 }
  field { name: "attr" number: 10 label: LABEL_REPEATED type: TYPE_MESSAGE type_name: "Attribute" }
}
"""
"""The fields that are written. A value is in a `oneof`, so that a rank or tag of 0 is kept."""


def chakra_trace(nodes: Sequence[Node], collective: str, reduce_bandwidth: float | None) -> bytes:
    """`reduce_bandwidth` is in GB/s. Without it a sum has no duration, and so takes 1 ns."""
    metadata_class, node_class = _message_classes()
    from google.protobuf.proto import serialize_length_prefixed

    stream = io.BytesIO()
    texts = {"schema": _SCHEMA, "collective": collective}
    attributes = [{"name": name, "string_val": text} for name, text in texts.items()]
    serialize_length_prefixed(metadata_class(attr=attributes), stream)
    # ASTRA-sim ends a collective when its last node ends, so a rank without any would never finish.
    for number, node in enumerate(nodes or [Node(Kind.SUM, 0, (), 0, 0)]):
        node_type, type_name = _NODE_TYPES[node.kind]
        message = node_class(
            id=number,
            name=f"{type_name}_tb{node.threadblock}_step{node.step}",
            type=node_type,
            data_deps=node.dependencies,
        )
        if node.kind is not Kind.SUM:
            peer_key = "comm_dst" if node.kind is Kind.SEND else "comm_src"
            message.attr.add(name="comm_type", int64_val=node_type)
            message.attr.add(name="comm_size", int64_val=node.size)
            message.attr.add(name=peer_key, int32_val=node.peer)
            message.attr.add(name="comm_tag", int32_val=node.tag)
        elif reduce_bandwidth:
            message.duration_micros = round(node.size / reduce_bandwidth / 1000)
        serialize_length_prefixed(message, stream)
    return stream.getvalue()


@cache
def _message_classes() -> tuple[Any, Any]:
    """The classes of the metadata and of a node."""
    try:
        import google.protobuf.proto  # noqa: F401 (older releases lack it)
        from google.protobuf import descriptor_pb2, message_factory, text_format
    except ImportError as error:
        problem = f"writing Chakra traces needs protobuf, which cannot be imported: {error}"
        remedy = "in msl's checkout: pip install '.[export]'; or: pip install --upgrade protobuf"
        raise bad_call("missing-extra", problem, remedy) from None
    descriptor = text_format.Parse(_DESCRIPTOR, descriptor_pb2.FileDescriptorProto())
    classes = message_factory.GetMessages([descriptor])
    return classes["msl_chakra.GlobalMetadata"], classes["msl_chakra.Node"]
