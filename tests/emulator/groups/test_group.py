import subprocess
import sys
from functools import reduce

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from msl.diagnostics import MslError
from msl.emulator import ProcessGroup
from msl.emulator.numerics import TYPES, element_type
from tests.nccl.machines import machine

TREE = {"NCCL_ALGO": "Tree", "NCCL_PROTO": "LL"}


def noise(ranks, count, dtype="float32"):
    return np.random.default_rng(0).standard_normal((ranks, count)).astype(element_type(dtype))


def group_on(made, env=None):
    return ProcessGroup(range(made.ranks), machine=made, env=env)


def reduced(group, inputs, *arguments):
    tensors = [np.array(row) for row in inputs]
    group.all_reduce(tensors, *arguments)
    assert len({tensor.tobytes() for tensor in tensors}) == 1
    return tensors[0]


def in_order(x, order, part=slice(None)):
    return reduce(np.add, (x[rank, part] for rank in order)).tolist()


@pytest.mark.parametrize("ring", [[0, 1, 2, 3], [0, 2, 3, 1]])
def test_each_chunk_is_summed_along_the_machines_own_ring(ring):
    x, group = noise(4, 1000), group_on(machine(ring))
    result = reduced(group, x)
    for place, part in enumerate([slice(384), slice(384, 768), slice(768, None)], 1):
        assert result[part].tolist() == in_order(x, ring[place:] + ring[:place], part)
    assert result.tolist() != in_order(x, ring)
    assert str(group.last_call) == "allreduce of 4000 B: NCCL Ring LL"


def test_a_tree_is_cut_by_channel_and_needs_no_tree_structure():
    x = noise(3, 4 * 8192)
    result = reduced(group_on(machine([0], nodes=3, pattern=3), TREE), x)
    for chunk in range(4):
        part, deepest_first = slice(chunk * 8192, (chunk + 1) * 8192), [[1, 2, 0], [2, 0, 1]]
        assert result[part].tolist() == in_order(x, deepest_first[chunk % 2], part)


def test_a_small_tree_call_keeps_to_the_first_tree_and_follows_its_pattern():
    x = noise(8, 100)
    result = reduced(group_on(machine([1, 0], nodes=4), TREE), x)
    third_node = (x[5] + (x[4] + (x[3] + x[2]))) + (x[7] + x[6])
    assert result.tolist() == ((x[1] + x[0]) + third_node).tolist()


def test_a_tree_rank_rounds_after_each_child():
    x = np.array([[0], [1], [2048], [1]], np.float16)  # rank 2 adds 1 and 3 to its own value
    assert reduced(group_on(machine([0], nodes=4, pattern=3), TREE), x) == 2048


def test_tree_structure_puts_global_ranks_on_nodes():
    x, group = noise(4, 50), ProcessGroup([2, 3, 4, 5], env=TREE)
    result = reduced(group, x, "sum", [[0, 2, 4], [1, 3, 5]])
    assert result.tolist() == ((x[0] + x[2]) + (x[1] + x[3])).tolist()
    assert reduced(group, x).tolist() == in_order(x, [3, 2, 1, 0])
    with pytest.raises(MslError, match="each of 2-5 once"):
        reduced(group, x, "sum", [[2, 3], [4]])
    with pytest.raises(MslError, match="does not fit"):
        reduced(group_on(machine(range(4))), x, "sum", [[0, 1], [2, 3]])


def test_reduce_scatter_has_its_own_tuning():
    group = group_on(machine(range(8), nodes=4))
    reduced(group, noise(32, 64))
    assert group.last_call.algorithm == "Tree"
    group.reduce_scatter([], noise(32, 64))
    assert group.last_call.algorithm == "Ring"


@pytest.mark.parametrize("count", [1, 193, 2049, 40011])
def test_reduce_scatter_under_ll_reduces_the_last_elements_too(count):
    x, out = noise(3, 3 * count), []
    group_on(machine([0, 2, 1]), {"NCCL_PROTO": "LL"}).reduce_scatter(out, x)
    for rank, order in enumerate([[2, 1, 0], [0, 2, 1], [1, 0, 2]]):
        assert out[rank].tolist() == in_order(x, order, slice(rank * count, (rank + 1) * count))


@given(
    st.integers(1, 3),
    st.permutations(range(3)),
    st.sampled_from(["Ring", "Tree"]),
    st.sampled_from(["LL", "LL128", "Simple"]),
    st.sampled_from(TYPES),
    st.sampled_from([("sum", np.sum), ("prod", np.prod), ("min", np.min), ("MAX", np.max)]),
    st.integers(0, 30000),
)
def test_exact_data_gives_the_exact_result(nodes, order, algorithm, protocol, dtype, op, count):
    group = group_on(machine(order, nodes=nodes), {"NCCL_ALGO": algorithm, "NCCL_PROTO": protocol})
    x = np.random.default_rng(count).integers(1, 3, (3 * nodes, count))
    expected = op[1](x, axis=0).astype(element_type(dtype))
    assert reduced(group, x.astype(expected.dtype), op[0]).tobytes() == expected.tobytes()


def test_a_float_average_multiplies_first():
    group = ProcessGroup(range(3))
    assert reduced(group, np.array([[1], [0], [0]], element_type("bfloat16")), "avg") == 0.333984375
    assert reduced(ProcessGroup(range(2)), np.full((2, 1), 60000, np.float16), "avg") == 60000


def test_an_integer_average_divides_the_wrapped_sum_toward_zero():
    x = np.array([[-7, 7, 127, -128], [0, 0, 3, 0], [0, 0, 0, 0]], np.int8)
    assert reduced(ProcessGroup(range(3)), x, "avg").tolist() == [-2, 2, -42, -42]
    large = np.array([[2**64 - 2], [0]], np.uint64)
    assert reduced(ProcessGroup(range(2)), large, "avg").tolist() == [2**63 - 1]


def test_min_and_max_ignore_a_single_nan_and_order_zeros():
    x = np.array([[np.nan, 1, np.nan, 0.0], [2, np.nan, np.nan, -0.0]], np.float32)
    assert str(reduced(ProcessGroup([0, 1]), x, "min").tolist()) == "[2.0, 1.0, nan, -0.0]"
    assert str(reduced(ProcessGroup([0, 1]), x, "max").tolist()) == "[2.0, 1.0, nan, 0.0]"


def test_a_group_of_one_copies():
    group, x = ProcessGroup([5]), np.arange(3.0)
    scattered, gathered, exchanged = [], [], []
    group.reduce_scatter(scattered, [[x]], "avg")
    group.all_gather(gathered, [x])
    group.all_to_all(exchanged, [[x]])
    for result in reduced(group, [x], "avg"), scattered[0], gathered[0][0], exchanged[0][0]:
        assert result.tolist() == [0, 1, 2] and not np.shares_memory(result, x)
    assert group.last_call.algorithm == "Copy"


@pytest.mark.parametrize("value", [np.int64(2**62 + 1), np.float64(0.1), np.True_, 1j])
def test_all_to_all_keeps_every_bit_of_uneven_blocks(value):
    lists = [[np.full(2 * j + r, value) for r in range(2)] for j in range(2)]
    out = [None, None]
    ProcessGroup([0, 1]).all_to_all(out, lists)
    assert [[b.tobytes() for b in row] for row in out] == [
        [row[r].tobytes() for row in lists] for r in range(2)
    ]


def test_all_to_all_may_overwrite_its_input():
    group, x = ProcessGroup(range(3)), np.arange(9).reshape(3, 3)
    group.all_to_all(x, x)
    assert x.tolist() == [[0, 3, 6], [1, 4, 7], [2, 5, 8]] and group.last_call.inplace


def test_all_gather_fills_lists_joined_arrays_and_empty_places():
    tensors = [np.full((1, 2), rank) for rank in range(3)]
    out = [[np.empty((1, 2), int) for _ in range(3)], np.empty((3, 1, 2), int), None]
    first = out[0][1]
    ProcessGroup(range(3)).all_gather(out, tensors)
    assert np.array(out).tolist() == [np.array(tensors).tolist()] * 3 and out[0][1] is first


def test_arrays_are_flattened_in_c_order_whatever_their_layout():
    x, group = noise(4, 1000), ProcessGroup(range(4))
    tensors = [np.asfortranarray(row.reshape(20, 50)) for row in x]
    tensors[1] = tensors[1].astype(">f4")
    group.all_reduce(tensors)
    assert [tensor.ravel().tolist() for tensor in tensors] == [reduced(group, x).tolist()] * 4


