import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import Buffer, Custom, MslError, SendRecv, chunk, compile_program
from msl.emulator.calls import PreparedFile
from msl.emulator.emulation import emulate
from msl.emulator.numerics import OPERATORS, TYPES, differing, element_type
from msl.loader.sources import load_executable
from tests.emulator.library_cases import NAMES, compiled, whole_library
from tests.emulator.pieces import run_in_pieces
from tests.support.building import exchange, one_shot_allreduce, program
from tests.support.handmade import block, local, step, swap_and_add, two_ranks
from tools.oracle.programs import random_program

REDUCING = [name for name in NAMES if "reduce" in name]


def normal(ranks, elements, dtype="float32", seed=0):
    data = np.random.default_rng(seed).standard_normal((ranks, elements), np.float32)
    return list(data.astype(element_type(dtype)))


@pytest.fixture
def saved(tmp_path):
    def save(xml):
        (path := tmp_path / "file.xml").write_text(xml)
        return path

    return save


@pytest.fixture(scope="module")
def library():
    return whole_library(6)


def by_numpy(name, inputs):
    total, ranks = np.sum(inputs, axis=0), range(len(inputs))
    blocks, nothing = np.reshape(inputs, (len(inputs), len(inputs), -1)), [[]] * (len(inputs) - 1)
    return {
        "allreduce": [total for _ in ranks],
        "allgather": [np.ravel(inputs) for _ in ranks],
        "alltoall": [blocks[:, rank].ravel() for rank in ranks],
        "broadcast": [inputs[0] for _ in ranks],
        "reduce_scatter": np.split(total, len(inputs)),
        "reduce": [total, *nothing],
        "gather": [np.ravel(inputs), *nothing],
        "scatter": list(blocks[0]),
        "sendrecv": [inputs[rank - 1] for rank in ranks],
    }["reduce_scatter" if name.startswith("reduce_scatter") else name.partition("_")[0]]


@pytest.mark.parametrize("name", NAMES)
def test_every_library_algorithm_is_right_on_every_type(library, name):
    inputs = list(np.random.default_rng(1).integers(-99, 99, (6, 144)))
    plain = compiled(name, 6, target="rccl") if name == "gather_direct" else library[name]
    for found, wanted in zip(emulate(plain, inputs).outputs, by_numpy(name, inputs), strict=True):
        assert found[: len(wanted)].tolist() == list(wanted)
    for dtype in TYPES:
        for op in OPERATORS if name in REDUCING else ["sum"]:
            emulation = emulate(library[name], dtype=dtype, op=op, count=72)
            assert emulation.ok, (dtype, op, emulation.diagnostics)
            rounds = name in REDUCING and "float" in dtype and op in ("sum", "prod")
            assert (0 < emulation.max_ulps < 5) if rounds else emulation.max_ulps == 0


@pytest.mark.parametrize("name", REDUCING)
@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_the_bits_are_those_of_a_run_in_pieces(name, target):
    protocol = (
        "Simple" if "allpairs" in name else random.Random(name + target).choice(["Simple", "LL"])
    )
    built = compiled(name, 4, protocol, target)
    loaded = load_executable(built)
    for elements in 543, 544, 8200:
        inputs = normal(4, loaded.schedule.chunks_per_loop * elements)
        wanted = run_in_pieces(built.xml, target, inputs, loaded.schedule.inplace)
        for ours, theirs in zip(
            PreparedFile(loaded, loaded.schedule.inplace).execute(inputs), wanted, strict=True
        ):
            assert not differing(ours, theirs[: ours.size]).any()


@settings(max_examples=25)
@given(seed=st.integers(0, 1 << 30))
def test_generated_programs_give_their_collective(seed):
    rng = random.Random(seed)
    case = random_program(rng, max_ranks=5)
    built = compile_program(case.program, target=rng.choice(case.targets))
    emulation = emulate(built, dtype=rng.choice(["int64", "float32"]), size=4096)
    assert emulation.ok, emulation.diagnostics


def gathering(sources, cnt=1, **header):
    """Each rank adds `sources` ranges of its input to the first, in one fused run."""
    steps = [step("re", f"i{n * cnt}", "i0", cnt) for n in range(1, sources + 1)]
    return local(block(*steps), chunks=(sources + 1) * cnt, **header)


