"""Tells the synthesizers' files from plans and from each other. The readers are imported late."""

import re
from dataclasses import replace

from msl.backends.target import CompileOptions, Target
from msl.diagnostics import bad_call
from msl.ir.collectives import check_buffer_size
from msl.ir.trace import PROTOCOLS, Trace
from msl.support.inputs import decode_text, is_wide_text, leading_text
from msl.support.units import MAX_MOVED_CHUNKS, checked_integer

_SCCL_KEY = rb'ccl_type"\s*:'
_TECCL_KEY = rb'-(?:[Ff]lows|Epoch_Duration)"\s*:'


def is_synthesized(data: bytes) -> bool:
    """Whether a file is JSON with the keys of SCCL, TACCL or TE-CCL, even if it is damaged."""
    if not leading_text(data).startswith("{"):
        return False
    text = decode_text(data).encode() if is_wide_text(data) else data
    return bool(re.search(_SCCL_KEY, text) or re.search(_TECCL_KEY, text))


def lift_synthesized(
    data: bytes, file: str, target: Target, options: CompileOptions
) -> tuple[Trace, CompileOptions]:
    """The checked trace of such a file, and `options` completed with what it says of its nodes."""
    from msl.backends.synthesizers.document import Node
    from msl.backends.synthesizers.sccl import read_sccl
    from msl.backends.synthesizers.sends import trace_of_sends
    from msl.backends.synthesizers.teccl import read_teccl

    text = decode_text(data).encode()
    read = read_sccl if re.search(_SCCL_KEY, text) else read_teccl
    schedule = read(Node.root(text, file))
    # Frameworks call allreduce in place, so that comes first where a file serves one placement.
    has_one_placement = not (target.both_placements or options.one_placement)
    if schedule.collective.name == "allreduce" and has_one_placement:
        schedule = schedule._replace(collective=schedule.collective.placed(True))
    if options.gpus_per_node is None and target.name == "mscclpp":
        options = options._replace(gpus_per_node=schedule.gpus_per_node)
    return trace_of_sends(schedule, options.check_result), options


def with_settings(trace: Trace, protocol: str | None, instances: int | None) -> Trace:
    """The trace of such a file with what no synthesizer chooses. None leaves the default."""
    if protocol is not None:
        if protocol not in PROTOCOLS:
            known = ", ".join(PROTOCOLS)
            raise bad_call("bad-argument", f"protocol must be one of {known}, not {protocol!r}")
        trace = replace(trace, protocol=protocol, protocol_is_default=False)
    if instances is not None:
        instances = checked_integer(instances, "instances", minimum=1)
        check_buffer_size(trace.collective.ranks, trace.collective.largest_buffer * instances)
        if (moved := int(trace.moves.count.sum()) * instances) > MAX_MOVED_CHUNKS:
            problem = f"the schedule moves {moved:,} chunks, over the limit of {MAX_MOVED_CHUNKS:,}"
            raise bad_call("limit", problem, "use fewer instances")
        trace = replace(trace, instances=instances)
    return trace
