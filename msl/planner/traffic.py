"""The calls that a rank of one stage makes in a training step."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msl.ir.collectives import bus_factor
from msl.planner.job import PRECISIONS, Job
from msl.planner.layout import replica_group
from msl.planner.stages import Stage, Weights, dense_weights, expert_weights, parameters_in

SEND = "sendrecv"
REPLICA_GROUPS = "dp", "dp-cp", "edp"
"""The groups whose ranks hold the same weights."""


class Call(NamedTuple):
    """`size` is the whole buffer in bytes, as nccl-tests prints it."""

    group: str
    collective: str
    size: int
    precision: str
    inplace: bool
    purpose: str

    def bytes_sent(self, ranks: int) -> float:
        """By each of the group's `ranks`."""
        return self.size * bus_factor(self.collective, ranks)


Counted = Iterator[tuple[Call, int]]


def stage_calls(job: Job, stage: Stage) -> dict[Call, int]:
    """How often each call is made. Of a send and its receive, the send is counted."""
    counts: dict[Call, int] = {}
    for calls in (
        _tensor(job, stage),
        _context(job, stage),
        weight_calls(job, replica_group(job), job.replicas, dense_weights(job, stage)),
        _pipeline(job, stage),
        _experts(job, stage),
        weight_calls(job, "edp", job.edp, expert_weights(job, stage)),
    ):
        for call, count in calls:
            if count and call.size:
                counts[call] = counts.get(call, 0) + count
    return counts


def stream_of(job: Job, call: Call) -> str:
    """Calls on one stream never overlap. FSDP2 gathers on one and reduces on another."""
    if job.zero == 3 and call.group in REPLICA_GROUPS:
        return f"{call.group} {call.collective}"
    return call.group


def bucket_parameters(job: Job, ranks: int) -> int:
    """Megatron's default, unless the job gives a size."""
    if job.bucket is None:
        return max(40_000_000, 1_000_000 * ranks)
    return max(1, job.bucket // PRECISIONS[job.gradient_precision])


def weight_calls(job: Job, group: str, ranks: int, weights: list[Weights]) -> Counted:
    """What keeps the weights of `ranks` replicas equal."""
    if ranks == 1:
        return
    gradients, m = job.gradient_precision, job.microbatches
    if job.zero == 3:
        for parameters, count in weights:
            padded = _rounded_up(parameters, ranks)
            gather = _call(group, "allgather", padded, job.precision, "weights")
            yield gather._replace(inplace=True), 2 * count * m  # FSDP2 copies its shard in first
            yield _call(group, "reduce_scatter", padded, gradients, "gradients"), count * m
        return
    unit = math.lcm(ranks, 128) if job.zero else 1  # shards of a bucket are padded
    bucket = _rounded_up(bucket_parameters(job, ranks), unit)
    full, rest = divmod(_rounded_up(parameters_in(weights), unit), bucket)
    for parameters, count, last in (bucket, full, ""), (rest, 1, ", last bucket"):
        if job.zero == 0:
            yield _call(group, "allreduce", parameters, gradients, f"gradients{last}"), count
            continue
        scatter = _call(group, "reduce_scatter", parameters, gradients, f"gradients{last}")
        gather = _call(group, "allgather", parameters, job.precision, f"weights{last}")
        yield scatter._replace(inplace=True), count * (m if job.zero == 2 else 1)
        yield gather._replace(inplace=True), count


def _tensor(job: Job, stage: Stage) -> Counted:
    if job.tp == 1:
        return
    model, m, forwards = job.model, job.microbatches, _forward_passes(job)
    whole = job.tokens * model.width
    # Attention is one block; the MLP is another, unless routed experts are all that it has.
    blocks = m * sum(n * (1 + (model.mlp_width(kind) > 0)) for kind, n in stage.layer_kinds)
    if job.sequence_parallel:
        gathers = blocks * (forwards + 1 + job.regather)
        yield _call("tp", "allgather", whole, job.precision, "layers"), gathers
        yield _call("tp", "reduce_scatter", whole, job.precision, "layers"), blocks * (forwards + 1)
        unsplit = sum(n * model.unsplit_parameters(kind) for kind, n in stage.layer_kinds)
        yield _call("tp", "allreduce", unsplit, job.gradient_precision, "norm gradients"), 1
    else:
        yield _call("tp", "allreduce", whole, job.precision, "layers"), blocks * (forwards + 1)
    if job.split_vocabulary:
        ends = stage.is_first + stage.is_last
        yield _call("tp", "allreduce", whole, job.precision, "vocabulary"), ends * m
        yield _call("tp", "allreduce", job.tokens, "fp32", "loss"), 3 * stage.is_last * m


def _context(job: Job, stage: Stage) -> Counted:
    if job.cp == 1:
        return
    model, precision, layers = job.model, job.precision, stage.layers * job.microbatches
    forwards = 1 if job.recompute == "none" else 2  # selective recomputation repeats attention
    per_head = job.tokens * model.head_width
    keys, queries = per_head * model.kv_heads // job.tp, per_head * model.heads // job.tp
    if job.context == "ring":
        rounds = layers * (job.cp - 1) * (forwards + 2)
        yield _call("cp", SEND, 2 * keys, precision, "keys, values"), rounds
    elif job.context == "gather":
        gathered = job.cp * 2 * keys
        yield _call("cp", "allgather", gathered, precision, "keys, values"), layers * (forwards + 1)
        yield _call("cp", "reduce_scatter", gathered, precision, "keys, values"), layers
    else:
        for elements, purpose in (queries, "queries, outputs"), (keys, "keys, values"):
            yield _call("cp", "alltoall", elements, precision, purpose), layers * 2 * (forwards + 1)


def _pipeline(job: Job, stage: Stage) -> Counted:
    if job.pp == 1:
        return
    model, sends = job.model, 2 * job.interleave - stage.is_first - stage.is_last
    passed = _call("pp", SEND, job.own_tokens * model.width, job.precision, "activations")
    yield passed, sends * job.microbatches
    if model.tied_embeddings and (stage.is_first or stage.is_last):
        table = model.embedding_parameters(job.vocabulary_split)
        yield _call("embedding", "allreduce", table, job.gradient_precision, "gradients"), 1


def _experts(job: Job, stage: Stage) -> Counted:
    passes = stage.expert_layers * job.microbatches * (_forward_passes(job) + 1)
    routed = _rounded_up(job.model.top_k * job.own_tokens, job.ep) * job.model.width
    if job.ep > 1:
        yield _call("ep", "alltoall", routed, job.precision, "tokens"), 2 * passes
    if job.expert_split > 1:
        for collective in "allgather", "reduce_scatter":
            yield (
                _call("etp", collective, job.expert_split * routed, job.precision, "tokens"),
                passes,
            )


def _call(group: str, collective: str, elements: int, precision: str, purpose: str) -> Call:
    size = elements * PRECISIONS[precision]
    return Call(group, collective, size, precision, collective == "allreduce", purpose)


def _forward_passes(job: Job) -> int:
    return 2 if job.recompute == "full" else 1


def _rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit
