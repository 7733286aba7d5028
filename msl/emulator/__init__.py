"""Collectives on real numbers in one process, bit for bit as the runtimes compute them."""

from msl.emulator.diagnosis.compare import WrongElement
from msl.emulator.diagnosis.verdict import Verdict, diagnose
from msl.emulator.emulation import Emulation, emulate
from msl.emulator.groups.dispatch import CallRecord
from msl.emulator.groups.dtensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_tensor,
    redistribute_dtensor,
)
from msl.emulator.groups.mesh import (
    DeviceMesh,
    init_device_mesh,
    mesh_all_gather,
    mesh_all_reduce,
    mesh_all_to_all,
    mesh_broadcast,
    mesh_reduce_scatter,
    mesh_scatter,
)
from msl.emulator.groups.per_rank import EmulatorInstrumentation, on_every_rank
from msl.emulator.groups.process_group import (
    ProcessGroup,
    destroy_process_group,
    get_group_rank,
    get_process_group_ranks,
    get_rank,
    get_world_size,
    init_process_group,
    is_initialized,
    new_group,
    set_rank,
)
from msl.nccl.machine import Machine

__all__ = [
    "CallRecord",
    "DTensor",
    "DeviceMesh",
    "Emulation",
    "EmulatorInstrumentation",
    "Machine",
    "Partial",
    "ProcessGroup",
    "Replicate",
    "Shard",
    "Verdict",
    "WrongElement",
    "destroy_process_group",
    "diagnose",
    "distribute_tensor",
    "emulate",
    "get_group_rank",
    "get_process_group_ranks",
    "get_rank",
    "get_world_size",
    "init_device_mesh",
    "init_process_group",
    "is_initialized",
    "mesh_all_gather",
    "mesh_all_reduce",
    "mesh_all_to_all",
    "mesh_broadcast",
    "mesh_reduce_scatter",
    "mesh_scatter",
    "new_group",
    "on_every_rank",
    "redistribute_dtensor",
    "set_rank",
]
