"""A Dataflow with remote operands, rows and a kernel of its own, such as no MSCCL XML file has."""

from itertools import chain

import numpy as np
import pytest

from msl import AllReduce, MslError
from msl.backends.kernel import Stretch
from msl.backends.mscclpp.kernel import PlanKernel
from msl.distributed.rounds import rounds_of
from msl.emulator.calls import PreparedFile, runnable_size
from msl.emulator.interpreter import ArrayMemory, NumpyArithmetic
from msl.emulator.numerics import bits, element_type
from msl.ir import dataflow as flow
from msl.ir.collectives import INPUT
from msl.ir.columns import filled, ints
from msl.loader.sources import load_executable
from tests.emulator.library_cases import compiled

RANKS = 3


def one_shot(summation):
    """An in-place allreduce in which rank r sums the r-th slice of all inputs into all of them.

    A row is 16 bytes, and the slices are as even as that allows.
    """
    file = load_executable(compiled("allreduce_ring", RANKS))
    dataflow = file.dataflow(True)

    def dataflow_at(inplace, chunk_bytes=None):
        rows_per_chunk = (chunk_bytes or 16) // 16
        rows = RANKS * rows_per_chunk
        bounds = ints([0, rows // 2, rows - 1, rows])
        ranks, unset = np.arange(RANKS), filled(RANKS, -1)
        dataflow.collective = AllReduce(RANKS, RANKS, inplace=True)
        dataflow.rows_per_chunk, dataflow.order = rows_per_chunk, ranks
        dataflow.operations = flow.OperationTable(
            ranks, ranks, 0 * ranks, unset, np.diff(bounds), filled(RANKS, summation), unset, unset
        )
        operation = np.repeat(ranks, 2 * RANKS)
        writes = np.tile(np.arange(2 * RANKS) >= RANKS, RANKS)
        owner, buffer = np.tile(ranks, 2 * RANKS), filled(len(operation), INPUT)
        dataflow.operands = flow.OperandTable(operation, writes, owner, buffer, bounds[operation])
        return dataflow

    file.dataflow, file.kernel = dataflow_at, PlanKernel(alignment=16)
    return PreparedFile(file, inplace=True)


def run_in_rounds(file, inputs):
    """As `mslc run` does: each rank sees its own memory alone, and the messages that it is due."""
    chunk_bytes = inputs[0].nbytes // RANKS
    listing, call = file.listing(chunk_bytes), file.call(inputs[0].dtype, chunk_bytes, "sum")
    buffers = [array.reshape(-1, 16 // array.itemsize).copy() for array in inputs]
    in_flight = {}

    def process(rank):
        memory = ArrayMemory({rank: [buffers[rank]]}, Stretch(0, 0), NumpyArithmetic(call))
        messages = {}
        for turn in rounds_of(listing, rank):
            flow.interpret(turn.work, memory, messages)
            for number, _ in chain(*turn.outgoing.values()):
                in_flight[number] = messages.pop(number).copy()
            for number, _ in chain(*turn.incoming.values()):
                while number not in in_flight:
                    yield True
                messages[number] = in_flight.pop(number)

    processes = [process(rank) for rank in range(RANKS)]
    for _ in range(10):
        processes = [each for each in processes if next(each, False)]
    assert not processes
    return [buffer.ravel() for buffer in buffers]


@pytest.mark.parametrize("elements", [12, 36, 1200])
def test_remote_operands_give_the_same_bits_in_one_process_and_as_messages(elements):
    inputs = list(np.random.default_rng(0).standard_normal((RANKS, elements), np.float32))
    file, wanted = one_shot(flow.IN_ORDER), bits(inputs[0] + inputs[1] + inputs[2]).tolist()
    for output in *file.execute(inputs), *run_in_rounds(file, inputs):
        assert bits(output).tolist() == wanted


@pytest.mark.parametrize(("summation", "sign"), [(flow.IN_ORDER, True), (flow.FROM_ZERO, False)])
def test_a_sum_from_zero_loses_the_sign_of_zero(summation, sign):
    outputs = one_shot(summation).execute([np.full(12, -0.0, np.float32)] * RANKS)
    assert set(np.signbit(outputs).flat) == {sign}


@pytest.mark.parametrize(
    ("dtype", "large", "limit"), [("float16", 6e4, 65504), ("bfloat16", 3e38, np.inf)]
)
def test_16_bit_sums_are_clamped_except_in_a_switch(dtype, large, limit):
    given = np.resize(np.float32([large, np.nan, 1]), 24).astype(element_type(dtype))
    clamped = one_shot(flow.IN_ORDER).execute([given, given, given * 0])[0]
    assert clamped[:3].astype(np.float32).tolist() == [limit, -limit, 2]
    plain = one_shot(flow.UNCLAMPED).execute([given] * RANKS)[0].astype(np.float32)
    assert np.array_equal(plain[:3], [np.inf, np.nan, 3], equal_nan=True)


def test_the_kernel_says_which_calls_it_runs():
    file = one_shot(flow.IN_ORDER)
    for array, op, words in [
        (np.ones(12, np.int64), "sum", "does not run the type int64; use float16, bfloat16"),
        (np.ones(12, np.float32), "max", "does not run the operator max; use sum"),
        (np.ones(6, np.float32), "sum", "a multiple of 16 bytes, but this call's have 8"),
    ]:
        with pytest.raises(MslError, match=words):
            file.execute([array] * RANKS, op)
    assert runnable_size(file.executable, element_type("float32"), 120)[0] == 96
