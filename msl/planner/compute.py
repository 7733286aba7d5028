"""The time that a job computes in a step, and the time that it waits in pipeline bubbles."""

from collections.abc import Mapping
from typing import NamedTuple

from msl.planner.job import Job, PipelineStage, stages_of
from msl.topology import Topology


class _Peak(NamedTuple):
    """A vendor's rate for dense 16-bit matrices, and what tells that GPU from its relatives."""

    gpu: str
    architecture: str
    multiprocessors: tuple[int, ...]
    tflops: float


_H100 = _Peak("an H100", "sm_90", (132,), 989)
_PEAKS = (
    _Peak("a V100", "sm_70", (80,), 125),
    _Peak("an A100", "sm_80", (108,), 312),
    _H100,
    _Peak("a B200", "sm_100", (148,), 2250),
    _Peak("an MI250X die", "gfx90a", (104, 110), 191),
    _Peak("an MI300X", "gfx942", (304,), 1307),
)
_SUSTAINED_SHARE = 0.5

_INSIDE_LAYERS = "tp", "cp", "ep", "etp"
"""The groups whose calls hold up a microbatch, and so every stage that waits for it."""


class Compute(NamedTuple):
    """The microseconds of a step in which the average GPU computes, and in which it is idle."""

    compute_us: float
    bubble_us: float


def tflops_of(job: Job) -> float:
    """The rate at which one GPU computes while it is not waiting."""
    if job.tflops is not None:
        return job.tflops
    return (
        (_peak_of(job.topology) or _H100).tflops
        * _SUSTAINED_SHARE
        / (2 if job.precision == "fp32" else 1)
    )


def rate_note(job: Job) -> str:
    """The sentence that says which rate was used, and whether it is a guess."""
    rate = f"compute and bubbles are at {tflops_of(job):,.4g} TFLOP/s a GPU"
    if job.tflops is not None:
        return f"{rate}, as the job says"
    peak = _peak_of(job.topology)
    whose = (
        f"the peak of {peak.gpu}" if peak else f"the peak of {_H100.gpu}, as this GPU's is unknown"
    )
    return f"{rate}, a guess from {whose}; set tflops in [machine]"


def _peak_of(topology: Topology) -> _Peak | None:
    """A machine file may name only the family of its architecture, or omit its multiprocessors."""
    architecture, count = topology.architecture, topology.multiprocessors
    for peak in _PEAKS:
        is_related = architecture and peak.architecture.startswith(architecture)
        if is_related and (
            count in peak.multiprocessors if count else architecture == peak.architecture
        ):
            return peak
    return None


def stage_flops(job: Job, stage: PipelineStage) -> float:
    """The operations of one rank for one microbatch, forward and backward.

    A parameter costs a token two operations forward, and twice that backward.
    """
    model = job.model
    in_matrices = in_scores = 0.0
    for layer, count in stage.layers:
        routed = model.top_k * model.parameters_of_an_expert if layer.has_experts else 0
        in_matrices += count * 2 * (model.layer_parameters(layer) + routed)
        if mixer := layer.attention:  # two products, each over the causal half of the sequence
            in_scores += count * 2 * job.sequence * mixer.heads * mixer.head_width
    repeated = {"none": 0.0, "selective": in_scores, "full": in_matrices + in_scores}
    per_token = (3 * (in_matrices + in_scores) + repeated[job.recompute]) / job.tp
    if stage.is_last:
        per_token += 3 * 2 * model.embedding_parameters(job.vocabulary_split)
    return job.tokens * per_token


def compute_of(job: Job, group_us: Mapping[str, float]) -> Compute:
    """The times under the 1F1B schedule, given each group's communication in a step.

    The slowest stage sets the pace. It also waits while the first microbatch comes to it and the
    last one leaves, for one chunk of every other stage.
    """
    stages = stages_of(job)
    time_of = {stage: stage_flops(job, stage) / tflops_of(job) / 1e6 for stage in set(stages)}
    times = [time_of[stage] for stage in stages]
    slowest, mean = max(times), sum(times) / len(times)
    calls_us = sum(group_us.get(name, 0.0) for name in _INSIDE_LAYERS) / job.microbatches
    filling = (sum(times) - slowest + (job.pp - 1) * calls_us) / job.interleave
    imbalance = job.microbatches * max(0.0, slowest - mean)
    return Compute(job.microbatches * mean, filling + imbalance)
