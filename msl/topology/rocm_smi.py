"""Imports a machine from the tables of `rocm-smi --showtopo` or `amd-smi topology`."""

import re
from dataclasses import dataclass, field
from itertools import combinations

from msl.diagnostics import plural, printable
from msl.support.units import MAX_RANKS
from msl.topology.gpu_models import (
    AMD,
    GpuModel,
    amd_architecture,
    model_named,
    model_with_id,
    with_link_bandwidth,
    with_models,
)
from msl.topology.machine import MAX_WIDTH, MachineSpec, bad_topology
from msl.topology.pasted_text import BadTable, plain_lines

_SOURCE = "rocm-smi --showtopo"
_ONE_LINK_WEIGHT = 15
"""The driver's weight for one xGMI hop. It may count a longer xGMI route as one hop too."""

_TITLES = {
    "weight": re.compile(r"(?i)weight (between two GPUs|table)"),
    "hops": re.compile(r"(?i)hops (between two GPUs|table)"),
    "link type": re.compile(r"(?i)link type (between two GPUs|table)"),
    "bandwidth": re.compile(r"(?i)^[= ]*+(bandwidth[= ]*$|numa bw table)"),
}
_CELLS = {
    "weight": re.compile(r"[0-9]{1,9}|N/A"),
    "hops": re.compile(r"[0-9]{1,9}|N/A"),
    "link type": re.compile(r"XGMI|PCIE|N/A"),
    "bandwidth": re.compile(r"[0-9]{1,8}-[0-9]{1,8}|N/A"),
}
_GPU = re.compile(r"GPU\d{1,9}|[0-9A-F]{4}:[0-9A-F]{2}:[0-9A-F]{2}\.[0-7]")
_LINK_TYPE_ROW = re.compile(r"(?i)(GPU\d{1,9}|\.[0-7])\s+((0|SELF)\s+)?(XGMI|PCIE)\b(?![ \t]*:)")
_PAIR_RECORD = re.compile(
    r"(?i)(weight|hops|link type) between DRM devices (\d{1,4}) and (\d{1,4})[\"\s:,]+([\w/]+)"
)
_NUMA_RECORD = (
    r"(?i)(?:GPU ?\[?|\"card)(\d{1,4})"
    r"(?:\]?[ \t:]*+(?:\(Topology\) )?|\"\s*:\s*\{[^{}]*?)"
)
"""What precedes a GPU's NUMA node, in a line of text or in the GPU's JSON object."""
_PRODUCT = re.compile(r"(?i)(?:card series|device name|market_name)\"?\s*:(.*)")
_DEVICE_ID = re.compile(
    r"(?i)(?:card series|card model|device[ _]id|gpu id)\"?\s*:[\s\"]*+(0x[0-9a-f]{4})\b"
)
_GFX_VERSION = re.compile(r"(?i)GFX Version\"?\s*:[\s\"]*+(gfx[0-9a-f]{3,5})\b")

_Pair = tuple[int, int]
_Cells = dict[_Pair, str]
"""A table's cell for each pair of GPUs, the lower number first."""


@dataclass
class _Matrix:
    """One table as printed. `kind` is None if its title is missing, or is of no use here."""

    kind: str | None
    header: list[str]
    rows: list[tuple[int, list[str]]] = field(default_factory=list)


def has_rocm_tables(text: str) -> bool:
    """Whether `text` holds some of the tables, even ones that cannot be read."""
    titles = _TITLES["weight"], _TITLES["hops"], _TITLES["link type"]
    signs = *titles, _LINK_TYPE_ROW, _PAIR_RECORD
    return any(sign.search(line) for line in plain_lines(text) for sign in signs)


def read_rocm_smi(text: str, file: str, name: str) -> MachineSpec:
    """The machine in `text`, called `name`."""
    lines = plain_lines(text)
    plain = "\n".join(lines)
    try:
        gpus, tables = _read_records(plain) or _read_matrices(lines)
        if not tables.keys() & {"link type", "weight"}:
            raise BadTable("it has no table of link types or of weights")
    except BadTable as bad:
        problem = f"cannot read this as the text of `{_SOURCE}`: {bad.cause}"
        advice = "give that command's whole output, or the XML that NCCL_TOPO_DUMP_FILE asks for"
        raise bad_topology(problem, file, bad.line, advice) from None
    machine = MachineSpec(name, gpus).with_origin("gpus", "source", _SOURCE)
    stated = set(map(amd_architecture, _GFX_VERSION.findall(plain)))
    architecture = stated.pop() if len(stated) == 1 else "gfx"
    machine = machine.with_origin("architecture", "source", _SOURCE, architecture)
    weights = tables.get("weight", {})
    if any(0 < _number(weights, pair) < _ONE_LINK_WEIGHT for pair in weights):
        reason = "the weights show that the GPUs are partitions of larger ones"
        machine = machine.with_origin("multiprocessors", "unknown", reason)
    else:
        machine = with_models(machine, _models(plain))
    machine = with_link_bandwidth(_with_numa(_with_links(machine, tables), plain))
    return machine.with_origin("nics", "unknown", "the text lists no NIC")


