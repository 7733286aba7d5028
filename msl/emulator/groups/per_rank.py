"""Runs a function once for each rank, as that rank."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from msl.diagnostics import bad_call, wrong_type
from msl.emulator.groups.cluster import acting_as
from msl.emulator.groups.dtensor import DTensor
from msl.emulator.groups.mesh import (
    DeviceMesh,
    by_rank,
    chosen_mesh,
    default_mesh,
    init_device_mesh,
    ranks_of,
)
from msl.parallel import NamedSharding, ParallelConfig, ParallelState
from msl.support.arguments import check_iterable, public_call

_AXES = {"tp": "tp", "tensor_parallel": "tp", "pp": "pp", "pipeline_parallel": "pp"}


@public_call
def on_every_rank(
    function: Callable[..., Any], *per_rank: Any, mesh: DeviceMesh | None = None
) -> list[Any]:
    """What `function` returns on each rank of the mesh, indexed by global rank.

    Each of `per_rank` is a DTensor or a list indexed by global rank, and gives the call one
    argument. During a call, `get_rank()` and `ParallelState.current()` are that rank's.
    """
    if not callable(function):
        raise wrong_type("what runs on every rank", "a function", function)
    tensors = [given for given in per_rank if isinstance(given, DTensor)]
    mesh = chosen_mesh(tensors[0].mesh if mesh is None and tensors else mesh)
    if any(set(ranks_of(mesh)) - set(ranks_of(tensor.mesh)) for tensor in tensors):
        raise bad_call("bad-argument", "a DTensor has no part on some ranks of the mesh")
    columns = [
        given.local_tensors
        if isinstance(given, DTensor)
        else by_rank(given, mesh, f"argument {place}")
        for place, given in enumerate(per_rank, 1)
    ]
    config = _config_of(mesh)
    results: list[Any] = [None] * (max(ranks_of(mesh)) + 1)
    for rank in sorted(ranks_of(mesh)):
        try:
            with acting_as(rank), _bound(ParallelState.of_rank(config, rank)):
                results[rank] = function(*(column[rank] for column in columns))
        except Exception as error:
            error.add_note(f"raised on rank {rank}")
            raise
    return results


class EmulatorInstrumentation:
    """A context in which the functions `names` of `module` run on every rank and return a list.

    Each of `indices` gives the positions of one function's per-rank arguments. A call with no list
    or DTensor in those positions is an ordinary one.
    """

    def __init__(self, module: Any, names: Sequence[str], indices: Sequence[Sequence[int]]) -> None:
        check_iterable(names, "names")
        are_lists = isinstance(indices, Sequence) and all(isinstance(i, Sequence) for i in indices)
        if isinstance(names, str) or not are_lists or len(names) != len(indices):
            raise bad_call("bad-argument", "give a list of names, and a list of places for each")
        self._module, self._places = module, dict(zip(names, indices, strict=True))
        self._replaced: list[dict[str, Any]] = []

    def __enter__(self) -> Self:
        originals = {name: getattr(self._module, name) for name in self._places}
        self._replaced.append(originals)
        for name, function in originals.items():
            setattr(self._module, name, _spread(function, self._places[name]))
        return self

    def __exit__(self, *_: object) -> None:
        for name, function in self._replaced.pop().items():
            setattr(self._module, name, function)


def _spread(function: Callable[..., Any], places: Sequence[int]) -> Callable[..., Any]:
    @functools.wraps(function)
    def spread(*arguments: Any, **options: Any) -> Any:
        given = (place for place in places if place < len(arguments))
        lists = {p: arguments[p] for p in given if isinstance(arguments[p], list | DTensor)}
        if not lists:
            return function(*arguments, **options)

        def call(*own: Any) -> Any:
            merged = dict(enumerate(arguments)) | dict(zip(lists, own, strict=True))
            return function(*merged.values(), **options)

        mesh = None
        if not any(isinstance(each, DTensor) for each in lists.values()):
            mesh = default_mesh() or init_device_mesh("cpu", [max(map(len, lists.values()))])
        return on_every_rank(call, *lists.values(), mesh=mesh)

    return spread


@dataclass(frozen=True)
class _MeshConfig(ParallelConfig):
    """The ParallelConfig of a mesh whose ranks are not 0, 1, 2 and so on by dp, pp and tp."""

    ranks: tuple[int, ...]

    @cached_property
    def sharding(self) -> NamedSharding:
        usual = ParallelConfig(self.tp_size, self.pp_size, self.dp_size, self.devices).sharding
        return NamedSharding(np.reshape(self.ranks, usual.layout.shape), usual.names)


def _config_of(mesh: DeviceMesh) -> ParallelConfig:
    """Reads a mesh's dimensions as data, pipeline and tensor parallel axes.

    Unnamed dimensions are tp; dp and tp; or dp, pp and tp. An unknown name counts towards dp.
    """
    if mesh.ndim > 2:
        unnamed = ["dp"] * (mesh.ndim - 2) + ["pp", "tp"]
    else:
        unnamed = ["dp", "tp"][-mesh.ndim :]
    roles = [_AXES.get(name.lower(), "dp") for name in mesh.mesh_dim_names or unnamed]
    dp, pp, tp = ([d for d, role in enumerate(roles) if role == r] for r in ("dp", "pp", "tp"))
    tp_size, pp_size, dp_size = (math.prod(map(mesh.size, dims)) for dims in (tp, pp, dp))
    ranks = tuple(mesh.mesh.transpose(dp + pp + tp).ravel().tolist())
    if ranks == tuple(range(len(ranks))):
        return ParallelConfig(tp_size, pp_size, dp_size, range(tp_size))
    return _MeshConfig(tp_size, pp_size, dp_size, range(tp_size), ranks)


@contextmanager
def _bound(state: ParallelState) -> Iterator[None]:
    before = ParallelState.current()
    ParallelState.set_current(state)
    try:
        yield
    finally:
        ParallelState.set_current(before)
