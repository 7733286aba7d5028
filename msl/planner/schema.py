"""The keys of a job file, by table, each with the function that checks its value."""

import re
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from msl.backends.msccl.targets import TARGETS
from msl.planner.job import (
    CONTEXT_METHODS,
    DEFAULT_ORDER,
    DEGREES,
    PRECISIONS,
    RECOMPUTATIONS,
    REDUCTIONS,
)
from msl.support.toml import Mistake, shown, text_line, whole
from msl.support.units import MAX_RANKS, parse_size

MAX_LAYERS = 4096
_LARGEST = 1 << 30
_LONG_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}

_count = partial(whole, least=1, most=_LARGEST)
_count_or_none = partial(whole, least=0, most=_LARGEST)


def _path(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value) <= 4096:
        raise Mistake(f"has {shown(value)} where it needs a name or a path, in quotes")
    return value


def _one_of(value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value.lower() not in choices:
        raise Mistake(f"is {shown(value)}; choose from {', '.join(choices)}")
    return value.lower()


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise Mistake(f"has {shown(value)} where it needs true or false, without quotes")
    return value


def _size(value: Any, example: str, least: int) -> int:
    """A bare number is refused: 80 might be bytes or GiB."""
    try:
        size = parse_size(value) if isinstance(value, str) and re.search("[a-zA-Z]", value) else -1
    except ValueError:
        size = -1
    if size < 0:
        wanted = f'a size with its unit, in quotes, such as "{example}"'
        raise Mistake(f"has {shown(value)} where it needs {wanted}")
    if size < least:
        raise Mistake(f"is {shown(value)}, which is too small; a usual value is {example}")
    return size


def _precision(value: Any) -> str:
    return _one_of(_LONG_PRECISIONS.get(str(value).lower(), value), PRECISIONS)


def _degree(value: Any) -> int:
    """One below 1 is left to the checks, which name a value that passes."""
    if type(value) is int and -MAX_RANKS <= value < 1:
        return value
    return whole(value, 1, MAX_RANKS)


def _one_or_several(value: Any, read: Callable[[Any], int]) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(sorted(set(map(read, value))))
    return read(value)


def _order(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else re.split("[-,]", text_line(value))
    order = tuple(text_line(name).strip().lower() for name in names)
    if len(set(order).intersection(DEFAULT_ORDER)) < len(order):
        wanted = f'axes, fastest first and each at most once, such as "{"-".join(DEFAULT_ORDER)}"'
        raise Mistake(f"has {shown(value)} where it needs {wanted}")
    return order


def _layer_numbers(value: Any) -> frozenset[int]:
    if isinstance(value, list | tuple):
        return frozenset(whole(layer, 0, MAX_LAYERS - 1, "a layer's number") for layer in value)
    return frozenset(range(whole(value, 0, MAX_LAYERS)))


TABLES: dict[str, dict[str, Callable[[Any], Any]]] = {
    "model": {
        "config": _path,
        "layers": partial(whole, least=1, most=MAX_LAYERS),
        **dict.fromkeys(("width", "heads", "kv_heads", "head_width", "ffn_width"), _count),
        "vocabulary": _count,
        "attention_parameters": partial(whole, least=1, most=1 << 50),
        **dict.fromkeys(("gated", "tied_embeddings"), _flag),
        **dict.fromkeys(("experts", "shared_width"), _count_or_none),
        **dict.fromkeys(("top_k", "expert_width"), _count),
        "dense_layers": _layer_numbers,
    },
    "training": {
        **dict.fromkeys(("sequence", "batch", "micro_batch"), _count),
        **dict.fromkeys(("precision", "gradients"), _precision),
        "recompute": partial(_one_of, choices=RECOMPUTATIONS),
        "fused_attention": _flag,
    },
    "machine": {
        "topology": _path,
        "nodes": partial(whole, least=1, most=MAX_RANKS),
        "memory": partial(_size, example="80 GiB", least=1 << 20),
        "reserve": partial(_size, example="4 GiB", least=0),
        "target": partial(_one_of, choices=TARGETS),
    },
    "parallel": {
        **dict.fromkeys(DEGREES, partial(_one_or_several, read=_degree)),
        "zero": partial(_one_or_several, read=partial(whole, least=0, most=3)),
        "order": _order,
        "interleave": _degree,
        **dict.fromkeys(("uneven_stages", "sequence_parallel", "regather"), _flag),
        "split_vocabulary": _flag,
        "context": partial(_one_of, choices=CONTEXT_METHODS),
        "bucket": partial(_size, example="256 MiB", least=1 << 10),
        "reduction": partial(_one_of, choices=REDUCTIONS),
        **dict.fromkeys(("coalesced", "overlap"), _flag),
    },
}

TABLE_OF = {key: table for table, keys in TABLES.items() for key in keys}

EXPERT_KEYS = "top_k", "expert_width", "shared_width", "dense_layers"

REQUIRED = {
    "layers": "the number of transformer layers",
    "width": "the model's hidden size",
    "heads": "the number of attention heads",
    "vocabulary": "the number of tokens that the model knows",
    "ffn_width": "the inner width of an MLP",
    "top_k": "the number of experts that a token goes to",
    "sequence": "the number of tokens in a sequence",
    "batch": "the number of sequences in a step, over all ranks",
    "topology": "a name from `mslc list`, or a file",
    "memory": 'the memory of one GPU, such as "80 GiB"',
}

OTHER_NAMES = {
    "hidden": "width",
    "seq_len": "sequence",
    "seq_length": "sequence",
    "global_batch_size": "batch",
    "dtype": "precision",
    "name": "topology",
    "machine": "topology",
    "tensor_parallel": "tp",
    "pipeline_parallel": "pp",
    "data_parallel": "dp",
    "context_parallel": "cp",
    "expert_parallel": "ep",
    "expert_tensor_parallel": "etp",
    "virtual_pipeline_parallel": "interleave",
    "vpp": "interleave",
    "zero_stage": "zero",
    "average_in_collective": "reduction",
    "gradient_checkpointing": "recompute",
}
"""What other tools call some keys. They are suggested, not accepted."""
