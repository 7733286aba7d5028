"""Imports a machine from NCCL's or RCCL's topology XML.

The file is either a dump, which has a `gpu` element for each GPU, or a cloud's hint file, which has
only the PCI tree.
"""

import re
from collections import Counter
from itertools import combinations, pairwise

from msl.diagnostics import MslError, plural
from msl.support.inputs import line_at
from msl.support.safe_xml import Element, parse_xml
from msl.support.units import MAX_RANKS
from msl.topology.gpu_models import (
    GpuModel,
    amd_architecture,
    model_with_id,
    with_link_bandwidth,
    with_models,
)
from msl.topology.machine import ERROR_CODE, MAX_WIDTH, MachineSpec, bad_topology
from msl.topology.nccl_ports import with_network
from msl.topology.nccl_tree import (
    CPU_CLASS,
    BadElement,
    PciTree,
    Position,
    attribute,
    hexadecimal,
    integer,
    path_between,
    shared_nodes,
)

_SOURCE = "the topology XML"
_GPU_CLASSES = "0x03", "0x1200"
_COMPUTE_CLASSES = "0x0302", "0x1200"
_VGA_CLASS = "0x0300"
_NVSWITCH_CLASS = "0x068000"
_HIDDEN_NVSWITCH = "fffffff:ff:ff.0"
"""The bus id that NCCL writes for a switch that the host cannot see."""


def read_nccl_xml(text: str, file: str, name: str) -> MachineSpec:
    """The machine in `text`, called `name`."""
    root = _parsed(text, file)
    try:
        return _machine(root, name)
    except BadElement as bad:
        raise bad_topology(bad.problem, file, bad.line) from None


def _parsed(text: str, file: str) -> Element:
    """The root element, without any shell prompt that was pasted above or below it."""
    if "<!ENTITY" in text:
        raise bad_topology("topology XML may not define entities", file)
    start = re.search(r"<(?:!--|system\b)" if "<system" in text else r"<\w", text)
    first = start.start() if start else 0
    last = text.rfind("</system>")
    body = text[first : last + len("</system>")] if last >= 0 else text[first:]
    blank_lines = "\n" * text.count("\n", 0, first)  # these keep the line numbers
    try:
        return parse_xml(blank_lines + body, file, ERROR_CODE)
    except MslError:
        end = text.find("</system>")
        if end >= 0 and (second := text.find("<system", end)) >= 0:
            problem = "a second topology dump starts here; keep that of one node"
            raise bad_topology(problem, file, line_at(text, second)) from None
        raise


def _machine(root: Element, name: str) -> MachineSpec:
    if root.tag != "system":
        raise BadElement(f"topology XML has the root <system>, not <{root.tag[:40]}>", root)
    tree = PciTree(root)
    dumped = list(root.iter("gpu"))
    listed = dumped or [pci for pci in root.iter("pci") if _is_gpu(pci)]
    gpus = listed
    if not dumped and any(attribute(pci, "class").startswith(_COMPUTE_CLASSES) for pci in listed):
        # Then a VGA controller is the server's console.
        gpus = [pci for pci in listed if not attribute(pci, "class").startswith(_VGA_CLASS)]
    _check_gpu_count(gpus, root)
    machine = _numbered(MachineSpec(name, len(gpus)), gpus, tree)
    places = [tree.position(gpu) for gpu in gpus]
    if dumped:
        machine = _with_links(machine, gpus, places)
    else:
        machine = _with_class_assumptions(machine, listed, gpus)
        machine = machine.with_origin(
            "fabric", "unknown", "a hint file lists no NVLink or xGMI links"
        )
    if (hosts := len({place.host for place in places})) > 1:
        if not all(machine.switch_links or [0]):
            problem = "this dump covers several hosts that no NVSwitch joins"
            raise BadElement(f"{problem}; give that of one, and join copies with --nodes", root)
        machine = machine._replace(summary=f"{hosts} hosts in one NVLink domain, as one node")
    machine = with_link_bandwidth(_with_gpu_type(machine, gpus, places))
    machine = _with_pcie_bandwidth(_with_pcie_tree(machine, places), places)
    return with_network(machine, root, tree, places, _SOURCE)


def _model(pci: Element) -> GpuModel | None:
    return model_with_id(hexadecimal(pci, "vendor"), hexadecimal(pci, "device"))


def _is_gpu(pci: Element) -> bool:
    pci_class = attribute(pci, "class")
    return pci_class.startswith(_GPU_CLASSES) if pci_class else _model(pci) is not None


