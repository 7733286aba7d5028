"""The shape of a model: its layers, and the weight matrices in each."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple


class Matrix(NamedTuple):
    """A weight matrix as PyTorch stores it, with a row for each output."""

    rows: int
    columns: int

    @property
    def parameters(self) -> int:
        return self.rows * self.columns


class Mixer(NamedTuple):
    """The block of a layer that mixes tokens: attention, or a recurrence or convolution."""

    parameters: int
    matrices: tuple[Matrix, ...]
    """The output projection comes last. There are none if only `parameters` is known."""
    heads: int
    kv_heads: int
    head_width: int
    is_attention: bool = True
    small_vectors: tuple[int, ...] = ()
    """The lengths of parameters that match no side of a matrix, such as one for each head."""

    def with_inputs(self, *matrices: Matrix) -> "Mixer":
        added = sum(matrix.parameters for matrix in matrices)
        known = (*matrices, *self.matrices) if self.matrices else ()
        return self._replace(parameters=self.parameters + added, matrices=known)


def attention(width: int, heads: int, kv_heads: int, head_width: int, value_width: int) -> Mixer:
    """Attention whose matrices are those of queries, keys, values and the output, in that order."""
    rows = heads * head_width, kv_heads * head_width, kv_heads * value_width
    matrices = *(Matrix(each, width) for each in rows), Matrix(width, heads * value_width)
    return mixer_of(matrices, heads, kv_heads, (head_width + value_width) // 2)


def mixer_of(matrices: tuple[Matrix, ...], heads: int, kv_heads: int, head_width: int) -> Mixer:
    parameters = sum(matrix.parameters for matrix in matrices)
    return Mixer(parameters, matrices, heads, kv_heads, head_width)


class Layer(NamedTuple):
    """One layer. That of a hybrid model may lack a mixer or an MLP, or have two mixers."""

    mixers: tuple[Mixer, ...]
    mlp_width: int
    """The inner width of the MLP that every token passes: beside experts, the shared one."""
    has_experts: bool = False

    @property
    def attention(self) -> Mixer | None:
        return next((mixer for mixer in self.mixers if mixer.is_attention), None)

    @property
    def blocks(self) -> int:
        """The blocks that follow one another, each with its own norm."""
        return sum(map(bool, (self.mixers, self.mlp_width or self.has_experts)))

    @property
    def split_blocks(self) -> int:
        """The blocks that tp splits. Routed experts are split by etp instead."""
        return sum(map(bool, (self.mixers, self.mlp_width)))


@dataclass(frozen=True)
class Model:
    """A decoder. Biases are left out, and so are all norms but one for each block."""

    width: int
    vocabulary: int
    layers: tuple[Layer, ...] = field(hash=False)
    gated: bool = True
    tied_embeddings: bool = False
    experts: int = 0
    top_k: int = 0
    expert_width: int = 0
    latent_width: int = 0
    """The width to which a token is projected for its experts, or 0 if it is not."""
    extra_embeddings: tuple[Matrix, ...] = ()
    """Tables beside the input embedding, such as learnt positions."""

    @cached_property
    def layer_counts(self) -> Counter[Layer]:
        return Counter(self.layers)

    @cached_property
    def expert_layers(self) -> int:
        return sum(layer.has_experts for layer in self.layers)

    @property
    def matrices(self) -> int:
        """The number of weight matrices in one MLP or expert."""
        return 3 if self.gated else 2

    @property
    def routed_width(self) -> int:
        """The width of a token that is sent to an expert."""
        return self.latent_width or self.width

    def unsplit_parameters(self, layer: Layer) -> int:
        """A layer's norms, router and latent projections, which every tp rank holds in full."""
        routing = self.experts + 2 * self.latent_width if layer.has_experts else 0
        return (layer.blocks + routing) * self.width

    def layer_parameters(self, layer: Layer, tp: int = 1) -> int:
        """A rank's share of a layer, apart from its routed experts."""
        mixers = sum(mixer.parameters for mixer in layer.mixers)
        mlp = self.matrices * self.width * layer.mlp_width
        return (mixers + mlp) // tp + self.unsplit_parameters(layer)

    @property
    def parameters_of_an_expert(self) -> int:
        return self.matrices * self.routed_width * self.expert_width

    def expert_parameters(self, ep: int = 1, etp: int = 1) -> int:
        """A rank's share of one layer's routed experts."""
        return -(-self.experts // ep) * self.parameters_of_an_expert // etp

    def embedding_parameters(self, tp: int = 1) -> int:
        return -(-self.vocabulary // tp) * self.width

    def extra_embedding_parameters(self, tp: int = 1) -> int:
        return sum(-(-table.rows // tp) * table.columns for table in self.extra_embeddings)

    @property
    def parameters(self) -> int:
        tables = 1 if self.tied_embeddings else 2
        return (
            sum(map(self.layer_parameters, self.layers))
            + self.expert_layers * self.expert_parameters()
            + tables * self.embedding_parameters()
            + self.extra_embedding_parameters()
        )
