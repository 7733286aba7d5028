"""A numeric oracle that runs XML text a piece at a time, as the kernels do.

It imports nothing from msl, and is for sums in files that do not hang or race.
"""

from collections import defaultdict, deque

import numpy as np

from tools.oracle.xml_loader import RECEIVES, SENDS, Algorithm

THREADS = {
    "msccl": {"Simple": 544, "LL": 512, "LL128": 640},
    "azure": {"Simple": 544, "LL": 640, "LL128": 640},
    "rccl": {"Simple": 256, "LL": 256, "LL128": 256},
}


def run_in_pieces(xml, target, inputs, inplace, threads=None):
    """Each rank's output, for an allreduce, a reduce, a reduce-scatter or a custom collective."""
    algorithm = Algorithm(xml, target)
    dtype, chunk = inputs[0].dtype, inputs[0].size // algorithm.input_chunks
    payload = algorithm.runtime.piece_bytes[algorithm.protocol] // dtype.itemsize
    is_chain = (algorithm.protocol, algorithm.collective) == ("Simple", "reduce")
    per_piece = min(71, max(1, payload // (4 if is_chain else 1) // chunk))
    threads = threads or THREADS[target][algorithm.protocol]
    memory = [_buffers(algorithm, r, data, chunk, inplace) for r, data in enumerate(inputs)]

    def add(a, b):
        with np.errstate(all="ignore"):
            total = a + b
        clamps = target == "msccl" and dtype == np.float16
        return np.fmin(np.fmax(total, dtype.type(-65504)), dtype.type(65504)) if clamps else total

    def reduce_run(old, sources):
        is_regrouped = algorithm.protocol == "Simple" and target != "rccl" and old.size >= threads
        total, *others = [*sources, old][:16] if is_regrouped else [old, *sources]
        for operand in others:
            total = add(total, operand)
        return total

    def threadblock(block, columns, fifos, published):
        for operation in block.operations:
            for other, counter in operation.waits:
                while published[block.rank, other] < counter:
                    yield
            for first in range(0, operation.count, per_piece):
                rows = np.arange(first, min(first + per_piece, operation.count))
                held = memory[block.rank]
                sources = [held[name][at + rows, columns] for name, at in operation.sources]
                target_buffer, offset = operation.destination or (None, None)
                if operation.type in RECEIVES:
                    while not fifos[block.incoming]:
                        yield
                    value = fifos[block.incoming].popleft()
                    value = add(sources[0], value) if sources else value
                elif operation.type == "re":
                    value = reduce_run(held[target_buffer][offset + rows, columns], sources)
                else:
                    value = sources[0]
                if target_buffer:
                    held[target_buffer][offset + rows, columns] = value
                if operation.type in SENDS:
                    fifos[block.outgoing].append(value)
            if operation.publishes:
                published[block.rank, block.id] = operation.counter

    for start in range(0, chunk, payload):
        state = slice(start, start + payload), defaultdict(deque), defaultdict(lambda: -1)
        running = [threadblock(block, *state) for block in algorithm.threadblocks]
        while running:
            running = [block for block in running if next(block, "ended") != "ended"]
    return [buffers["o"].ravel() for buffers in memory]


def _buffers(algorithm, rank, data, chunk, inplace):
    places = [
        place.offset + operation.count
        for block in algorithm.threadblocks
        for operation in block.operations
        for place in operation.operands
        if place.buffer == "s" and block.rank == rank
    ]
    given, chunks = data.copy().reshape(-1, chunk), algorithm.output_chunks
    first = rank * chunks if algorithm.collective == "reducescatter" else 0
    output = given[first : first + chunks] if inplace else np.zeros((chunks, chunk), data.dtype)
    return {"i": given, "o": output, "s": np.zeros((max(places, default=0), chunk), data.dtype)}
