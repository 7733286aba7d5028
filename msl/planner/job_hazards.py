"""The runtime's hazards, raised to warnings where a job's own groups can meet them."""

from collections.abc import Collection, Iterator, Sequence

from msl.backends.registry import runtime_hazards, target_named
from msl.diagnostics import Diagnostic
from msl.planner.job import Job
from msl.planner.traffic import GroupCall, GroupTraffic, stream_of


def job_hazards(
    job: Job,
    traffic: Sequence[GroupTraffic],
    served: Collection[GroupCall],
    file_ranks: Collection[int],
) -> list[Diagnostic]:
    """The runtime's hazards for this job.

    `served` are the calls that select a file, and `file_ranks` are the files' rank counts.
    """
    if job.target is None:
        return []
    hazards = runtime_hazards(target_named(job.target), job.topology)
    if not file_ranks:  # there is nothing to deploy
        return [hazard for hazard in hazards if hazard.code == "wrong-gpu"]
    exposures = {
        "shared-scratch": tuple(_overlaps(job, traffic, served, file_ranks)),
        "second-communicator": tuple(_renumbered_ranks(job, traffic)),
    }
    return [
        hazard._replace(severity="warning", details=(*hazard.details, *details))
        if (details := exposures.get(hazard.code))
        else hazard
        for hazard in hazards
    ]


def _overlaps(
    job: Job,
    traffic: Sequence[GroupTraffic],
    served: Collection[GroupCall],
    file_ranks: Collection[int],
) -> Iterator[str]:
    """The ways in which two of the job's groups could run files at once.

    Planned calls never do, but any group of a file's rank count can select it.
    """
    streams = dict.fromkeys(stream_of(job, call) for call in served)
    if len(streams) > 1:
        yield f"{' and '.join(streams)} have files, which is safe only with overlap = false"
    elif job.overlap and len(traffic) > 1:
        for group in traffic:
            if group.ranks in file_ranks and not any(call in served for call in group.counts):
                yield (
                    f"no planned call of {group.name} selects a file, but one of another size "
                    f"could, as there are files for {group.ranks} ranks"
                )


def _renumbered_ranks(job: Job, traffic: Sequence[GroupTraffic]) -> Iterator[str]:
    """A group that is smaller than the job gives some of its members a second rank number."""
    if names := [group.name for group in traffic if group.ranks < job.ranks]:
        yield f"this job's ranks have other numbers in its {', '.join(names)} groups"
        yield (
            "make each communicator with ncclCommInitRankConfig or ncclCommSplit, which load "
            "on a new thread; plain ncclCommInitRank does not"
        )
