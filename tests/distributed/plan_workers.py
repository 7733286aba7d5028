"""What each of four ranks checks of PlanCommunicator. All the checks share one launch."""

import gc
import json
import logging
import random
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from itertools import product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from msl import MslError, activate, fully_connected
from msl.distributed import PlanCommunicator, installation
from msl.tuner.bundle import Entry, write_bundle
from tests.distributed import mscclpp_stand_in as stand_in
from tests.distributed.mscclpp_stand_in import PROCESS, Misuse
from tests.distributed.plan_files import RANKS, plan
from tests.tuner.conftest import recipe

METHODS = {
    "allgather": "all_gather_into_tensor",
    "reducescatter": "reduce_scatter_tensor",
    "alltoall": "all_to_all_single",
}
REAL_CURRENT_GPU = installation.current_gpu
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def run_checks(link):
    """The names of the checks. A failure ends the launch, since the other ranks would wait."""
    for ranks in (0, 1, 2, 3), (0, 1), (2, 3):
        PROCESS.groups[ranks] = dist.new_group(list(ranks), timeout=timedelta(seconds=120))
    passed = []
    for name, function in CHECKS.items():
        PROCESS.reset_machine()
        with pytest.MonkeyPatch.context() as patch:
            stand_in.install(patch)
            try:
                function(dist.get_rank(), patch)
            except BaseException:
                traceback.print_exc()
                raise RuntimeError(f"{name} failed") from None
        passed.append(name)
    return passed


@contextmanager
def closing(communicator):
    """Only on success: `close` waits for all ranks, so it would turn a failure into a hang."""
    yield communicator
    communicator.close()


def name_of(compiled):
    return json.loads(compiled.text)["name"]


def data(rank, elements, dtype=torch.float32):
    """Small integers, whose sums are exact in every type and order."""
    generator = torch.Generator().manual_seed(rank * 100_003 + elements)
    return torch.randint(0, 30, (elements,), generator=generator).to(dtype)


def expected(collective, rank, elements, dtype=torch.float32, ranks=range(RANKS)):
    inputs = torch.stack([data(peer, elements) for peer in ranks])
    if collective == "allgather":
        result = inputs
    elif collective == "alltoall":
        result = inputs.view(RANKS, RANKS, -1)[:, rank]
    elif collective == "reducescatter":
        result = inputs.sum(0).view(RANKS, -1)[rank]
    else:
        result = inputs.sum(0)
    return result.flatten().to(dtype)


def summed(communicator, rank, elements=64):
    tensor = data(rank, elements)
    communicator.all_reduce(tensor)
    assert torch.equal(tensor, expected("allreduce", rank, elements))
    return communicator.last_route


def rejected(plans, code, words, **options):
    with pytest.raises(MslError) as caught:
        PlanCommunicator(plans, **options)
    assert (caught.value.code, words in str(caught.value)) == (code, True), str(caught.value)


class Subclass(torch.Tensor):
    pass


def laid_out(values, layout):
    if layout == "misaligned":
        return torch.empty(len(values) + 1, dtype=values.dtype)[1:].copy_(values)
    if layout == "strided":
        return torch.empty(len(values) * 2, dtype=values.dtype)[::2].copy_(values)
    if layout == "inference":
        with torch.inference_mode():
            return laid_out(values, "strided")
    if layout == "parameter":
        return torch.nn.Parameter(values.clone())
    return values.clone().as_subclass(Subclass) if layout == "subclass" else values.clone()


