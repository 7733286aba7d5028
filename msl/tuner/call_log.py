"""Reads a job's calls from what NCCL and RCCL log under NCCL_DEBUG_SUBSYS=COLL."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from math import gcd
from typing import NamedTuple

from msl.diagnostics import Diagnostic, Site, bad_call, file_error, plural, warning
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.support.inputs import display_name, lines_of

SEND_OR_RECEIVE = "send or receive"

_MAX_BYTES = 4 << 30
_ADVICE = "run the job with NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=COLL, and give what it prints"

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_POINTER = r"(?:0[xX][0-9a-fA-F]{1,16}|\(nil\)|0)"
# Launchers put tags before a line, and processes that share a file can run two lines together.
_CALL = re.compile(
    rf"\b(?:mscclFunc|mscclpp_nccl)?(\w{{1,40}}): opCount [0-9a-fA-F]+ "
    rf"sendbuff ({_POINTER}) recvbuff ({_POINTER}) (?:acc {_POINTER} )?count (\d{{1,20}}) "
    rf"datatype (\d{{1,3}}) op (-?\d{{1,10}}) root (-?\d{{1,10}}) comm {_POINTER} "
    rf"\[nranks=([1-9]\d{{0,8}})\]".replace(" ", r"\s+")
)
_START_OF_A_CALL = re.compile(r"opCount\s+[0-9a-fA-F]+\s+sendbuff")

_COLLECTIVES = {
    "allreduce": "allreduce",
    "allgather": "allgather",
    "reducescatter": "reduce_scatter",
    "alltoall": "alltoall",
    "alltoallpivot": "alltoall",
    "broadcast": "broadcast",
    "reduce": "reduce",
    "gather": "gather",
    "scatter": "scatter",
    "send": SEND_OR_RECEIVE,
    "recv": SEND_OR_RECEIVE,
}
_REDUCING = "allreduce", "reduce_scatter", "reduce"
_ROOTED = "broadcast", "reduce", "gather", "scatter"
_LOGGED_AS_BYTES = "allgather", "broadcast"
"""Many releases turn these into calls of int8 before they log them."""

_TYPES = (
    *(("int8", 1), ("uint8", 1), ("int32", 4), ("uint32", 4), ("int64", 8), ("uint64", 8)),
    *(("float16", 2), ("float32", 4), ("float64", 8), ("bfloat16", 2)),
    *(("float8_e4m3", 1), ("float8_e5m2", 1)),
)
"""The name and the bytes of each `ncclDataType_t`."""
_OPERATORS = dict(enumerate(("sum", "prod", "max", "min", "avg")))
"""The built-in values of `ncclRedOp_t`. Any other is a sum that scales its inputs first."""


class LoggedCall(NamedTuple):
    """All that a runtime looks at in a call."""

    collective: str
    """msl's name for it if it has one, and otherwise the log's."""
    ranks: int
    size: int
    """In bytes, as a file's range counts them."""
    type: str | None
    """None if the log hides it."""
    element_bytes: int
    operator: str | None
    inplace: bool
    root: int | None


class CallLog(NamedTuple):
    """How often each call was logged, by all processes together."""

    counts: Counter[LoggedCall]
    warnings: list[Diagnostic]


def read_call_logs(paths: Sequence[str | os.PathLike[str]], element_bytes: int) -> CallLog:
    """The calls of all the logs. `element_bytes` is assumed for a call whose type is hidden."""
    if not paths or not all(isinstance(path, str | os.PathLike) for path in paths):
        raise bad_call("bad-argument", f"calls must name one log or several, not {paths!r:.80}")
    log = CallLog(Counter(), [])
    names = list({os.path.realpath(path): os.fspath(path) for path in paths}.values())
    for path in names:
        _read(path, element_bytes, log)
    if not log.counts:
        others = f", nor do the {len(names) - 1} other files" if names[1:] else ""
        problem = f"this log holds no whole line of a collective call{others}"
        raise file_error("no-calls", problem, display_name(names[0]), 0, _ADVICE)
    return log


def _read(path: str, element_bytes: int, log: CallLog) -> None:
    """Adds one file's calls to `log`."""
    name = display_name(path)
    known: dict[tuple[str, ...], LoggedCall] = {}
    damaged = []
    for number, line in enumerate(lines_of(path, _MAX_BYTES), 1):
        if "opCount" not in line:
            continue
        line = _COLOUR.sub("", line)
        found = _CALL.findall(line)
        for fields in found:
            if fields not in known:
                known[fields] = _logged_call(fields, element_bytes, Site(name, number))
            log.counts[known[fields]] += 1
        if len(found) < len(_START_OF_A_CALL.findall(line)):
            damaged.append(number)
    if damaged:
        message = (
            f"{name} has {plural(len(damaged), 'line')} with a call that is cut or mixed with "
            f"other output, and is left out; the first is line {damaged[0]}"
        )
        log.warnings.append(warning("damaged-log", message))


def _logged_call(fields: Sequence[str], assumed_bytes: int, site: Site) -> LoggedCall:
    name = fields[0]
    send, receive = (0 if text == "(nil)" else int(text, 16) for text in fields[1:3])
    count, type_number, operator, root, ranks = map(int, fields[3:])
    if type_number >= len(_TYPES):
        problem = f"datatype {type_number} is none that msl knows, so the call's size is unknown"
        raise file_error("bad-log", problem, site.file, site.line)
    collective = _COLLECTIVES.get(name.lower(), name)
    type_name, element_bytes = _TYPES[type_number]
    block = count * element_bytes
    hides_type = type_name == "int8" and collective in _LOGGED_AS_BYTES
    return LoggedCall(
        collective,
        ranks,
        size=block * ranks if collective in COUNTED_FOR_ALL_RANKS else block,
        type=None if hides_type else type_name,
        element_bytes=gcd(block, assumed_bytes) if hides_type else element_bytes,
        operator=_OPERATORS.get(operator, "a scaled sum") if collective in _REDUCING else None,
        inplace=_is_in_place(collective, send, receive, block * ranks),
        root=root if collective in _ROOTED else None,
    )


def _is_in_place(collective: str, send: int, receive: int, all_blocks: int) -> bool:
    """Whether one buffer lies in the other. The line does not say which block is the rank's own."""
    if collective in ("allgather", "gather"):
        return 0 <= send - receive < all_blocks
    if collective in ("reduce_scatter", "scatter"):
        return 0 <= receive - send < all_blocks
    return send == receive