def _check_gpu_count(gpus: list[Element], root: Element) -> None:
    devices = [pci for pci in root.iter("pci") if pci.find("pci") is None]
    if not gpus and any(not attribute(pci, "class") for pci in devices):
        problem = "this file does not tell GPUs from other devices, as they have no class"
        advice = "run a job with NCCL_TOPO_DUMP_FILE=topo.xml, and give that dump"
        raise BadElement(f"{problem}; {advice}", root)
    if not 0 < len(gpus) <= MAX_RANKS:
        raise BadElement(f"the file has {len(gpus):,} GPUs; it needs 1 to {MAX_RANKS:,}", root)


def _with_gpu_type(
    machine: MachineSpec, gpus: list[Element], places: list[Position]
) -> MachineSpec:
    """Adds the multiprocessors and the architecture, from the dump or else from the PCI ids."""
    # For an NVIDIA GPU, `sm` is the compute capability instead.
    counts = [integer(gpu, "sm", 1 << 16) if gpu.get("gcn") else None for gpu in gpus]
    if all(counts):
        fewest = min(filter(None, counts))
        machine = machine.with_origin("multiprocessors", "source", _SOURCE, fewest)
    architectures = [name for gpu in gpus if (name := _architecture(gpu))]
    if len(set(architectures)) > 1:
        reason = f"the GPUs differ; the first has {architectures[0]}"
        machine = machine.with_origin("architecture", "assumed", reason, architectures[0])
    elif architectures:
        machine = machine.with_origin("architecture", "source", _SOURCE, architectures[0])
    models = [_model(place.chain[-1].element) if place.chain else None for place in places]
    if len({(place.host, place.bus) for place in places}) < len(places) and places[0].chain:
        reason = "some ranks share a device; each is given all of its links"
        machine = machine.with_origin("gpus", "assumed", reason)
        models = []  # a part of a GPU has fewer multiprocessors than its model
    return with_models(machine, models)


def _architecture(gpu: Element) -> str | None:
    """Such as `sm_90` or `gfx942`."""
    if gcn := attribute(gpu, "gcn"):
        return amd_architecture(gcn)
    capability = attribute(gpu, "sm")
    return f"sm_{capability}" if re.fullmatch(r"[0-9]{2,3}", capability) else None


def _with_class_assumptions(
    machine: MachineSpec, listed: list[Element], gpus: list[Element]
) -> MachineSpec:
    """Records what was assumed in picking a hint file's GPUs by their PCI classes."""
    assumptions = []
    if left_out := len(listed) - len(gpus):
        assumptions.append(f"{plural(left_out, 'VGA controller')} left out")
    if len({attribute(gpu, "class")[:6] for gpu in gpus}) > 1:
        assumptions.append("their PCI classes differ, so some may not be GPUs")
    status, text = machine.origins["gpus"]
    return machine.with_origin(
        "gpus", "assumed" if assumptions else status, "; ".join([text, *assumptions])
    )


def _numbered(machine: MachineSpec, gpus: list[Element], tree: PciTree) -> MachineSpec:
    """Sorts `gpus` in place by rank, and records in the machine how they were numbered."""
    ranks = {gpu: integer(gpu, "rank", 1 << 30) for gpu in gpus}
    if None in ranks.values():
        gpus.sort(key=lambda gpu: (tree.position(gpu).host, tree.position(gpu).bus))
        return machine.with_origin("gpus", "assumed", "their ranks are unknown; numbered by bus id")
    gpus.sort(key=lambda gpu: ranks[gpu] or 0)
    for before, gpu in pairwise(gpus):
        if ranks[before] == ranks[gpu]:
            raise BadElement(f"two GPUs have rank {ranks[gpu]}", gpu)
    if ranks[gpus[-1]] != len(gpus) - 1:
        return machine.with_origin("gpus", "assumed", "the file's ranks are renumbered from 0")
    return machine.with_origin("gpus", "source", _SOURCE)


def _leads_to_switch(link: Element) -> bool:
    """NCCL takes an NVLink to anything but a GPU or a CPU to end at the one NVSwitch."""
    target_class = attribute(link, "tclass")
    if target_class == _NVSWITCH_CLASS or attribute(link, "target") == _HIDDEN_NVSWITCH:
        return True
    is_other = bool(target_class) and not target_class.startswith((*_GPU_CLASSES, CPU_CLASS))
    return link.tag == "nvlink" and is_other


