from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.diagnostics import MslError
from msl.emulator import (
    DeviceMesh,
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
    mesh_all_reduce,
    redistribute_dtensor,
)

REDUCE = {"sum": np.sum, "prod": np.prod, "min": np.min, "max": np.max}
PLACEMENTS = [Replicate(), Shard(0), Shard(1), *map(Partial, REDUCE)]


@cache
def mesh_of(shape):
    ranks = np.random.default_rng(0).permutation(np.prod(shape)).reshape(shape)
    return DeviceMesh("cuda", ranks)


def split(whole, placements, shape, random):
    """Each mesh position's part, with every member of a Partial holding something of its own."""
    if not placements:
        return [whole]
    placement, members = placements[0], shape[0]
    parts = [whole] * members
    if isinstance(placement, Shard):
        full = -(-whole.shape[placement.dim] // members)
        parts = np.split(whole, [full * i for i in range(1, members)], placement.dim)
    elif isinstance(placement, Partial):
        noise = random.integers(1, 9, (members, *whole.shape))
        others = {"sum": noise, "prod": noise * 0 - 1, "min": whole + noise, "max": whole - noise}
        parts = others[placement.op]
        parts[-1] = whole
        if placement.op == "sum":
            parts[-1] -= parts[:-1].sum(0)
        elif placement.op == "prod":
            parts[-1] *= parts[:-1].prod(0)
    return [leaf for part in parts for leaf in split(part, placements[1:], shape[1:], random)]


def joined(tensor, ranks, placements):
    """The global tensor by its definition, with no collective."""
    if not placements:
        return tensor.to_local(int(ranks))
    parts = [joined(tensor, row, placements[1:]) for row in ranks]
    if isinstance(placements[0], Shard):
        return np.concatenate(parts, placements[0].dim)
    if isinstance(placements[0], Partial):
        return REDUCE[placements[0].op](parts, axis=0)
    assert all(np.array_equal(part, parts[0]) for part in parts)
    return parts[0]


def check(mesh_shape, shape, before, after):
    mesh, whole = mesh_of(mesh_shape), np.arange(np.prod(shape)).reshape(shape) - 5
    parts = split(whole, before, mesh_shape, np.random.default_rng(0))
    by_rank = [parts[place] for place in np.argsort(mesh.mesh.ravel())]
    tensor = DTensor.from_local(by_rank, mesh, before)
    moved = redistribute_dtensor(tensor, mesh, after)
    assert moved.placements == tuple(after) and moved.shape == shape
    shapes = [part.shape for part in split(whole, after, mesh_shape, np.random.default_rng(0))]
    assert [moved.to_local(rank).shape for rank in mesh.mesh.ravel()] == shapes
    for each in tensor, moved:
        assert joined(each, mesh.mesh, each.placements).tolist() == whole.tolist()
    return mesh, whole, moved


@st.composite
def layouts(draw):
    mesh_shape = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    placements = st.tuples(*[st.sampled_from(PLACEMENTS)] * len(mesh_shape))
    shape = draw(st.tuples(st.integers(1, 13), st.integers(1, 5)))
    return mesh_shape, shape, draw(placements), draw(placements)


@settings(max_examples=200)
@given(layouts())
def test_every_redistribution_keeps_the_global_tensor(layout):
    mesh, whole, moved = check(*layout)
    assert moved.full_tensor().tolist() == whole.tolist()
    spread = distribute_tensor(whole, mesh, moved.placements)
    assert joined(spread, mesh.mesh, moved.placements).tolist() == whole.tolist()


@pytest.mark.parametrize(
    ("mesh_shape", "choices"),
    [
        ((5,), PLACEMENTS),
        ((2, 3), [*PLACEMENTS[:4], Partial("max")]),
        ((2, 2, 2), PLACEMENTS[1:3]),
        ((2, 2, 2), [Partial("sum"), Partial("max")]),
    ],
)
def test_every_pair_of_layouts(mesh_shape, choices):
    for before, after in product(product(choices, repeat=len(mesh_shape)), repeat=2):
        check(mesh_shape, (7, 3), before, after)


def test_uneven_shards_fill_from_the_front_and_come_back_trimmed():
    tensor = distribute_tensor(np.arange(13), init_device_mesh("cuda", [6]), [Shard(-1)])
    assert [len(part) for part in tensor.local_tensors] == [3, 3, 3, 3, 1, 0]
    whole = tensor.redistribute([Replicate()])
    assert [part.tolist() for part in whole.local_tensors] == [list(range(13))] * 6


def test_two_reductions_run_last_dimension_first():
    mesh = init_device_mesh("cuda", (2, 3))
    x = list(np.random.default_rng(0).standard_normal((6, 100)).astype(np.float16))
    found = DTensor.from_local(x, mesh, [Partial(), Partial()]).full_tensor().tolist()
    for dims, is_same in ((1, 0), True), ((0, 1), False):
        both = mesh_all_reduce(mesh_all_reduce(x, mesh, "sum", dims[0]), mesh, "sum", dims[1])
        assert (both[0].tolist() == found) == is_same


def test_a_partial_is_reduced_where_nccl_picks_a_tree():
    mesh = init_device_mesh("cuda", [32])
    assert DTensor.from_local([np.ones(4)] * 32, mesh, [Partial()]).full_tensor()[0] == 32
    assert mesh.get_dim_groups(0)[0].last_call.algorithm == "Tree"


@pytest.mark.parametrize("op", ["sum", "avg", "prod"])
def test_owing_a_reduction_and_paying_it_changes_no_bit(op):
    whole = np.array([-0.0, 0.1, np.inf], np.float32)
    tensor = distribute_tensor(whole, init_device_mesh("cuda", [2]), [Partial(op)])
    assert tensor.full_tensor().tobytes() == whole.tobytes()


def test_shards_come_from_the_first_member_and_replicas_do_when_asked():
    mesh, copies = init_device_mesh("cuda", [2]), [np.array([1, 2]), np.array([3, 4])]
    assert distribute_tensor(copies, mesh, [Shard(0)]).to_local(1).tolist() == [2]
    assert distribute_tensor(copies, mesh).to_local(1).tolist() == [3, 4]
    assert distribute_tensor(copies, mesh, broadcast=True).to_local(1).tolist() == [1, 2]
    assert not np.shares_memory(*distribute_tensor(copies[0], mesh).local_tensors)


def test_torch_tensors_stay_torch_tensors():
    torch = pytest.importorskip("torch")
    whole = torch.arange(15).reshape(5, 3).to(torch.bfloat16)
    tensor = distribute_tensor(whole, init_device_mesh("cuda", (2, 2)), [Shard(0), Partial()])
    assert torch.equal(tensor.redistribute([Shard(1), Shard(1)]).full_tensor(), whole)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: distribute_tensor(np.ones(0), m, [Shard(0)]), "is empty"),
        (lambda m: distribute_tensor(np.ones(2), m, [Shard(1)]), "1-dimensional"),
        (lambda m: distribute_tensor(np.ones(2), m, [Shard(0)] * 2), "a list of 1 placement"),
        (lambda m: distribute_tensor(np.ones(2), m, [Replicate]), "a list of 1 placement"),
        (lambda m: DTensor.from_local([np.ones(1), np.ones(2)], m, [Shard(0)]), r"not \(2,\)"),
        (lambda m: DTensor.from_local([np.ones(1), np.ones(1, int)], m), "int64"),
        (lambda m: distribute_tensor(np.ones(2), m).to_local(2), "rank 2 is not in"),
        (lambda m: Partial("xor"), "unknown operator"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(MslError, match=message):
        call(init_device_mesh("cuda", [2]))


def test_torchs_placements_are_taken_for_ours():
    theirs = pytest.importorskip("torch.distributed.tensor.placement_types")
    mesh, whole = init_device_mesh("cuda", [2, 2]), np.arange(15.0).reshape(3, 5)
    tensor = distribute_tensor(whole, mesh, [theirs.Shard(-1), theirs.Replicate()])
    assert tensor.placements == (Shard(1), Replicate())
    moved = tensor.redistribute([theirs.Partial("max"), Shard(0)])
    assert moved.placements == (Partial("max"), Shard(0))
    summed = DTensor.from_local([whole] * 4, mesh, [theirs.Partial(), theirs.Replicate()])
    assert np.array_equal(summed.full_tensor(), 2 * moved.full_tensor())
    with pytest.raises(MslError, match="not _StridedShard"):
        tensor.redistribute([theirs._StridedShard(0, split_factor=2), Replicate()])
