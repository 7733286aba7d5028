"""The backend's own collectives, as the reference for a schedule."""

import torch
import torch.distributed as dist

from msl.distributed.arithmetic import TensorArithmetic
from msl.distributed.links import Link, Tensor, as_bytes
from msl.emulator.calls import Call
from msl.emulator.contract import Contract
from msl.ir import values

REDUCING = "allreduce", "reduce", "reduce_scatter"
_OPERATORS = {"sum": "SUM", "prod": "PRODUCT", "min": "MIN", "max": "MAX"}


def backend_result(link: Link, contract: Contract, call: Call, given: Tensor) -> Tensor:
    """What this rank should end with, for its input `given`; both are flat bytes."""
    name, ranks, given = contract.name, contract.ranks, given.to(link.wire, copy=True)
    output = link.empty(len(contract.outputs[link.rank]) * call.chunk_bytes)
    root, is_root = link.members[contract.root or 0], link.rank == contract.root
    if name in REDUCING:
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


def _reduced(link: Link, contract: Contract, call: Call, given: Tensor) -> Tensor:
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


def _from_all_inputs(link: Link, contract: Contract, call: Call, given: Tensor) -> Tensor:
    """Where the backend has no such collective, it gathers the inputs to work the result out."""
    arithmetic, most = TensorArithmetic(call), max(contract.input_chunks)
    everyone = link.empty(contract.ranks * most * call.chunk_bytes).chunk(contract.ranks)
    padded = torch.cat([given, link.empty(len(everyone[0]) - len(given)).zero_()])
    link.collective(dist.all_gather, list(everyone), padded)
    inputs = [data.view(arithmetic.dtype).view(most, -1) for data in everyone]
    wanted = contract.outputs[link.rank]
    output = inputs[0].new_zeros(len(wanted), call.chunk_elements)
    for row, value in zip(output, wanted, strict=True):
        for n, (rank, index) in enumerate(values.terms(value).elements() if value else ()):
            row.copy_(arithmetic.combine(row, inputs[rank][index]) if n else inputs[rank][index])
    return as_bytes(output)
