"""Proves the result of a wide schedule with arrays, a wave of independent steps at a time.

A value is one input index summed over a set of ranks, as in `ir/values.py`. Here it is a machine
integer: the number of its set, above the index. Set r is rank r alone, and set `ranks` is all.
"""

from itertools import pairwise, starmap
from operator import and_, or_

import numpy as np

from msl.backends.msccl.verifier.accesses import OperandSlots
from msl.backends.msccl.verifier.deadlock import Execution
from msl.ir.collectives import (
    INPUT,
    OUTPUT,
    AllGather,
    AllReduce,
    AllToAll,
    Collective,
    ReduceScatter,
)
from msl.ir.columns import Ints, changes, consecutive, filled, ints, offsets, sort_order
from msl.ir.schedule import ADD, READS_SRC, RECEIVES, SENDS, WRITES_DST
from msl.ir.slots import Slots
from msl.ir.values import INDEX_BITS

_SUMMING, _GATHERING = (AllReduce, ReduceScatter), (AllGather, AllToAll)
_ADDS = READS_SRC & RECEIVES | (np.arange(len(READS_SRC)) == ADD)
_UNWRITTEN = -1
_INDEX = (1 << INDEX_BITS) - 1
_MIN_STEPS_PER_BATCH = 48
"""With fewer on average, executing one step at a time is quicker."""


class _RankSets:
    """The sets of ranks that sums have covered so far, each with a bit for every rank."""

    def __init__(self, ranks: int) -> None:
        self._ranks, self._all = ranks, (1 << ranks) - 1
        self._sets = [*(1 << rank for rank in range(ranks)), self._all]

    def add(self, left: Ints, right: Ints) -> Ints | None:
        """The sums of two columns of values; None if any mixes indices or repeats a rank."""
        if ((left ^ right) & _INDEX).any():
            return None
        left_set, right_set = left >> INDEX_BITS, right >> INDEX_BITS
        is_new = changes(left_set, right_set)
        sets = self._sets
        ones = [sets[number] for number in left_set[is_new].tolist()]
        others = [sets[number] for number in right_set[is_new].tolist()]
        if any(map(and_, ones, others)):
            return None
        unions = list(map(or_, ones, others))
        numbers = np.arange(len(sets), len(sets) + len(unions))
        if self._all in unions:
            numbers[[union == self._all for union in unions]] = self._ranks
        sets += unions
        total: Ints = numbers[np.cumsum(is_new) - 1] << INDEX_BITS | left & _INDEX
        return total


def proves_result(execution: Execution, operands: OperandSlots, slots: Slots) -> bool:
    """Whether a call without races is seen to read only what is written, and to end right.

    False says nothing: the schedule may be too narrow, or its collective or its sums unusual.
    """
    collective = slots.collective
    if not execution.waves or type(collective) not in (*_SUMMING, *_GATHERING):
        return False
    memory = _run(execution, operands, slots)
    if memory is None:
        return False
    outputs = slots.start[OUTPUT][:, None] + np.arange(collective.size(0, OUTPUT))
    return bool((memory[outputs] == _expected_outputs(collective)).all())


def _expected_outputs(collective: Collective) -> Ints:
    """A row for each rank, or one that stands for all."""
    ranks, block = collective.ranks, collective.chunk_factor
    rank_sets = ints([ranks]) if isinstance(collective, _SUMMING) else np.arange(ranks)
    first = (rank_sets[:, None] << INDEX_BITS | np.arange(block)).ravel()
    has_block_for_rank = isinstance(collective, ReduceScatter | AllToAll)
    expected: Ints = first + block * np.arange(ranks if has_block_for_rank else 1)[:, None]
    return expected


def _batches(execution: Execution, operands: OperandSlots) -> tuple[Ints, Ints]:
    """The steps that move data, in batches of independent sums or copies; and the batches' bounds.

    An operation after the last wave is a wave of its own, and a run of `re` takes a batch a step.
    """
    operations, kind = execution.operations, execution.schedule.steps.type
    sizes = ints([len(wave) for wave in execution.waves])
    sizes = np.append(sizes, filled(len(operations) - int(sizes.sum()), 1))
    step = np.flatnonzero(operands.count > 0)
    op = operations.of_step[step]
    wave = np.repeat(np.arange(len(sizes)), sizes)[execution.time[op]]
    keys = wave, step - operations.first_step[op], _ADDS[kind[step]]
    order = sort_order(*keys)
    starts = np.flatnonzero(changes(*(key[order] for key in keys)))
    return step[order], np.append(starts, len(step))


def _run(execution: Execution, operands: OperandSlots, slots: Slots) -> Ints | None:
    """The slots after the call, followed by room for each message; None if it cannot be told."""
    operations, collective = execution.operations, slots.collective
    steps, bounds = _batches(execution, operands)
    if len(steps) < _MIN_STEPS_PER_BATCH * (len(bounds) - 1):
        return None
    message = slots.total + offsets(operations.count * SENDS[operations.type])
    memory = filled(int(message[-1]), _UNWRITTEN)
    index, rank = np.arange(collective.size(0, INPUT)), np.arange(collective.ranks)[:, None]
    memory[slots.start[INPUT][rank] + index] = rank << INDEX_BITS | index
    rank_sets = _RankSets(collective.ranks)

    # A sum reads `first` and `second`, and a copy only `first`. A step that only stores or only
    # sends writes that one place twice.
    kind, op = execution.schedule.steps.type[steps], operations.of_step[steps]
    src, dst = operands.src[steps], operands.dst[steps]
    received, sent = message[execution.sender[op]], message[op]
    first, second = np.where(READS_SRC[kind], src, received), np.where(kind == ADD, dst, received)
    stored, sent = np.where(WRITES_DST[kind], dst, sent), np.where(SENDS[kind], sent, dst)
    del op, src, dst, received
    count = operands.count[steps]
    has_ranges = count.max(initial=0) > 1
    for batch in starmap(slice, pairwise(bounds.tolist())):
        places = [column[batch] for column in (first, second, stored, sent)]
        if has_ranges and count[batch].max() > 1:
            within = consecutive(0, count[batch])
            places = [np.repeat(place, count[batch]) + within for place in places]
        values = memory[places[0]]
        if values.min() == _UNWRITTEN:
            return None
        if _ADDS[kind[batch.start]]:
            other = memory[places[1]]
            if other.min() == _UNWRITTEN or (total := rank_sets.add(values, other)) is None:
                return None
            values = total
        memory[places[2]] = memory[places[3]] = values
    return memory
