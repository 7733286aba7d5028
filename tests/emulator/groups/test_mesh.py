import numpy as np
import pytest

from msl import emulator as dist
from msl.diagnostics import MslError
from msl.emulator import DeviceMesh, ProcessGroup, init_device_mesh, on_every_rank
from msl.parallel import NamedSharding


def groups(mesh, dim):
    return [group.ranks for group in mesh.get_dim_groups(dim)]


def test_a_mesh_has_every_group_of_each_dimension():
    mesh = DeviceMesh("cuda", [[0, 1], [2, 3]], ["dp", "tp"])
    assert (mesh.ndim, mesh.shape, mesh.size(), mesh.size("tp")) == (2, (2, 2), 4, 2)
    assert (groups(mesh, 0), groups(mesh, "tp")) == ([[0, 2], [1, 3]], [[0, 1], [2, 3]])
    assert groups(init_device_mesh("cuda", (2, 2, 2)), 0) == [[0, 4], [2, 6], [1, 5], [3, 7]]


def test_meshes_are_equal_by_layout_and_names():
    sharding = NamedSharding.from_sizes({"tp": 2, "dp": 3}, "tp-dp")
    mesh = init_device_mesh("cuda", (3, 2), ("dp", "tp"))
    assert {mesh, DeviceMesh("cuda", sharding)} == {mesh} and mesh.sharding == sharding
    assert mesh != init_device_mesh("cuda", (3, 2))


def test_a_submesh_is_that_of_the_impersonated_rank():
    mesh = init_device_mesh("cuda", (2, 2, 2), ("dp", "pp", "tp"))
    seen = on_every_rank(
        lambda: (mesh.get_coordinate(), mesh["pp"], mesh.get_submesh([2, "dp"])), mesh=mesh
    )
    assert seen[5] == (
        [1, 0, 1],
        DeviceMesh("cuda", [5, 7], ["pp"]),
        DeviceMesh("cuda", [[0, 4], [1, 5]], ["tp", "dp"]),
    )
    assert seen[5][1].get_coordinate() is None
    results = dist.mesh_all_reduce([np.array(rank) for rank in range(8)], seen[5][1])
    assert results == [0, 1, 2, 3, 4, 12, 6, 12]


def test_members_are_in_mesh_order_and_with_gives_the_default_mesh():
    with DeviceMesh("cuda", [2, 0, 1]):
        assert dist.mesh_all_gather([[0], [1], [2]])[0].tolist() == [2, 0, 1]
        assert dist.mesh_broadcast([None, None, np.array(7)]) == [7, 7, 7]
    with pytest.raises(MslError, match="mesh must be a DeviceMesh"):
        dist.mesh_broadcast([0, 1, 2])


def test_a_piece_flattened_is_a_block_of_the_reduce_scatter():
    x = np.random.default_rng(0).standard_normal((3, 40, 30)).astype(np.float16)
    expected = []
    ProcessGroup(range(3)).reduce_scatter(expected, [np.split(each, 3, 1) for each in x])
    found = dist.mesh_reduce_scatter(x, init_device_mesh("cuda", [3]), "sum", -1, 0)
    assert np.array(found).tolist() == np.array(expected).tolist()


def test_collectives_leave_their_inputs_alone():
    mesh = init_device_mesh("cuda", (2, 2))
    lists = [[np.array([rank, item]) for item in range(2)] for rank in range(4)]
    before, out = np.array(lists).tolist(), []
    dist.mesh_all_to_all(out, lists, mesh, 0)
    assert np.array(out[3]).tolist() == [[1, 1], [3, 1]]
    dist.mesh_all_reduce([row[0] for row in lists], mesh, "sum", 1)
    dist.mesh_scatter(scattered := [np.zeros(2, int), None, None, None], lists, mesh, 1)
    assert np.array(scattered).tolist() == [[0, 0], [0, 1], [2, 0], [2, 1]]
    assert np.array(lists).tolist() == before


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: DeviceMesh("cuda", [[0, 1], [2]]), "no mesh of ranks"),
        (lambda m: DeviceMesh("cuda", [0, 0]), "Duplicate ranks"),
        (lambda m: DeviceMesh("cuda", [[0], [1]], ["a", "a"]), "distinct names"),
        (lambda m: init_device_mesh("cuda", (10**6, 10**6)), "too many"),
        (lambda m: m["pp"], "no dimension 'pp'; use tp, 0"),
        (lambda m: dist.mesh_all_reduce([np.ones(2)], m), "2 items or more"),
        (lambda m: dist.mesh_all_gather([np.ones((2, 3)), np.ones((3, 2))], m), r"shape \(3, 2\)"),
        (lambda m: dist.mesh_all_gather([np.ones(2)] * 2, m, 1), "scatter_dim is 1"),
        (lambda m: dist.mesh_reduce_scatter([np.ones(3)] * 2, m), "does not divide into 2"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(MslError, match=message):
        call(init_device_mesh("cuda", [2], ["tp"]))


def test_outputs_that_groups_share_are_told_apart():
    mesh = init_device_mesh("cuda", (2, 2))
    lists = [[np.array([10.0 * rank + item]) for item in range(2)] for rank in range(4)]
    first, second = ([np.zeros(1), np.zeros(1)] for _ in range(2))
    for out in [first, list(first), second, list(second)], [[None] * 2] * 4, np.zeros((4, 2, 1)):
        dist.mesh_all_to_all(out, lists, mesh, 0)
        assert np.ravel(out).tolist() == [0, 20, 10, 30, 1, 21, 11, 31]
    for out in [np.zeros(1)] * 4, tuple(np.zeros((4, 1))), lists:
        dist.mesh_scatter(out, lists, mesh, 0)
        assert np.ravel(out).tolist() == [0, 10, 1, 11]
    with pytest.raises(MslError, match="out must be a list"):
        dist.mesh_scatter((None,) * 4, [[np.ones(1)] * 2] * 4, mesh, 0)