def test_a_fused_run_adds_its_destination_last_in_large_pieces_only(saved):
    def order(*arguments, chunks=3, xml=None, **options):
        data = np.full((chunks, *arguments), 3, np.float32)
        data[: chunks // 3] = 2**24  # (d + 3) + 3 rounds up twice; 6 + d is exact
        first = emulate(saved(xml or gathering(2)), [data, data], **options).outputs[0]
        return np.where(first[: chunks // 3] == 2**24 + 6, "last", "first")

    assert set(order(543).flat) == {"first"}
    assert set(order(544).flat) == {"last"}
    assert set(order(288, threads=288).flat) == {"last"}
    assert set(order(160, xml=gathering(2, nthreads=128)).flat) == {"last"}
    assert set(order(159, xml=gathering(2, nthreads=128)).flat) == {"first"}
    assert set(order(272, chunks=6, xml=gathering(2, cnt=2)).flat) == {"last"}
    assert set(order(271, chunks=6, xml=gathering(2, cnt=2)).flat) == {"first"}
    assert set(order(5000, xml=gathering(2, proto="LL")).flat) == {"first"}
    [two_iterations] = order((2 << 20) // 4 + 543)
    assert (set(two_iterations[:-543]), set(two_iterations[-543:])) == ({"last"}, {"first"})


@pytest.mark.parametrize("target", ["msccl", "azure", "rccl"])
def test_the_last_iteration_may_be_grouped_differently(target):
    built = compile_program(one_shot_allreduce(3), target=target)
    inputs = normal(3, (2 << 20) // 4 + 100)
    emulation = emulate(built, inputs)
    for ours, theirs in zip(
        emulation.outputs, run_in_pieces(built.xml, target, inputs, True), strict=True
    ):
        assert not differing(ours, theirs).any()
    assert emulation.ok
    assert not emulation.ranks_agree


def test_a_run_of_sixteen_drops_its_destination_in_large_pieces(saved):
    path = saved(gathering(16))
    small, large = (emulate(path, [np.ones((17, n), np.int32)] * 2) for n in (543, 544))
    assert (set(small.outputs[0][0]), set(large.outputs[0][0])) == ({17}, {16})
    assert [d.code for d in small.diagnostics] == ["load"]
    assert [d.code for d in large.diagnostics] == ["load", "wrong-result"]


def test_a_run_that_overflows_the_kernel_has_no_result(saved):
    steps = [step("re", "i1", hasdep=int(n == 15)) for n in range(16)] + [step("re", "i1")] * 17
    xml = local(block(*steps), chunks=2)
    with pytest.raises(MslError, match="more than 15 give wrong sums"):
        emulate(saved(xml))


def test_half_sums_clamp_where_the_target_does(saved):
    path, inputs = saved(swap_and_add()), [np.float16([60000, -60000, np.inf, 1])] * 2
    clamped, plain = [65504, -65504, 65504, 2], [np.inf, -np.inf, np.inf, 2]
    for options, wanted in [
        ({"target": "msccl"}, clamped),
        ({"target": "msccl", "clamp_half": False}, plain),
        ({"target": "azure"}, plain),
        ({"target": "azure", "clamp_half": True}, clamped),
        ({"target": "rccl"}, plain),
    ]:
        emulation = emulate(path, inputs, **options)
        assert emulation.outputs[1].tolist() == wanted
        assert emulation.ok
        assert emulation.diagnose(emulation.outputs).kind == "identical"


def test_a_hang_depends_on_the_size(saved):
    xml = compile_program(exchange(3), max_bytes=1 << 20).xml
    path = saved(xml.replace(f'maxBytes="{(1 << 20) + 1}"', f'maxBytes="{1 << 30}"'))
    safe = emulate(path, size=6 << 20, dtype="int8")
    assert safe.ok
    assert [(d.code, d.severity) for d in safe.diagnostics] == [("deadlock", "warning")]
    with pytest.raises(MslError, match=r"(?s)a call of 6291462 B hangs.*safe size: 6291456 bytes"):
        emulate(path, size=(6 << 20) + 6, dtype="int8")


def test_a_race_has_no_result(saved):
    xml = two_ranks(block(step("s"), step("r", dst="s0"), talks=True), block(step("re", "s0")))
    with pytest.raises(MslError) as caught:
        emulate(saved(xml))
    assert caught.value.code == "race"


def test_a_wrong_file_is_run_and_its_mistake_named(saved):
    steps = step("s"), step("r", dst="s0"), step("re", "s0", hasdep=1), step("re", "s0")
    emulation = emulate(saved(two_ranks(block(*steps, talks=True))), size=400)
    symbolic, numeric = emulation.diagnostics
    assert not emulation.ok
    assert "more than once" in symbolic.message
    assert numeric.message == "200 of 200 elements are wrong beyond rounding"
    assert numeric.details[0] == "likely cause: the input of rank 1 is counted twice"
    assert "the fault is in what was emulated" in str(emulation.diagnose(emulation.outputs))


def test_inputs_are_left_alone_and_their_shape_is_kept():
    inputs = [np.arange(24.0).reshape(4, 6).T + rank for rank in range(3)]
    before = [array.copy() for array in inputs]
    outputs = PreparedFile(load_executable(compiled("allreduce_ring", 3)), True).execute(
        inputs, "max"
    )
    assert np.array_equal(inputs, before)
    assert np.array_equal(outputs, [before[2]] * 3)


def test_an_allgather_on_msccl_may_split_an_element():
    inputs = [np.float64([rank + 0.1]) for rank in range(2)]
    emulation = emulate(compiled("allgather_ring", 2, instances=4), inputs)
    assert (emulation.outputs[0].tolist(), emulation.diagnostics) == ([0.1, 1.1], ())
    with pytest.raises(MslError, match="1 element, does not divide into 4 chunks"):
        emulate(compiled("allgather_ring", 2, target="azure", instances=4), inputs)


def test_ranks_without_an_input_or_an_output():
    with program(SendRecv(2, pairs=[(1, 0)])) as built:
        chunk(1, Buffer.input, 0).copy(0, Buffer.output, 0)
    outputs = emulate(built, [None, np.int32([4, 5])], target="rccl").outputs
    assert [output.tolist() for output in outputs] == [[4, 5], []]


@pytest.mark.parametrize("name", ["gather_direct", "scatter_direct"])
def test_a_rooted_collective_that_became_custom_has_its_data_further_on(name):
    emulation = emulate(compiled(name, 3, inplace=True, root=1), size=36)
    assert (emulation.collective, emulation.ok) == ("custom", True)


def test_a_custom_collective_with_unequal_buffers():
    with program(Custom([2, 1], [[], [[(0, 1), (1, 0)], None, (0, 0)]])) as built:
        chunk(1, Buffer.input, 0).copy(1, Buffer.output, 0).reduce(chunk(0, Buffer.input, 1))
        chunk(0, Buffer.input, 0).copy(1, Buffer.output, 2)
    emulation = emulate(built, [[1, 2, 3, 4], [10, 20]])
    assert emulation.outputs[1][[0, 1, 4, 5]].tolist() == [13, 24, 1, 2]
    assert emulation.diagnose([None, np.array([13, 24, 77, 77, 1, 2])]).kind == "identical"
    assert emulation.diagnose([None, np.array([13, 24, 0, 0, 1, 3])]).wrong == 1


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([np.ones(2)], "got 1 input for 2 ranks"),
        ([np.ones(2), None], "rank 1 needs an input"),
        ([np.ones(2), np.ones(4)], "rank 1 is 4 of float64, but that of rank 0 calls for 2"),
        ([np.ones(2), np.ones(2, "f4")], "rank 1 is 2 of float32"),
        ([np.ones(3), np.ones(3)], "3 elements, does not divide into 2 chunks"),
        ([np.ones(2, complex)] * 2, "cannot reduce elements of complex128"),
        (5, "give a list"),
    ],
)
def test_bad_inputs_are_named(saved, inputs, words):
    with pytest.raises(MslError, match=words):
        emulate(saved(swap_and_add(2)), inputs)


@pytest.mark.parametrize("bounds", [(0, 100), (3 << 20, 1 << 27), (4100, 4200)])
def test_the_default_size_is_one_that_the_file_admits(saved, bounds):
    emulation = emulate(saved(swap_and_add(2, minBytes=bounds[0], maxBytes=bounds[1])), op="min")
    assert bounds[0] <= emulation.size < bounds[1]
    assert emulation.diagnostics == ()


def test_others_files_are_right_exactly_where_the_verifier_says(shared):
    paths = sorted((shared / "corpus" / "xml").rglob("*.xml*"), key=lambda p: (p.stat().st_size, p))
    for path in paths[:20]:
        try:
            emulation = emulate(path, size=1, dtype="int64")
        except MslError:
            assert load_executable(path).faults
            continue
        wrong = [d for d in emulation.diagnostics if d.code == "wrong-result"]
        assert len(wrong) in (0, 2), path
