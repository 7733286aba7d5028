"""An estimate of the peak memory that any GPU of a job needs."""

from typing import NamedTuple

from msl.planner.job import (
    PRECISIONS,
    Job,
    PipelineStage,
    dense_weights,
    expert_weights,
    parameters_in,
    stages_of,
)
from msl.planner.model import Layer
from msl.planner.traffic import bucket_parameters


class Memory(NamedTuple):
    """The memory that a GPU of pipeline stage `stage` needs, in bytes."""

    stage: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    reserve: int

    @property
    def parts(self) -> dict[str, int]:
        return dict(zip(self._fields[1:], self[1:], strict=True))

    @property
    def total(self) -> int:
        return sum(self[1:])

    @property
    def summary(self) -> str:
        return ", ".join(f"{name} {size / (1 << 30):,.1f}" for name, size in self.parts.items())


def peak_memory(job: Job) -> Memory:
    stages = stages_of(job)
    # Of equal stages, the earliest has the most microbatches in flight.
    estimates = (stage_memory(job, stages.index(stage)) for stage in dict.fromkeys(stages))
    return max(estimates, key=lambda memory: memory.total)


def stage_memory(job: Job, number: int) -> Memory:
    stage = stages_of(job)[number]
    weights = gradients = optimized = 0
    gathered = unreduced = 0  # held in full for a moment, though ZeRO shards them
    for held, ranks in (
        (dense_weights(job, stage), job.replicas),
        (expert_weights(job, stage), job.edp),
    ):
        unsharded = parameters_in(held)
        shard = -(-unsharded // ranks)
        optimized += shard if job.zero >= 1 else unsharded
        gradients += shard if job.zero >= 2 else unsharded
        weights += shard if job.zero >= 3 else unsharded
        if held and ranks > 1 and job.zero >= 2:
            largest = max(unit.parameters for unit in held)
            bucket = min(unsharded, bucket_parameters(job, ranks)) if job.zero == 2 else largest
            unreduced += min(bucket, unsharded - shard)
            if job.zero == 3:  # one unit is in use, and the next is prefetched
                gathered += min(2 * largest if job.reshard else unsharded, unsharded - shard)
    adam = 8 if job.precision == "fp32" else 12  # two moments, and a master copy of short weights
    return Memory(
        number,
        (weights + gathered) * PRECISIONS[job.precision],
        (gradients + unreduced) * PRECISIONS[job.gradient_precision],
        optimized * adam,
        _activations(job, stage, number),
        job.reserve,
    )


def chunks_in_flight(job: Job, number: int) -> int:
    """Forward passes of one chunk that await their backward pass, in the 1F1B schedule."""
    later = job.pp - number - 1
    warm_up = later if job.interleave == 1 else 2 * later + (job.interleave - 1) * job.pp
    return min(warm_up + 1, job.microbatches * job.interleave)


def layer_activations(job: Job, layer: Layer) -> int:
    """Bytes that one layer keeps for one microbatch's backward pass. There is no dropout."""
    model = job.model
    # Queries, keys, values and the output; a recurrence is taken to keep as much.
    heads = sum(2 * (mixer.heads + mixer.kv_heads) * mixer.head_width for mixer in layer.mixers)
    split = job.tokens * (heads + model.matrices * layer.mlp_width)
    if not job.fused_attention and job.recompute != "selective" and layer.attention:
        # The scores, before and after softmax.
        split += 2 * job.tokens * job.sequence * layer.attention.heads
    gathered = job.own_tokens if job.regather else job.tokens
    elements = split // job.tp + layer.blocks * (job.own_tokens + gathered) * model.width
    if layer.has_experts:
        per_token = 2 * model.routed_width * job.expert_split + model.matrices * model.expert_width
        elements += model.top_k * job.own_tokens * per_token
    return elements * PRECISIONS[job.precision]


def _activations(job: Job, stage: PipelineStage, number: int) -> int:
    element = PRECISIONS[job.precision]
    layers = [(layer_activations(job, layer), count) for layer, count in stage.layers]
    if job.recompute == "full":
        kept = stage.layer_count * job.own_tokens * job.model.width * element
        working = max((size for size, _ in layers), default=0)
    else:
        kept, working = sum(size * count for size, count in layers), 0
    logits = job.tokens * -(-job.model.vocabulary // job.vocabulary_split) * (4 + element)
    in_flight = kept * chunks_in_flight(job, number) // job.interleave
    return in_flight + max(working, logits if stage.is_last else 0)
