"""Imports a machine from the table that `nvidia-smi topo -m` prints."""

import re
from itertools import combinations, takewhile
from typing import NamedTuple

from msl.diagnostics import printable
from msl.support.units import MAX_RANKS
from msl.topology.gpu_models import model_named, with_link_bandwidth, with_models
from msl.topology.machine import MAX_NICS, MachineSpec, Status, bad_topology
from msl.topology.nics import Path, Port, network_of_device, with_nics
from msl.topology.pasted_text import BadTable, plain_lines

_CELL = re.compile(r"\s*(X|NV\d{1,9}|PIX|PXB|PHB|NODE|SYS|SOC)")
_DEVICE = re.compile(r"GPU\d+|NIC\d+|mlx\d_(?:bond_)?\d+|\S+")
_GPU_ROW = re.compile(r"GPU(\d{1,9})(?!\d)(?!\s*(?:GPU|NIC|mlx|CPU|:))(.*)")
_ROW_ANYWHERE = re.compile(r"\bGPU\d{1,9}\s+(?:X|NV\d+|PIX|PXB|PHB|NODE|SYS|SOC)\b")
_P2P_CELL = re.compile(r"\b(OK|[CGT]?NS|DR|U)\b")
_LEGEND_ENTRY = re.compile(r"(NIC\d{1,9}):\s*(\S+)")
_PRODUCT = re.compile(r"(?:GPU \d{1,4}:|\d{1,4}\s+(?=NVIDIA|Tesla|GeForce|Quadro))(.{1,60})")
"""A line that names a GPU, in the output of `nvidia-smi` or of `nvidia-smi -L`."""
_MAX_NVLINKS = 72

_SOURCE = "nvidia-smi topo -m"
_DISTANCES = {"PIX": 1, "PXB": 2, "PHB": 3, "NODE": 4, "SYS": 5}
_NVLINKS_OF_A_GPU = 18
_MIN_SWITCH_LINKS = 6  # a V100's, in a DGX-2

_NUMA_AFFINITY = r"NUMA\s?Aff"
_AFFINITIES = r"CPU\s?Aff|\bCPU$", _NUMA_AFFINITY, r"GPU\s?NUMA"
"""Patterns for the titles of the columns after the devices, in their order."""


class _GpuRow(NamedTuple):
    """One GPU's row: its cells, towards the GPUs and then the NICs, and the words after them."""

    cells: list[str]
    trailing: list[str]
    line: int


class _LinkTable(NamedTuple):
    """The parsed table. `titles` are the `_AFFINITIES` in its header; None if it has no header."""

    rows: list[_GpuRow]
    nics: list[str]
    titles: list[str] | None


