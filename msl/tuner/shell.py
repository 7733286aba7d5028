"""A bundle's environment, and the shell scripts that set it and measure the result."""

import shlex
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msl.activation import ALGO_LEFT_OUT, MSCCLPP_NOTE, SCHEDULES, channels_needed
from msl.backends.msccl.targets import MscclTarget
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.support.shared_libraries import (
    MSCCLPP_MARK,
    NCCL_MARK,
    RCCL_MARK,
    RUNTIMES,
    TORCH_BINARIES,
)
from msl.support.units import format_size
from msl.tuner.calls import Calls
from msl.tuner.storage import ENVIRONMENT

_PROGRAMS = {"allreduce": "all_reduce", "allgather": "all_gather"}
_TYPES = {1: "int8", 2: "half", 4: "float", 8: "double"}


class _Benchmark(NamedTuple):
    """The suite that times a library's collectives."""

    name: str
    made_of_sends: tuple[str, ...]
    """Collectives that it builds from sends and receives, and so never times on a file."""


_BENCHMARKS = {
    "libnccl.so.2": _Benchmark("nccl-tests", ("alltoall", "gather", "scatter")),
    "librccl.so.1": _Benchmark("rccl-tests", ("gather", "scatter")),
}

_INTRODUCTION = """\
# Makes the runtime load this bundle. Source it in bash or zsh, or from its own folder.
# The bundle needs {description}.
# Set MSL_LIBRARY to the path of its {soname}, and that is checked and preloaded.
msl_bundle=$(CDPATH= cd -- "$(dirname -- "${{BASH_SOURCE:-$0}}")" >/dev/null && pwd -P)
[ -f "$msl_bundle/{first_file}" ] || msl_bundle=$(pwd -P)
msl_library=${{MSL_LIBRARY:-}}
if [ -f "$msl_library" ]; then
    msl_library=$(CDPATH= cd -- "$(dirname -- "$msl_library")" >/dev/null && pwd -P)
    msl_library=$msl_library/${{MSL_LIBRARY##*/}}
fi
"""

