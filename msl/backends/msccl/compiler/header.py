"""The attributes of the `algo` element: the file's name, and the calls and sizes that it serves."""

import re
from typing import NoReturn

from msl.backends.msccl.execution import largest_size
from msl.backends.msccl.targets import MAX_NAME_BYTES, TARGETS, MscclTarget
from msl.backends.target import DEFAULT_MAX_BYTES, CompileOptions
from msl.diagnostics import Diagnostic, MslError, warning
from msl.ir.collectives import INPUT, OUTPUT, Collective
from msl.ir.columns import Ints, filled, ints
from msl.ir.custom import as_custom
from msl.ir.schedule import Blocks, Gpus, Schedule, Steps
from msl.ir.trace import Trace
from msl.support.records import Record
from msl.support.units import format_size


class Request(Record):
    """The options of a compile, with the target looked up.

    Sizes are inclusive, and None leaves the bound to msl.
    """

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
    """Returns a schedule that has no threadblocks or upper size bound yet, and any warnings."""
    collective, coll = _spelled(trace, request)
    collective = collective.replicated(trace.instances)

    def declared_chunks(buffer: int) -> Ints:
        # In place, an uneven all-to-all's one buffer is as long as the longer of the two.
        if coll == "custom" or (coll == "alltoallv" and collective.inplace):
            return filled(collective.ranks, collective.chunks_per_loop)
        return ints([collective.size(rank, buffer) for rank in range(collective.ranks)])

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
        gpus=Gpus(declared_chunks(INPUT), declared_chunks(OUTPUT), filled(collective.ranks, 0)),
        blocks=Blocks(*(filled(0, 0) for _ in Blocks.fields)),
        steps=Steps(**dict.fromkeys(Steps.fields, filled(0, 0))),  # type: ignore[arg-type]
        sites=trace.sites,
        collective=collective,
        site=trace.site,
    )
    return header, warnings


def size_bound(header: Schedule, request: Request, warnings: list[Diagnostic]) -> int:
    """Returns the largest size that the file may serve. Raises MslError if no call could match."""
    asked = DEFAULT_MAX_BYTES if request.max_bytes is None else request.max_bytes
    maximum, per_loop = largest_size(header, request.target), header.chunks_per_loop
    too_many_loops = f"the runtime cannot loop over more than {format_size(maximum)}"
    bound, minimum = min(asked, maximum), format_size(request.min_bytes)
    if bound // per_loop * per_loop < max(1, request.min_bytes):
        cause = f"no size from {minimum} to {format_size(bound)} divides into {per_loop} chunks"
        remedy = "raise --max-bytes"
        if request.min_bytes > maximum:
            cause = f"the smallest size is {minimum}, but {too_many_loops}"
            remedy = "use more chunks or instances, or another protocol"
        elif request.min_bytes > bound:
            cause = f"the smallest size, {minimum}, is above the largest, {format_size(bound)}"
        raise MslError(
            Diagnostic("bad-size-range", f"no call could match: {cause}", None, (remedy,))
        )
    if asked > maximum:
        warnings.append(
            warning("size-limited", f"{too_many_loops}; that is the bound", header.site)
        )
    return bound


def set_size_bound(
    schedule: Schedule, request: Request, max_bytes: int, warnings: list[Diagnostic]
) -> None:
    """Sets `maxBytes`, lowering an unbounded size if the target allocates scratch by it."""
    target = request.target
    allocates = target.scratch_follows_max_bytes and schedule.gpus.scratch_chunks.any()
    if request.is_unbounded and allocates:
        max_bytes = min(max_bytes, max(DEFAULT_MAX_BYTES, 2 * request.min_bytes))
        message = (
            f"the file has no size bound, but {target.name} allocates scratch by it; "
            f"it is now {format_size(max_bytes)}, which --max-bytes changes"
        )
        warnings.append(warning("size-limited", message, schedule.site))
    schedule.max_bytes = target.max_bytes_attribute(max_bytes)


def _safe_name(name: str) -> str:
    """Returns `name` as printable ASCII that needs no XML escape, as the runtimes decode none."""
    name = re.sub(r"""[^ -~]|["&'<>\\]""", "_", name)[:MAX_NAME_BYTES] or "unnamed"
    reserved = any(name == target.reserved_alltoall_name for target in TARGETS.values())
    return f"{name}_" if reserved else name


def _spelled(trace: Trace, request: Request) -> tuple[Collective, str]:
    """Returns the collective as the target's call sees it, and its `coll` attribute."""
    collective, target = trace.collective, request.target
    coll = target.spellings.get(collective.name)
    if collective.name == "alltoall" and collective.inplace and not target.inplace_alltoall:
        coll = None
    if coll == "send":
        _check_plain_send(trace, target)
        return collective, "recv" if request.receiving else "send"
    if request.receiving:
        _raise_unsupported(
            trace, "only a send/recv on a runtime with `recv` files has a receiving side"
        )
    if coll is not None:
        return collective, coll
    if "custom" in target.spellings:
        return as_custom(collective), "custom"
    from msl.ir.alltoallv import alltoallv_counts, declared_outputs  # late, for start-up

    is_exchange = alltoallv_counts(declared_outputs(collective), collective.inplace)
    if not (is_exchange and "alltoallv" in target.spellings):
        _raise_unsupported(
            trace, f"{target.name} does not load custom collectives", _other_targets_hint()
        )
    return collective, target.spellings["alltoallv"]


def _check_plain_send(trace: Trace, target: MscclTarget) -> None:
    """Raises MslError unless one rank sends to one other, as `send` and `recv` files require."""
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
        _raise_unsupported(trace, f"on {target.name} a send/recv {rule}", _other_targets_hint())


def _other_targets_hint() -> str:
    able = " or ".join(name for name, target in TARGETS.items() if "custom" in target.spellings)
    return f"compile it for {able}, where it runs as a custom collective"


def _raise_unsupported(trace: Trace, message: str, *details: str) -> NoReturn:
    raise MslError(Diagnostic("unsupported", message, trace.site, details))