def _with_links(machine: MachineSpec, gpus: list[Element], places: list[Position]) -> MachineSpec:
    ranks_at: dict[tuple[int, str], list[int]] = {}
    for rank, place in enumerate(places):
        ranks_at.setdefault((place.host, place.bus), []).append(rank)
    ports = [0] * len(gpus)  # each GPU's links to an NVSwitch
    counts = Counter[tuple[int, int]]()  # the direct links from one GPU to another
    strays = 0  # links to any other device
    fabric = None
    for rank, gpu in enumerate(gpus):
        for link in gpu.iterchildren("nvlink", "xgmi"):
            count = integer(link, "count", MAX_WIDTH)
            if count is None:
                raise BadElement(f"<{link.tag}> has no count", link)
            if attribute(link, "tclass") == CPU_CLASS:
                continue  # it is part of the GPU's position
            fabric = link.tag
            target = places[rank].host, attribute(link, "target")
            peers = [peer for peer in ranks_at.get(target, []) if peer != rank]
            if not peers and _leads_to_switch(link):
                ports[rank] += count
            elif not peers:
                strays += count
            elif count:
                counts.update({(rank, peer): count for peer in peers})
            if max([ports[rank], *(counts[rank, peer] for peer in peers)]) > MAX_WIDTH:
                raise BadElement(f"this GPU has more than {MAX_WIDTH:,} links to one place", link)
    if strays:
        text = f"{strays} links to devices that are not among the file's GPUs are left out"
        machine = machine.with_origin("fabric", "assumed", text, fabric)
    if not (any(ports) or counts):
        return machine
    if any(ports):
        machine = machine.with_origin("switch_links", "source", _SOURCE, tuple(ports))
    widths = {(min(p), max(p)): min(n, counts[p[::-1]] or n) for p, n in counts.items()}
    links = tuple((*pair, width) for pair, width in sorted(widths.items()))
    if any(count != counts[pair[::-1]] for pair, count in counts.items()):
        machine = machine.with_origin(
            "links", "assumed", "ends disagree; the lesser count given", links
        )
    elif links:
        machine = machine.with_origin("links", "source", _SOURCE, links)
    return machine._replace(fabric=fabric)


def _with_pcie_tree(machine: MachineSpec, places: list[Position]) -> MachineSpec:
    numa = tuple(place.numa for place in places)
    if None in numa:
        machine = machine.with_origin("numa", "unknown", "the file gives no NUMA nodes")
    else:
        machine = machine.with_origin("numa", "source", _SOURCE, numa)
    under: dict[Element, list[int]] = {}
    for rank, place in enumerate(places):
        if place.chain:
            under.setdefault(place.chain[0].element, []).append(rank)
    if switches := tuple(tuple(ranks) for ranks in under.values() if len(ranks) > 1):
        machine = machine.with_origin("pcie_switches", "source", _SOURCE, switches)
    return machine


def _slowest_links(machine: MachineSpec, places: list[Position]) -> list[float]:
    """For each GPU that reaches another by PCIe, the slowest link on its side of those paths.

    If NVLink or xGMI joins every pair, these are the GPUs' own links. 0 stands for unknown.
    """
    ports = machine.switch_links or (0,) * machine.gpus
    linked = {(first, second) for first, second, _ in machine.links}
    farthest: dict[int, tuple[int, int]] = {}  # the switches shared with a peer, and that peer
    for first, second in combinations(range(machine.gpus), 2):
        if (first, second) not in linked and not (ports[first] and ports[second]):
            shared = shared_nodes(places[first], places[second])
            for gpu, peer in (first, second), (second, first):
                farthest[gpu] = min(farthest.get(gpu, (shared, peer)), (shared, peer))
    if not farthest:
        return [place.own_bandwidth for place in places]
    paths = (path_between(places[gpu], places[peer]) for gpu, (_, peer) in farthest.items())
    return [min((link.bandwidth for link in path.up), default=0) for path in paths]


def _with_pcie_bandwidth(machine: MachineSpec, places: list[Position]) -> MachineSpec:
    slowest = _slowest_links(machine, places)
    speeds = sorted(set(slowest) - {0})
    if len(speeds) > 1:
        reason = f"the GPUs' links differ, from {speeds[0]:g} to {speeds[-1]:g} GB/s; the slowest"
        machine = machine.with_origin("pcie_bandwidth", "assumed", reason, speeds[0])
    elif speeds and 0 in slowest:
        reason = "stated for only some of the GPUs"
        machine = machine.with_origin("pcie_bandwidth", "assumed", reason, speeds[0])
    elif speeds:
        machine = machine.with_origin("pcie_bandwidth", "source", _SOURCE, speeds[0])
    return machine
