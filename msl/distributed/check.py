"""What every rank does in a run: each trial against the backend's result, and the emulator's."""

import hashlib
import time
import zlib
from collections.abc import Sequence

import numpy as np
import torch
import torch.distributed as dist

from msl.diagnostics import bad_call, spans
from msl.distributed.executor import TensorArithmetic, execute_rank
from msl.distributed.group import Link, Tensor, as_bytes
from msl.distributed.rounds import rounds_of
from msl.distributed.trials import RunRow, Trial, fingerprint
from msl.emulator.contract import Contract, Inputs
from msl.emulator.interpreter import KernelCall, run_listing
from msl.emulator.numerics import Array, differing
from msl.emulator.samples import orderless_input, sample_input
from msl.ir import values
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS, blocks_in_size, bus_factor

_MAX_EMULATED_BYTES = 1 << 30
"""The limit on all ranks' buffers together, which rank 0 must hold to emulate a call."""
_REDUCING = "allreduce", "reduce", "reduce_scatter"
_OPERATORS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}


def check_trials(trials: Sequence[Trial], seed: int, link: Link) -> list[RunRow]:
    """Runs and checks each trial. Every rank must call this, and returns the same rows."""
    agenda = [(fingerprint(listing), call) for listing, call in trials], seed
    checksums = link.share([zlib.crc32(repr(agenda).encode())])
    if others := [rank for rank, theirs in enumerate(checksums) if theirs != checksums[0]]:
        problem = f"rank 0 was given another schedule or other options than rank {spans(others)}"
        raise bad_call("bad-argument", problem)
    return [_check(trial, seed, link) for trial in trials]


def _check(trial: Trial, seed: int, link: Link) -> RunRow:
    (listing, call), contract = trial, trial.listing.contract
    rounds = rounds_of(listing, link.rank)
    # The backend reduces in an order of its own, so it gets data for which order does not matter.
    reduces = contract.name in (*_REDUCING, "custom")
    given = _to_device(_input(trial, seed, link.rank, orderless=reduces), link)
    ours = _to_host(execute_rank(link, listing, rounds, call, given))
    wrong = _count_wrong(
        trial, link.rank, ours, _to_host(_backend_result(link, contract, call, given))
    )

    given = _to_device(_input(trial, seed, link.rank), link)
    is_emulated = listing.chunks_held * call.chunk_bytes <= _MAX_EMULATED_BYTES
    emulated = _emulated_digest(trial, seed) if is_emulated and link.rank == 0 else 0
    [[emulated], *_] = link.share([emulated])  # which also lets the ranks start together
    start = time.perf_counter_ns()
    ours = _to_host(execute_rank(link, listing, rounds, call, given))
    elapsed = time.perf_counter_ns() - start
    wrongs, times, digests = zip(*link.share([wrong, elapsed, _digest(ours)]), strict=True)
    same_bits = _digest(np.array(digests)) == emulated if is_emulated else None
    return _row(trial, max(times), sum(wrongs), same_bits)


def _input(trial: Trial, seed: int, rank: int, orderless: bool = False) -> Array:
    call, contract = trial.call, trial.listing.contract
    elements = contract.input_chunks[rank] * call.chunk_bytes // call.dtype.itemsize
    make = orderless_input if orderless else sample_input
    return make(seed, rank, contract.ranks, elements, call.dtype, call.op)


def _to_device(array: Array, link: Link) -> Tensor:
    return torch.from_numpy(array.view(np.uint8)).to(link.device)


def _to_host(data: Tensor) -> Array:
    return np.asarray(data.cpu().numpy())


def _count_wrong(trial: Trial, rank: int, ours: Array, theirs: Array) -> int:
    """Counts differing elements, in the chunks that the collective says something about."""
    call, wanted = trial.call, trial.listing.contract.outputs[rank]
    if not wanted:
        return 0
    is_free = np.array([value is None for value in wanted])
    ours = np.where(np.repeat(is_free, call.chunk_bytes), theirs, ours) if is_free.any() else ours
    return int(np.count_nonzero(differing(ours.view(call.dtype), theirs.view(call.dtype))))


