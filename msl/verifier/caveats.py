"""What a verdict on a file rests on, but the file alone cannot show."""

from collections.abc import Iterator

from msl.diagnostics import Diagnostic
from msl.ir.collectives import OUTPUT, SCRATCH, Collective
from msl.ir.execution import startup_scratch
from msl.ir.schedule import Schedule
from msl.ir.selection import placements
from msl.ir.targets import RESIDENT_THREADBLOCKS, Target, is_simple_chain
from msl.verifier.findings import Finding


def caveats(schedule: Schedule, collective: Collective | None, target: Target) -> Iterator[Finding]:
    for code, message in _texts(schedule, collective, target):
        yield Finding(
            Diagnostic(code, message, schedule.site, severity="note", quotes_source=False)
        )


def _texts(
    schedule: Schedule, collective: Collective | None, target: Target
) -> Iterator[tuple[str, str]]:
    if collective and collective.name == "custom":
        unknown = f"the file does not say what this {schedule.coll} collective should compute"
        yield "unknown-result", f"{unknown}, so its result is not checked"
    if collective and collective.root is not None:
        yield "fixed-root", f"judged for root {collective.root}; the runtime runs it for any root"
    if collective and collective.name == "sendrecv":
        yield "fixed-peers", "judged for its own two ranks; the runtime runs it for any peer"
    if is_simple_chain(schedule.protocol, schedule.coll):
        yield "hangs-across-nodes", f"a Simple {schedule.coll} is good for one node only"
    admitted = placements(schedule, target)
    only = f"{'in' if admitted[0] else 'out of'} place"
    if len(admitted) == 1 and collective and collective.root is not None:
        yield "one-placement", f"every rank must call {only}; ranks that disagree hang"
    elif len(admitted) == 1 and schedule.inplace and (schedule.outofplace or not admitted[0]):
        yield "one-placement", f"only calls {only} select the file"
    if allocation := startup_scratch(schedule, target):
        yield "large-scratch", allocation
    if schedule.coll in target.uncalled:
        yield "never-selected", f"no {schedule.coll} call selects a file; mscclRunAlgo can run it"
    if (blocks := schedule.most_blocks()) > RESIDENT_THREADBLOCKS:
        yield "resident-threadblocks", f"all {blocks} threadblocks of a rank must fit on its GPU"
    if target.channels < schedule.channels <= target.most_channels:
        yield "channels", f"only some GPUs have more than {target.channels} channels"
    steps = schedule.steps
    waits = steps.wait_id >= 0
    relaxed = (steps.publishes & (steps.dst_buffer == SCRATCH)) | (
        waits & (steps.src_buffer != OUTPUT)
    )
    if target.fences_follow_operands and relaxed.any():
        yield (
            "fences",
            "some waits use relaxed flags; it is assumed that they order memory",
        )
    elif waits.any():
        yield "fences", "that the runtime's memory fences order each wait is assumed, not proved"
