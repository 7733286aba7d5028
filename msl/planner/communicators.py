"""Decides which of a job's groups run MSCCL++ plans, each through a PlanCommunicator of its own.

Packet plans hang unless all communicators of a process have the same ranks. So either one set of
ranks gets plans of any form, or several get plans without packets.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msl.backends.target import Target
from msl.planner.call_classes import CallClass, why_ineligible
from msl.planner.job import Job
from msl.planner.selection import BundleChoice, choose_files
from msl.planner.traffic import GroupTraffic
from msl.tuner.plans import proxy_share

_UNEVEN = "MSCCL++ needs a group to have the same number of ranks in each of its nodes"

ClassesOf = Callable[[Sequence[GroupTraffic], bool], list[CallClass]]
"""Gives the call classes of some groups, which may use packets or not."""


class _Deployment(NamedTuple):
    """The groups that may have a communicator, and the classes of their calls."""

    groups: Sequence[GroupTraffic]
    call_classes: list[CallClass]


def choose_plans(
    job: Job,
    target: Target,
    traffic: Sequence[GroupTraffic],
    classes_of: ClassesOf,
    show_progress: bool,
    needs_file: bool,
) -> tuple[BundleChoice, list[CallClass]]:
    """The plans that save the most time, and the classes of the calls that they were chosen for."""
    wanting = [g for g in traffic if not all(why_ineligible(job, call) for call in g.counts)]
    able = [group for group in wanting if _lies_evenly(job, group)]
    deployments = list(_deployments(able, classes_of))

    def best(takes_any: bool) -> tuple[BundleChoice, _Deployment]:
        choices = (
            (_within_proxy(job, target, each.call_classes, show_progress, takes_any), each)
            for each in deployments
        )
        return max(choices, key=lambda pair: (bool(pair[0].entries), pair[0].saving_us))

    choice, chosen = best(False)
    if needs_file and not choice.entries:
        choice, chosen = best(True)
    for group in wanting:
        if group not in chosen.groups:
            reason = _why_left_out(choice, chosen) if group in able else _UNEVEN
            choice.why_stock.update(dict.fromkeys(group.counts, reason))
    choice.notes.extend(_deployment_notes(choice))
    return choice, chosen.call_classes


def _lies_evenly(job: Job, group: GroupTraffic) -> bool:
    has_nodes = job.nodes > 1 or job.topology.node_count is not None
    return not has_nodes or all(part.topology.node_count for part in group.parts)


def _deployments(groups: Sequence[GroupTraffic], classes_of: ClassesOf) -> Iterator[_Deployment]:
    by_members: dict[frozenset[tuple[int, ...]], list[GroupTraffic]] = {}
    for group in groups:
        members = frozenset(tuple(ranks) for part in group.parts for ranks in part.groups)
        by_members.setdefault(members, []).append(group)
    if len(by_members) != 1:
        yield _Deployment(groups, classes_of(groups, False))
    for alike in by_members.values():
        yield _Deployment(alike, classes_of(alike, True))


def _within_proxy(
    job: Job, target: Target, classes: Sequence[CallClass], show_progress: bool, needs_file: bool
) -> BundleChoice:
    """The best plans, which are fewer if so many would overload a group's host proxy."""
    max_files = None
    while True:
        choice = choose_files(job, target, classes, show_progress, needs_file, max_files)
        launches = {call.entry: call.launch for call in choice.served.values()}
        shares = (
            proxy_share(
                launch
                for entry, launch in launches.items()
                if launch and entry.recipe.topology.ranks == ranks
            )
            for ranks in {entry.recipe.topology.ranks for entry in launches}
        )
        if max(shares, default=0) <= 1:
            return choice
        max_files = len(choice.entries) - 1


def _why_left_out(choice: BundleChoice, chosen: _Deployment) -> str:
    names = " and ".join(group.name for group in chosen.groups)
    if any(call.launch and call.launch.uses_packets for call in choice.served.values()):
        return f"the packet plans of {names} save more, and would hang beside another group's plans"
    return f"the plans that are best for {names} save more than any that would serve both"


def _deployment_notes(choice: BundleChoice) -> Iterator[str]:
    if not choice.served:
        return
    names = " and ".join(dict.fromkeys(call.group for call in choice.served))
    yield (
        f"torch.distributed runs no plan by itself: give each {names} group, and no other, "
        "a msl.distributed.PlanCommunicator of the bundle, and make its calls through that"
    )
    if any(call.sums and call.precision != "fp32" for call in choice.served):
        yield (
            "MSCCL++ turns a NaN in a 16-bit sum into the lowest value, and stops a float16 sum at "
            "65504, which hides overflow; with clamp_half=False such sums get no plan and no gain"
        )