def _models(text: str) -> list[GpuModel | None]:
    """By name, or else by PCI id, since a host with an old list of products prints no name."""
    named = [model_named(product) for product in _PRODUCT.findall(text)]
    if any(named):
        return named
    # `Card model` is the board's id in older releases, so one that is not known means nothing.
    models = (model_with_id(AMD, int(device, 16)) for device in _DEVICE_ID.findall(text))
    return [model for model in models if model]


def _with_links(machine: MachineSpec, tables: dict[str, _Cells]) -> MachineSpec:
    types, weights = tables.get("link type", {}), tables.get("weight", {})
    assumptions = []
    if types:
        pairs = [pair for pair, cell in types.items() if cell == "XGMI"]
        if unknown := sum(cell == "N/A" for cell in types.values()):
            assumptions.append(f"PCIe for {plural(unknown, 'pair')} of type N/A")
    else:
        pairs = [pair for pair in weights if 0 < _number(weights, pair) <= _ONE_LINK_WEIGHT]
        assumptions.append(f"no link types; a weight up to {_ONE_LINK_WEIGHT} is xGMI")
    direct = _direct_pairs(pairs, tables)
    if distant := len(pairs) - len(direct):
        assumptions.append(f"PCIe for {plural(distant, 'pair')} several xGMI hops apart")
    widths = dict.fromkeys(direct, 1)
    if direct and (rates := _link_rates(tables.get("bandwidth", {}), direct)):
        unit = min(low for low, _ in rates.values())
        widths = {pair: min(MAX_WIDTH, round(high / unit)) for pair, (_, high) in rates.items()}
        machine = machine.with_origin("link_bandwidth", "source", "its bandwidth table", unit)
    elif direct:
        if not all(_number(weights, pair) for pair in direct):
            assumptions.append("no weights, so xGMI pairs are direct")
        assumptions.append("one link a pair; add the output of --shownodesbw to count them")
    links = tuple((*pair, width) for pair, width in sorted(widths.items()))
    if links:
        machine = machine._replace(fabric="xgmi")
    if assumptions:
        return machine.with_origin("links", "assumed", "; ".join(assumptions)[:200], links)
    return machine.with_origin("links", "source", _SOURCE, links) if links else machine


def _direct_pairs(pairs: list[_Pair], tables: dict[str, _Cells]) -> list[_Pair]:
    """Those of the xGMI `pairs` that have a link of their own.

    Some pair has one, so a table by which none would is not believed: drivers weigh a link
    differently, and some print every bandwidth as `0-0`.
    """
    weights, hops, rates = (tables.get(kind, {}) for kind in ("weight", "hops", "bandwidth"))
    lightest = min((_number(weights, pair) for pair in pairs), default=0)
    heaviest = max(lightest, _ONE_LINK_WEIGHT)
    pairs = [pair for pair in pairs if _number(weights, pair) <= heaviest]
    pairs = [pair for pair in pairs if _number(hops, pair) <= 1] or pairs
    return [pair for pair in pairs if rates.get(pair) != "0-0"] or pairs


def _number(cells: _Cells, pair: _Pair) -> int:
    """A pair's weight or hops, or 0 if the text does not give it."""
    cell = cells.get(pair, "")
    return int(cell) if cell.isdigit() else 0


def _link_rates(cells: _Cells, pairs: list[_Pair]) -> dict[_Pair, tuple[float, float]]:
    """The GB/s of one link and of all links, for each pair; empty unless every pair has them."""
    rates = {}
    for pair in pairs:
        low, _, high = cells.get(pair, "").partition("-")
        if not high or not 0 < int(low) <= int(high):
            return {}
        rates[pair] = int(low) / 1000, int(high) / 1000
    return rates


def _with_numa(machine: MachineSpec, text: str) -> MachineSpec:
    for title in "Numa Node", "Numa Affinity":
        pattern = _NUMA_RECORD + title + r"\"?\s*:[\s\"]*+(\d{1,4})\b"
        nodes = {int(gpu): int(node) for gpu, node in re.findall(pattern, text)}
        if nodes.keys() == set(range(machine.gpus)):
            numa = tuple(nodes[gpu] for gpu in range(machine.gpus))
            return machine.with_origin("numa", "source", _SOURCE, numa)
    return machine.with_origin("numa", "unknown", "the text does not give each GPU's NUMA node")


