"""NamedSharding: worked examples, then properties of any layout."""

import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.parallel import REPLICATED_AXES, NamedSharding

LAYOUT = [[[0, 1, 2, 3], [4, 5, 6, 7]]]
MESH = NamedSharding(LAYOUT, ["dp", "pp", "tp"])


def raises(kind, message):
    return pytest.raises(kind, match=f"^{re.escape(message)}$")


def test_shape_and_axes():
    assert list(MESH.shape.items()) == [("dp", 1), ("pp", 2), ("tp", 4)]
    assert (MESH.ndim, MESH.size) == (3, 8)
    assert (MESH.get_axis_index("pp"), MESH.get_axis_size("pp")) == (1, 2)


def test_nothing_is_shared_with_the_caller():
    layout, names = np.array(LAYOUT), ["dp", "pp", "tp"]
    mesh = NamedSharding(layout, names)
    layout[0, 0, 0] = mesh.layout[0, 0, 1] = 99
    names.clear()
    mesh.names.clear()
    assert mesh == MESH


def test_whole_floats_negative_ids_and_repeated_names_pass():
    mesh = NamedSharding([[7.0, -1.0]], ["a", "a"])
    assert (mesh.layout.dtype.kind, mesh.layout.tolist()) == ("i", [[7, -1]])


def test_a_ragged_layout_is_the_first_error():
    with pytest.raises(ValueError, match=r"^Could not create NumPy array from layout: ."):
        NamedSharding([[0.5, 0], [0]], [])


@pytest.mark.parametrize("odd", [0.5, math.nan, math.inf, "1", None, 2**70])
def test_an_id_that_is_no_integer_is_the_second(odd):
    with raises(ValueError, "Layout must contain only integer rank IDs."):
        NamedSharding([0, 0, odd], [])


def test_the_name_count_is_the_third_and_repeats_the_fourth():
    message = "Number of dimensions in layout (2) must match the number of names (3)."
    with raises(ValueError, message):
        NamedSharding([[0, 1], [2, 0]], ["a", "b", "c"])
    with raises(ValueError, "Duplicate ranks found in layout: [0]"):
        NamedSharding([[0, 1], [2, 0]], ["a", "b"])


def test_worker_coords():
    assert MESH.get_worker_coords(5) == {"dp": 0, "pp": 1, "tp": 1}
    with raises(ValueError, "Worker ID 9 not found in sharding layout."):
        MESH.get_worker_coords(9)


def test_get_ranks_gives_a_sharding_or_an_int():
    assert MESH.get_ranks(dp=0, pp=1) == NamedSharding([4, 5, 6, 7], ["tp"])
    assert MESH.get_ranks(dp=0, tp=2) == NamedSharding([2, 6], ["pp"])
    assert MESH.get_ranks() == MESH
    rank = MESH.get_ranks(dp=0, pp=1, tp=2)
    assert (type(rank), rank) == (int, 6)


def test_get_ranks_by_coord_gives_a_sorted_list():
    assert MESH.get_ranks_by_coord(pp=1) == [4, 5, 6, 7]
    assert MESH.get_ranks_by_coord(dp=0, pp=1, tp=2) == [6]
    assert NamedSharding([[9, 2], [5, 0]], ["a", "b"]).get_ranks_by_coord() == [0, 2, 5, 9]


@pytest.mark.parametrize("index", [2, -1])
def test_an_index_out_of_range(index):
    assert MESH.get_ranks_by_coord(pp=index) == []
    with raises(IndexError, f"Index {index} is out of bounds for axis 'pp' with size 2"):
        MESH.get_ranks(pp=index)


@pytest.mark.parametrize(
    "call",
    [
        lambda: MESH.get_ranks(xx=0),
        lambda: MESH.get_ranks_by_coord(pp=5, xx=0),
        lambda: MESH.get_axis_index("xx"),
        lambda: MESH.groups("xx"),
    ],
)
def test_an_unknown_axis(call):
    with raises(ValueError, "Invalid axis name: 'xx'. Valid names are: ['dp', 'pp', 'tp']"):
        call()


def test_the_size_of_an_unknown_axis_is_a_key_error():
    with pytest.raises(KeyError):
        MESH.get_axis_size("xx")


def test_replica_leaders():
    assert REPLICATED_AXES == ("tensor_parallel", "context_parallel", "pipeline_parallel")
    assert NamedSharding.is_axis_zero({"data_parallel": 3, "tensor_parallel": 0}, REPLICATED_AXES)
    assert not NamedSharding.is_axis_zero({"tensor_parallel": 1}, REPLICATED_AXES)
    assert all(MESH.is_axis_zero(MESH.get_worker_coords(r), REPLICATED_AXES) for r in range(8))


def test_equality_and_repr():
    assert NamedSharding(LAYOUT, ["a", "b", "c"]) != MESH
    assert NamedSharding(np.flip(LAYOUT), MESH.names) != MESH
    assert MESH != LAYOUT
    with pytest.raises(TypeError):
        hash(MESH)
    assert repr(MESH) == (
        f"NamedSharding(shape=(1, 2, 4), names=['dp', 'pp', 'tp'], layout={np.array(LAYOUT)})"
    )


@st.composite
def meshes(draw):
    shape = draw(st.lists(st.integers(1, 3), max_size=4))
    ranks = draw(st.permutations(range(0, 2 * math.prod(shape), 2)))
    return NamedSharding(np.reshape(ranks, shape), "abcd"[: len(shape)])


@given(meshes())
def test_coordinates_lead_back_to_their_rank(mesh):
    for rank in mesh.get_ranks_by_coord():
        assert mesh.get_ranks(**mesh.get_worker_coords(rank)) == rank


@given(meshes(), st.permutations("abcd"), st.integers(0, 4))
def test_groups_partition_the_ranks_by_their_other_coordinates(mesh, names, count):
    axes = [name for name in names[:count] if name in mesh.names]
    groups = mesh.groups(*axes)
    assert groups == mesh.groups(*sorted(axes))
    assert sorted(rank for group in groups for rank in group) == mesh.get_ranks_by_coord()
    for group in groups:
        fixed = {n: at for n, at in mesh.get_worker_coords(group[0]).items() if n not in axes}
        assert sorted(group) == mesh.get_ranks_by_coord(**fixed)


def test_an_order_may_be_a_sequence_of_names():
    sizes = {"tp": 2, "dp": 3}
    assert NamedSharding.from_sizes(sizes, ["tp", "dp"]) == NamedSharding.from_sizes(sizes, "tp-dp")
    with pytest.raises(ValueError, match="order must be"):
        NamedSharding.from_sizes(sizes, 3)


def test_a_hyphen_joins_axes_unless_it_is_in_a_name():
    mesh = NamedSharding.from_sizes({"tp": 2, "cp": 2, "dp": 2}, "tp-cp-dp")
    assert mesh.groups("dp-cp") == mesh.groups("dp", "cp")
    assert NamedSharding([[0, 1], [2, 3]], ["a", "a-b"]).groups("a-b") == [[0, 1], [2, 3]]