def run_nvidia_smi() -> str:
    """The table of this machine."""
    import subprocess

    try:
        return subprocess.check_output(["nvidia-smi", "topo", "-m"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        problem = f"`nvidia-smi topo -m` failed ({error}); pass its text to nvlink_only()"
        raise bad_topology(problem) from None


def has_gpu_rows(text: str) -> bool:
    """Whether `text` holds rows of the table, even ones that cannot be read."""
    return any(_ROW_ANYWHERE.search(line) for line in plain_lines(text))


def read_nvidia_smi(text: str, file: str | None, name: str) -> MachineSpec:
    """The machine in `text`, called `name`. `file` is None for text that a script gave."""
    lines = plain_lines(text)
    try:
        table = _read_table(_without_other_tables(lines))
    except BadTable as bad:
        problem = f"cannot read this as the text of `nvidia-smi topo -m`: {bad.cause}"
        raise bad_topology(problem, file, bad.line) from None
    machine = MachineSpec(name, len(table.rows)).with_origin("gpus", "source", _SOURCE)
    products = [match[1] for line in lines if (match := _PRODUCT.match(line))]
    machine = with_models(machine, [model_named(product) for product in products])
    machine = _with_numa(with_link_bandwidth(_with_nvlinks(machine, table)), table)
    if switches := _pcie_switches(table, machine.numa):
        machine = machine.with_origin("pcie_switches", "source", _SOURCE, switches)
    if not table.nics:
        return machine.with_origin("nics", "unknown", "the text lists no NIC")
    return _with_nics(machine, table, lines)


def _with_nvlinks(machine: MachineSpec, table: _LinkTable) -> MachineSpec:
    """Adds the NVLinks. The table prints the same for a switch as for a full mesh of links.

    A switch is inferred only if a mesh would take more NVLinks than any GPU has.
    """
    gpus = range(machine.gpus)
    widths = [
        [int(cell[2:]) if cell.startswith("NV") else 0 for cell in row.cells[: machine.gpus]]
        for row in table.rows
    ]
    links = tuple((a, b, widths[a][b]) for a, b in combinations(gpus, 2) if widths[a][b])
    if not links:
        return machine
    machine = machine._replace(fabric="nvlink")
    ports = tuple(map(max, widths))
    could_be_switch = (len(links) > 1 or max(ports) >= _MIN_SWITCH_LINKS) and all(
        widths[a][b] == min(ports[a], ports[b]) for a, b in combinations(gpus, 2)
    )
    direct_links = max(map(sum, widths))
    if could_be_switch and direct_links > _NVLINKS_OF_A_GPU:
        reason = f"{_SOURCE}; a switch, as direct wiring would take {direct_links} NVLinks a GPU"
        return machine.with_origin("switch_links", "source", reason, ports)
    if could_be_switch or direct_links > _NVLINKS_OF_A_GPU:
        reason = f"direct wiring, {direct_links} NVLinks a GPU; a switch would print the same"
        return machine.with_origin("links", "assumed", reason, links)
    return machine.with_origin("links", "source", _SOURCE, links)


def _with_numa(machine: MachineSpec, table: _LinkTable) -> MachineSpec:
    rows, titles = [row.trailing for row in table.rows], table.titles
    # An empty cell leaves no word, so only a full row says which word is in which column.
    is_full = all(len(words) >= len(titles or _AFFINITIES) for words in rows)
    cpus = [words[0] if words else "" for words in rows]
    are_cpus = is_full or all(re.search("[-,]", word) for word in cpus)
    status: Status = "source" if is_full else "assumed"
    stated = []
    if titles is None and are_cpus:
        stated = [word for words in rows for word in words[1:2]]
    elif titles and _NUMA_AFFINITY in titles and is_full:
        stated = [words[titles.index(_NUMA_AFFINITY)] for words in rows]
    if len(stated) == machine.gpus and all(re.fullmatch(r"[0-9]{1,4}", word) for word in stated):
        reason = _SOURCE if is_full else "no header; the column after the CPU lists"
        return machine.with_origin("numa", status, reason, tuple(map(int, stated)))
    if any(re.match(r"\d+[-,]\d", word) for word in stated):
        return machine.with_origin("numa", "unknown", "NUMA Affinity gives a GPU several nodes")
    groups = list(dict.fromkeys(cpus))
    if are_cpus and len(groups) > 1 and all(group[:1].isdigit() for group in groups):
        reason = "one node for each list under CPU Affinity"
        return machine.with_origin("numa", "assumed", reason, tuple(map(groups.index, cpus)))
    if any(rows) and not are_cpus:
        return machine.with_origin(
            "numa", "unknown", "an affinity cell is empty, and it is unclear which"
        )
    return machine.with_origin("numa", "unknown", "the text gives no NUMA nodes")


def _pcie_switches(table: _LinkTable, numa: tuple[int, ...]) -> tuple[tuple[int, ...], ...]:
    """The groups of GPUs that share a PCIe switch with each other, or with one NIC.

    The column of a NIC shows this even where NVLink hides it in the cells between GPUs.
    """
    groups: list[tuple[list[int], set[int]]] = []
    for gpu, row in enumerate(table.rows):
        near = {column for column, cell in enumerate(row.cells) if cell in ("X", "PIX", "PXB")}
        for gpus, devices in groups:
            if near & devices and (not numa or numa[gpu] == numa[gpus[0]]):
                gpus.append(gpu)
                devices |= near
                break
        else:
            groups.append(([gpu], near))
    return tuple(tuple(gpus) for gpus, _ in groups if len(gpus) > 1)


def _with_nics(machine: MachineSpec, table: _LinkTable, lines: list[str]) -> MachineSpec:
    first, numa = machine.gpus, machine.numa
    distances = [[_DISTANCES.get(cell, 0) for cell in row.cells[first:]] for row in table.rows]
    devices = {match[1]: match[2] for line in lines if (match := _LEGEND_ENTRY.match(line))}
    ports = []
    for name, column in zip(table.nics, zip(*distances, strict=True), strict=True):
        is_placed = numa and min(column) < _DISTANCES["SYS"]
        node = numa[column.index(min(column))] if is_placed else None
        ports.append(Port(name, numa=node, network=network_of_device(devices.get(name, name))))
    paths = [[Path(distance) for distance in row] for row in distances]
    return with_nics(machine, ports, paths, _SOURCE)


def _without_other_tables(lines: list[str]) -> list[str]:
    """`lines` with those of nvidia-smi's other tables emptied, if that leaves a table to read."""
    tables: list[list[int]] = []
    for index, line in enumerate(lines):
        if match := _GPU_ROW.match(line):
            if match[1] == "0" or not tables:
                tables.append([])
            tables[-1].append(index)
    cells = [[_GPU_ROW.sub(r"\2", lines[index]).strip() for index in table] for table in tables]
    wanted = [number for number, rows in enumerate(cells) if _is_link_table(rows)]
    # Whatever cells another table has, it is known by having no link, as by a lone X for one GPU.
    wanted = [number for number in wanted if _has_links(cells[number])] or wanted
    with_nvlinks = [number for number in wanted if any("NV" in row for row in cells[number])]
    if len(wanted) == 2 and len(with_nvlinks) == 1 and any("-mp" in line for line in lines):
        wanted = with_nvlinks  # `topo -mp` prints the same table without its NVLinks
    if not wanted:
        return lines
    kept = list(lines)
    for number in set(range(len(tables))) - set(wanted):
        first = tables[number][0]
        header = next((index for index in reversed(range(first)) if lines[index]), first)
        if "GPU0" in lines[header] and not _GPU_ROW.match(lines[header]):
            kept[header] = ""
        for index in tables[number]:
            kept[index] = ""
    return kept


def _is_link_table(rows: list[str]) -> bool:
    """Whether rows, without their labels, have a diagonal and none of the cells of `topo -p2p`."""
    has_diagonal = any("X" in _read_row(row, 0).cells for row in rows)
    return has_diagonal and not any(_P2P_CELL.search(row) for row in rows)


def _has_links(rows: list[str]) -> bool:
    """Whether rows have more than their diagonal: links, or for one GPU, its affinities."""
    if len(rows) == 1:
        return rows != ["X"]
    return any(set(_read_row(row, 0).cells) - {"X"} for row in rows)


def _check_line_starts(lines: list[str]) -> None:
    """Raises an error that names the cause if rows are present but do not start their lines."""
    for number, line in enumerate(lines, 1):
        starts = [match.start() for match in _ROW_ANYWHERE.finditer(line)]
        if len(starts) > 1 or (starts and "Affinity" in line[: starts[0]]):
            raise BadTable("its rows are on one line; paste it with its line breaks", number)
        if starts and starts[0]:
            prefix = printable(line[: starts[0]].strip())[:40]
            raise BadTable(f"a row starts with {prefix!r}; remove that prefix", number)


def _read_table(lines: list[str]) -> _LinkTable:
    numbered = [(n, m) for n, line in enumerate(lines, 1) if (m := _GPU_ROW.match(line))]
    found = [(n, match) for n, match in numbered if _CELL.match(match[2])]
    if look_alike := [n for n, match in found if _P2P_CELL.search(match[2])]:
        raise BadTable("cells such as OK and NS come from `topo -p2p`", look_alike[0])
    if len(found) < 2:
        _check_line_starts(lines)
    if not found:
        raise BadTable("no line has the form `GPU0  X  NV12 ...`")
    if len(found) > MAX_RANKS:
        raise BadTable(f"it has more than {MAX_RANKS:,} GPUs")
    for expected, (line, match) in enumerate(found):
        if match[1] == "0" and expected:
            raise BadTable("a second table starts here; keep that of one node", line)
        if int(match[1]) != expected:
            raise BadTable(f"the row of GPU{expected} is missing or garbled", line)
    rows = [_read_row(match[2], line) for line, match in found]
    # A prompt can name a host called GPU0.
    above = [line for line in lines[: rows[0].line - 1] if re.search(r"(?<![\w@])GPU0", line)]
    header = above[-1][above[-1].index("GPU0") :] if above else None
    nics = (
        _nics_of_rows(lines[rows[-1].line :]) if header is None else _nics_of_header(header, rows)
    )
    if len(nics) > MAX_NICS or len(set(nics)) < len(nics):
        raise BadTable(f"it needs at most {MAX_NICS:,} NICs, with different names")
    _check_lengths(rows, len(rows) + len(nics), header is not None)
    _split_joined_cells(rows)
    _check_cells(rows)
    titles = None if header is None else [each for each in _AFFINITIES if re.search(each, header)]
    return _LinkTable(rows, nics, titles)


def _read_row(text: str, line: int) -> _GpuRow:
    cells, place = [], 0
    while match := _CELL.match(text, place):
        cells.append("SYS" if match[1] == "SOC" else match[1])
        place = match.end()
    trailing = text[place:].split()
    if text[place : place + 1] in ("-", ","):  # the last cell swallowed the first CPU's number
        trailing[0] = "?" + trailing[0]
    return _GpuRow(cells, trailing, line)


def _nics_of_header(header: str, rows: list[_GpuRow]) -> list[str]:
    devices = _DEVICE.findall(re.split("|".join(_AFFINITIES), header)[0])
    gpus = [device for device in devices if re.fullmatch(r"GPU\d+", device)]
    if len(gpus) != len(rows):
        cause = f"the header has {len(gpus)} GPUs and the rows {len(rows)}; it was cut or wrapped"
        raise BadTable(cause, rows[-1].line)
    return [printable(device)[:100] for device in devices[len(gpus) :]]


def _nics_of_rows(lines: list[str]) -> list[str]:
    """The NICs' names from the rows below those of the GPUs, for a table without a header."""
    split = (line.split(maxsplit=1) for line in lines if line)
    rows = takewhile(lambda words: len(words) == 2 and _CELL.match(words[1]), split)
    return [printable(name)[:100] for name, _ in rows if not _CELL.fullmatch(name)]


def _check_lengths(rows: list[_GpuRow], columns: int, has_header: bool) -> None:
    for gpu, row in enumerate(rows):
        if len(row.cells) != columns:
            cause = "lines were cut or wrapped" if has_header else "the header is missing"
            if len(row.cells) < columns and row.trailing and row.trailing[0][0].isalpha():
                cause = f"{row.trailing[0][:20]!r} is no kind of link"
            problem = f"the row of GPU{gpu} has {len(row.cells)} cells for {columns} devices"
            raise BadTable(f"{problem}: {cause}", row.line)


def _split_joined_cells(rows: list[_GpuRow]) -> None:
    """Separates a row's last cell from the CPU list, where a paste lost the tab between them.

    `NV120-31` is NV12 and CPUs 0-31 if the last row has NV12 for the same pair of GPUs.
    """
    for row, mirror in zip(rows[:-1], rows[-1].cells, strict=False):
        last = row.cells[-1]
        if row.trailing and row.trailing[0].startswith("?") and last.startswith(mirror):
            row.trailing[0] = last[len(mirror) :] + row.trailing[0][1:]
            row.cells[-1] = mirror


def _check_cells(rows: list[_GpuRow]) -> None:
    """Checks that the table is symmetric, has X on its diagonal, and has possible link counts."""
    for gpu, row in enumerate(rows):
        for other, cell in enumerate(row.cells):
            if (cell == "X") != (gpu == other):
                raise BadTable(f"the X of GPU{gpu} is not in its own column", row.line)
            if other < len(rows) and (mirror := rows[other].cells[gpu]) != cell:
                cause = f"GPU{gpu} to GPU{other} is {cell}, but the way back is {mirror}"
                raise BadTable(f"{cause}; were cells edited or glued together?", row.line)
            if cell.startswith("NV") and not 0 < int(cell[2:]) <= _MAX_NVLINKS:
                raise BadTable(f"no GPU has {cell}; were cells glued together?", row.line)