def _read_records(text: str) -> tuple[int, dict[str, _Cells]] | None:
    """The number of GPUs and the tables, from the layout of `--json`: a record for each pair."""
    tables: dict[str, _Cells] = {}
    for kind, first, second, cell in _PAIR_RECORD.findall(text):
        if int(first) != int(second):
            cells = tables.setdefault(kind.lower(), {})
            _store(cells, kind.lower(), (int(first), int(second)), cell.upper(), 0)
    if not tables:
        return None
    last = max(second for cells in tables.values() for _, second in cells)
    gpus = 1 + max([last, *map(int, re.findall(r'"card(\d{1,4})"', text))])
    _check_gpu_count(gpus)
    for kind, cells in tables.items():
        for first, second in combinations(range(gpus), 2):
            if (first, second) not in cells:
                raise BadTable(f"the {kind} between GPUs {first} and {second} is missing")
    return gpus, tables


def _read_matrices(lines: list[str]) -> tuple[int, dict[str, _Cells]]:
    """The number of GPUs and the tables, from the layout with a row for each GPU."""
    gpus = 0
    tables: dict[str, _Cells] = {}
    for matrix in _find_matrices(lines):
        kind = matrix.kind
        if any({"XGMI", "PCIE"} & set(words) for _, words in matrix.rows):
            kind = "link type"
        if kind is None:
            continue
        cells, line = _cells_of(matrix, kind), matrix.rows[0][0]
        if gpus and gpus != len(matrix.rows):
            raise BadTable(f"this table has {len(matrix.rows)} GPUs, and one above {gpus}", line)
        if tables.setdefault(kind, cells) != cells:
            raise BadTable(f"a second {kind} table starts here; keep that of one node", line)
        gpus = len(matrix.rows)
    for number, title in enumerate(lines, 1):
        for kind in "weight", "hops", "link type":
            if kind not in tables and _TITLES[kind].search(title):
                raise BadTable(f"the {kind} table has no rows of the form `GPU0  0  ...`", number)
    return gpus, tables


def _find_matrices(lines: list[str]) -> list[_Matrix]:
    matrices = []
    kind: str | None = None
    matrix: _Matrix | None = None
    for number, line in enumerate(lines, 1):
        words = line.upper().split()
        if not words or not line.strip("-: \t"):  # the rule under a Markdown table's header
            continue
        if not _GPU.fullmatch(words[0]):
            if _LINK_TYPE_ROW.search(line):
                problem = f"a row starts with {printable(line.split()[0])[:40]!r}"
                raise BadTable(f"{problem}; give each row a line, with no prefix", number)
            matrix = None
            kind = next((kind for kind, title in _TITLES.items() if title.search(line)), None)
            continue
        is_header = all(map(_GPU.fullmatch, words))
        if matrix is None or is_header:
            matrix = _Matrix(kind, words if is_header else [])
            matrices.append(matrix)
            kind = None
        if not is_header:
            matrix.rows.append((number, words))
    return [matrix for matrix in matrices if matrix.rows]


def _cells_of(matrix: _Matrix, kind: str) -> _Cells:
    labels = [words[0] for _, words in matrix.rows]
    _check_gpu_count(len(labels))
    expected = matrix.header or labels
    if len(expected) != len(labels):
        cause = f"the {kind} table has {len(expected)} columns and {len(labels)} rows"
        raise BadTable(f"{cause}; it was cut or wrapped", matrix.rows[-1][0])
    cells: _Cells = {}
    for gpu, (line, (label, *row)) in enumerate(matrix.rows):
        if label != (f"GPU{gpu}" if label.startswith("GPU") else expected[gpu]):
            raise BadTable(f"the row of GPU{gpu} is missing or out of order", line)
        if len(row) != len(labels):
            cause = f"the row of GPU{gpu} has {len(row)} cells for {len(labels)} GPUs"
            raise BadTable(f"{cause}; lines were cut or wrapped", line)
        for other, cell in enumerate(row):
            if other != gpu:
                _store(cells, kind, (gpu, other), cell, line)
    return cells


def _store(cells: _Cells, kind: str, pair: _Pair, cell: str, line: int) -> None:
    """Records a cell, which must be of its table's kind and agree with the way back."""
    first, second = pair
    if not _CELLS[kind].fullmatch(cell):
        cause = f"the {kind} from GPU{first} to GPU{second} cannot be {printable(cell)[:20]!r}"
        raise BadTable(cause, line)
    known = cells.setdefault((min(pair), max(pair)), cell)
    # The weights of a route across CPUs can differ by direction, and say nothing about xGMI.
    is_far = kind == "weight" and all(
        each.isdigit() and int(each) > _ONE_LINK_WEIGHT for each in (known, cell)
    )
    if known != cell and not is_far:
        raise BadTable(f"GPUs {first} and {second} have the {kind} {cell}, and also {known}", line)


def _check_gpu_count(gpus: int) -> None:
    if gpus > MAX_RANKS:
        raise BadTable(f"it has more than {MAX_RANKS:,} GPUs")
