"""Reads the JSON that nccl-tests writes with -J."""

import json
import os
import re
from collections.abc import Iterator
from typing import Any

from msl.calibration.runs import ERROR_CODE, Gpu, Row, Run, Timing, library_of
from msl.diagnostics import Site, file_error
from msl.support.units import MAX_RANKS

_NOT_SPACE_OR_FENCE = re.compile(r"[^\s`]")
_FILE_VARIABLES = "MSCCL_XML_FILES=", "MSCCL_ALGO_DIR=", "MSCCL_CONFIG="


def read_json_log(text: str, file: str) -> list[Run]:
    """A run for each report. Several may follow each other, or be in a list."""
    try:
        return [_run(report, Site(file)) for report in _reports(text)]
    except json.JSONDecodeError as error:
        problem = f"this JSON is damaged or cut short: {error.msg}"
        raise file_error(ERROR_CODE, problem, file, error.lineno) from None
    except KeyError as error:
        problem = f"this is not the JSON of nccl-tests, as it lacks the key {error}"
    except (TypeError, ValueError, AttributeError, OverflowError, RecursionError) as error:
        problem = f"this is not the JSON of nccl-tests, as a value is of the wrong kind: {error}"
    raise file_error(ERROR_CODE, problem, file)


def _reports(text: str) -> Iterator[Any]:
    end = 0
    while start := _NOT_SPACE_OR_FENCE.search(text, end):
        value, end = json.JSONDecoder().raw_decode(text, start.start())
        yield from value if isinstance(value, list) else [value]


def _run(report: dict[str, Any], site: Site) -> Run:
    results, config = report["results"], report.get("config") or {}
    run = Run(site, columns=("#wrong",), rows=[_row(result) for result in results])
    if arguments := report.get("args"):
        run.test = os.path.basename(arguments[0])
    if version := report.get("nccl_version"):
        run.library = library_of("nccl", int(version))
    run.gpus_per_thread = int(config.get("ngpus", 1))
    run.aggregated_calls = int(config.get("aggregated_iterations", 1))
    run.is_in_graph = bool(int(config.get("graph", 0)))
    run.is_blocking = config.get("blocking_collectives") in (True, "true")
    run.is_host_time = any("cpu_time" in (result.get("in_place") or {}) for result in results)
    run.may_run_files = any(each.startswith(_FILE_VARIABLES) for each in report.get("env") or ())
    run.has_failed_check = bool((report.get("out_of_bounds") or {}).get("count"))
    # Only the first GPU of each process is listed.
    per_process = min(run.gpus_per_thread * int(config.get("nthreads", 1)), MAX_RANKS)
    for number, device in enumerate(config.get("devices") or ()):
        host, name = (str(device.get(key, "")).strip() for key in ("hostname", "device_info"))
        first = int(device.get("rank", number))
        place = " ".join(str(device[key]) for key in ("device", "device_hex") if key in device)
        gpu = Gpu(host, name, int(device.get("group", 0)), place)
        run.gpus |= dict.fromkeys(range(first, first + per_process), gpu)
    return run


def _row(result: dict[str, Any]) -> Row:
    root = result.get("root")
    return Row(
        line=0,
        size=int(result["size"]),
        elements=int(result["count"]),
        type=result["type"].strip().lower(),
        op=(result.get("redop") or "").strip() or None,
        root=None if root is None else int(root),
        out_of_place=_timing(result.get("out_of_place")),
        in_place=_timing(result.get("in_place")),
    )


def _timing(columns: dict[str, Any] | None) -> Timing | None:
    if not columns:
        return None
    time, wrong = columns["cpu_time" if "cpu_time" in columns else "time"], columns.get("nwrong")
    algbw, busbw = (float(columns.get(key, 0)) for key in ("alg_bw", "bus_bw"))
    return Timing(float(time), algbw, busbw, None if wrong is None else float(wrong))
