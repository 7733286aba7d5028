"""The buffers in which weights are gathered and gradients reduced, and the sizes they can have.

FSDP2 makes one call for each unit, which is a module with all its parameters. It first pads the
rows of each parameter to a multiple of the ranks. A job does not say which biases and norms a layer
has, nor which matrices are fused, so a real call's size is known only to lie in a narrow range.
"""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from msl.planner.job import Job, PipelineStage
from msl.planner.model import Layer, Matrix, Model

_MAX_NORM_VECTORS = 12
"""A generous count of a layer's parameters that are as long as its width, apart from biases."""
_MAX_UNKNOWN_MATRICES = 8


class Unit(NamedTuple):
    """A rank's share of the parameters that are gathered together."""

    matrices: tuple[tuple[Matrix, int], ...]
    """Each matrix, with its count."""
    width: int
    norms: int = 0
    unshaped: int = 0
    """The parameters in matrices whose shapes are not known."""
    small_vectors: tuple[int, ...] = ()
    """Lengths that a parameter may have, other than the sides of the matrices."""
    single_rows: int = 0
    """The matrices of one row that the unit may have too."""

    @property
    def sides(self) -> list[int]:
        sides = [side for matrix, _ in self.matrices for side in matrix]
        return [self.width, *sides, *self.small_vectors]


class Elements(NamedTuple):
    """The elements in a call's whole buffer."""

    planned: int
    possible: range
    """The counts that the real call could have, which are all multiples of the step."""


class Gathered(NamedTuple):
    """A unit, with the number of its copies and of the times that a microbatch gathers each."""

    unit: Unit
    copies: int
    gathers: int


def rounded_up(number: int, unit: int) -> int:
    return -(-number // unit) * unit


@lru_cache(maxsize=4096)
def elements_of(unit: Unit, ranks: int) -> Elements:
    """The size of the buffer of a unit that is sharded over `ranks`."""
    fewest = unit.unshaped
    planned = rounded_up(unit.unshaped, ranks) + unit.norms * rounded_up(unit.width, ranks)
    extra = _MAX_NORM_VECTORS * rounded_up(unit.width, ranks)
    extra += sum(4 * rounded_up(length, ranks) for length in unit.small_vectors)
    extra += unit.single_rows * ranks * unit.width
    for (rows, columns), count in unit.matrices:
        padded = rounded_up(rows, ranks) * columns
        transposed = rows * rounded_up(columns, ranks)
        fewest += count * rows * columns
        planned += count * padded
        # A bias, a norm of the outputs, and the padding of a matrix that is stored transposed.
        extra += count * (2 * rounded_up(rows, ranks) + max(0, transposed - padded))
    common = math.gcd(*unit.sides)
    if unit.unshaped:
        extra += _MAX_UNKNOWN_MATRICES * (ranks + 4) * unit.width
    step = common if common % ranks == 0 and not unit.unshaped else ranks
    return Elements(planned, range(rounded_up(fewest, step), planned + extra + 1, step))


def holds_experts_in_layers(job: Job) -> bool:
    """Whether experts are in their layer's unit, as they are where nothing else splits them."""
    return job.zero == 3 and job.ep == 1 and job.expert_split == job.tp


def bucket_sizes(job: Job, planned: int, padding: int) -> range:
    """The elements that a bucket can have. It ends where a parameter does, and is then padded."""
    model = job.model
    units = [_layer_unit(model, layer, job.tp) for layer in model.layer_counts]
    if model.experts:
        units.append(_expert_unit(job))
    common = math.gcd(planned, *(side for unit in units for side in unit.sides))
    step = common if common % padding == 0 and not any(u.unshaped for u in units) else padding
    matrices = (matrix.parameters for unit in units for matrix, _ in unit.matrices)
    largest = max(matrices, default=model.width**2)
    return range(planned, planned + 2 * largest + 1, step)  # two matrices are often fused


def dense_units(job: Job, stage: PipelineStage) -> Iterator[Gathered]:
    """The units that are sharded over dp and cp."""
    model, gathers = job.model, 2 if job.reshard else 1
    for layer, count in stage.layers:
        unit = _layer_unit(model, layer, job.tp)
        if layer.has_experts and holds_experts_in_layers(job):
            unit = unit._replace(matrices=(*unit.matrices, *_expert_unit(job).matrices))
        yield Gathered(unit, count, gathers)
    if not (ends := stage.is_first + stage.is_last):
        return
    tables = [(Matrix(model.vocabulary, model.width), 1 if model.tied_embeddings else ends)]
    if stage.is_first:
        tables += ((table, 1) for table in model.extra_embeddings)
    tables = [(_split_rows(table, job.vocabulary_split), count) for table, count in tables]
    if job.wraps_embeddings:
        for table, count in tables:
            yield Gathered(Unit(((table, 1),), model.width), count, gathers)
    else:  # the root has the final norm too, and stays gathered for the backward pass
        yield Gathered(Unit(tuple(tables), model.width, norms=int(stage.is_last)), 1, 1)


def expert_units(job: Job, stage: PipelineStage) -> Iterator[Gathered]:
    """The units that are sharded over edp."""
    if stage.expert_layers and not holds_experts_in_layers(job):
        yield Gathered(_expert_unit(job), stage.expert_layers, 2 if job.reshard else 1)


@lru_cache(maxsize=256)
def _layer_unit(model: Model, layer: Layer, tp: int) -> Unit:
    matrices: list[tuple[Matrix, int]] = []
    small_vectors: list[int] = []
    for mixer in layer.mixers:
        if mixer.matrices:
            *inputs, output = mixer.matrices
            matrices += ((_split_rows(matrix, tp), 1) for matrix in inputs)
            matrices.append((Matrix(output.rows, -(-output.columns // tp)), 1))
        small_vectors += mixer.head_width, *(-(-length // tp) for length in mixer.small_vectors)
    if layer.mlp_width:
        matrices += _mlp(model, model.width, layer.mlp_width // tp, 1)
    if layer.has_experts:
        matrices.append((Matrix(model.experts, model.width), 1))
        if model.latent_width:
            down, up = (
                Matrix(model.latent_width, model.width),
                Matrix(model.width, model.latent_width),
            )
            matrices += (down, 1), (up, 1)
    unshaped = sum(mixer.parameters for mixer in layer.mixers if not mixer.matrices) // tp
    gates = int(layer.has_experts and layer.mlp_width > 0)  # a shared expert may have one
    return Unit(tuple(matrices), model.width, layer.blocks, unshaped, tuple(small_vectors), gates)


def _expert_unit(job: Job) -> Unit:
    model = job.model
    inner, experts = model.expert_width // job.expert_split, -(-model.experts // job.ep)
    return Unit(_mlp(model, model.routed_width, inner, experts), model.routed_width)


def _mlp(model: Model, width: int, inner: int, copies: int) -> tuple[tuple[Matrix, int], ...]:
    return (Matrix(inner, width), copies * (model.matrices - 1)), (Matrix(width, inner), copies)


def _split_rows(matrix: Matrix, parts: int) -> Matrix:
    return Matrix(-(-matrix.rows // parts), matrix.columns)