@check
def ranks_that_differ_in_layout_and_overlap_run_the_same_plan(rank, patch):
    layouts = "plain", "plain", "misaligned", "strided", "parameter", "subclass", "inference"
    choices = random.Random(rank)
    kinds = [*product(["allreduce", "allgather", "reducescatter"], [True, False])]
    for (collective, inplace), protocol in product([*kinds, ("alltoall", False)], ["LL", "Simple"]):
        compiled = plan(collective, protocol, inplace)
        with closing(PlanCommunicator(compiled)) as communicator:
            for overlap in choices.sample(["none", "none", "in place", "shifted"], 4):
                elements = 32 if collective == "allgather" else 128
                values, result = data(rank, elements), expected(collective, rank, elements)
                input = laid_out(values, choices.choice(layouts))
                output = laid_out(torch.zeros_like(result), choices.choice(layouts))
                if collective == "allreduce":
                    output = input
                    communicator.all_reduce(input)
                else:
                    if overlap != "none":
                        whole = laid_out(torch.zeros(128), choices.choice(layouts[:4]))
                        start = 32 * rank if overlap == "in place" else 20
                        input = whole[start : start + 32] if len(values) == 32 else whole
                        output = whole[start : start + 32] if len(result) == 32 else whole
                        input.copy_(values)
                    getattr(communicator, METHODS[collective])(output, input)
                    if overlap == "none":
                        assert torch.equal(input, values)
                    elif collective == "reducescatter":
                        values[start : start + 32] = result
                        assert torch.equal(input, values)
                assert torch.equal(output, result), (collective, inplace, overlap)
                assert communicator.last_route[:4] == (collective, 512, name_of(compiled), None)


@check
def tensors_that_fit_the_plan_are_not_copied(rank, patch):
    plans = [plan(), plan("allgather"), plan("reducescatter", inplace=False), plan("alltoall")]
    with closing(PlanCommunicator(plans)) as communicator:
        whole, other = torch.zeros(RANKS, 32), torch.zeros(RANKS, 32)
        communicator.all_reduce(whole)
        communicator.all_gather_into_tensor(whole, whole[rank])
        communicator.reduce_scatter_tensor(other[0], whole)
        communicator.all_to_all_single(other, whole)
        assert [(bool(route.plan), route.copies) for route in communicator.routes] == [
            (True, 0)
        ] * 4
        transposed = data(rank, 128).view(RANKS, 32).t()
        communicator.all_reduce(transposed)
        assert torch.equal(transposed.t().flatten(), expected("allreduce", rank, 128))
        assert communicator.last_route.copies == 2


@check
def what_the_executor_would_get_wrong_goes_to_torch(rank, patch):
    plans = [plan(max_bytes=1024), plan("alltoall"), plan("reducescatter")]
    with closing(PlanCommunicator(plans, clamp_half=True)) as communicator:
        for dtype in torch.float16, torch.bfloat16, torch.float32, torch.int32, torch.uint32:
            tensor = data(rank, 64, dtype)
            communicator.all_reduce(tensor, dist.ReduceOp(dist.ReduceOp.SUM))
            assert tensor.tolist() == expected("allreduce", rank, 64).tolist()
            assert communicator.last_route.plan == name_of(plans[0])
        launched = len(PROCESS.launched)

        for elements, words in (0, "below"), (4, "below"), (65, "multiple"), (512, "above"):
            assert words in summed(communicator, rank, elements).reason
        for dtype in torch.int64, torch.float64, torch.uint8:
            tensor = data(rank, 64, dtype)
            communicator.all_reduce(tensor)
            assert torch.equal(tensor, expected("allreduce", rank, 64, dtype))
            assert str(dtype) in communicator.last_route.reason
        tensor = torch.full((64,), float(rank))
        communicator.all_reduce(tensor, op=dist.ReduceOp.MAX)
        assert tensor.tolist() == [3.0] * 64
        gathered = torch.empty(256)
        communicator.all_gather_into_tensor(gathered, data(rank, 64))
        assert torch.equal(gathered, expected("allgather", rank, 64))
        assert communicator.last_route.reason == "there is no allgather plan"
        part = torch.empty(16)
        communicator.reduce_scatter_tensor(part, torch.full((64,), rank + 1.0), dist.ReduceOp.MIN)
        assert part.tolist() == [1.0] * 16

        # The splits of ranks 0 and 1 are even, and those of ranks 2 and 3 are not.
        splits = [32 if rank + peer == 5 else 16 for peer in range(RANKS)]
        output, input = torch.empty(sum(splits)), torch.full((sum(splits),), float(rank))
        communicator.all_to_all_single(output, input, splits, splits)
        assert output.tolist() == [peer for peer in range(RANKS) for _ in range(splits[peer])]

        pair = (0, 1) if rank < 2 else (2, 3)
        tensor = data(rank, 64)
        communicator.all_reduce(tensor, group=PROCESS.groups[pair])
        assert torch.equal(tensor, expected("allreduce", rank, 64, ranks=pair))

        with mock.patch.object(dist, "all_reduce") as fallback:  # gloo lacks some of these
            communicator.all_reduce(tensor, dist.ReduceOp.AVG)
            communicator.all_reduce(tensor, dist._make_nccl_premul_sum(2.0))
            communicator.all_reduce(tensor.to(torch.float8_e4m3fn))
            communicator.all_reduce(tensor.to("meta"))
            communicator.all_reduce(tensor.to_sparse())
        assert fallback.call_count == 5
        with mock.patch.object(dist, "all_to_all_single") as fallback:
            communicator.all_to_all_single(torch.empty(2, 32), torch.empty(2, 32))
            communicator.all_to_all_single(torch.empty(128), torch.empty(64))
            communicator.all_to_all_single(torch.empty(64).int(), torch.empty(64))
        assert fallback.call_count == 3
        assert len(PROCESS.launched) == launched
        assert communicator.plan_for("allreduce", tensor, tensor) == name_of(plans[0])
        assert communicator.plan_for("allreduce", tensor[1:], tensor[1:]) is None
        with pytest.raises(MslError, match="not list"):
            communicator.all_reduce([tensor])
    with pytest.raises(MslError, match="closed"):
        communicator.all_reduce(tensor)


