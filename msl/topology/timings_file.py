"""Reads the tables of a machine file that hold fitted or measured times."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from typing import Any, TypeVar

from msl.support.protocols import PROTOCOLS
from msl.support.toml import (
    BadValue,
    as_toml,
    check_boolean,
    check_choice,
    check_integer,
    check_items,
    check_list,
    check_number,
    check_table,
    check_text,
    inside,
    read_key,
)
from msl.support.units import MAX_RANKS
from msl.topology.plan_costs import PlanCosts
from msl.topology.timings import (
    STATUSES,
    Calibration,
    MeasuredFile,
    NetworkCosts,
    ProtocolCosts,
    Segment,
    StockCurve,
    Timings,
)

STOCK_COLLECTIVES = (
    "allreduce",
    "allgather",
    "reduce_scatter",
    "alltoall",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "sendrecv",
)
"""The collectives that can have a StockCurve."""
MAX_BYTES = 1 << 60

_CALIBRATION_KEYS = Calibration._fields[: Calibration._fields.index("protocols")]
_SEGMENTED_COLLECTIVES = STOCK_COLLECTIVES[:4]

_Costs = TypeVar("_Costs", ProtocolCosts, PlanCosts, NetworkCosts)

check_bandwidth = partial(check_number, unit="GB/s")
check_microseconds = partial(check_number, unit="microseconds", may_be_zero=True)


def read_timings(table: Mapping[str, Any]) -> Timings:
    """The timings among the keys of a machine file. Raises BadValue."""
    readers: dict[str, Callable[[Any], Any]] = {
        "calibration": _calibration,
        "plan_costs": partial(_constants, kind=PlanCosts),
        "network_costs": partial(_constants, kind=NetworkCosts),
        "stock": _stock_curves,
        "measured": lambda value: check_items(value, "tables", _measured_file),
    }
    return Timings(**{key: read_key(table, key, readers[key]) for key in readers if key in table})


def _calibration(value: Any) -> Calibration:
    table = check_table(value, (*_CALIBRATION_KEYS, *PROTOCOLS), list(Calibration._field_defaults))
    constants = {key: _constant(table, key) for key in table if key not in (*PROTOCOLS, "stock")}
    protocols = {
        name: read_key(table, name, partial(_constants, kind=ProtocolCosts)) for name in PROTOCOLS
    }
    stock = read_key(table, "stock", _segments_by_collective) if "stock" in table else {}
    return Calibration(**constants, protocols=protocols, stock=stock)


def _constants(value: Any, kind: type[_Costs]) -> _Costs:
    optional = list(kind._field_defaults)
    table = check_table(value, [key for key in kind._fields if key not in optional], optional)
    return kind(**{key: _constant(table, key) for key in table})


def _constant(table: Mapping[str, Any], key: str) -> Any:
    """One value of a table of constants. The end of a number's key tells its unit."""
    value = table[key]
    with inside(key):
        if key == "status" and value not in STATUSES:
            choices = ", ".join(STATUSES)
            raise BadValue(f"must be one of {choices}, not {as_toml(value)}")
        if key in ("status", "source", "runtime", "caveat"):
            return check_text(value)
        if key == "timed_protocols":
            return check_items(value, "protocols", _protocol)
        if key == "ranks":
            return check_integer(value, 1, MAX_RANKS)
        if key.endswith("efficiency"):
            return check_number(value, "a share of the bandwidth", maximum=1)
        if key.endswith("_rate"):
            return check_bandwidth(value)
        if key.endswith("_bytes"):
            return check_number(value, "bytes", may_be_zero=True)
        return check_microseconds(value)


def _protocol(value: Any) -> str:
    by_lower_name = {name.lower(): name for name in PROTOCOLS}
    return by_lower_name[check_choice(value, list(by_lower_name))]


def _segments_by_collective(value: Any) -> dict[str, tuple[Segment, ...]]:
    table = check_table(value, optional=_SEGMENTED_COLLECTIVES)
    return {collective: read_key(table, collective, _segments) for collective in table}


def _segments(value: Any) -> tuple[Segment, ...]:
    segments = check_items(value, "segments", _segment)
    if not segments or segments[0].start or any(a.start >= b.start for a, b in pairwise(segments)):
        raise BadValue("must list segments that start at 0 bytes and rise")
    return segments


def _segment(value: Any) -> Segment:
    start, latency, rate = check_list(value, "bytes, microseconds and GB/s", 3)
    with inside(0):
        start = check_integer(start, 0, MAX_BYTES)
    with inside(1):
        latency = check_microseconds(latency)
    with inside(2):
        return Segment(start, latency, check_bandwidth(rate))


def _stock_curves(value: Any) -> tuple[StockCurve, ...]:
    curves = check_items(value, "tables", _stock_curve)
    for (collective, nodes, ranks), count in Counter(curve[:3] for curve in curves).items():
        if count > 1:
            raise BadValue(f"has {collective} with nodes = {nodes} and ranks = {ranks} twice")
    return curves


def _stock_curve(value: Any) -> StockCurve:
    readers: dict[str, Callable[[Any], Any]] = {
        "source": check_text,
        "is_local": check_boolean,
        "times": _times,
    }
    return StockCurve(**_table_about_calls(value, readers))


def _measured_file(value: Any) -> MeasuredFile:
    size = partial(check_integer, minimum=0, maximum=MAX_BYTES)
    columns = "measured microseconds", "predicted microseconds"
    readers: dict[str, Callable[[Any], Any]] = {
        "target": check_text,
        "inplace": check_boolean,
        "algorithm": check_text,
        "min_bytes": size,
        "max_bytes": size,
        "times": lambda times: () if times == [] else _times(times, columns),
    }
    return MeasuredFile(**_table_about_calls(value, readers))


def _table_about_calls(value: Any, others: Mapping[str, Callable[..., Any]]) -> dict[str, Any]:
    """A table that has `collective`, `nodes` and `ranks`, and the keys that `others` read."""
    count = partial(check_integer, minimum=1, maximum=MAX_RANKS)
    readers: dict[str, Callable[[Any], Any]] = {
        "collective": lambda name: check_choice(name, STOCK_COLLECTIVES),
        "nodes": count,
        "ranks": count,
        **others,
    }
    table = check_table(value, tuple(readers))
    return {key: read_key(table, key, read) for key, read in readers.items()}


def _times(value: Any, columns: Sequence[str] = ("microseconds",)) -> tuple[tuple[Any, ...], ...]:
    """Entries of a size and a time for each of `columns`."""

    def entry(item: Any) -> tuple[Any, ...]:
        size, *times = check_list(item, " and ".join(["bytes", *columns]), 1 + len(columns))
        with inside(0):
            checked: list[Any] = [check_integer(size, 1, MAX_BYTES)]
        for index, time in enumerate(times, 1):
            with inside(index):
                checked.append(check_number(time, "microseconds"))
        return tuple(checked)

    what = f"[bytes, {', '.join(columns)}] entries"
    entries = check_items(value, what, entry)
    if not entries or any(a[0] >= b[0] for a, b in pairwise(entries)):
        raise BadValue(f"must list {what} by rising size")
    return entries
