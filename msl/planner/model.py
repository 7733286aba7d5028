"""A transformer's figures, and the parameters that follow from them."""

from typing import NamedTuple


class Model(NamedTuple):
    """The fields are the keys of a job file's [model]. Biases and learnt positions are left out."""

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
        """In one MLP or expert."""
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
        """A layer's norms and router, which every tp rank holds whole."""
        return (2 + self.experts * with_experts) * self.width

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
        return (
            (self.layers - self.expert_layers) * self.layer_parameters(False)
            + self.expert_layers * (self.layer_parameters(True) + self.expert_parameters())
            + (2 - self.tied_embeddings) * self.embedding_parameters()
        )
