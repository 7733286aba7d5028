"""Reads the `[calibration]` table of a machine file."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from msl.support.toml import Mistake, figure, known_key, listed, shown, text_line, whole
from msl.support.units import MAX_RANKS
from msl.topology.calibration import (
    CALIBRATED,
    PROTOCOLS,
    ROUGHLY_FITTED,
    UNCALIBRATED,
    Calibration,
    ProtocolCosts,
    Segment,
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