@check
def packet_and_staged_plans_mix_and_outlive_their_files(rank, patch):
    small, large = plan(max_bytes=1024), plan(protocol="Simple")
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, "small.json"), Path(folder, "large.json")]
        paths[0].write_text(small.text, encoding="utf-8-sig")
        paths[1].write_text(large.text)
        communicator = PlanCommunicator([folder, paths, paths[::-1], [small, large]][rank])
    gc.collect()
    with closing(communicator):
        for elements in 64, 256, 272, 64, 64, 1024, 1024, 16:
            chosen = small if elements <= 256 else large
            assert summed(communicator, rank, elements).plan == name_of(chosen)
        assert communicator.routes["allreduce", 256, name_of(small), None, 0] == 3


@check
def clamping_is_noted_once_or_left_to_torch(rank, patch):
    for clamp_half in None, True, False:
        with (
            closing(PlanCommunicator(plan(), clamp_half=clamp_half)) as communicator,
            mock.patch.object(logging.getLogger("msl"), "warning") as note,
        ):
            for _ in range(2):
                tensor = torch.full((64,), 30000, dtype=torch.float16)
                communicator.all_reduce(tensor)
                assert (communicator.last_route.plan is None) == (clamp_half is False)
                assert tensor[0] == (torch.inf if clamp_half is False else 65504)
            assert note.call_count == (clamp_half is None and rank == 0)
            assert summed(communicator, rank).plan


@check
def plans_on_different_streams_run_one_at_a_time(rank, patch):
    side = stand_in.Stream(PROCESS)
    with closing(PlanCommunicator([plan(max_bytes=1024), plan(protocol="Simple")])) as communicator:
        tensor = data(rank, 512)
        with PROCESS.on_stream(side):
            work = communicator.all_reduce(tensor, async_op=True)
        assert PROCESS.flag not in PROCESS.stream.follows
        assert work.wait() and work.is_completed()
        assert PROCESS.flag in PROCESS.stream.follows
        assert torch.equal(work.get_future().wait()[0], expected("allreduce", rank, 512))
        for stream in side, PROCESS.stream, side, PROCESS.stream:
            with PROCESS.on_stream(stream):
                assert summed(communicator, rank).plan
        assert communicator.all_reduce(tensor) is None
        assert communicator.all_reduce(tensor[:3], async_op=True).wait()


