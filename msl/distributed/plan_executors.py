"""Connects the ranks of a process group through MSCCL++, and runs plans on their tensors.

This module imports torch, so it is itself imported late.
"""

import socket
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from msl.diagnostics import Diagnostic, MslError, bad_call
from msl.distributed import installation
from msl.distributed.launches import LAUNCHES, Claim, flag_error
from msl.distributed.plans import (
    ALIGNMENT,
    ELEMENT_TYPES,
    AdmittedPlan,
    PlanSources,
    check_shared_proxy,
    load_plans,
)

_Result = TypeVar("_Result")

_SELF_TEST_PERIOD = 251
"""A prime, so that chunks differ, and small enough for exact sums in float32."""


class _Member(NamedTuple):
    """What a rank tells the others before they connect."""

    plans: dict[str, str]
    """The checksum of each, by name."""
    clamps_half: bool
    launches: int
    host: str
    unique_id: Any
    """Where MSCCL++'s bootstrap meets; only rank 0 has it."""


class _PacketWrite(NamedTuple):
    """Calls that agree in all of this write the same packets."""

    plan: AdmittedPlan
    size: int
    half: int
    """Of double scratch."""


class PlanExecutors:
    """MSCCL++'s Executors for one group: one for each way of using scratch.

    Making it is collective. If a check fails on any rank, all of them raise MslError.
    """

    def __init__(self, sources: PlanSources, group: Any, clamps_half: bool) -> None:
        self._group = group
        self._graph_calls: Counter[_PacketWrite] | None = None
        """While a padded graph is being captured, its calls that depend on the flag."""
        self.rank: int = dist.get_rank(group)
        self.ranks: int = dist.get_world_size(group)
        members = self._on_all_ranks(lambda: self._prepare(sources, clamps_half))
        self._check_agreement(members)

        # mscclpp.CommGroup would do this, but up to 0.10.0 it broadcasts from global rank 0, which
        # a subgroup may lack, and it needs a group that takes CPU tensors.
        mscclpp = installation.import_mscclpp()
        self._bootstrap = mscclpp.TcpBootstrap.create(self.rank, self.ranks)
        self._bootstrap.initialize(members[0].unique_id)
        self._on_all_ranks(lambda: self._check_nodes([member.host for member in members]))
        communicator = mscclpp.Communicator(self._bootstrap)
        kinds = dict.fromkeys(plan.scratch for plan in self.plans)
        self._executors = {kind: mscclpp.Executor(communicator) for kind in kinds}
        self._loaded = {plan: mscclpp.ExecutionPlan(plan.path, self.rank) for plan in self.plans}
        self.data_types = {
            getattr(torch, name): getattr(mscclpp.DataType, name) for name in ELEMENT_TYPES
        }

        # A plan's context registers the buffers of its first call, so these must outlive it.
        elements = max(plan.launch.min_bytes for plan in self.plans) // torch.float32.itemsize
        self._first_buffers = torch.empty(2, elements, dtype=torch.float32, device=self.device)
        self._on_all_ranks(self._test_plans)
        LAUNCHES.claims[self] = self._claim

    def _on_all_ranks(self, step: Callable[[], _Result]) -> list[_Result]:
        """The result of `step` on each rank. An error on one is raised on all, so none waits."""
        result, failure = None, None
        try:
            result = step()
        except Exception as error:
            failure = error
        outcomes: list[Any] = [None] * self.ranks
        report = None if failure is None else str(failure) or type(failure).__name__
        dist.all_gather_object(outcomes, (result, report), self._group)
        if failure is not None:
            raise failure
        for rank, (_, report) in enumerate(outcomes):
            if report is not None:
                problem = f"rank {rank} cannot run its plans"
                raise MslError(Diagnostic("rank-failed", problem, None, tuple(report.splitlines())))
        return [result for result, _ in outcomes]

    def _prepare(self, sources: PlanSources, clamps_half: bool) -> _Member:
        self.plans = load_plans(sources, self.ranks, by_size_alone=True)
        for plan in self.plans:
            if plan.ranks != self.ranks:
                problem = f"this plan is for {plan.ranks} ranks, but the group has {self.ranks}"
                raise plan.error("bad-argument", problem)
        for kind in dict.fromkeys(plan.scratch for plan in self.plans):
            check_shared_proxy([plan for plan in self.plans if plan.scratch == kind])
        self._claim = Claim(
            frozenset(dist.get_process_group_ranks(self._group)),
            any(plan.scratch.depends_on_flag for plan in self.plans),
        )
        LAUNCHES.check_claim(self._claim)
        mscclpp = installation.import_mscclpp()
        self.device = installation.current_gpu().device
        for plan in self.plans:
            installation.check_release(plan)
            installation.check_gpu(plan)
        return _Member(
            plans={plan.name: plan.checksum for plan in self.plans},
            clamps_half=clamps_half,
            launches=LAUNCHES.count,
            host=socket.gethostname(),
            unique_id=mscclpp.TcpBootstrap.create_unique_id() if self.rank == 0 else None,
        )

    def _check_agreement(self, members: Sequence[_Member]) -> None:
        first = members[0]
        for rank, member in enumerate(members):
            if differing := member.plans.items() ^ first.plans.items():
                problem = f"ranks 0 and {rank} do not hold the same plan {min(differing)[0]!r}"
                raise bad_call("bad-argument", problem, "give every rank the same files")
            if member.clamps_half != first.clamps_half:
                raise bad_call("bad-argument", f"ranks 0 and {rank} differ in `clamp_half`")
            if self._claim.depends_on_flag and member.launches != first.launches:
                problem = (
                    f"rank 0 has launched {first.launches:,} plans and rank {rank} "
                    f"{member.launches:,}, so their packet flags differ and packet plans would hang"
                )
                raise flag_error(problem)

    def _check_nodes(self, hosts: Sequence[str]) -> None:
        """From 0.10, MSCCL++ finds which GPUs share memory, and that may be several hosts'."""
        nodes: Sequence[Hashable] = hosts
        if installation.has_release_0_10():
            try:
                per_domain = self._bootstrap.get_n_ranks_per_ipc_domain()
            except Exception as error:  # MSCCL++ makes the check below itself
                raise _uneven_nodes(hosts) from error
            nodes = [rank // per_domain for rank in range(self.ranks)]
        run_lengths = [len(list(run)) for _, run in groupby(nodes)]
        if len(run_lengths) != len(set(nodes)) or len(set(run_lengths)) > 1:
            raise _uneven_nodes(hosts)
        for plan in self.plans:
            if pair := plan.pair_across(nodes):
                one, other = pair
                problem = (
                    f"this plan needs ranks {one} and {other} in one node, "
                    f"but they are on {hosts[one]} and {hosts[other]}"
                )
                remedy = f"compile it with `--gpus-per-node {run_lengths[0]}`"
                raise plan.error("hangs-across-nodes", problem, remedy)

    def _test_plans(self) -> None:
        """Runs each plan once, which makes its connections now rather than in a user's call.

        It also shows a kernel that was built without an operation, which skips it silently.
        """
        self._wait_for_all_ranks()
        wrong = [plan for plan in self.plans if not self._gives_right_result(plan)]
        if wrong:
            problem = "MSCCL++ gave a wrong result for this plan, although the plan is verified"
            remedy = "check that MSCCL++ was built for this GPU's architecture"
            raise wrong[0].error("wrong-result", problem, remedy)

    def _gives_right_result(self, plan: AdmittedPlan) -> bool:
        """Rank r's input is a pattern plus r."""
        rank, ranks = self.rank, self.ranks
        elements = plan.launch.min_bytes // torch.float32.itemsize
        pattern = (torch.arange(elements, device=self.device) % _SELF_TEST_PERIOD).float()
        total = pattern * ranks + sum(range(ranks))
        if plan.collective == "allreduce":
            expected = total
        elif plan.collective == "reducescatter":
            expected = total.view(ranks, -1)[rank]
        elif plan.collective == "alltoall":
            expected = torch.cat([pattern.view(ranks, -1)[rank] + peer for peer in range(ranks)])
        else:
            pattern = pattern[: elements // ranks]
            expected = torch.cat([pattern + peer for peer in range(ranks)])
        source = self._first_buffers[0, : pattern.numel()]
        destination = self._first_buffers[1, : expected.numel()]
        if plan.inplace:
            whole = self._first_buffers[0, :elements]
            source, destination = self._part(whole, source), self._part(whole, destination)
        else:
            destination.fill_(-1)
        source.copy_(pattern + rank)
        self._launch(plan, source, destination, is_capturing=False)
        return bool(torch.equal(destination, expected))

    def run(self, plan: AdmittedPlan, output: Any, input: Any, is_capturing: bool) -> int:
        """Runs `plan` on tensors of any layout and overlap. Returns the number of copies made.

        Peers cannot tell whether this rank copied, so ranks need not agree in any of that.
        """
        copies = 0

        def copy(destination: Any, source: Any) -> Any:
            nonlocal copies
            copies += 1
            destination.view(source.shape).copy_(source)
            return destination

        with torch.cuda.device(self.device), torch.inference_mode():
            source = self._flat(input)
            destination = direct_output = self._flat(output)
            if plan.inplace:
                # An in-place reduce-scatter spoils all its input, which torch's leaves alone.
                whole = direct_output if output.numel() >= input.numel() else None
                if whole is None:
                    whole = self._temporary(max(input, output, key=torch.numel))
                place, destination = self._part(whole, input), self._part(whole, output)
                if source is None or source.data_ptr() != place.data_ptr():
                    if _may_overlap(input, place):
                        input = copy(self._temporary(input), input)
                    source = copy(place, input)
            else:
                if source is None:
                    source = copy(self._temporary(input), input)
                if destination is None or _may_overlap(source, destination):
                    destination = self._temporary(output)
            self._launch(plan, source, destination, is_capturing)
            if direct_output is None or direct_output.data_ptr() != destination.data_ptr():
                copies += 1
                output.detach().copy_(destination.view(output.shape))
        return copies

    def _flat(self, tensor: Any) -> Any:
        """A flat view of `tensor` if the executor can use its memory as it is, or else None."""
        is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_neg()
        if not (is_plain and tensor.device == self.device and tensor.is_contiguous()):
            return None
        return tensor.detach().view(-1) if tensor.data_ptr() % ALIGNMENT == 0 else None

    def _temporary(self, like: Any) -> Any:
        return torch.empty(like.numel(), dtype=like.dtype, device=self.device)

    def _part(self, whole: Any, like: Any) -> Any:
        """Where a buffer of the size of `like` lies in the larger buffer of an in-place call."""
        return whole if like.numel() == whole.numel() else whole.view(self.ranks, -1)[self.rank]

    def _launch(
        self, plan: AdmittedPlan, source: Any, destination: Any, is_capturing: bool
    ) -> None:
        if plan.scratch.depends_on_flag and is_capturing:
            assert self._graph_calls is not None
            if not self._graph_calls:
                self._capture_meeting()
            half = LAUNCHES.count % 2 if plan.scratch.is_double else 0
            self._graph_calls[_PacketWrite(plan, max(source.nbytes, destination.nbytes), half)] += 1
        elif plan.scratch.depends_on_flag and LAUNCHES.was_last_captured:
            # A captured launch flips the flag's parity but makes no ranks meet, so this call may
            # get the half of scratch that a slow peer is still reading.
            self._wait_for_all_ranks()
        with LAUNCHES.in_order(is_capturing) as stream:
            self._executors[plan.scratch].execute(
                self.rank,
                source.data_ptr(),
                destination.data_ptr(),
                source.nbytes,
                destination.nbytes,
                self.data_types[source.dtype],
                self._loaded[plan],
                stream.cuda_stream,
            )
            LAUNCHES.record(is_capturing)

    def is_capturing(self) -> bool:
        with torch.cuda.device(self.device):
            return bool(torch.cuda.is_current_stream_capturing())

    @property
    def pads_graph(self) -> bool:
        return self._graph_calls is not None

    @contextmanager
    def padded_graph(self) -> Iterator[None]:
        """Lets packet plans be captured, and adds the calls that make their replay safe.

        A replay repeats its flags. So each packet must be overwritten by another call of the graph,
        or its reader would accept the last replay's data. And the call before or after a replay
        may use the same half of scratch as its neighbour, so the ranks meet at both ends.
        """
        if self.pads_graph or not self.is_capturing():
            problem = "enter graph_capture once, inside the `with` of torch.cuda.graph"
            raise bad_call("bad-argument", problem)
        calls = self._graph_calls = Counter()
        try:
            yield
            if not self.is_capturing():
                raise bad_call("bad-argument", "the capture ended before graph_capture did")
            while lone := next((write for write, count in calls.items() if count == 1), None):
                self._capture_padding(lone.plan, lone.size)
            if calls:
                self._capture_meeting()
        finally:
            self._graph_calls = None

    def _capture_padding(self, plan: AdmittedPlan, size: int) -> None:
        whole = torch.zeros(size // torch.float32.itemsize, dtype=torch.float32, device=self.device)
        input = whole.view(self.ranks, -1)[self.rank] if plan.collective == "allgather" else whole
        output = whole.view(self.ranks, -1)[0] if plan.collective == "reducescatter" else whole
        self.run(plan, output, input, is_capturing=True)

    def _capture_meeting(self) -> None:
        """Adds a barrier among the ranks to the CUDA graph that is being captured.

        It is a one-element torch allreduce, so it uses no plan's scratch.
        """
        with LAUNCHES.in_order(is_capturing=True):
            dist.all_reduce(torch.zeros(1, device=self.device), group=self._group)

    def _wait_for_all_ranks(self) -> None:
        torch.cuda.synchronize(self.device)
        self._bootstrap.barrier()
        LAUNCHES.was_last_captured = False

    def close(self) -> None:
        """Frees the scratch, once no rank's kernel can reach it."""
        self._wait_for_all_ranks()
        self._executors.clear()
        del LAUNCHES.claims[self]


def _may_overlap(tensor: Any, flat: Any) -> bool:
    """Whether the addresses from the first to the last element of `tensor` meet those of `flat`."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return True  # a subclass may have no address
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((length - 1) * stride for length, stride in steps)
    start: int = tensor.data_ptr()
    end: int = start + elements * tensor.element_size()
    return bool(start < flat.data_ptr() + flat.nbytes and flat.data_ptr() < end)


class PlanWork:
    """What a plan's call returns for `async_op=True`, with the methods of torch's `Work`."""

    def __init__(self, output: Any, device: Any) -> None:
        self._output, self._device = output, device
        self._event = torch.cuda.current_stream(device).record_event()

    def wait(self, timeout: object = None) -> bool:
        """Makes the current stream wait for the call. Like NCCL's, it does not block the host."""
        torch.cuda.current_stream(self._device).wait_event(self._event)
        return True

    def is_completed(self) -> bool:
        return bool(self._event.query())

    def result(self) -> list[Any]:
        return [self._output]

    def get_future(self) -> Any:
        """A future of the output in a list, as a DDP communication hook needs."""
        self.wait()  # a future's users wait for the stream on which it was completed
        future = torch.futures.Future(devices=[self._device] if self._output.is_cuda else None)
        future.set_result(self.result())
        return future


def _uneven_nodes(hosts: Sequence[str]) -> MslError:
    problem = "MSCCL++ needs the same number of ranks in each node, numbered consecutively"
    return bad_call("bad-argument", problem, f"the ranks are on {', '.join(hosts):.200}")
