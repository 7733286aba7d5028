"""Offers plans to MSCCL++'s NCCL library, for a job whose calls cannot be changed."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from msl.diagnostics import MslError, bad_call
from msl.distributed.installation import check_gpu, check_release, import_mscclpp
from msl.distributed.launches import LAUNCHES, Claim
from msl.distributed.plans import (
    ALIGNMENT,
    ELEMENT_TYPES,
    SUMS,
    AdmittedPlan,
    PlanSources,
    check_shared_proxy,
    load_plans,
)
from msl.distributed.settings import require_torch
from msl.support.arguments import public_call


@public_call
def register_plans(plans: PlanSources = None, *, only_sums: bool = False) -> None:
    """Makes the preloaded libmscclpp_nccl.so run `plans`. Call it before `init_process_group`.

    Prefer PlanCommunicator, since the library has hazards that no selector can remove:

    - The selector never sees the operator, so a max or an average that selects a plan gets a sum.
      Plans that reduce are rejected unless `only_sums` promises that the job has no other.
    - It cannot copy a tensor, so all ranks must agree on placement and on 16-byte alignment.
    - Within a node, a call that it declines may go to a built-in kernel that shares the scratch.
    - Packet plans can hang if more than one of a process's groups selects a plan.
    - Nothing keeps two communicators from running plans at once.
    """
    require_torch()
    loaded = load_plans(plans)
    for plan in loaded:
        _check_plan(plan, loaded[0], only_sums)
    for ranks in {plan.ranks for plan in loaded}:
        check_shared_proxy([plan for plan in loaded if plan.ranks == ranks])
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        problem = "call register_plans before init_process_group: an existing group ignores it"
        raise bad_call("bad-argument", problem)
    claim = Claim(None, loaded[0].scratch.depends_on_flag)
    LAUNCHES.check_claim(claim)
    for plan in loaded:
        check_release(plan)

    # The plans are not added to the library's collection. Its own selector, which gets every call
    # that ours declines, would pick them from there without testing divisibility or the type.
    selector = PlanSelector(loaded)
    import_mscclpp("mscclpp.ext").AlgorithmCollectionBuilder().set_algorithm_selector(selector)
    LAUNCHES.claims[selector] = claim


def _check_plan(plan: AdmittedPlan, first: AdmittedPlan, only_sums: bool) -> None:
    remedy = "use PlanCommunicator"
    if plan.collective == "alltoall":
        raise plan.error("unsupported", "the NCCL library never runs a plan for alltoall", remedy)
    if plan.collective == "reducescatter" and plan.inplace:
        problem = "an in-place reduce-scatter plan overwrites the rest of its input, unlike NCCL"
        raise plan.error("unsafe-plan", problem, f"compile it out of place, or {remedy}")
    if plan.collective in SUMS and not only_sums:
        problem = "the NCCL library hides the operator, so a max or an average would get a sum"
        promise = f"pass only_sums=True if the job has no other reduction, or {remedy}"
        raise plan.error("unsafe-plan", problem, promise)
    if plan.scratch.depends_on_flag and plan.ranks != first.ranks:
        problem = (
            f"this plan and {first.source} are for groups of different sizes, but with packet "
            "plans only one of a process's groups may run plans"
        )
        raise plan.error("launch-count", problem, "register `--protocol Simple` plans instead")
    if plan.scratch != first.scratch:
        problem = (
            f"this plan and {first.source} use scratch differently, as packet and staged plans "
            "do, but the NCCL library has one scratch buffer"
        )
        raise plan.error("unsafe-plan", problem, f"register one kind, or {remedy}")


class PlanSelector:
    """What the NCCL library calls with each request. It gives a plan's algorithm, or None."""

    def __init__(self, plans: Sequence[AdmittedPlan]) -> None:
        self._plans = plans
        self._mscclpp = import_mscclpp()
        self._data_types = [getattr(self._mscclpp.DataType, name) for name in ELEMENT_TYPES]
        self._algorithms: dict[tuple[AdmittedPlan, int], Any] = {}
        self._fits: dict[tuple[AdmittedPlan, int], bool] = {}

    def __call__(self, algorithms: object, request: Any) -> Any:
        import torch

        if request.dtype not in self._data_types:
            return None
        if request.input_buffer % ALIGNMENT or request.output_buffer % ALIGNMENT:
            return None
        size, inplace = _size_and_placement(request)
        kind = request.collective, request.world_size, inplace
        is_capturing = torch.cuda.is_current_stream_capturing()
        for plan in self._plans:
            if (
                (plan.collective, plan.ranks, plan.inplace) == kind
                and plan.why_not(size, is_capturing) is None
                and self._fits_machine(plan, request.n_ranks_per_node)
            ):
                return self._algorithm(plan, request.rank)
        return None

    def _fits_machine(self, plan: AdmittedPlan, ranks_per_node: int) -> bool:
        """The GPU is known only now, when an error would have to pass through a C interface."""
        if (plan, ranks_per_node) not in self._fits:
            nodes = [rank // ranks_per_node for rank in range(plan.ranks)]
            fits = plan.pair_across(nodes) is None
            try:
                check_gpu(plan)
            except MslError as error:
                logging.getLogger("msl").warning("register_plans skips a plan: %s", error)
                fits = False
            self._fits[plan, ranks_per_node] = fits
        return self._fits[plan, ranks_per_node]

    def _algorithm(self, plan: AdmittedPlan, rank: int) -> Any:
        """A loaded plan is bound to one rank, and a process has another rank in each group."""
        if (plan, rank) not in self._algorithms:
            loaded = self._mscclpp.ExecutionPlan(plan.path, rank)
            wrapper = self._mscclpp.Algorithm(id=plan.name, execution_plan=loaded)
            self._algorithms[plan, rank] = wrapper._algorithm  # the library takes the C++ object
        return self._algorithms[plan, rank]


def _size_and_placement(request: Any) -> tuple[int, bool]:
    """The bytes of the larger buffer, and whether the call is in place.

    The library's own `buffer_mode` finds an in-place reduce-scatter on rank 0 alone.
    """
    size, distance = request.message_size, request.input_buffer - request.output_buffer
    if request.collective == "allgather":
        return size * request.world_size, distance == request.rank * size
    if request.collective == "reducescatter":
        return size, -distance == request.rank * (size // request.world_size)
    return size, distance == 0
