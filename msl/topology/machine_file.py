"""Reads a machine file, and says by key and line what is wrong with one."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, get_args

from msl.diagnostics import Site, spans
from msl.support.toml import (
    Mistake,
    check_version,
    figure,
    key_line,
    known_key,
    listed,
    parse_toml,
    shown,
    text_line,
    whole,
)
from msl.support.units import MAX_RANKS
from msl.topology.machine import (
    CALIBRATED,
    MAX_NICS,
    MAX_WIDTH,
    PROTOCOLS,
    ROUGHLY_FITTED,
    UNCALIBRATED,
    Calibration,
    MachineSpec,
    Nic,
    Origin,
    ProtocolCosts,
    Segment,
    Status,
    bad_topology,
)

_STATUSES = CALIBRATED, ROUGHLY_FITTED, UNCALIBRATED
_PLAIN_KEYS = Calibration._fields[: Calibration._fields.index("protocols")]


def read_calibration(value: Any) -> Calibration:
    table = _table(value, (*_PLAIN_KEYS, *PROTOCOLS), ["stock"])
    fields: dict[str, Any] = {key: _constant(table, key) for key in _PLAIN_KEYS}
    protocols, stock = {}, {}
    for name in PROTOCOLS:
        with _inside(name):
            costs = _table(table[name], ProtocolCosts._fields)
            protocols[name] = ProtocolCosts(**{key: _constant(costs, key) for key in costs})
    with _inside("stock"):
        curves = _table(
            table.get("stock", {}), (), ["allreduce", "allgather", "reduce_scatter", "alltoall"]
        )
        for name, curve in curves.items():
            with _inside(name):
                stock[name] = _curve(curve)
    return Calibration(**fields, protocols=protocols, stock=stock)


@contextmanager
def _inside(key: str) -> Iterator[None]:
    try:
        yield
    except Mistake as mistake:
        raise Mistake(f"has {key!r}, which {mistake}") from None


def _table(value: Any, required: Collection[str], optional: Collection[str] = ()) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise Mistake(f"is {shown(value)}; it must be a table")
    for key in value:
        known_key(key, (*required, *optional), f"has {shown(key)}, which ")
    if missing := [key for key in required if key not in value]:
        raise Mistake(f"lacks {', '.join(missing)}")
    return value


def _constant(table: dict[str, Any], key: str) -> Any:
    value = table[key]
    with _inside(key):
        if key == "status" and value not in _STATUSES:
            raise Mistake(f"is {shown(value)}; choose from {', '.join(_STATUSES)}")
        if key in ("status", "source", "runtime"):
            return text_line(value)
        if key == "ranks":
            return whole(value, 1, MAX_RANKS)
        if key.endswith("_efficiency"):
            if type(value) not in (int, float) or not 0.001 <= value <= 1:
                raise Mistake(f"has {shown(value)} where it needs a share from 0.001 to 1")
            return float(value)
        if key.endswith("_rate"):
            return figure(value, "GB/s")
        return figure(value, "bytes" if key.endswith("_bytes") else "microseconds", True)


def _curve(value: Any) -> tuple[Segment, ...]:
    rows = [listed(row, "bytes, microseconds and GB/s", 3) for row in listed(value, "segments")]
    curve = tuple(
        Segment(
            whole(start, 0, 1 << 60), figure(latency, "microseconds", True), figure(rate, "GB/s")
        )
        for start, latency, rate in rows
    )
    if not curve or curve[0].start or any(a.start >= b.start for a, b in pairwise(curve)):
        raise Mistake("must list segments that start at 0 bytes and rise")
    return curve


VERSION = 1
_FABRICS = "nvlink", "xgmi", "link"


def read_machine_file(text: str, file: str, name: str) -> MachineSpec:
    """The machine in `text`, called `name` unless it names itself."""
    table = parse_toml(text, file, "machine file", bad_topology)
    fields: dict[str, Any] = {"name": name}
    origins: dict[str, Origin] = {}
    key = "version"
    try:
        check_version(table.pop(key, None), VERSION, "machine file")
        for key in table:
            known_key(key, (*_READERS, "calibration"))
        for key, read in _READERS.items():
            value, origin = _value_and_origin(table.get(key))
            if origin:
                origins[key] = origin
            if value is not None:
                fields[key] = read(value, fields)
            elif key == "gpus":
                raise Mistake("is missing; it is the number of GPUs in a node")
            elif key == "fabric" and (fields.get("links") or fields.get("switch_links")):
                raise Mistake(f"is missing; it says what the links are: {', '.join(_FABRICS)}")
        if (key := "calibration") in table:
            fields[key] = read_calibration(table[key])
    except Mistake as mistake:
        raise bad_topology(f"{shown(key)} {mistake}", Site(file, key_line(text, key))) from None
    return MachineSpec(**fields, origins=origins)


def _value_and_origin(entry: Any) -> tuple[Any, Origin | None]:
    if not isinstance(entry, dict):
        return entry, None
    for key in entry:
        known_key(key, ("value", *get_args(Status)), f"has {shown(key)}, which ")
    origins = [Origin(key, text_line(entry[key])) for key in get_args(Status) if key in entry]
    if len(origins) > 1 or ("value" in entry) == ("unknown" in entry):
        raise Mistake("takes a value and one of source, unconfirmed and assumed, or unknown alone")
    return entry.get("value"), origins[0] if origins else None


def _gpus(value: Any, gpus: int) -> tuple[int, ...]:
    return tuple(whole(gpu, 0, gpus - 1, "a GPU") for gpu in listed(value, "GPUs"))


def _once_each(items: Iterable[object], noun: str) -> None:
    for item, count in Counter(items).items():
        if count > 1:
            raise Mistake(f"lists {noun} {item} more than once")


def _for_each_gpu(value: Any, gpus: int, most: int) -> tuple[int, ...]:
    each = [value] * gpus if type(value) is int else value
    return tuple(whole(n, 0, most) for n in listed(each, f"{gpus} numbers, one for each GPU", gpus))


def _architecture(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]*", value.lower()):
        raise Mistake(f'is {shown(value)}; it must be a name such as "sm_90" or "gfx942"')
    return value.lower()


def _fabric(value: Any) -> str:
    if not isinstance(value, str) or value.lower() not in _FABRICS:
        raise Mistake(f"is {shown(value)}; choose from {', '.join(_FABRICS)}")
    return value.lower()


def _links(value: Any, gpus: int) -> tuple[tuple[int, int, int], ...]:
    links = []
    for entry in listed(value, "[GPU, GPU, width] entries"):
        *pair, width = listed(entry, "two GPUs and a width", 3)
        first, second = sorted(_gpus(pair, gpus))
        if first == second:
            raise Mistake(f"joins GPU {first} to itself")
        links.append((first, second, whole(width, 1, MAX_WIDTH, "a width")))
    _once_each((f"{first}-{second}" for first, second, _ in links), "the two-way link")
    return tuple(links)


def _pcie_switches(value: Any, fields: dict[str, Any]) -> tuple[tuple[int, ...], ...]:
    groups = tuple(_gpus(group, fields["gpus"]) for group in listed(value, "lists of GPUs"))
    _once_each((gpu for group in groups for gpu in group), "GPU")
    numa = fields.get("numa")
    for group in groups:
        if numa and len({numa[gpu] for gpu in group}) > 1:
            raise Mistake(f"puts GPUs {spans(group)} on one switch, but their numa nodes differ")
    return groups


def _nics(value: Any, gpus: int) -> tuple[Nic, ...]:
    if len(listed(value, "NICs")) > MAX_NICS:
        raise Mistake(f"lists more than {MAX_NICS:,} NICs")
    nics = tuple(_nic(entry, number, gpus) for number, entry in enumerate(value))
    _once_each((nic.name for nic in nics), "the name")
    served = [gpu for nic in nics for gpu in nic.gpus]
    _once_each(served, "GPU")
    if nics and (left_out := set(range(gpus)) - set(served)):
        raise Mistake(f"leaves out GPU {spans(left_out)}; each GPU sends through one NIC")
    return nics


def _nic(entry: Any, number: int, gpus: int) -> Nic:
    table = entry if isinstance(entry, dict) else {"gpus": entry}
    for key in table:
        known_key(key, Nic._fields, f"has {shown(key)}, which ")
    return Nic(
        text_line(table.get("name", f"NIC {number}")),
        _gpus(table.get("gpus", []), gpus),
        figure(table["bandwidth"], "GB/s") if "bandwidth" in table else None,
        whole(table["numa"], 0, 1 << 16) if "numa" in table else None,
    )


# In the order of reading: each reader is given the fields above it.
_READERS: dict[str, Callable[[Any, dict[str, Any]], object]] = {
    "name": lambda value, _: text_line(value),
    "summary": lambda value, _: text_line(value),
    "gpus": lambda value, _: whole(value, 1, MAX_RANKS),
    "nodes": lambda value, fields: whole(value, 1, MAX_RANKS // fields["gpus"]),
    "multiprocessors": lambda value, _: whole(value, 1, 1 << 16),
    "architecture": lambda value, _: _architecture(value),
    "switch_links": lambda value, fields: _for_each_gpu(value, fields["gpus"], MAX_WIDTH),
    "links": lambda value, fields: _links(value, fields["gpus"]),
    "fabric": lambda value, _: _fabric(value),
    "link_bandwidth": lambda value, _: figure(value, "GB/s"),
    "link_latency": lambda value, _: figure(value, "microseconds", may_be_zero=True),
    "pcie_bandwidth": lambda value, _: figure(value, "GB/s", may_be_zero=True),
    "pcie_latency": lambda value, _: figure(value, "microseconds", may_be_zero=True),
    "numa": lambda value, fields: _for_each_gpu(value, fields["gpus"], 1 << 16),
    "pcie_switches": _pcie_switches,
    "nics": lambda value, fields: _nics(value, fields["gpus"]),
    "nic_bandwidth": lambda value, _: figure(value, "GB/s"),
    "network_latency": lambda value, _: figure(value, "microseconds", may_be_zero=True),
}
