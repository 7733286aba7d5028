import numpy as np
import pytest

from msl.emulator import (
    DeviceMesh,
    DTensor,
    EmulatorInstrumentation,
    Partial,
    Shard,
    distribute_tensor,
    get_rank,
    init_device_mesh,
    on_every_rank,
)
from msl.parallel import ParallelConfig, ParallelState


def test_each_call_sees_its_own_rank_and_state():
    mesh = init_device_mesh("cuda", (2, 3), ("dp", "tp"))
    seen = on_every_rank(lambda x: (x, get_rank(), ParallelState.current()), "abcdef", mesh=mesh)
    assert seen[5] == ("f", 5, ParallelState(ParallelConfig(3, 1, 2, range(3)), 2, 0, 1))
    assert (ParallelState.current(), get_rank()) == (None, 0)


@pytest.mark.parametrize(
    ("layout", "names", "coords", "tp_group"),
    [
        ([[0, 1], [2, 3]], ["tp", "pp"], {"tp": 1, "pp": 0, "dp": 0}, [0, 2]),
        ([[0, 1], [2, 3]], ["expert", "cp"], {"tp": 0, "pp": 0, "dp": 2}, [2]),
        ([[0, 1], [2, 3]], None, {"tp": 0, "pp": 0, "dp": 1}, [2, 3]),
        ([7, 2], None, {"tp": 1, "pp": 0, "dp": 0}, [7, 2]),
    ],
)
def test_the_state_follows_the_meshs_names_and_ranks(layout, names, coords, tp_group):
    state = on_every_rank(ParallelState.current, mesh=DeviceMesh("cuda", layout, names))[2]
    assert (state.coords, state.global_rank, state.group("tp")) == (coords, 2, tp_group)


def test_an_error_names_its_rank_and_unbinds_it():
    with pytest.raises(ZeroDivisionError, match="raised on rank 2"):
        on_every_rank(lambda x: 1 / x, [1, 1, 0], mesh=init_device_mesh("cuda", [3]))
    assert (ParallelState.current(), get_rank()) == (None, 0)


def test_an_instrumented_product_of_shards_is_a_partial_sum():
    mesh, dot = init_device_mesh("cuda", [4]), np.dot
    a, b = np.arange(14).reshape(2, 7), np.arange(21).reshape(7, 3)
    left, right = distribute_tensor(a, mesh, [Shard(1)]), distribute_tensor(b, mesh, [Shard(0)])
    with EmulatorInstrumentation(np, ["dot"], [(0, 1)]):
        products, plain = np.dot(left, right), np.dot(a, b)
        from_lists = np.dot(left.local_tensors, right.local_tensors)
    assert np.dot is dot and np.array_equal(products, from_lists)
    assert DTensor.from_local(products, mesh, [Partial()]).full_tensor().tolist() == plain.tolist()


def test_each_instrumented_function_needs_a_list_of_places():
    with pytest.raises(ValueError, match="a list of places for each"):
        EmulatorInstrumentation(np, ["matmul"], [0])