@check
def a_plain_capture_skips_packet_plans(rank, patch):
    small, large = plan(max_bytes=1024), plan(protocol="Simple", min_bytes=256)
    with closing(PlanCommunicator([small, large])) as communicator:
        assert summed(communicator, rank).plan == name_of(small)
        with PROCESS.capture() as replay:
            assert summed(communicator, rank).plan == name_of(large)
            assert "CUDA graph" in summed(communicator, rank, 16).reason
        # The captured launch has left the next packet call the same half as the last.
        assert summed(communicator, rank).plan == name_of(small)
        replay()
        replay()


@check
def a_padded_graph_replays_any_packet_calls(rank, patch):
    plans = [
        plan(max_bytes=1024),
        plan(protocol="Simple"),
        plan("allgather"),
        plan("reducescatter"),
    ]
    with closing(PlanCommunicator(plans)) as communicator:
        replays = []
        for sizes in [64], [64, 16, 512], [64] * 5, [64, 512, 64], [512]:
            launched = len(PROCESS.launched)
            with PROCESS.capture() as replay, communicator.graph_capture():
                for elements in sizes:
                    chosen = plans[0] if elements <= 256 else plans[1]
                    assert summed(communicator, rank, elements).plan == name_of(chosen)
            if sizes in ([64] * 5, [64, 512, 64], [512]):
                assert len(PROCESS.launched) - launched == len(sizes)
            replays.append(replay)
        with PROCESS.capture() as replay, communicator.graph_capture():
            communicator.all_gather_into_tensor(torch.empty(64), torch.ones(16))
            communicator.reduce_scatter_tensor(torch.empty(16), torch.ones(64))
        actions = [*replays, replay, lambda: summed(communicator, rank)]
        for first, second in product(actions, repeat=2):
            first()
            second()
        with pytest.raises(MslError, match="inside"), communicator.graph_capture():
            pass


@check
def a_fault_on_one_rank_is_raised_on_all(rank, patch):
    unsafe = plan(protocol="Simple", zero_copy=True)
    rejected(
        unsafe if rank == 2 else plan(), "unsafe-plan" if rank == 2 else "rank-failed", "equal"
    )
    rejected(plan(max_bytes=1024) if rank == 3 else plan(), "bad-argument", "ranks 0 and 3")
    rejected(plan(), "bad-argument", "clamp_half", clamp_half=rank != 1)
    rejected(plan(ranks=2), "bad-argument", "for 2 ranks, but the group has 4")
    if rank == 1:
        patch.setitem(sys.modules, "mscclpp", None)
    rejected(plan(), "missing-extra" if rank == 1 else "rank-failed", "pip install")


@check
def plans_must_fit_the_machine(rank, patch):
    PROCESS.multiprocessors = 1
    rejected(plan(), "unsafe-plan", "resident-threadblocks")
    PROCESS.reset_machine()
    PROCESS.skips_kernels = True
    for collective in "allreduce", "allgather", "reducescatter", "alltoall":
        rejected(plan(collective), "wrong-result", "architecture")
    PROCESS.reset_machine()

    PROCESS.host = f"host{rank % 2}"
    rejected(plan(gpus_per_node=2), "bad-argument", "consecutively")
    PROCESS.host = f"host{rank // 2}"
    rejected(plan(), "hangs-across-nodes", "--gpus-per-node 2")
    with closing(PlanCommunicator(plan(gpus_per_node=2))) as communicator:
        assert summed(communicator, rank).plan
    stand_in.set_release_0_10(patch)
    PROCESS.ranks_per_domain = 2
    rejected(plan(), "hangs-across-nodes", "host0 and host1")
    PROCESS.ranks_per_domain = 4
    with closing(PlanCommunicator(plan())) as communicator:
        assert summed(communicator, rank).plan

    patch.setattr(installation, "current_gpu", REAL_CURRENT_GPU)
    patch.setattr(torch.cuda, "is_available", lambda: False)
    rejected(plan(), "wrong-gpu", "finds none")


