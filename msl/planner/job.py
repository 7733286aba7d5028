"""A training job with every choice made: its model, and what each pipeline stage holds."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from msl.topology import Topology

DEGREES = "tp", "cp", "pp", "dp", "ep", "etp"
DEFAULT_ORDER = "tp", "cp", "ep", "dp", "pp"
PRECISIONS = {"bf16": 2, "fp16": 2, "fp32": 4}
RECOMPUTATIONS = "none", "selective", "full"
CONTEXT_METHODS = "ring", "gather", "ulysses"
REDUCTIONS = "sum", "average"


class Model(NamedTuple):
    """The shape of a transformer. The fields are the keys of a job file's [model].

    Biases and learnt positions are left out.
    """

    layers: int
    width: int
    heads: int
    kv_heads: int
    head_width: int
    ffn_width: int
    vocabulary: int
    attention_parameters: int
    gated: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    shared_width: int = 0
    dense_layers: frozenset[int] = frozenset()

    @property
    def matrices(self) -> int:
        """The number of weight matrices in one MLP or expert."""
        return 3 if self.gated else 2

    def has_experts(self, layer: int) -> bool:
        return self.experts > 0 and layer not in self.dense_layers

    @property
    def expert_layers(self) -> int:
        return self.layers - len(self.dense_layers) if self.experts else 0

    def mlp_width(self, with_experts: bool) -> int:
        """The inner width of the MLP that every token of such a layer passes."""
        return self.shared_width if with_experts else self.ffn_width

    def unsplit_parameters(self, with_experts: bool) -> int:
        """A layer's norms and router, which every tp rank holds in full."""
        router = self.experts if with_experts else 0
        return (2 + router) * self.width

    def layer_parameters(self, with_experts: bool, tp: int = 1) -> int:
        """A rank's share of a layer, apart from its routed experts."""
        mlp = self.matrices * self.width * self.mlp_width(with_experts)
        return (self.attention_parameters + mlp) // tp + self.unsplit_parameters(with_experts)

    def expert_parameters(self, ep: int = 1, etp: int = 1) -> int:
        """A rank's share of one layer's routed experts."""
        return -(-self.experts // ep) * self.matrices * self.width * self.expert_width // etp

    def embedding_parameters(self, tp: int = 1) -> int:
        return -(-self.vocabulary // tp) * self.width

    @property
    def parameters(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return (
            (self.layers - self.expert_layers) * self.layer_parameters(False)
            + self.expert_layers * (self.layer_parameters(True) + self.expert_parameters())
            + tables * self.embedding_parameters()
        )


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
    def vocabulary_split(self) -> int:
        return self.tp if self.split_vocabulary else 1


class PipelineStage(NamedTuple):
    """The layers that one pipeline stage holds."""

    dense_layers: int
    expert_layers: int
    is_first: bool
    is_last: bool

    @property
    def layers(self) -> int:
        return self.dense_layers + self.expert_layers

    @property
    def layer_kinds(self) -> list[tuple[bool, int]]:
        """For each kind of layer in the stage: whether it has experts, and its count."""
        kinds = (False, self.dense_layers), (True, self.expert_layers)
        return [kind for kind in kinds if kind[1]]


class Weights(NamedTuple):
    """`copies` equal sets of parameters that ZeRO 3 gathers one at a time."""

    parameters: int
    copies: int


def stages_of(job: Job) -> tuple[PipelineStage, ...]:
    return _stages(job.model, job.pp, job.interleave)


@lru_cache(maxsize=256)
def _stages(model: Model, pp: int, interleave: int) -> tuple[PipelineStage, ...]:
    """Deals chunks of layers to the stages in turn.

    If the chunks cannot be equal, the shorter ones are at the ends, beside the embeddings.
    """
    chunks = min(pp * interleave, model.layers)
    size, longer = divmod(model.layers, chunks)
    first_longer = (chunks - longer) // 2
    held = [[0, 0] for _ in range(pp)]  # each stage's dense and expert layers
    start = 0
    for chunk in range(chunks):
        is_longer = first_longer <= chunk < first_longer + longer
        end = start + (size + 1 if is_longer else size)
        for layer in range(start, end):
            held[chunk % pp][model.has_experts(layer)] += 1
        start = end
    return tuple(
        PipelineStage(dense, moe, at == 0, at == pp - 1) for at, (dense, moe) in enumerate(held)
    )


def dense_weights(job: Job, stage: PipelineStage) -> list[Weights]:
    """What a rank holds apart from routed experts."""
    model = job.model
    weights = [Weights(model.layer_parameters(kind, job.tp), n) for kind, n in stage.layer_kinds]
    if tables := stage.is_first + stage.is_last:
        embedding = model.embedding_parameters(job.vocabulary_split)
        weights.append(Weights(embedding, 1 if model.tied_embeddings else tables))
    return weights


def expert_weights(job: Job, stage: PipelineStage) -> list[Weights]:
    each = job.model.expert_parameters(job.ep, job.expert_split)
    return [Weights(each, stage.expert_layers)] if stage.expert_layers else []


def parameters_in(weights: list[Weights]) -> int:
    return sum(parameters * count for parameters, count in weights)
