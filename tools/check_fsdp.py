"""Runs FSDP2 on small models, records its collective calls, and compares them with the plan's.

One process plays rank 0 on torch's fake backend, so any number of ranks can be tried. The exit
status is 1 if the calls differ from the plan in count, placement, operator or size.
"""

import sys
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as collectives
from torch.testing._internal.distributed.fake_pg import FakeStore

from msl.planner.job import Job, stages_of
from msl.planner.job_file import read_job
from msl.planner.traffic import stage_calls

LAYERS, WIDTH, HEADS, KV_HEADS, HEAD_WIDTH, FFN_WIDTH, VOCABULARY = 3, 256, 4, 2, 64, 704, 1001
TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class Variant(NamedTuple):
    """A way to build and shard the model. The job file is not told of biases or fusion."""

    ranks: int
    has_biases: bool
    is_fused: bool
    gradients: str
    reshard: bool
    wrap_embeddings: bool


class Recorded(NamedTuple):
    """A call that FSDP2 made."""

    collective: str
    size: int
    inplace: bool
    is_average: bool


class Block(nn.Module):  # type: ignore[misc]
    """A layer's parameters. Only their use matters here, and not what they compute."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        inner = HEADS * HEAD_WIDTH
        projections = [inner, KV_HEADS * HEAD_WIDTH, KV_HEADS * HEAD_WIDTH], [FFN_WIDTH, FFN_WIDTH]
        rows = [n for each in projections for n in ([sum(each)] if variant.is_fused else each)]
        shapes = [*((WIDTH, n) for n in rows), (inner, WIDTH), (FFN_WIDTH, WIDTH)]
        norms = [WIDTH, WIDTH, HEAD_WIDTH, HEAD_WIDTH] if variant.has_biases else [WIDTH, WIDTH]
        self.parts = nn.ModuleList(nn.Linear(*shape, bias=variant.has_biases) for shape in shapes)
        self.parts.extend(nn.LayerNorm(length, bias=variant.has_biases) for length in norms)

    def forward(self, hidden: Any) -> Any:
        return hidden + sum(parameter.mean() for parameter in self.parameters())


class Decoder(nn.Module):  # type: ignore[misc]
    """Embeddings around the layers."""

    def __init__(self, variant: Variant) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Block(variant) for _ in range(LAYERS)))
        self.norm = nn.Identity() if variant.wrap_embeddings else nn.RMSNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Any) -> Any:
        return self.head(self.norm(self.layers(self.embedding(tokens))))


def recorded_calls(variant: Variant) -> list[Recorded]:
    """The calls of one microbatch."""
    calls = []

    def gather(_: Any, output_tensor: Any, input_tensor: Any, **others: Any) -> None:
        inplace = output_tensor.data_ptr() == input_tensor.data_ptr()  # this is rank 0
        output_tensor.zero_()
        calls.append(Recorded("allgather", output_tensor.nbytes, inplace, False))

    def scatter(_: Any, output_tensor: Any, input_tensor: Any, op: Any, **others: Any) -> None:
        inplace = output_tensor.data_ptr() == input_tensor.data_ptr()
        is_average = op == dist.ReduceOp.AVG
        calls.append(Recorded("reduce_scatter", input_tensor.nbytes, inplace, is_average))

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=variant.ranks)
    model = Decoder(variant)
    policy = MixedPrecisionPolicy(torch.bfloat16, TYPES[variant.gradients])
    ends = [model.embedding, model.head] if variant.wrap_embeddings else []
    for module in *model.layers, *ends:
        fully_shard(module, mp_policy=policy, reshard_after_forward=variant.reshard)
    fully_shard(model, mp_policy=policy)
    with (
        mock.patch.object(collectives.DefaultAllGather, "__call__", gather),
        mock.patch.object(collectives.DefaultReduceScatter, "__call__", scatter),
    ):
        model(torch.zeros(1, 4, dtype=torch.long)).sum().backward()
    dist.destroy_process_group()
    return calls


def job_for(variant: Variant) -> Job:
    model = {"layers": LAYERS, "width": WIDTH, "heads": HEADS, "kv_heads": KV_HEADS}
    sharding = {"reshard": variant.reshard, "wrap_embeddings": variant.wrap_embeddings}
    tables = {
        "version": 1,
        "model": model | {"ffn_width": FFN_WIDTH, "vocabulary": VOCABULARY},
        "training": {"sequence": 4, "batch": variant.ranks, "gradients": variant.gradients},
        "machine": {"topology": f"fully_connected({variant.ranks})", "memory": "80 GiB"},
        "parallel": {"zero": 3, **sharding},
    }
    return read_job(tables).job


def differences(variant: Variant) -> list[str]:
    job = job_for(variant)
    planned = Counter(stage_calls(job, stages_of(job)[0]))
    is_exact = not (variant.has_biases or variant.is_fused)
    found = []
    for real in recorded_calls(variant):
        matches = (
            call
            for call in +planned
            if (call.collective, call.inplace) == (real.collective, real.inplace)
            and real.is_average == (job.averages_gradients and call.collective != "allgather")
            and (real.size == call.size if is_exact else real.size in call.sizes)
        )
        if match := next(matches, None):
            planned[match] -= 1
        else:
            found.append(f"not planned: {real}")
    return found + [f"not made {count} times: {call}" for call, count in (+planned).items()]


def main() -> None:
    either = False, True
    policies = ("bf16", True, False), ("fp32", False, False), ("fp16", True, True)
    choices = product((8, 24, 128), either, either, policies)
    variants = [Variant(ranks, biases, fused, *policy) for ranks, biases, fused, policy in choices]
    wrong = 0
    for variant in variants:
        if found := differences(variant):
            wrong += 1
            print(variant, *found, sep="\n  ")
    print(f"torch {torch.__version__}: {len(variants) - wrong} of {len(variants)} runs as planned")
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
