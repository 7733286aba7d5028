"""A small file in a one-sided format that msl has no back end for, given as its Dataflow."""

import numpy as np

from msl import AllReduce
from msl.backends.executable import Executable, Resources, Signature
from msl.backends.target import Target
from msl.diagnostics import Site
from msl.ir import dataflow as flow
from msl.ir.collectives import INPUT, OUTPUT, SCRATCH
from msl.ir.columns import filled, ints
from msl.ir.trace import FileSites

RANKS, ROWS = 10, 2
ALL_INPUTS = [(rank, INPUT, 0) for rank in range(RANKS)]
ALL_OUTPUTS = [(rank, OUTPUT, 0) for rank in range(RANKS)]
SECOND_ROWS = [(rank, INPUT, 1) for rank in range(RANKS)]

# Rank 0 reduces the first row for everyone. Rank 1 reduces the second, and passes it to rank 0.
OPERATIONS = [  # rank, threadblock id, label, sources, destinations
    (0, 0, "wait", [], []),
    (0, 0, "read_reduce_and_send_to_all", ALL_INPUTS, ALL_OUTPUTS),
    (0, 0, "sem_release", [], []),
    (0, 0, "barrier", [], []),
    (0, 1, "sem_acquire", [], []),
    (0, 1, "unpack", [(0, SCRATCH, 1)], [(rank, OUTPUT, 1) for rank in range(RANKS)]),
    (0, 1, "barrier", [], []),
    (1, 0, "signal", [], []),
    (1, 0, "read_reduce", SECOND_ROWS, [(1, SCRATCH, 1)]),
    (1, 0, "put_packet", [(1, SCRATCH, 1)], [(0, SCRATCH, 1)]),
]
EDGES = [
    (7, 0, "signal"),
    (2, 4, "semaphore"),
    (9, 5, "packet"),
    (5, 3, "barrier"),
    *((n, n + 1, "program order") for n in (0, 1, 2, 4, 5, 7, 8)),
]


class OneSidedFile(Executable):
    """An allreduce of one chunk of two rows."""

    signature = Signature("allreduce", RANKS, (False,), 0, None, 1)
    resources = Resources("LL", 2, 1, 1)
    site = Site("plan.json")
    # Neither the viewer nor the simulator may need these.
    text = listing = note = accepted_by = on_target = why_not_selected = None

    def __init__(self):
        super().__init__("plan.json", Target(name="one-sided", library="a test"))

    def verify(self):
        return ()

    def hazards(self, topology):
        return []

    def dataflow(self, inplace=None, chunk_bytes=None):
        blocks = [(0, 0), (0, 1), *((rank, 0) for rank in range(1, RANKS))]
        labels = tuple(dict.fromkeys(label for _, _, label, _, _ in OPERATIONS))
        block = ints([blocks.index(operation[:2]) for operation in OPERATIONS])
        rows = np.arange(len(OPERATIONS))
        operations = flow.OperationTable(
            rank=ints([operation[0] for operation in OPERATIONS]),
            threadblock=block,
            step=rows - np.searchsorted(block, block),
            label=ints([labels.index(operation[2]) for operation in OPERATIONS]),
            count=ints([1 if operation[3] else 0 for operation in OPERATIONS]),
            summation=filled(len(rows), flow.IN_ORDER),
            statement=rows,
            forwarding_statement=filled(len(rows), -1),
        )
        operands = [
            (row, writes, *place)
            for row, (*_, sources, destinations) in enumerate(OPERATIONS)
            for writes, places in ((False, sources), (True, destinations))
            for place in places
        ]
        edges = [(*ends, flow.EDGE_KINDS.index(kind), False) for *ends, kind in EDGES]
        edge_table = flow.EdgeTable(*_columns(edges))
        return flow.Dataflow(
            name="two rows",
            collective_label="allreduce",
            threadblocks=flow.ThreadblockTable(*_columns(blocks)),
            descriptions=[""] * len(blocks),
            operations=operations,
            operands=flow.OperandTable(*_columns(operands)),
            edges=edge_table,
            order=flow.topological_order(len(rows), edge_table),
            labels=labels,
            sites=FileSites("plan.json", rows + 10),
            has_script_sites=False,
            collective=AllReduce(RANKS, 1, inplace=False),
            scratch_rows=filled(RANKS, ROWS),
            rows_per_chunk=ROWS,
        )


def _columns(rows):
    return [np.array(column) for column in zip(*rows, strict=True)]
