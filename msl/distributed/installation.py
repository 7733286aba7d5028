"""Finds the installed MSCCL++ and this process's GPU, and checks a plan against both."""

from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

from msl.diagnostics import Diagnostic, MslError
from msl.distributed.plans import AdmittedPlan


class CurrentGpu(NamedTuple):
    """The device that this process has set."""

    device: Any
    multiprocessors: int


def import_mscclpp(module: str = "mscclpp") -> ModuleType:
    try:
        return import_module(module)
    except ImportError as error:
        advice = (
            "build release 0.9 or later from source, on every node:",
            "git clone --branch v0.10.0 https://github.com/microsoft/mscclpp",
            "pip install './mscclpp[cuda12]'  (or cuda13, rocm6, rocm7)",
        )
        problem = f"running plans needs MSCCL++, which cannot be imported: {error}"
        raise MslError(Diagnostic("missing-extra", problem, None, advice)) from None


def has_release_0_10() -> bool:
    """Found by a method that it added: checkouts after 0.10.0 can call themselves 0.9.0."""
    return hasattr(import_mscclpp().TcpBootstrap, "get_n_ranks_per_ipc_domain")


def current_gpu() -> CurrentGpu:
    import torch

    if not torch.cuda.is_available():
        problem = "MSCCL++ runs plans on GPUs, and torch finds none"
        remedy = "`mslc run` and `mslc emulate` run a plan on the CPU"
        raise MslError(Diagnostic("wrong-gpu", problem, None, (remedy,)))
    device = torch.device("cuda", torch.cuda.current_device())
    return CurrentGpu(device, torch.cuda.get_device_properties(device).multi_processor_count)


def check_release(plan: AdmittedPlan) -> None:
    if plan.launch.needs_newer_release and not has_release_0_10():
        problem = "this plan has the condition `release`: it needs MSCCL++ 0.10 or later"
        raise plan.error("unsafe-plan", problem)


def check_gpu(plan: AdmittedPlan) -> None:
    threadblocks = plan.executable.resources.threadblocks
    multiprocessors = current_gpu().multiprocessors
    if threadblocks > multiprocessors:
        problem = (
            f"this plan has the condition `resident-threadblocks`: it may hang, with "
            f"{threadblocks} threadblocks on {multiprocessors} multiprocessors"
        )
        raise plan.error("unsafe-plan", problem, "compile it with fewer instances")
    if plan.launch.uses_switch and not import_mscclpp().is_nvls_supported():
        problem = "this plan has the condition `switch-hardware`, and this GPU has no multicast"
        raise plan.error("unsafe-plan", problem, "compile it without `--switch`")
