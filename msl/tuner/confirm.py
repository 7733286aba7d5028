"""A bundle's confirm.sh, which times the bundle and the stock library, and keeps both logs."""

import hashlib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any, NamedTuple

from msl.backends.backend import Environment
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.support.shared_libraries import RUNTIMES
from msl.support.units import format_size
from msl.tuner.calls import IN_PLACE, Calls
from msl.tuner.storage import ENVIRONMENT

MARK = "mslc confirm:"
"""Begins the line before each run in a log, which goes on with the side and the bundle's id."""
FAILED = f"{MARK} failed"
"""Follows the output of a run that did not exit with status 0."""
LOGS = "logs"
SIDES = "stock", "bundle"
"""What is timed. Each has the log of its name."""

_PROGRAMS = {"allreduce": "all_reduce", "allgather": "all_gather"}
_TYPES = {1: "int8", 2: "half", 4: "float", 8: "double"}
_EXECUTOR_TEST = "MSL_EXECUTOR_TEST"
_GRAPH_LAUNCHES = 10
"""The executor test replays a CUDA graph so often, and the stock library gets the same chance."""

_INTRODUCTION = """\
#!/bin/sh
# Times this bundle and the stock library, and keeps both logs in $MSL_LOGS (default: logs/ here).
# It needs nccl-tests or rccl-tests on PATH, built with MPI.
# Arguments, such as --hostfile, go to Open MPI's mpirun. The script itself places the ranks.
# {needs}
set -e"""
_NEEDS_FOR_XML = "Set MSL_LIBRARY as for env.sh; the library must have that path on every host."
_NEEDS_FOR_PLANS = f"Set {_EXECUTOR_TEST} to the path of MSCCL++'s python/test/executor_test.py."

_FUNCTIONS = rf"""
bundle=$(CDPATH= cd -- "$(dirname -- "$0")" >/dev/null && pwd -P)
logs=${{MSL_LOGS:-$bundle/{LOGS}}}
# An earlier log is kept, with a number after its name.
start_log() {{
    side=$1 log=$logs/$1.log number=1
    mkdir -p -- "$logs"
    while [ -e "$log.$number" ]; do number=$((number + 1)); done
    if [ -e "$log" ]; then mv -- "$log" "$log.$number"; fi
    : >"$log"
}}
measure() {{
    for name in LD_LIBRARY_PATH LD_PRELOAD; do
        if [ -n "$(printenv "$name")" ]; then set -- -x "$name" "$@"; fi
    done
    {{
        printf '# {MARK} %s %s: mpirun %s\n' "$side" "$id" "$*"
        mpirun "$@" 2>&1 || printf '\n# {FAILED}\n'
    }} | tee -a -- "$log"
}}"""

_WITHOUT_PRELOAD = """\
case ${LD_PRELOAD:-} in
    "${MSL_LIBRARY:-}") unset LD_PRELOAD ;;
    "${MSL_LIBRARY:-}":*) LD_PRELOAD=${LD_PRELOAD#*:} ;;
esac"""

_ENDING = f"""
echo "confirm.sh: to compare and fit, run mslc calibrate with the machine, -o FILE and" >&2
echo "  --bundle $bundle $logs/stock.log $logs/bundle.log" >&2
if grep -q '^# {FAILED}' -- "$logs/stock.log" "$logs/bundle.log"; then
    echo "confirm.sh: error: a run failed; the logs show which" >&2
    exit 1
fi"""


class _Benchmark(NamedTuple):
    """The program that times a target's files, and the collectives that it cannot time on one."""

    name: str
    lacks: tuple[str, ...]
    reason: str = "makes it from sends and receives, which select no file"


_BENCHMARKS = {
    "libnccl.so.2": _Benchmark("nccl-tests", ("alltoall", "gather", "scatter")),
    "librccl.so.1": _Benchmark("rccl-tests", ("gather", "scatter")),
}
_PLAN_BENCHMARK = _Benchmark(
    "MSCCL++'s executor test", ("broadcast", "reduce", "gather", "scatter"), "refuses it"
)


def measuring_commands(
    every: Sequence[Calls], environment: Environment, files: Sequence[Mapping[str, Any]] = ()
) -> list[str]:
    """Runs of nccl-tests or rccl-tests, each of which times both placements.

    Those time only the stock library if the bundle holds plans. Each plan in `files`, which are a
    manifest's, then gets runs of the executor test.
    """
    passed = [f"-x {name}" for name in (*environment.paths, *environment.values)]
    commands: list[str] = []
    for calls in every:
        if calls.collective in _benchmark(calls).lacks:
            continue
        if calls.for_plans:
            commands += _executor_commands(calls, files)
            commands += (f"{each} -G {_GRAPH_LAUNCHES}" for each in _suite_commands(calls, []))
        else:
            commands += _suite_commands(calls, passed)
    return list(dict.fromkeys(commands))


def unmeasured(every: Sequence[Calls]) -> list[str]:
    """A sentence for each thing that the commands leave out, with the reason."""
    sentences = []
    for calls in every:
        benchmark = _benchmark(calls)
        subject = f"{calls.collective} on {calls.topology.ranks} ranks is not measured"
        rounded = [format_size(size) for size in calls.sizes if not _is_timed_as_asked(calls, size)]
        if calls.collective in benchmark.lacks:
            sentences.append(f"{subject}: {benchmark.name} {benchmark.reason}")
        elif rounded:
            suite = "nccl-tests" if calls.for_plans else benchmark.name
            reason = "would round each rank's share down, and time another size"
            sentences.append(f"{subject} at {', '.join(rounded)}: {suite} {reason}")
    return list(dict.fromkeys(sentences))


