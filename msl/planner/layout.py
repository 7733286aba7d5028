"""A job's process groups, as Megatron's two rank generators make them."""

import math
from typing import NamedTuple

from msl.parallel import NamedSharding
from msl.planner.job import Job


class Axes(NamedTuple):
    """The groups in which the axes marked in `varying` vary. `sizes` go fastest first."""

    sizes: tuple[int, ...]
    varying: tuple[bool, ...]
    ends_only: bool = False

    def groups(self) -> list[list[int]]:
        names = [str(axis) for axis in range(len(self.sizes))]
        mesh = NamedSharding.from_sizes(dict(zip(names, self.sizes, strict=True)), names)
        groups = mesh.groups(*(n for n, varies in zip(names, self.varying, strict=True) if varies))
        return [[group[0], group[-1]] for group in groups] if self.ends_only else groups


def dense_sizes(job: Job) -> dict[str, int]:
    return {"tp": job.tp, "cp": job.cp, "ep": 1, "dp": job.data_ranks, "pp": job.pp}


def expert_sizes(job: Job) -> dict[str, int]:
    return {"tp": job.expert_split, "cp": 1, "ep": job.ep, "dp": job.edp, "pp": job.pp}


def stride(axis: str, sizes: dict[str, int], order: tuple[str, ...]) -> int:
    return math.prod(sizes[name] for name in order[: order.index(axis)])


def replica_group(job: Job) -> str:
    return "dp-cp" if job.cp > 1 else "dp"


def group_axes(job: Job) -> dict[str, Axes]:
    """Each kind of group that has more than one rank."""
    dense, experts = dense_sizes(job), expert_sizes(job)
    kinds = {name: _axes(dense, job.order, name) for name in ("tp", "cp", replica_group(job), "pp")}
    if job.model.tied_embeddings:
        kinds["embedding"] = kinds["pp"]._replace(ends_only=True)
    if job.model.expert_layers:
        for name, axis in ("ep", "ep"), ("etp", "tp"), ("edp", "dp"):
            kinds[name] = _axes(experts, job.order, axis)
    return {name: axes for name, axes in kinds.items() if any(axes.varying)}


def _axes(sizes: dict[str, int], order: tuple[str, ...], kind: str) -> Axes:
    """Neighbouring axes are joined, so that equal groups have equal Axes."""
    joined: list[int] = []
    varying: list[bool] = []
    for name in order:
        varies = name in kind.split("-")
        if varying[-1:] == [varies]:
            joined[-1] *= sizes[name]
        elif sizes[name] > 1:
            joined.append(sizes[name])
            varying.append(varies)
    return Axes(tuple(joined), tuple(varying))