ONE, TWO = np.ones(1), np.ones(2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda g, a: g.all_reduce([a]), "tensors has 1 item; give one for each of 2 ranks"),
        (lambda g, a: g.all_reduce([a, ONE]), r"tensors\[1\] is 1 of float64, but tensors\[0\]"),
        (lambda g, a: g.all_reduce([a, TWO.astype("f4")]), "2 of float32"),
        (lambda g, a: g.all_reduce([a, [1.0, 2.0]]), r"tensors\[1\] must be an array to fill"),
        (lambda g, a: g.all_reduce([a, np.broadcast_to(ONE, 2)]), "read-only"),
        (lambda g, a: g.all_reduce([a, None]), "must be an array of numbers, not None"),
        (lambda g, a: g.all_reduce([a, a], "xor"), "unknown operator"),
        (lambda g, a: g.all_reduce([a > 0, a > 0]), "cannot reduce elements of bool"),
        (lambda g, a: g.reduce_scatter([a, ONE], [[TWO] * 2] * 2), "but the result is 2 of"),
        (lambda g, a: g.reduce_scatter((a, a), [[TWO] * 2] * 2), "repeats an array"),
        (lambda g, a: g.reduce_scatter([], [np.ones(3)] * 2), "do not divide into 2 blocks"),
        (lambda g, a: g.all_gather([[a, None], [ONE, None]], [TWO] * 2), r"out\[1\]\[0\] is 1"),
        (lambda g, a: ProcessGroup([0, 0]), "each once"),
        (lambda g, a: ProcessGroup([0, 1], machine=machine(range(4))), "has 4 ranks, not the 2"),
        (lambda g, a: ProcessGroup([0, 1], machine=8), "from_topology"),
    ],
)
def test_a_bad_call_is_refused_and_writes_nothing(call, message):
    array = np.array([5.0, 6.0])
    with pytest.raises(MslError, match=message):
        call(ProcessGroup([0, 1]), array)
    assert array.tolist() == [5, 6]


@pytest.mark.parametrize(
    "rows",
    [
        lambda: [[np.zeros(1)] * 2 for _ in range(2)],
        lambda: [[np.zeros(1)] * 2] * 2,
        lambda: [[None] * 2] * 2,
        lambda: [np.zeros((2, 1))] * 2,
    ],
)
def test_outputs_that_repeat_an_array_or_a_list_each_get_their_own_result(rows):
    group, lists = ProcessGroup([0, 1]), [[ONE, 2 * ONE], [3 * ONE, 4 * ONE]]
    group.all_gather(gathered := rows(), lists[0])
    group.all_to_all(exchanged := rows(), lists)
    group.reduce_scatter(summed := [np.zeros(1)] * 2, lists)
    assert np.ravel(gathered).tolist() == [1, 2, 1, 2]
    assert np.ravel(exchanged).tolist() == [1, 3, 2, 4]
    assert np.ravel(summed).tolist() == [4, 6]


def test_the_list_of_inputs_can_take_the_results():
    group, tensors, lists = ProcessGroup([0, 1]), [ONE, 2 * ONE], [[ONE, ONE], [ONE, 2 * ONE]]
    group.all_gather(tensors, tensors)
    group.reduce_scatter(lists, lists)
    group.all_reduce(scalars := [ONE.sum(), TWO.sum()])
    assert np.array(tensors).tolist() == [[[1], [2]]] * 2
    assert (np.array(lists).tolist(), scalars, ONE.tolist()) == ([[2], [3]], [3, 3], [1])


def test_torch_tensors_give_the_bits_of_arrays():
    torch = pytest.importorskip("torch")
    x, group = noise(4, 1000, "bfloat16"), ProcessGroup(range(4))
    tensors = [torch.tensor(row.astype("f4"), dtype=torch.bfloat16) for row in x]
    scattered = []
    group.reduce_scatter(scattered, tensors)
    assert [(part.dtype, len(part)) for part in scattered] == [(torch.bfloat16, 250)] * 4
    group.all_reduce(tensors, torch.distributed.ReduceOp(torch.distributed.ReduceOp.SUM))
    group.all_reduce(tensors, torch.distributed.ReduceOp.MAX)
    assert tensors[3].tolist() == reduced(group, x).astype("f4").tolist()


def test_the_emulator_runs_without_torch():
    program = (
        "import sys; sys.modules['torch'] = None\n"
        "import numpy, msl.emulator\n"
        "x = numpy.ones((2, 1)); msl.emulator.ProcessGroup([0, 1]).all_reduce(x); print(x[1, 0])"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "2.0\n"
