"""What is known of each GPU model, for the values that a topology dump leaves out."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from msl.topology.machine import MachineSpec

_NVIDIA = 0x10DE
AMD = 0x1002


class GpuModel(NamedTuple):
    """A product. `pattern` finds it in a product name, and `devices` are its PCI device ids."""

    name: str
    pattern: str
    architecture: str
    multiprocessors: int
    devices: tuple[int, ...]


# A name is matched from the top, so a variant stands above its family.
_MODELS = (
    GpuModel("P100", "P100", "sm_60", 56, (0x15F7, 0x15F8, 0x15F9)),
    GpuModel("V100", "V100S?", "sm_70", 80, (0x1DB1, 0x1DB4, 0x1DB5, 0x1DB6, 0x1DB8, 0x1DF6)),
    GpuModel("T4", "T4", "sm_75", 40, (0x1EB8,)),
    GpuModel("RTX 2080 Ti", "RTX 2080 Ti", "sm_75", 68, (0x1E04, 0x1E07)),
    GpuModel("Quadro RTX 6000", "Quadro RTX [68]000", "sm_75", 72, (0x1E30, 0x1E78)),
    GpuModel("A100", "A100", "sm_80", 108, (0x20B0, 0x20B2, 0x20B5, 0x20F1)),
    GpuModel("A800", "A800", "sm_80", 108, (0x20F3, 0x20F5)),
    GpuModel("A30", "A30", "sm_80", 56, (0x20B7,)),
    GpuModel("A10", "A10", "sm_86", 72, (0x2236,)),
    GpuModel("A10G", "A10G", "sm_86", 80, (0x2237,)),
    GpuModel("A40", "A40", "sm_86", 84, (0x2235,)),
    GpuModel("RTX A5000", "RTX A5000(?! Laptop)", "sm_86", 64, (0x2231,)),
    GpuModel("RTX A6000", "RTX A6000", "sm_86", 84, (0x2230,)),
    GpuModel("RTX 3090", "RTX 3090", "sm_86", 82, (0x2204,)),
    GpuModel("L4", "L4", "sm_89", 58, (0x27B8,)),
    GpuModel("L20", "L20", "sm_89", 92, (0x26BA,)),
    GpuModel("L40", "L40S?", "sm_89", 142, (0x26B5, 0x26B9)),
    GpuModel("RTX 6000 Ada", "RTX 6000 Ada", "sm_89", 142, (0x26B1,)),
    GpuModel("RTX 4090", "RTX 4090(?! ?D| Laptop)", "sm_89", 128, (0x2684,)),
    GpuModel("H100 PCIe", "H100 PCIe", "sm_90", 114, (0x2331,)),
    GpuModel("H800 PCIe", "H800 PCIe", "sm_90", 114, (0x2322,)),
    GpuModel("H100", "H100", "sm_90", 132, (0x2321, 0x2330, 0x2339)),
    GpuModel("H800", "H800", "sm_90", 132, (0x2324,)),
    GpuModel("H20", "H20", "sm_90", 78, (0x2329, 0x232C)),
    GpuModel("H200", "H200", "sm_90", 132, (0x2335, 0x233B)),
    GpuModel("GH200", "GH200", "sm_90", 132, (0x2342, 0x2348)),
    GpuModel("B200", "G?B200", "sm_100", 148, (0x2901, 0x2941)),
    GpuModel("B300", "G?B300", "sm_103", 148, (0x3182, 0x31C2)),
    GpuModel("RTX 5090", "RTX 5090(?! Laptop)", "sm_120", 170, (0x2B85,)),
    GpuModel("RTX PRO 6000", "RTX PRO 6000", "sm_120", 188, (0x2BB1, 0x2BB5)),
    GpuModel("GB10", "GB10", "sm_121", 48, (0x2E12,)),
    GpuModel("MI50", "MI50", "gfx906", 60, (0x66A1,)),
    GpuModel("MI100", "MI100", "gfx908", 120, (0x738C,)),
    GpuModel("MI210", "MI210", "gfx90a", 104, (0x740F,)),
    GpuModel("MI250", "MI250X?", "gfx90a", 104, (0x7408, 0x740C)),
    GpuModel("MI300A", "MI300A", "gfx942", 228, (0x74A0,)),
    GpuModel("MI300X", "MI300X", "gfx942", 304, (0x74A1, 0x74B5)),
    GpuModel("MI308X", "MI308X", "gfx942", 80, (0x74A2,)),
    GpuModel("MI325X", "MI325X", "gfx942", 304, (0x74A5,)),
    GpuModel("MI350", "MI35[05]X", "gfx950", 256, (0x75A0, 0x75A3)),
)
"""Where one entry covers several products, it has the lowest count of multiprocessors."""

_BY_PCI_ID = {
    (AMD if model.architecture.startswith("gfx") else _NVIDIA, device): model
    for model in _MODELS
    for device in model.devices
}

LINK_BANDWIDTHS = {
    "sm_60": 20.0,
    "sm_70": 25.0,
    "sm_75": 25.0,
    "sm_80": 25.0,
    "sm_86": 14.0625,
    "sm_90": 25.0,
    "sm_100": 50.0,
    "sm_103": 50.0,
    "gfx906": 46.0,
    "gfx908": 46.0,
    "gfx90a": 50.0,
    "gfx940": 64.0,
    "gfx941": 64.0,
    "gfx942": 64.0,
    "gfx950": 76.8,
}
"""The GB/s of one NVLink or xGMI link in each direction, by architecture."""


def amd_architecture(code: str) -> str:
    """Such as `gfx90a`, however AMD's tools spell it; `gfx` if `code` is no architecture.

    Some print its last digit in decimal: older RCCL as `910`, and rocm-smi as `gfx9010`.
    """
    code = code.lower().partition(":")[0].removeprefix("gfx")
    if code == "910":
        return "gfx90a"
    if decimal := re.fullmatch(r"((?:9|1[0-9])[0-9])(0[0-9]|1[0-5])", code):
        return f"gfx{decimal[1]}{int(decimal[2]):x}"
    return f"gfx{code}" if re.fullmatch(r"[0-9a-f]{3,4}", code) else "gfx"


def model_with_id(vendor: int | None, device: int | None) -> GpuModel | None:
    return _BY_PCI_ID.get((vendor or 0, device or 0))


def model_named(product: str) -> GpuModel | None:
    """The model in a product name such as `NVIDIA H100 80GB HBM3`."""
    matching = (model for model in _MODELS if re.search(rf"(?i)\b{model.pattern}\b", product))
    return next(matching, None)


def with_models(machine: MachineSpec, models: Sequence[GpuModel | None]) -> MachineSpec:
    """Fills in the multiprocessors and the architecture, if every GPU's model is known."""
    known = [model for model in models if model]
    if not known or len(known) < len(models):
        if machine.multiprocessors:
            return machine
        reason = "the file does not count them, and names no GPU model that msl knows"
        return machine.with_origin("multiprocessors", "unknown", reason)
    smallest = min(known, key=lambda model: model.multiprocessors)
    for key in "multiprocessors", "architecture":
        value = getattr(smallest, key)
        if getattr(machine, key) not in (None, "gfx"):
            continue
        if all(getattr(model, key) == value for model in known):
            reason = f"vendor specification of the {smallest.name}, from memory"
            machine = machine.with_origin(key, "unconfirmed", reason, value)
        else:
            reason = f"the GPUs differ; as for the {smallest.name}"
            machine = machine.with_origin(key, "assumed", reason, value)
    return machine


def with_link_bandwidth(machine: MachineSpec) -> MachineSpec:
    """Assumes the bandwidth of one link from the architecture, if the machine has links."""
    if not machine.lists_links or machine.link_bandwidth:
        return machine
    if speed := LINK_BANDWIDTHS.get(machine.architecture or ""):
        reason = f"not stated; the vendor's value for {machine.architecture}"
        return machine.with_origin("link_bandwidth", "assumed", reason, speed)
    if machine.fabric != "xgmi":
        return machine
    # Before the MI300X, no GPU had a link to each of seven others.
    is_mesh = machine.gpus >= 8 and len(machine.links) == machine.gpus * (machine.gpus - 1) // 2
    like, architecture = ("MI300X", "gfx942") if is_mesh else ("MI250", "gfx90a")
    reason = f"not stated; as for an xGMI link of an {like}"
    return machine.with_origin("link_bandwidth", "assumed", reason, LINK_BANDWIDTHS[architecture])
