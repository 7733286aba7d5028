"""Programs of known shapes for the scheduler's tests, and a compile that the interpreter checks."""

from itertools import permutations

from msl import (
    AllGather,
    AllReduce,
    AllToAll,
    Buffer,
    Program,
    chunk,
    compile_program,
    fully_connected,
)
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import explain

IN, OUT = Buffer.input, Buffer.output
TARGETS = "msccl", "azure", "rccl"


def program(collective, instances=1, protocol="Simple", **options):
    topology = fully_connected(collective.ranks)
    return Program("test", topology, collective, instances, protocol, **options)


def sound(built, target="msccl", *, every_size=True, expected=None, **options):
    """Compiles, has the interpreter confirm the file, and returns the result and its figures."""
    compiled = compile_program(built, target=target, **options)
    found = explain(
        compiled.xml, target, every_size=every_size, expected=expected, runs=1, ll_send_rule=True
    )
    assert found == []
    return compiled, measure(compiled.xml)


def codes(compiled):
    return [warning.code for warning in compiled.warnings]


def ring_allreduce(
    ranks, *, width=1, laps=1, instances=1, protocol="Simple", hints=None, **options
):
    """Each rank starts `laps` ranges of `width` chunks round the ring."""
    hints = hints or {}
    collective = AllReduce(ranks, ranks * width * laps, inplace=True)
    with program(collective, instances, protocol, **options) as built:
        for number in range(ranks * laps):
            c = chunk(number % ranks, IN, number * width, width)
            for _ in range(ranks - 1):
                c = chunk((c.rank + 1) % ranks, IN, c.index, width).reduce(c, **hints)
            for _ in range(ranks - 1):
                c = c.copy((c.rank + 1) % ranks, **hints)
    return built


def exchange(width, protocol="Simple", instances=1):
    """Two ranks that each send, and then receive, in one threadblock."""
    with program(AllGather(2, width, inplace=True), instances, protocol) as built:
        for rank in range(2):
            chunk(rank, IN, 0, width).copy(1 - rank, sendtb=0, recvtb=0)
    return built


def direct_alltoall(ranks, factor=1, instances=1, reverse=False):
    """Chunk by chunk. With `reverse` they arrive backwards, so that none can be merged."""
    with program(AllToAll(ranks, factor), instances) as built:
        for rank in range(ranks):
            chunk(rank, IN, rank * factor, factor).copy(rank, OUT)
        for src, dst in permutations(range(ranks), 2):
            for k in range(factor):
                c = chunk(src, IN, dst * factor + k)
                if reverse:
                    c = c.copy(dst, ("from", src), factor - 1 - k)
                c.copy(dst, OUT, src * factor + k)
    return built


def one_shot_allreduce(ranks, protocol="Simple", **options):
    with program(AllReduce(ranks, inplace=True), 1, protocol, **options) as built:
        pairs = permutations(range(ranks), 2)
        for received in [chunk(src, IN, 0).copy(dst, "received") for src, dst in pairs]:
            chunk(received.rank, IN, 0).reduce(received)
    return built


def hierarchical_allreduce(gpus, instances, **options):
    """Rings inside two nodes, and an exchange between them, chunk by chunk."""
    with program(AllReduce(2 * gpus, 2 * gpus, inplace=True), instances, **options) as built:
        for index in range(2 * gpus):
            owner, sums = index // 2, []
            for first in 0, gpus:
                c = chunk(first + (owner + 1) % gpus, IN, index)
                for hop in range(2, gpus + 1):
                    c = chunk(first + (owner + hop) % gpus, IN, index).reduce(c)
                sums.append(c)
            here, there = sums if index % 2 else sums[::-1]
            here.reduce(there).copy(there.rank)
            for c in sums:
                for _ in range(gpus - 1):
                    c = c.copy(c.rank // gpus * gpus + (c.rank + 1) % gpus)
    return built
