"""The attributes of `algo`: which calls the file claims, under what name."""

import re
from dataclasses import fields
from typing import NamedTuple, NoReturn

from msl.backends.msccl.targets import MAX_NAME_BYTES, TARGETS, MscclTarget
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.collectives import INPUT, OUTPUT, Collective
from msl.ir.columns import filled, ints
from msl.ir.custom import as_custom
from msl.ir.schedule import Blocks, Gpus, Schedule, Steps
from msl.ir.trace import Trace


class Request(NamedTuple):
    """What the user asks of the file. Sizes are inclusive; None leaves the bound to msl."""

    target: MscclTarget
    min_bytes: int = 0
    max_bytes: int | None = None
    one_placement: bool = False
    receiving: bool = False
    """For send/recv, whether the file is the one that the receiver's call selects."""
    is_unbounded: bool = False
    """Whether `max_bytes` merely stands for "any size"."""
    max_channels: int | None = None
    keep_protocol: bool = False
    """Whether to keep a protocol that the target gets wrong at some sizes."""


def request_for(options: CompileOptions) -> Request:
    return Request(
        target=TARGETS[options.target],
        min_bytes=options.min_bytes or 0,
        max_bytes=options.max_bytes,
        one_placement=options.one_placement,
        receiving=options.recv_side,
        is_unbounded=options.is_unbounded,
        max_channels=options.max_channels,
        keep_protocol=options.keep_protocol,
    )


def make_header(trace: Trace, request: Request) -> tuple[Schedule, list[Diagnostic]]:
    """A schedule without threadblocks or an upper size bound."""
    collective, coll = _spelled(trace, request)
    collective = collective.replicated(trace.instances)
    ranks = range(collective.ranks)
    inputs, outputs = (
        ints(
            [
                collective.chunks_per_loop if coll == "custom" else collective.size(r, b)
                for r in ranks
            ]
        )
        for b in (INPUT, OUTPUT)
    )
    name = _safe_name(trace.name)
    warnings = []
    if name != trace.name:
        message = f"the runtime cannot read the name {trace.name[:80]!r}; it is written as {name!r}"
        warnings.append(warning("name-changed", message, trace.site))
    header = Schedule(
        name=name,
        protocol=trace.protocol,
        channels=1,
        chunks_per_loop=collective.chunks_per_loop,
        coll=coll,
        inplace=collective.inplace or trace.also_inplace,
        outofplace=not collective.inplace,
        min_bytes=request.min_bytes,
        max_bytes=None,
        gpus=Gpus(inputs, outputs, filled(collective.ranks, 0)),
        blocks=Blocks(*(filled(0, 0) for _ in fields(Blocks))),
        steps=Steps(**{field.name: filled(0, 0) for field in fields(Steps)}),  # type: ignore[arg-type]
        sites=trace.sites,
        collective=collective,
        site=trace.site,
    )
    return header, warnings


def _safe_name(name: str) -> str:
    """Printable ASCII that needs no escape, since the runtimes decode none."""
    name = re.sub(r"""[^ -~]|["&'<>\\]""", "_", name)[:MAX_NAME_BYTES] or "unnamed"
    reserved = any(name == target.reserved_alltoall_name for target in TARGETS.values())
    return f"{name}_" if reserved else name


def _spelled(trace: Trace, request: Request) -> tuple[Collective, str]:
    """The collective as the target's call sees it, and its `coll`."""
    collective, target = trace.collective, request.target
    coll = target.spellings.get(collective.name)
    if collective.name == "alltoall" and collective.inplace and not target.inplace_alltoall:
        coll = None
    if coll == "send":
        _check_plain_send(trace, target)
        return collective, "recv" if request.receiving else "send"
    if request.receiving:
        _refuse(trace, "only a send/recv on a runtime with `recv` files has a receiving side")
    if coll is not None:
        return collective, coll
    if "custom" not in target.spellings:
        _refuse(trace, f"{target.name} does not load custom collectives", _instead())
    return as_custom(collective), "custom"


def _check_plain_send(trace: Trace, target: MscclTarget) -> None:
    """A `send` file runs on one caller of ncclSend, and a `recv` file on one caller of ncclRecv."""
    collective, moves = trace.collective, trace.moves
    senders, receivers = (
        {rank for rank in range(collective.ranks) if collective.provides(rank, buffer)}
        for buffer in (INPUT, OUTPUT)
    )
    busy = {*moves.src_rank.tolist(), *moves.dst_rank.tolist()}
    if (
        collective.inplace
        or len(senders) != 1
        or senders == receivers
        or busy - senders - receivers
    ):
        rule = "must be out of place, from one rank to one other, and involve no third"
        _refuse(trace, f"on {target.name} a send/recv {rule}", _instead())


def _instead() -> str:
    able = " or ".join(name for name, target in TARGETS.items() if "custom" in target.spellings)
    return f"compile it for {able}, where it runs as a custom collective"


def _refuse(trace: Trace, message: str, *details: str) -> NoReturn:
    raise MslError(Diagnostic("unsupported", message, trace.site, details))
