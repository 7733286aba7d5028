"""A training job with every choice made, and what each of its pipeline stages holds."""

from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msl.planner.model import Layer, Model
from msl.topology import Topology

DEGREES = "tp", "cp", "pp", "dp", "ep", "etp"
DEFAULT_ORDER = "tp", "cp", "ep", "dp", "pp"
PRECISIONS = {"bf16": 2, "fp16": 2, "fp32": 4}
RECOMPUTATIONS = "none", "selective", "full"
CONTEXT_METHODS = "ring", "gather", "ulysses"
REDUCTIONS = "sum", "average"


class Job(NamedTuple):
    """A model, a machine and a parallel layout. The fields are a job file's keys.

    None stands for a default that depends on other keys.
    """

    model: Model
    topology: Topology
    """The machine is `nodes` copies of this."""
    memory: int
    sequence: int
    batch: int
    nodes: int = 1
    reserve: int = 4 << 30
    target: str | None = None
    """Once the file is read, None means that no runtime runs on the machine's GPUs."""
    micro_batch: int = 1
    precision: str = "bf16"
    gradients: str | None = None
    recompute: str = "none"
    fused_attention: bool = True
    tp: int = 1
    cp: int = 1
    pp: int = 1
    dp: int | None = None
    ep: int = 1
    etp: int | None = None
    zero: int = 1
    order: tuple[str, ...] = DEFAULT_ORDER
    interleave: int = 1
    uneven_stages: bool = False
    sequence_parallel: bool = True
    regather: bool = True
    split_vocabulary: bool = True
    context: str = "ring"
    bucket: int | None = None
    reduction: str | None = None
    coalesced: bool = False
    overlap: bool = True
    reshard: bool = True
    wrap_embeddings: bool | None = None
    tflops: float | None = None

    def changed(self, changes: Mapping[str, Any]) -> "Job":
        return self._replace(**changes)

    @property
    def gpus(self) -> int:
        return self.topology.ranks * self.nodes

    @property
    def data_ranks(self) -> int:
        """dp, which by default takes all the GPUs that are left."""
        return max(1, self.gpus // (self.tp * self.cp * self.pp)) if self.dp is None else self.dp

    @property
    def expert_split(self) -> int:
        """etp, which by default is tp."""
        return self.tp if self.etp is None else self.etp

    @property
    def ranks(self) -> int:
        return self.tp * self.cp * self.pp * self.data_ranks

    @property
    def replicas(self) -> int:
        """The ranks that hold the same dense weights."""
        return self.data_ranks * self.cp

    @property
    def edp(self) -> int:
        """The ranks that hold the same experts."""
        return max(1, self.ranks // (self.expert_split * self.ep * self.pp))

    @property
    def degrees(self) -> dict[str, int]:
        dense = {"tp": self.tp, "cp": self.cp, "pp": self.pp, "dp": self.data_ranks}
        experts = {"ep": self.ep, "etp": self.expert_split, "edp": self.edp}
        return dense | experts if self.model.experts else dense

    @property
    def microbatches(self) -> int:
        return max(1, self.batch // (self.data_ranks * self.micro_batch))

    @property
    def tokens(self) -> int:
        """The tokens of one microbatch on one cp rank."""
        return self.micro_batch * self.sequence // self.cp

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    @property
    def own_tokens(self) -> int:
        """The tokens of a microbatch that a rank holds between a layer's blocks."""
        return self.tokens // self.tp if self.splits_sequence else self.tokens

    @property
    def gradient_precision(self) -> str:
        return self.gradients or self.precision

    @property
    def averages_gradients(self) -> bool:
        """Whether gradients are averaged, rather than summed, by the collective.

        The default follows FSDP2 for ZeRO 3, which sums only float16. Megatron and DDP sum.
        """
        if self.reduction is None:
            return self.zero == 3 and self.gradient_precision != "fp16"
        return self.reduction == "average"

    @property
    def wraps_embeddings(self) -> bool:
        """Whether FSDP2 has a unit for each embedding, rather than all of them in its root."""
        return self.pp > 1 if self.wrap_embeddings is None else self.wrap_embeddings

    @property
    def vocabulary_split(self) -> int:
        return self.tp if self.split_vocabulary else 1


class PipelineStage(NamedTuple):
    """The layers that one pipeline stage holds."""

    layers: tuple[tuple[Layer, int], ...]
    """Each different layer, with its count."""
    is_first: bool
    is_last: bool

    @property
    def layer_count(self) -> int:
        return sum(count for _, count in self.layers)

    @property
    def expert_layers(self) -> int:
        return sum(count for layer, count in self.layers if layer.has_experts)


class Weights(NamedTuple):
    """`copies` equal sets of parameters, such as layers."""

    parameters: int
    copies: int


def stages_of(job: Job) -> tuple[PipelineStage, ...]:
    return _stages(job.model, job.pp, job.interleave)


@lru_cache(maxsize=256)
def _stages(model: Model, pp: int, interleave: int) -> tuple[PipelineStage, ...]:
    """Deals chunks of layers to the stages in turn.

    If the chunks cannot be equal, the shorter ones are at the ends, beside the embeddings.
    """
    chunks = min(pp * interleave, len(model.layers))
    size, longer = divmod(len(model.layers), chunks)
    first_longer = (chunks - longer) // 2
    held = [Counter[Layer]() for _ in range(pp)]
    start = 0
    for chunk in range(chunks):
        is_longer = first_longer <= chunk < first_longer + longer
        end = start + (size + 1 if is_longer else size)
        held[chunk % pp].update(model.layers[start:end])
        start = end
    return tuple(
        PipelineStage(tuple(sorted(layers.items(), key=_dense_first)), at == 0, at == pp - 1)
        for at, layers in enumerate(held)
    )


def _dense_first(counted: tuple[Layer, int]) -> tuple[bool, Layer]:
    layer, _ = counted
    return layer.has_experts, layer


def dense_weights(job: Job, stage: PipelineStage) -> list[Weights]:
    """What a rank holds apart from routed experts."""
    model, split = job.model, job.vocabulary_split
    weights = [Weights(model.layer_parameters(layer, job.tp), n) for layer, n in stage.layers]
    if tables := stage.is_first + stage.is_last:
        copies = 1 if model.tied_embeddings else tables
        weights.append(Weights(model.embedding_parameters(split), copies))
    if stage.is_first and model.extra_embeddings:
        weights.append(Weights(model.extra_embedding_parameters(split), 1))
    return weights


def expert_weights(job: Job, stage: PipelineStage) -> list[Weights]:
    each = job.model.expert_parameters(job.ep, job.expert_split)
    return [Weights(each, stage.expert_layers)] if stage.expert_layers else []


def parameters_in(weights: list[Weights]) -> int:
    return sum(parameters * count for parameters, count in weights)
