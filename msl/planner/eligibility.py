"""Which of a job's calls can get no file, however fast one would be."""

from msl.backends.msccl.hazards import why_frameworks_skip
from msl.backends.msccl.targets import target_named
from msl.planner.job import Job
from msl.planner.traffic import REPLICA_GROUPS, SEND, Call


def why_ineligible(job: Job, call: Call) -> str | None:
    """Why the call stays with the stock library; None if a file may serve it."""
    if reason := why_never_selects(job, call):
        return reason
    if job.coalesced and call.group in REPLICA_GROUPS:
        return "the job coalesces these calls, and a group of several cannot rely on a file"
    return None


def why_never_selects(job: Job, call: Call) -> str | None:
    """As `why_ineligible`, for the calls that would not select another group's file either."""
    if job.target is None:
        return "no runtime that loads files runs on these GPUs"
    if call.collective == SEND:
        return "a file for sends would capture those to every peer"
    if reason := why_frameworks_skip(call.collective, target_named(job.target)):
        return reason
    reduces = call.collective in ("allreduce", "reduce_scatter")
    if reduces and call.group in REPLICA_GROUPS and job.averages_gradients:
        if job.reduction:
            return "an average selects no file"
        return 'FSDP2 averages, which selects no file; if your job sums, set reduction = "sum"'
    return None
