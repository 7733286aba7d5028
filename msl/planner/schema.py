"""The keys of a job file, by table, each with the function that checks its value."""

import os
import re
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np

from msl.backends.registry import TARGETS
from msl.planner.job import (
    CONTEXT_METHODS,
    DEFAULT_ORDER,
    DEGREES,
    PRECISIONS,
    RECOMPUTATIONS,
    REDUCTIONS,
)
from msl.support.toml import (
    BadValue,
    as_toml,
    check_boolean,
    check_choice,
    check_integer,
    check_items,
    check_number,
    check_text,
    must_be,
)
from msl.support.units import MAX_RANKS, parse_size
from msl.topology import Topology

ERROR_CODE = "bad-job"
MAX_LAYERS = 4096
MAX_COUNT = 1 << 30
_MIN_BARE_SIZE = 1 << 20
_LONG_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}

_count = partial(check_integer, minimum=1, maximum=MAX_COUNT)
_count_or_zero = partial(check_integer, minimum=0, maximum=MAX_COUNT)
_layer_number = partial(check_integer, minimum=0, maximum=MAX_LAYERS - 1, what="a layer's number")


def from_python(value: Any) -> Any:
    """A value in a dict, which may be a path, a range or NumPy's, as a file would give it."""
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    is_short_range = isinstance(value, range) and not value[MAX_LAYERS:]
    return list(value) if is_short_range else value


def _each(values: Iterable[Any], read: Callable[[Any], int]) -> tuple[int, ...]:
    return check_items(list(values), "integers", read)


def _path(value: Any) -> str:
    if not isinstance(value, str) or not value.isprintable() or not 0 < len(value) <= 4096:
        raise must_be("a name or a path, in quotes", value)
    return value


def _machine(value: Any) -> Topology | str:
    return value if isinstance(value, Topology) else _path(value)


def _size(value: Any, example: str, minimum: int) -> int:
    """A size with a unit. A small bare number is an error, as 80 might be bytes or GiB."""
    is_whole = type(value) in (int, float) and value % 1 == 0
    if is_whole and (value >= _MIN_BARE_SIZE or value == minimum == 0):
        return int(value)
    try:
        size = parse_size(value) if isinstance(value, str) and re.search("[a-zA-Z]", value) else -1
    except ValueError:
        size = -1
    if size < 0:
        wanted = f'a size with its unit, in quotes, such as "{example}"'
        raise must_be(wanted, value)
    if size < minimum:
        raise BadValue(f"is {as_toml(value)}, which is too small; a usual value is {example}")
    return size


def _precision(value: Any) -> str:
    return check_choice(_LONG_PRECISIONS.get(str(value).lower(), value), PRECISIONS)


def _degree(value: Any) -> int:
    """A degree. One below 1 is left to the checks, which name a value that passes."""
    if type(value) is int and -MAX_RANKS <= value < 1:
        return value
    return check_integer(value, 1, MAX_RANKS)


def _one_or_several(value: Any, read: Callable[[Any], int]) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple) and value:
        return tuple(sorted(set(_each(value, read))))
    return read(value)


def _order(value: Any) -> tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else re.split("[-,]", check_text(value))
    order = tuple(check_text(name).strip().lower() for name in names)
    if len(set(order).intersection(DEFAULT_ORDER)) < len(order):
        wanted = f'axes, fastest first and each at most once, such as "{"-".join(DEFAULT_ORDER)}"'
        raise must_be(wanted, value)
    return order


def _layer_numbers(value: Any) -> frozenset[int]:
    if isinstance(value, list | tuple):
        return frozenset(_each(value, _layer_number))
    return frozenset(range(check_integer(value, 0, MAX_LAYERS)))


TABLES: dict[str, dict[str, Callable[[Any], Any]]] = {
    "model": {
        "config": _path,
        "layers": partial(check_integer, minimum=1, maximum=MAX_LAYERS),
        **dict.fromkeys(("width", "heads", "kv_heads", "head_width", "ffn_width"), _count),
        "vocabulary": _count,
        "attention_parameters": partial(check_integer, minimum=1, maximum=1 << 50),
        **dict.fromkeys(("gated", "tied_embeddings"), check_boolean),
        **dict.fromkeys(("experts", "shared_width"), _count_or_zero),
        **dict.fromkeys(("top_k", "expert_width"), _count),
        "dense_layers": _layer_numbers,
    },
    "training": {
        **dict.fromkeys(("sequence", "batch", "micro_batch"), _count),
        **dict.fromkeys(("precision", "gradients"), _precision),
        "recompute": partial(check_choice, choices=RECOMPUTATIONS),
        "fused_attention": check_boolean,
    },
    "machine": {
        "topology": _machine,
        "nodes": partial(check_integer, minimum=1, maximum=MAX_RANKS),
        "memory": partial(_size, example="80 GiB", minimum=1 << 20),
        "reserve": partial(_size, example="4 GiB", minimum=0),
        "tflops": partial(check_number, unit="TFLOP/s", maximum=1e6),
        "target": partial(check_choice, choices=TARGETS),
    },
    "parallel": {
        **dict.fromkeys(DEGREES, partial(_one_or_several, read=_degree)),
        "zero": partial(_one_or_several, read=partial(check_integer, minimum=0, maximum=3)),
        "order": _order,
        "interleave": _degree,
        **dict.fromkeys(("uneven_stages", "sequence_parallel", "regather"), check_boolean),
        "split_vocabulary": check_boolean,
        "context": partial(check_choice, choices=CONTEXT_METHODS),
        "bucket": partial(_size, example="256 MiB", minimum=1 << 10),
        "reduction": partial(check_choice, choices=REDUCTIONS),
        **dict.fromkeys(("coalesced", "overlap", "reshard", "wrap_embeddings"), check_boolean),
    },
}
"""Each function returns the value for the Job, or raises BadValue."""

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
"""What each key means, for the error that it is missing."""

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
    "reshard_after_forward": "reshard",
    "flops": "tflops",
    "gradient_checkpointing": "recompute",
}
"""What other tools call some keys. They are suggested, not accepted."""
