"""Reads a machine file, and reports a bad value by its key and its line."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, get_args

from msl.diagnostics import spans
from msl.support.toml import (
    BadValue,
    TomlFile,
    check_boolean,
    check_choice,
    check_integer,
    check_items,
    check_list,
    check_table,
    check_text,
    inside,
    must_be,
    read_key,
)
from msl.support.units import MAX_RANKS
from msl.topology.machine import (
    ERROR_CODE,
    MAX_NICS,
    MAX_WIDTH,
    NETWORKS,
    MachineSpec,
    Nic,
    Origin,
    Status,
)
from msl.topology.timings import (
    Timings,
)
from msl.topology.timings_file import check_bandwidth, check_microseconds, read_timings
from msl.topology.topology import MAX_OVERSUBSCRIPTION

VERSION = 2

_FABRICS = "nvlink", "xgmi", "link"
_MAX_NUMA_NODE = 1 << 16

_READERS: dict[str, Callable[[Any, dict[str, Any]], object]] = {
    "name": lambda value, _: check_text(value),
    "summary": lambda value, _: check_text(value),
    "gpus": lambda value, _: check_integer(value, 1, MAX_RANKS),
    "nodes": lambda value, fields: check_integer(value, 1, MAX_RANKS // fields["gpus"]),
    "multiprocessors": lambda value, _: check_integer(value, 1, 1 << 16),
    "architecture": lambda value, _: _architecture(value),
    "multicast": lambda value, _: check_boolean(value),
    "switch_links": lambda value, fields: _for_each_gpu(value, fields["gpus"], MAX_WIDTH),
    "links": lambda value, fields: _links(value, fields["gpus"]),
    "fabric": lambda value, _: check_choice(value, _FABRICS),
    "routed": lambda value, _: check_boolean(value),
    "link_bandwidth": lambda value, _: check_bandwidth(value),
    "link_latency": lambda value, _: check_microseconds(value),
    "pcie_bandwidth": lambda value, _: check_bandwidth(value, may_be_zero=True),
    "pcie_latency": lambda value, _: check_microseconds(value),
    "numa": lambda value, fields: _for_each_gpu(value, fields["gpus"], _MAX_NUMA_NODE),
    "pcie_switches": lambda value, fields: _pcie_switches(value, fields),
    "nics": lambda value, fields: _nics(value, fields["gpus"]),
    "nic_bandwidth": lambda value, _: check_bandwidth(value),
    "network_latency": lambda value, _: check_microseconds(value),
    "network": lambda value, _: check_choice(value, NETWORKS),
    "nodes_per_leaf": lambda value, _: check_integer(value, 1, MAX_RANKS),
    "oversubscription": lambda value, fields: _oversubscription(value, fields),
}
"""The reader of each key, in order. A reader is given its value and the fields read before it."""


def read_machine_file(text: str, file: str, name: str) -> MachineSpec:
    """The machine in `text`, called `name` unless it names itself."""
    toml = TomlFile(file, text, ERROR_CODE)
    table = toml.parse("machine file")
    toml.check_version(table.pop("version", None), VERSION, "machine file")
    with toml.checking():
        return _machine(check_table(table, optional=(*_READERS, *Timings._fields)), name)


def _machine(table: Mapping[str, Any], name: str) -> MachineSpec:
    fields: dict[str, Any] = {"name": name}
    origins: dict[str, Origin] = {}
    for key, read in _READERS.items():
        with inside(key):
            value = table.get(key)
            if isinstance(value, dict):  # such as { value = 25, source = "a data sheet" }
                if origin := _origin(value):
                    origins[key] = origin
                if "value" in value:
                    with inside("value"):
                        fields[key] = read(value["value"], fields)
            elif value is not None:
                fields[key] = read(value, fields)
            if key not in fields:
                _check_may_be_missing(key, fields)
    return MachineSpec(**fields, timings=read_timings(table), origins=origins)


def _check_may_be_missing(key: str, fields: Mapping[str, Any]) -> None:
    if key == "gpus":
        raise BadValue("is missing; it is the number of GPUs in a node")
    if key == "fabric" and (fields.get("links") or fields.get("switch_links")):
        raise BadValue(f"is missing; it says what the links are: {', '.join(_FABRICS)}")
    if key == "oversubscription" and "nodes_per_leaf" in fields:
        raise BadValue("is missing; with nodes_per_leaf, it says how narrow a leaf's uplink is")


def _oversubscription(value: Any, fields: Mapping[str, Any]) -> float:
    if type(value) not in (int, float) or not 1 <= value <= MAX_OVERSUBSCRIPTION:
        raise must_be(f"a number from 1 to {MAX_OVERSUBSCRIPTION:,}, such as 2 for 2:1", value)
    if "nodes_per_leaf" not in fields:
        raise BadValue("needs nodes_per_leaf, the number of nodes under each leaf switch")
    return float(value)


def _origin(entry: Mapping[str, Any]) -> Origin | None:
    statuses = get_args(Status)
    check_table(entry, optional=("value", *statuses))
    origins = [Origin(key, read_key(entry, key, check_text)) for key in statuses if key in entry]
    if len(origins) > 1 or ("value" in entry) == ("unknown" in entry):
        raise BadValue("takes a value and one of source, unconfirmed and assumed, or unknown alone")
    return origins[0] if origins else None


def _architecture(value: Any) -> str:
    if not isinstance(value, str) or not re.fullmatch(r"sm_\d{2,3}|gfx[0-9a-f]*", value.lower()):
        raise must_be('a name in quotes, such as "sm_90" or "gfx942"', value)
    return value.lower()


def _gpus(value: Any, gpus: int) -> tuple[int, ...]:
    return check_items(value, "GPUs", lambda gpu: check_integer(gpu, 0, gpus - 1, "a GPU"))


def _check_unique(items: Iterable[object], noun: str) -> None:
    for item, count in Counter(items).items():
        if count > 1:
            raise BadValue(f"lists {noun} {item} more than once")


def _for_each_gpu(value: Any, gpus: int, maximum: int) -> tuple[int, ...]:
    """An integer for each GPU, from a list of them or from one that stands for all."""
    if type(value) is int:
        return (check_integer(value, 0, maximum),) * gpus
    of = f"{gpus} integers, one for each GPU"
    return check_items(check_list(value, of, gpus), of, lambda n: check_integer(n, 0, maximum))


def _links(value: Any, gpus: int) -> tuple[tuple[int, int, int], ...]:
    links = check_items(value, "[GPU, GPU, width] entries", lambda entry: _link(entry, gpus))
    _check_unique((f"{first}-{second}" for first, second, _ in links), "the two-way link")
    return links


def _link(entry: Any, gpus: int) -> tuple[int, int, int]:
    *pair, width = check_list(entry, "two GPUs and a width", 3)
    first, second = sorted(_gpus(pair, gpus))
    if first == second:
        raise BadValue(f"joins GPU {first} to itself")
    with inside(2):
        return first, second, check_integer(width, 1, MAX_WIDTH, "a width")


def _pcie_switches(value: Any, fields: Mapping[str, Any]) -> tuple[tuple[int, ...], ...]:
    groups = check_items(value, "lists of GPUs", lambda group: _gpus(group, fields["gpus"]))
    _check_unique((gpu for group in groups for gpu in group), "GPU")
    numa = fields.get("numa")
    for index, group in enumerate(groups):
        if numa and len({numa[gpu] for gpu in group}) > 1:
            problem = f"puts GPUs {spans(group)} on one switch, but their numa nodes differ"
            raise BadValue(problem, index)
    return groups


def _nics(value: Any, gpus: int) -> tuple[Nic, ...]:
    if len(check_list(value, "NICs")) > MAX_NICS:
        raise BadValue(f"lists more than {MAX_NICS:,} NICs")
    nics = []
    for index, entry in enumerate(value):
        with inside(index):
            nics.append(_nic(entry, f"NIC {index}", gpus))
    _check_unique((nic.name for nic in nics), "the name")
    served = [gpu for nic in nics for gpu in nic.gpus]
    _check_unique(served, "GPU")
    if nics and (left_out := set(range(gpus)) - set(served)):
        raise BadValue(f"leaves out GPU {spans(left_out)}; each GPU sends through one NIC")
    return tuple(nics)


def _nic(entry: Any, default_name: str, gpus: int) -> Nic:
    """A NIC, from a table or from just the list of its GPUs."""
    if not isinstance(entry, dict):
        return Nic(default_name, _gpus(entry, gpus))
    readers: dict[str, Callable[[Any], Any]] = {
        "name": check_text,
        "gpus": partial(_gpus, gpus=gpus),
        "bandwidth": check_bandwidth,
        "numa": partial(check_integer, minimum=0, maximum=_MAX_NUMA_NODE),
        "pcie_bandwidth": check_bandwidth,
    }
    check_table(entry, optional=readers)
    given = {key: read_key(entry, key, readers[key]) for key in entry}
    return Nic(default_name, ())._replace(**given)