# The functions that follow mirror msl.activate. confirm.sh sets msl_program to what it will run.
_FUNCTIONS = r"""
say() { printf 'env.sh: %s\n' "$*" >&2; }
fail() { say "error: $*"; exit 1; }
# A job can go on without the bundle, but a measurement of it cannot.
warn() { if [ -n "${msl_program:-}" ]; then fail "$@"; else say "warning: $*"; fi; }
holds() {
    held=$1; shift
    for mark in "$@"; do LC_ALL=C grep -aqF -e "$mark" -- "$held" || return 1; done
}
stock_version() {
    if holds "$1" "$rccl_mark"; then printf RCCL; else printf NCCL; fi
    LC_ALL=C grep -aoE -m 1 'CCL version[ :]+[0-9]+\.[0-9]+\.[0-9]+' -- "$1" | sed 's/.* / /;q'
}
listed_library() { sed -n 's/^[[:space:]]*lib[nr]ccl\.so[.0-9]* => \(.*\) (0x.*/\1/p' | sed q; }
trace() { env LD_TRACE_LOADED_OBJECTS=1 LD_PRELOAD="$1" /bin/sh -c : 2>&1; }
library_of() {
    report=$(env LD_PRELOAD= ldd "$1" 2>/dev/null)
    case $report in
        *lib[nr]ccl.so*) printf '%s\n' "$report" | listed_library ;;
        *) if holds "$1" "$nccl_mark"; then printf '%s\n' "$1"; fi ;;
    esac
}
preloaded_library() {
    entry=$(printf '%s\n' "${LD_PRELOAD:-}" | tr ': ' '\n\n' |
        grep -E '(^|/)lib[nr]ccl\.so[.0-9]*$' | sed q)
    case $entry in
        */*) if [ -f "$entry" ]; then printf '%s\n' "$entry"; fi ;;
        ?*) trace "$entry" | listed_library ;;
    esac
}
torch_folder() {
    python=$(command -v python3 || command -v python) || return
    "$python" -c 'import importlib.util as u; print(u.find_spec("torch").origin[:-12])' 2>/dev/null
}
check_files() {
    [ -f "$msl_bundle/manifest.json" ] || [ -f "$msl_bundle/$1" ] ||
        fail "the bundle was not found; source this from its folder"
    for file in "$@"; do
        [ -f "$msl_bundle/$file" ] && [ -r "$msl_bundle/$file" ] ||
            fail "$msl_bundle/$file cannot be read; copy the whole bundle again"
    done
    if [ -n "$schedules" ]; then
        stray=$(cd "$msl_bundle" && find "$schedules/" -mindepth 1 -maxdepth 1 ! -type d |
            sed 's,//,/,' | grep -vxF -e "$(printf '%s\n' "$@")" | sed q)
        [ -z "$stray" ] ||
            fail "$msl_bundle/$stray is no part of the bundle, but the runtime would load it"
    else
        case $msl_bundle in *:*) fail "the runtime cannot load from a path with a colon" ;; esac
    fi
}
check_channels() {
    name=NCCL_MAX_NCHANNELS limit=${NCCL_MAX_NCHANNELS:-}
    [ -n "$limit" ] || name=NCCL_MAX_NRINGS limit=${NCCL_MAX_NRINGS:-}
    if [ "$channels" -gt 1 ] && [ -n "$limit" ] && [ "$limit" -lt "$channels" ] 2>/dev/null; then
        warn "$name=$limit is below the $channels channels that the bundle needs, so the runtime" \
            "will skip files or fail to start; raise it, or tune again with --max-channels"
    fi
}
find_caller() {
    caller=
    if [ -n "${msl_program:-}" ]; then
        caller_name=$msl_program caller=$(command -v "$msl_program")
    elif torch=$(torch_folder); then
        caller_name=PyTorch
        for name in "$@"; do
            if [ -f "$torch/lib/$name" ]; then caller=$torch/lib/$name; fi
        done
    fi
}
check_named_library() {
    library=$msl_library
    [ -f "$library" ] && [ -r "$library" ] ||
        fail "MSL_LIBRARY=$library is not a file that can be read; name the $soname of $needed"
    is_runtime "$library" || fail "the bundle needs $needed, but $library is $(describe "$library")"
    case $library in
        *[[:space:]:]*) fail "LD_PRELOAD cannot hold a path with a space or a colon: $library" ;;
    esac
    cause=$(env LD_PRELOAD="$library" /bin/sh -c : 2>&1)
    [ -z "$cause" ] || fail "$library cannot be loaded: $cause"
    [ -n "$caller" ] || return
    missing=$(env LD_PRELOAD="$library" ldd -r "$caller" 2>&1 |
        sed -n 's/.*undefined symbol: \(nccl[[:alnum:]_]*\).*/\1/p' | sort -u | paste -s -d ' ' -)
    if [ "$(library_of "$caller")" = "$caller" ]; then
        warn "$caller has NCCL linked in statically, so $library may not replace it"
    elif [ -n "$missing" ]; then
        warn "$library lacks $missing, so $caller_name cannot start with it;" \
            "use one that was built for this version of NCCL"
    fi
}
check_library_in_use() {
    remedy="set MSL_LIBRARY to the right $soname"
    origin="LD_PRELOAD loads" library=$(preloaded_library)
    if [ -z "$library" ] && [ -n "$caller" ]; then
        origin="$caller_name would use" library=$(library_of "$caller")
    fi
    if [ -z "$library" ]; then
        origin="the dynamic loader finds" library=$(trace "$soname" | listed_library)
    fi
    if [ -z "$library" ]; then
        say "note: the bundle needs $needed, and no library was found to check; $remedy"
    elif ! is_runtime "$library"; then
        warn "the bundle needs $needed, but $origin $library," \
            "which is $(describe "$library"); $remedy$consequence"
        exit 2
    fi
}
note_mscclpp() {
    if [ -z "${RCCL_MSCCLPP_ENABLE:-}" ] && [ -n "$library" ] && holds "$library" "$mscclpp_mark"
    then say "note: $mscclpp_note"; fi
}
"""

