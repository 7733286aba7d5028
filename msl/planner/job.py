"""A training job with every choice made, and what follows at once from its degrees."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from msl.planner.model import Model
from msl.topology import Topology

DEGREES = "tp", "cp", "pp", "dp", "ep", "etp"
DEFAULT_ORDER = "tp", "cp", "ep", "dp", "pp"
PRECISIONS = {"bf16": 2, "fp16": 2, "fp32": 4}
RECOMPUTATIONS = "none", "selective", "full"
CONTEXT_METHODS = "ring", "gather", "ulysses"
REDUCTIONS = "sum", "average"


class Job(NamedTuple):
    """The fields are a job file's keys. None stands for a default that depends on others."""

    model: Model
    topology: Topology
    """One of `nodes` copies."""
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
        """Of one microbatch on one cp rank."""
        return self.micro_batch * self.sequence // self.cp

    @property
    def splits_sequence(self) -> bool:
        return self.sequence_parallel and self.tp > 1

    @property
    def own_tokens(self) -> int:
        """Those that a rank holds between a layer's blocks."""
        return self.tokens // self.tp if self.splits_sequence else self.tokens

    @property
    def gradient_precision(self) -> str:
        return self.gradients or self.precision

    @property
    def averages_gradients(self) -> bool:
        """By default as FSDP2 does, which sums only float16. Megatron and DDP sum."""
        if self.reduction is None:
            return self.zero == 3 and self.gradient_precision != "fp16"
        return self.reduction == "average"

    @property
    def vocabulary_split(self) -> int:
        return self.tp if self.split_vocabulary else 1
