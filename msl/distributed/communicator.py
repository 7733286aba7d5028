"""torch.distributed's collectives, run as MSCCL++ plans wherever that gives the same meaning.

A plan hangs unless all ranks launch it, so the choice between a plan and torch rests only on what
the collective makes equal on all ranks. It never rests on an address, a stride or an overlap.
"""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from msl.diagnostics import bad_call
from msl.distributed.plans import COLLECTIVES, SUMS, AdmittedPlan, PlanSources
from msl.distributed.settings import require_torch

if TYPE_CHECKING:
    from msl.distributed.plan_executors import PlanExecutors

CLAMPING_NOTE = (
    "PlanCommunicator: note: in float16 and bfloat16 sums MSCCL++ turns NaN into the lowest value, "
    "and in float16 it saturates at 65504, which hides overflow from loss scaling; "
    "clamp_half=False leaves these sums to torch, and True accepts this"
)


class Route(NamedTuple):
    """The path that a call took on this rank."""

    collective: str
    size: int
    """Of the larger buffer, in bytes."""
    plan: str | None
    """The name of the plan that ran, or None if torch did."""
    reason: str | None = None
    """Why no plan ran."""
    copies: int = 0
    """The local copies that fitted the tensors to the plan."""


class PlanCommunicator:
    """The collectives of `group` (the world), run by `plans` where they apply and else by torch.

    `plans` is a plan file, a compiled plan, a folder or a bundle, or a list of those; by default it
    is the bundle that was activated. All ranks of the group make it together, each with its GPU
    set. It raises MslError on all of them if a plan is faulty, is unsafe on arbitrary tensors, or
    does not fit the group or its machines.

    MSCCL++ clamps float16 and bfloat16 sums. `clamp_half=True` accepts that, and False leaves such
    sums to torch; the default accepts it and logs a note at the first.
    """

    def __init__(
        self,
        plans: PlanSources = None,
        group: Any = None,
        *,
        clamp_half: bool | None = None,
    ) -> None:
        require_torch()
        import torch
        import torch.distributed as dist

        from msl.distributed.plan_executors import PlanExecutors

        if not (dist.is_available() and dist.is_initialized()):
            raise bad_call("bad-argument", "call torch.distributed.init_process_group first")
        self.group = dist.group.WORLD if group is None else group
        if dist.get_rank(self.group) < 0:
            raise bad_call("bad-argument", "this process is not a member of the group")
        self._torch, self._dist = torch, dist
        self._clamps_half = clamp_half is None or bool(clamp_half)
        self._must_note_clamping = clamp_half is None
        self._executors: PlanExecutors | None = PlanExecutors(plans, self.group, self._clamps_half)
        self.last_route: Route | None = None
        self.routes: Counter[Route] = Counter()
        """How often each path was taken. A captured call counts once, however often it replays."""

    def all_reduce(
        self, tensor: Any, op: Any = None, group: Any = None, async_op: bool = False
    ) -> Any:
        """As `torch.distributed.all_reduce`. `op` defaults to the sum, and `group` to this one."""
        op, group = self._operator(op), self._group(group)
        if self._ran_plan("allreduce", tensor, tensor, group, op):
            return self._work(tensor, async_op)
        return self._dist.all_reduce(tensor, op, group, async_op)

    def all_gather_into_tensor(
        self, output_tensor: Any, input_tensor: Any, group: Any = None, async_op: bool = False
    ) -> Any:
        """As `torch.distributed.all_gather_into_tensor`."""
        group = self._group(group)
        if self._ran_plan("allgather", output_tensor, input_tensor, group):
            return self._work(output_tensor, async_op)
        # Later releases of torch deprecate the name, and warn.
        gather = getattr(self._dist, "all_gather_single", self._dist.all_gather_into_tensor)
        return gather(output_tensor, input_tensor, group, async_op)

    def reduce_scatter_tensor(
        self, output: Any, input: Any, op: Any = None, group: Any = None, async_op: bool = False
    ) -> Any:
        """As `torch.distributed.reduce_scatter_tensor`."""
        op, group = self._operator(op), self._group(group)
        if self._ran_plan("reducescatter", output, input, group, op):
            return self._work(output, async_op)
        scatter = getattr(self._dist, "reduce_scatter_single", self._dist.reduce_scatter_tensor)
        return scatter(output, input, op, group, async_op)

    def all_to_all_single(
        self,
        output: Any,
        input: Any,
        output_split_sizes: Sequence[int] | None = None,
        input_split_sizes: Sequence[int] | None = None,
        group: Any = None,
        async_op: bool = False,
    ) -> Any:
        """As `torch.distributed.all_to_all_single`. Either all ranks give split sizes or none does.

        Even equal split sizes go to torch, since they say nothing about those of another rank.
        """
        group, splits = self._group(group), (output_split_sizes, input_split_sizes)
        has_splits = any(sizes is not None and len(sizes) > 0 for sizes in splits)
        if self._ran_plan("alltoall", output, input, group, has_splits=has_splits):
            return self._work(output, async_op)
        return self._dist.all_to_all_single(output, input, *splits, group, async_op)

    def plan_for(self, collective: str, output: Any, input: Any) -> str | None:
        """The name of the plan that such a call would run now, or None if it would go to torch.

        It is for a caller with a fallback of its own, and assumes a sum and no split sizes.
        """
        if collective not in COLLECTIVES:
            problem = f"the collective must be one of {', '.join(COLLECTIVES)}, not {collective!r}"
            raise bad_call("bad-argument", problem)
        plan, _ = self._choose(collective, output, input)
        return plan.name if plan else None

    def graph_capture(self) -> AbstractContextManager[None]:
        """Entered inside `torch.cuda.graph`, it lets packet plans be captured.

        It adds two one-element allreduces of torch's to the graph, and repeats a plan on dummy
        data where the graph has too few calls of one size.
        """
        return self._open_executors().padded_graph()

    def close(self) -> None:
        """Frees MSCCL++'s resources. All ranks call it, once no captured graph will be replayed."""
        if self._executors is not None:
            self._executors.close()
            self._executors = None

    def _operator(self, op: Any) -> Any:
        return self._dist.ReduceOp.SUM if op is None else op

    def _group(self, group: Any) -> Any:
        return self.group if group is None else group

    def _open_executors(self) -> "PlanExecutors":
        if self._executors is None:
            raise bad_call("bad-argument", "this PlanCommunicator is closed")
        return self._executors

    def _ran_plan(
        self,
        collective: str,
        output: Any,
        input: Any,
        group: Any,
        op: Any = None,
        has_splits: bool = False,
    ) -> bool:
        """Runs the call if a plan can, and records its route either way."""
        executors = self._open_executors()
        plan, reason = self._choose(collective, output, input)
        if group is not self.group:
            plan, reason = None, "the call is on another group"
        elif op is not None and op != self._dist.ReduceOp.SUM:
            plan, reason = None, "plans only sum"
        elif has_splits:
            plan, reason = None, "split sizes are given"
        copies = 0
        if plan is not None:
            if self._must_note_clamping and self._is_clamped(collective, input.dtype):
                self._must_note_clamping = False
                if executors.rank == 0:
                    logging.getLogger("msl").warning(CLAMPING_NOTE)
            copies = executors.run(plan, output, input, executors.is_capturing())
        size = _call_size(output, input)
        self.last_route = Route(collective, size, plan.name if plan else None, reason, copies)
        self.routes[self.last_route] += 1
        return plan is not None

    def _choose(
        self, collective: str, output: Any, input: Any
    ) -> tuple[AdmittedPlan | None, str | None]:
        """The first plan that can run the call, or else why none can."""
        if reason := self._why_not_tensors(collective, output, input):
            return None, reason
        executors = self._open_executors()
        repeats_flag = executors.is_capturing() and not executors.pads_graph
        reasons = []
        for plan in executors.plans:
            if plan.collective == collective:
                reason = plan.why_not(_call_size(output, input), repeats_flag)
                if reason is None:
                    return plan, None
                reasons.append(f"{plan.name}: {reason}")
        return None, "; ".join(reasons) or f"there is no {collective} plan"

    def _why_not_tensors(self, collective: str, output: Any, input: Any) -> str | None:
        executors = self._open_executors()
        for tensor in input, output:
            if not isinstance(tensor, self._torch.Tensor):
                raise bad_call("bad-argument", f"expected a tensor, not {type(tensor).__name__}")
        for tensor in input, output:
            if tensor.device.type != executors.device.type:
                return f"a tensor is on the {tensor.device.type} device"
            if tensor.layout != self._torch.strided or tensor.is_nested:
                return "a tensor is not dense"
        if input.dtype not in executors.data_types:
            return f"plans do not take {input.dtype}"
        if not self._clamps_half and self._is_clamped(collective, input.dtype):
            return f"plans would clamp a sum of {input.dtype}"
        if output.dtype != input.dtype or not _sizes_fit(
            collective, output, input, executors.ranks
        ):
            return "the output does not match the input"  # torch raises its own error
        return None

    def _is_clamped(self, collective: str, dtype: Any) -> bool:
        return collective in SUMS and dtype in (self._torch.float16, self._torch.bfloat16)

    def _work(self, output: Any, async_op: bool) -> Any:
        if not async_op:
            return None
        from msl.distributed.plan_executors import PlanWork

        return PlanWork(output, self._open_executors().device)


def _sizes_fit(collective: str, output: Any, input: Any, ranks: int) -> bool:
    if collective == "allgather":
        return bool(output.numel() == input.numel() * ranks)
    if collective == "reducescatter":
        return bool(input.numel() == output.numel() * ranks)
    if collective == "alltoall":
        splits_evenly = all(each.dim() > 0 and len(each) % ranks == 0 for each in (input, output))
        return splits_evenly and input.numel() == output.numel()
    return True


def _call_size(output: Any, input: Any) -> int:
    return int(max(input.numel(), output.numel()) * input.element_size())