_PRELOADING = """\
if [ -n "$msl_library" ]; then
    export MSL_LIBRARY="$msl_library"
    case ${LD_PRELOAD:-}: in
        "$msl_library":*) export LD_PRELOAD ;;
        *) export LD_PRELOAD="$msl_library${LD_PRELOAD:+:$LD_PRELOAD}" ;;
    esac
fi"""


def environment(target: MscclTarget, files: Sequence[str]) -> dict[str, Any]:
    """The variables to set to `paths` inside the bundle, to set to `values`, and to `unset`."""
    places = {"{file}": list(files), "{folder}": [SCHEDULES]}
    settings = [setting.split("=") for setting in target.environment.split()]
    values = {name: value for name, value in settings if value not in places}
    if target.switch:  # left at 0, it would make the runtime ignore the bundle in silence
        values[target.switch] = "1"
    if target.needs_nccl_algo:
        values["NCCL_ALGO"] = "MSCCL,RING,TREE"
    paths = {name: places[value] for name, value in settings if value in places}
    # Once a config file has loaded anything, no listed file is selected.
    unset = [] if target.reads_folder else ["MSCCL_CONFIG"]
    return {"paths": paths, "values": values, "unset": unset}


def environment_script(manifest: dict[str, Any]) -> str:
    """It finds its own folder, so the bundle can be moved, and it needs no Python."""
    runtime, first_file = RUNTIMES[manifest["target"]], manifest["files"][0]["path"]
    lines = [
        _INTRODUCTION.format(first_file=first_file, **runtime._asdict()),
        "# A subshell keeps its names to itself. Status 1 is an error, and 2 another library.",
        "msl_status=0",
        "(",
        *_indented(_checks(manifest)),
        ") || msl_status=$?",
        "",
        'if [ "$msl_status" = 0 ] || [ "$msl_status" = 2 ]; then',
        *_indented(_exports(manifest["environment"])),
        "    unset msl_bundle msl_library msl_status",
        "else",
        "    unset msl_bundle msl_library msl_status",
        "    false",
        "fi",
    ]
    return "".join(f"{line}\n" for line in lines)


def _checks(manifest: dict[str, Any]) -> list[str]:
    runtime, settings = RUNTIMES[manifest["target"]], manifest["environment"]
    facts = {
        "needed": runtime.description,
        "soname": runtime.soname,
        "channels": str(channels_needed(manifest)),
        "schedules": SCHEDULES if [SCHEDULES] in settings["paths"].values() else "",
        "consequence": f". {ALGO_LEFT_OUT}" if "NCCL_ALGO" in settings["values"] else "",
        "nccl_mark": NCCL_MARK,
        "rccl_mark": RCCL_MARK,
        "mscclpp_mark": MSCCLPP_MARK,
        "mscclpp_note": MSCCLPP_NOTE,
    }
    return [
        *(f"{name}={shlex.quote(value)}" for name, value in facts.items()),
        _FUNCTIONS.rstrip(),
        f'is_runtime() {{ holds "$1" {shlex.join(runtime.marks)}; }}',
        "describe() {",
        *(
            f'    holds "$1" {shlex.join(each.marks)} && echo "{each.description}" && return'
            for each in RUNTIMES.values()
        ),
        '    holds "$1" "$nccl_mark" && echo "$(stock_version "$1") without MSCCL" && return',
        '    echo "neither NCCL nor RCCL"',
        "}",
        "",
        " \\\n    ".join(["check_files", *(shlex.quote(f["path"]) for f in manifest["files"])]),
        *(f"say warning: {shlex.quote(hazard)}" for hazard in manifest["hazards"]),
        "check_channels",
        f"find_caller {shlex.join(TORCH_BINARIES)}",
        'if [ -n "$msl_library" ]; then check_named_library; else check_library_in_use; fi',
        "note_mscclpp",
    ]


def _exports(settings: dict[str, Any]) -> list[str]:
    """The bundle's own file names need no quoting."""
    lines = [
        f'export {name}="{":".join(f"$msl_bundle/{part}" for part in parts)}"'
        for name, parts in settings["paths"].items()
    ]
    for name, value in settings["values"].items():
        export = f"export {name}={shlex.quote(value)}"
        if name == "NCCL_ALGO":
            lines += [
                f'if [ "$msl_status" = 0 ]; then {export}',
                f'elif [ "${{{name}:-}}" = {shlex.quote(value)} ]; then unset {name}; fi',
            ]
        else:
            lines.append(export)
    return [*lines, *(f"unset {name}" for name in settings["unset"]), _PRELOADING]