@check
def the_stand_in_fails_on_what_the_executor_gets_wrong(rank, patch):
    with closing(PlanCommunicator([plan(max_bytes=1024), plan(protocol="Simple")])) as communicator:
        bootstrap = stand_in.TcpBootstrap.create(rank, RANKS)
        bootstrap.group = PROCESS.groups[0, 1, 2, 3]
        executor = stand_in.Executor(stand_in.Communicator(bootstrap))
        packets, staged = (
            stand_in.ExecutionPlan(each.path, rank) for each in communicator._executors.plans
        )
        memory = torch.zeros(1024)

        def execute(size=256, offset=0, distance=0, kind="float32", loaded=packets, stream=0):
            address = memory.data_ptr() + offset
            data_type = stand_in.DataType[kind]
            executor.execute(
                rank, address, address + distance, size, size, data_type, loaded, stream
            )

        execute()
        for words, call in {
            "not aligned": {"size": 272},
            "valid range": {"size": 2048},
            "misaligned": {"offset": 4},
            "out of place": {"distance": 256},
            "skips this type": {"kind": "float8_e4m3fn"},
            "scratch is shared": {"loaded": staged},
            "at once": {"stream": stand_in.Stream(PROCESS).cuda_stream},
            "share a half": {},
            "ranks differ": {"size": 64 * (rank + 1)},
        }.items():
            with pytest.raises(Misuse, match=words):
                execute(**call)
        with PROCESS.capture() as replay:
            execute()
            execute()
        replay()
        with pytest.raises(Misuse, match="stale"):
            replay()


@check
def an_activated_bundle_serves_a_communicator_that_is_given_no_plans(rank, patch):
    def entry(placement, protocol, low, high):
        options = {"target": "mscclpp", "placement": placement, "protocol": protocol}
        return Entry(recipe(topology=fully_connected(RANKS), **options), low, high)

    entries = entry("in-place", "LL", 64, 1023), entry("in-place", "Simple", 1024, 4096)
    patch.setenv("MSL_PLANS", "")
    patch.delenv("MSL_PLANS")
    with tempfile.TemporaryDirectory() as folder:
        files = write_bundle(folder, [entry("out-of-place", "LL", 64, 512), *entries])["files"]
        activate(folder)
        communicator = PlanCommunicator()
    with closing(communicator):
        for elements, name in (64, files[1]["name"]), (512, files[2]["name"]), (2048, None):
            tensor = data(rank, elements)
            communicator.all_reduce(tensor)
            assert torch.equal(tensor, expected("allreduce", rank, elements))
            assert (communicator.last_route.plan, communicator.last_route.copies) == (name, 0)


@check
def packet_plans_keep_a_process_to_one_group(rank, patch):
    """Last, since it leaves the ranks' flags apart."""
    pair = (0, 1) if rank < 2 else (2, 3)
    group, staged_pair = PROCESS.groups[pair], plan(protocol="Simple", ranks=2)
    with closing(PlanCommunicator(plan())) as first, closing(PlanCommunicator(plan())) as second:
        for communicator in first, second, first:
            assert summed(communicator, rank).plan
        rejected(staged_pair, "launch-count", "another group", group=group)
    with closing(PlanCommunicator(plan(protocol="Simple"))) as world:
        rejected(plan(ranks=2), "launch-count", "another group", group=group)
        with closing(PlanCommunicator(staged_pair, group)) as communicator:
            for _ in range(1 + rank // 2):
                tensor = data(rank, 64)
                communicator.all_reduce(tensor)
                assert torch.equal(tensor, expected("allreduce", rank, 64, ranks=pair))
                assert communicator.last_route.plan
        assert summed(world, rank).plan
    rejected(plan(), "launch-count", "flags differ")
    other = PROCESS.groups[(2, 3) if rank < 2 else (0, 1)]
    rejected(staged_pair, "bad-argument", "not a member", group=other)