def _emulated_digest(trial: Trial, seed: int) -> int:
    """The digest of the digests of all ranks' emulated outputs."""
    arrays = [_input(trial, seed, rank) for rank in range(trial.listing.contract.ranks)]
    inputs = Inputs(arrays, trial.call.chunk_bytes, arrays[0].shape)
    return _digest(np.array(list(map(_digest, run_listing(trial.listing, trial.call, inputs)))))


def _digest(array: Array) -> int:
    return int.from_bytes(hashlib.sha256(array.view(np.uint8).data).digest()[:7])


def _row(trial: Trial, nanoseconds: int, wrong: int, same_bits: bool | None) -> RunRow:
    name, ranks = trial.listing.contract.name, trial.listing.contract.ranks
    for_all = name in COUNTED_FOR_ALL_RANKS
    blocks = blocks_in_size(name, ranks)
    algbw = trial.size / max(1, nanoseconds)
    return RunRow(
        size=trial.size,
        count=trial.size // trial.call.dtype.itemsize // (ranks if for_all else 1),
        inplace=trial.listing.inplace,
        time_us=nanoseconds / 1000,
        algbw=algbw,
        busbw=algbw * blocks * bus_factor(name, ranks),
        wrong=wrong,
        same_bits=same_bits,
    )


def _backend_result(link: Link, contract: Contract, call: KernelCall, given: Tensor) -> Tensor:
    """What this rank should end with, for its input `given`; both are flat bytes."""
    name, ranks = contract.name, contract.ranks
    given = given.to(link.wire, copy=True)
    output = link.empty(len(contract.outputs[link.rank]) * call.chunk_bytes)
    root, is_root = link.members[contract.root or 0], link.rank == contract.root
    if name in _REDUCING:
        return _reduced(link, contract, call, given)
    if name == "allgather":
        link.collective(dist.all_gather, list(output.chunk(ranks)), given)
    elif name == "alltoall":
        link.collective(dist.all_to_all_single, output, given)
    elif name == "broadcast":
        link.collective(dist.broadcast, output := given if is_root else output, root)
    elif name == "gather":
        link.collective(dist.gather, given, list(output.chunk(ranks)) if is_root else None, root)
    elif name == "scatter":
        link.collective(dist.scatter, output, list(given.chunk(ranks)) if is_root else None, root)
    else:
        return _from_all_inputs(link, contract, call, given)
    return output


def _reduced(link: Link, contract: Contract, call: KernelCall, given: Tensor) -> Tensor:
    arithmetic, op = TensorArithmetic(call), getattr(dist.ReduceOp, _OPERATORS[call.op])
    data = arithmetic.comparable(given.view(arithmetic.dtype))
    if contract.name == "reduce":
        link.collective(dist.reduce, data, link.members[contract.root or 0], op)
    elif contract.name == "reduce_scatter" and link.backend != "gloo":
        blocks = list(data.chunk(contract.ranks))
        link.collective(dist.reduce_scatter, data := torch.empty_like(blocks[0]), blocks, op)
    else:
        link.collective(dist.all_reduce, data, op)
        if contract.name == "reduce_scatter":  # gloo's own is this, where it has one at all
            data = data.chunk(contract.ranks)[link.rank]
    return as_bytes(arithmetic.comparable(data))


def _from_all_inputs(link: Link, contract: Contract, call: KernelCall, given: Tensor) -> Tensor:
    """Where the backend has no such collective, it gathers the inputs to work the result out."""
    arithmetic = TensorArithmetic(call)
    max_chunks = max(contract.input_chunks)
    everyone = link.empty(contract.ranks * max_chunks * call.chunk_bytes).chunk(contract.ranks)
    padded = torch.cat([given, link.empty(len(everyone[0]) - len(given)).zero_()])
    link.collective(dist.all_gather, list(everyone), padded)
    inputs = [data.view(arithmetic.dtype).view(max_chunks, -1) for data in everyone]
    wanted = contract.outputs[link.rank]
    output = inputs[0].new_zeros(len(wanted), call.chunk_elements)
    for row, value in zip(output, wanted, strict=True):
        for n, (rank, index) in enumerate(values.terms(value).elements() if value else ()):
            row.copy_(arithmetic.combine(row, inputs[rank][index]) if n else inputs[rank][index])
    return as_bytes(output)