def _indented(texts: Iterable[str]) -> list[str]:
    return [f"    {line}".rstrip() for text in texts for line in text.split("\n")]


def measuring_commands(every: Sequence[Calls], settings: dict[str, Any]) -> list[str]:
    """Runs of nccl-tests or rccl-tests, each of which times both placements."""
    passed = " ".join(f"-x {name}" for name in (*settings["paths"], *settings["values"]))
    commands = []
    for calls in every:
        sizes = [calls.printed(size) for size in calls.sizes if _is_timed_as_asked(calls, size)]
        if not sizes or calls.collective in _benchmark(calls).made_of_sends:
            continue
        start = f"mpirun -np {calls.topology.ranks} {passed} {_program(calls)}"
        end = f"-g 1 -d {_TYPES[calls.element_bytes]}"
        end += "" if calls.root is None else f" -r {calls.root}"
        doubles = all(larger == 2 * smaller for smaller, larger in pairwise(sizes))
        spans = [(sizes[0], sizes[-1])] if doubles else [(size, size) for size in sizes]
        commands += [f"{start} -b {low} -e {high} -f 2 {end}" for low, high in spans]
    return list(dict.fromkeys(commands))


def unmeasured(every: Sequence[Calls]) -> list[str]:
    """A sentence for each thing that the commands leave out, with the reason."""
    sentences = []
    for calls in every:
        benchmark = _benchmark(calls)
        subject = f"{calls.collective} on {calls.topology.ranks} ranks is not measured"
        rounded = [format_size(size) for size in calls.sizes if not _is_timed_as_asked(calls, size)]
        if calls.collective in benchmark.made_of_sends:
            reason = "makes it from sends and receives, which select no file"
            sentences.append(f"{subject}: {benchmark.name} {reason}")
        elif rounded:
            reason = "would round each rank's share down, and time another size"
            sentences.append(f"{subject} at {', '.join(rounded)}: {benchmark.name} {reason}")
    return list(dict.fromkeys(sentences))


def confirm_script(manifest: dict[str, Any]) -> str:
    lines = [
        "#!/bin/sh",
        "# Measures what report.html predicts. It needs nccl-tests or rccl-tests on PATH,",
        "# built with MPI. Arguments, such as --hostfile, go to Open MPI's mpirun.",
        "# Set MSL_LIBRARY as for env.sh; the library must have that path on every host.",
        "set -e",
        *(_saying(f"note: {sentence}") for sentence in manifest["unmeasured"]),
    ]
    if commands := manifest["confirm"]:
        program = next(word for word in commands[0].split() if word.endswith("_perf"))
        lines += [
            f"msl_program={program}",
            f'. "$(dirname -- "$0")/{ENVIRONMENT}"',
            *(
                f'if [ -n "${{{name}:-}}" ]; then set -- "$@" -x {name}; fi'
                for name in ("LD_PRELOAD", "LD_LIBRARY_PATH")
            ),
            *(command.replace("mpirun", 'mpirun "$@"', 1) for command in commands),
        ]
    else:
        lines += [_saying("error: nothing in this bundle can be measured"), "exit 1"]
    return "".join(f"{line}\n" for line in lines)


def _saying(text: str) -> str:
    return f"echo {shlex.quote(f'confirm.sh: {text}')} >&2"


def _benchmark(calls: Calls) -> _Benchmark:
    return _BENCHMARKS[RUNTIMES[calls.target.name].soname]


def _program(calls: Calls) -> str:
    return f"{_PROGRAMS.get(calls.collective, calls.collective)}_perf"


def _is_timed_as_asked(calls: Calls, size: int) -> bool:
    """A rank's share is rounded down to 16 bytes, or in older releases to four elements."""
    if calls.collective not in COUNTED_FOR_ALL_RANKS:
        return True
    return size % (calls.topology.ranks * max(16, 4 * calls.element_bytes)) == 0