def bundle_id(manifest: Mapping[str, Any]) -> str:
    """Tells the logs of this bundle from those of an earlier one in its folder."""
    files = [[file["path"], file["algorithm"]] for file in manifest["files"]]
    return hashlib.sha256(json.dumps([manifest["target"], files]).encode()).hexdigest()[:12]


def confirm_script(manifest: dict[str, Any]) -> str:
    commands = manifest["confirm"]
    of_plans = [command for command in commands if _EXECUTOR_TEST in command]
    of_suite = [command for command in commands if command not in of_plans]
    lines = [_INTRODUCTION.format(needs=_NEEDS_FOR_PLANS if of_plans else _NEEDS_FOR_XML)]
    lines += (_saying(f"note: {sentence}") for sentence in manifest["unmeasured"])
    if not commands:
        lines += [_saying("error: nothing in this bundle can be measured"), "exit 1"]
        return "".join(f"{line}\n" for line in lines)
    lines += [f"id={bundle_id(manifest)}", _FUNCTIONS, ""]
    if of_plans:
        problem = _saying(f"error: {_NEEDS_FOR_PLANS[0].lower()}{_NEEDS_FOR_PLANS[1:-1]}")
        lines.append(f'if [ ! -f "${{{_EXECUTOR_TEST}:-}}" ]; then {problem}; exit 1; fi')
        lines += _measuring("bundle", of_plans)
    else:
        program = next(word for word in commands[0].split() if word.endswith("_perf"))
        steps = [f"msl_program={program}", f'. "$bundle/{ENVIRONMENT}"']
        lines += ["(", *(f"    {line}" for line in steps + _measuring("bundle", commands)), ")"]
        lines += _without_bundle(manifest["environment"])
    lines += _measuring("stock", [re.sub(r" -x \w+", "", command) for command in of_suite])
    return "".join(f"{line}\n" for line in [*lines, _ENDING])


def _measuring(side: str, commands: Sequence[str]) -> list[str]:
    return [f"start_log {side}", *(each.replace("mpirun", 'measure "$@"', 1) for each in commands)]


def _without_bundle(environment: Mapping[str, Any]) -> list[str]:
    return [
        "",
        "# In case the caller has sourced env.sh.",
        f"unset {' '.join(environment['paths'])}",
        *(
            f'if [ "${{{name}:-}}" = {shlex.quote(value)} ]; then unset {name}; fi'
            for name, value in environment["values"].items()
        ),
        _WITHOUT_PRELOAD,
    ]


def _saying(text: str) -> str:
    return f"echo {shlex.quote(f'confirm.sh: {text}')} >&2"


def _launcher(calls: Calls) -> str:
    """Left to itself, mpirun fills one host's slots before it goes on to the next."""
    ranks, nodes = calls.topology.ranks, calls.topology.node_count or 1
    spread = f" -N {ranks // nodes}" if nodes > 1 and ranks % nodes == 0 else ""
    return f"mpirun -np {ranks}{spread}"


def _suite_commands(calls: Calls, passed: Sequence[str]) -> Iterator[str]:
    program = f"{_PROGRAMS.get(calls.collective, calls.collective)}_perf"
    start = " ".join([_launcher(calls), *passed, program])
    root = "" if calls.root is None else f" -r {calls.root}"
    timed = (size for size in calls.sizes if _is_timed_as_asked(calls, size))
    for element_bytes, own in groupby(timed, key=calls.element_bytes_at):
        sizes = list(map(calls.printed, own))
        doubles = all(larger == 2 * smaller for smaller, larger in pairwise(sizes))
        for low, high in [(sizes[0], sizes[-1])] if doubles else zip(sizes, sizes, strict=True):
            yield f"{start} -b {low} -e {high} -f 2 -g 1 -d {_TYPES[element_bytes]}{root}"


def _executor_commands(calls: Calls, files: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    start = f'{_launcher(calls)} python3 "${_EXECUTOR_TEST}"'
    placement = " --in_place" if calls.placement == IN_PLACE else ""
    kind = calls.collective, calls.topology.ranks, calls.placement
    for file in files:
        if (file["collective"], file["ranks"], file["placement"]) != kind:
            continue
        for size in calls.sizes:
            is_admitted = file["min_bytes"] <= size <= file["max_bytes"]
            if (
                is_admitted
                and not size % file["multiple_bytes"]
                and _is_timed_as_asked(calls, size)
            ):
                dtype = "float16" if calls.element_bytes_at(size) == 2 else "float32"
                path = f'"$bundle/{file["path"]}"'
                yield f"{start} -path {path} --size {size} --dtype {dtype}{placement}"


def _benchmark(calls: Calls) -> _Benchmark:
    if calls.for_plans:
        return _PLAN_BENCHMARK
    return _BENCHMARKS[RUNTIMES[calls.target.name].soname]


def _is_timed_as_asked(calls: Calls, size: int) -> bool:
    """Whether nccl-tests times exactly this size.

    It rounds a rank's share down to 16 bytes, or in older releases to four elements.
    """
    if calls.collective not in COUNTED_FOR_ALL_RANKS:
        return True
    return size % (calls.topology.ranks * max(16, 4 * calls.element_bytes_at(size))) == 0
