"""Which layers each pipeline stage holds, and so which weights each of its ranks does."""

from functools import lru_cache
from typing import NamedTuple

from msl.planner.job import Job
from msl.planner.model import Model


class Stage(NamedTuple):
    dense_layers: int
    expert_layers: int
    is_first: bool
    is_last: bool

    @property
    def layers(self) -> int:
        return self.dense_layers + self.expert_layers

    @property
    def layer_kinds(self) -> list[tuple[bool, int]]:
        """Whether they have experts, and how many layers are so."""
        kinds = (False, self.dense_layers), (True, self.expert_layers)
        return [kind for kind in kinds if kind[1]]


class Weights(NamedTuple):
    """`copies` equal sets of parameters that ZeRO 3 gathers one at a time."""

    parameters: int
    copies: int


def stages_of(job: Job) -> tuple[Stage, ...]:
    return _stages(job.model, job.pp, job.interleave)


@lru_cache(maxsize=256)
def _stages(model: Model, pp: int, interleave: int) -> tuple[Stage, ...]:
    """Chunks go round the stages. Short ones lie at the ends, beside the embeddings."""
    chunks = min(pp * interleave, model.layers)
    size, longer = divmod(model.layers, chunks)
    first_longer = (chunks - longer) // 2
    held, start = [[0, 0] for _ in range(pp)], 0
    for chunk in range(chunks):
        end = start + size + (first_longer <= chunk < first_longer + longer)
        for layer in range(start, end):
            held[chunk % pp][model.has_experts(layer)] += 1
        start = end
    return tuple(Stage(dense, moe, at == 0, at == pp - 1) for at, (dense, moe) in enumerate(held))


def dense_weights(job: Job, stage: Stage) -> list[Weights]:
    """What a rank holds apart from routed experts."""
    model = job.model
    weights = [Weights(model.layer_parameters(kind, job.tp), n) for kind, n in stage.layer_kinds]
    if tables := stage.is_first + stage.is_last:
        embedding = model.embedding_parameters(job.vocabulary_split)
        weights.append(Weights(embedding, 1 if model.tied_embeddings else tables))
    return weights


def expert_weights(job: Job, stage: Stage) -> list[Weights]:
    each = job.model.expert_parameters(job.ep, job.expert_split)
    return [Weights(each, stage.expert_layers)] if stage.expert_layers else []


def parameters_in(weights: list[Weights]) -> int:
    return sum(parameters * count for parameters, count in weights)
