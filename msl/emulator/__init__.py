"""Collectives on real numbers in one process, bit for bit as the runtimes compute them."""

from msl.emulator.comparison import WrongElement
from msl.emulator.dispatch import CallRecord
from msl.emulator.dtensor import DTensor, distribute_tensor, redistribute_dtensor
from msl.emulator.emulation import Emulation, emulate
from msl.emulator.group import ProcessGroup
from msl.emulator.mesh import DeviceMesh, init_device_mesh
from msl.emulator.mesh_collectives import (
    mesh_all_gather,
    mesh_all_reduce,
    mesh_all_to_all,
    mesh_broadcast,
    mesh_reduce_scatter,
    mesh_scatter,
)
from msl.emulator.per_rank import EmulatorInstrumentation, on_every_rank
from msl.emulator.placements import Partial, Replicate, Shard
from msl.emulator.verdict import Verdict, diagnose
from msl.emulator.world import (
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
