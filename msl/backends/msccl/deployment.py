"""Deploys a bundle on the MSCCL runtimes: its environment, its env.sh, and carried files."""

import re
import shlex
from collections.abc import Iterable, Sequence
from typing import Any

from msl.activation import ALGO_LEFT_OUT, MSCCLPP_NOTE, SCHEDULES, channels_needed
from msl.backends.backend import Environment
from msl.backends.msccl.targets import NCCL_ALGO, MscclTarget
from msl.support.shared_libraries import (
    MSCCLPP_MARK,
    NCCL_MARK,
    RCCL_MARK,
    RUNTIMES,
    TORCH_BINARIES,
)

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


_ATTRIBUTE = re.compile(rb""" ([^ =>]*)(?:=["'][^"]*")?""")
_COMMENT_OR_HEADER = re.compile(rb"<!--.*?-->|<algo(?:%b)*" % _ATTRIBUTE.pattern, re.DOTALL)


def environment(target: MscclTarget, files: Sequence[str]) -> Environment:
    values = dict(target.other_variables)
    if target.switch:  # left at 0, it would make the runtime ignore the bundle in silence
        values[target.switch] = "1"
    if target.needs_nccl_algo:
        values["NCCL_ALGO"] = NCCL_ALGO
    if target.reads_folder:
        return Environment({target.path_variable: [SCHEDULES]}, values, unset=[])
    # Once a config file has loaded anything, no listed file is selected.
    return Environment({target.path_variable: list(files)}, values, unset=["MSCCL_CONFIG"])


def with_size_range(
    target: MscclTarget, data: bytes, min_bytes: int | None, max_bytes: int | None
) -> bytes:
    """The XML with new values for `minBytes` and `maxBytes`, and every other byte as it was."""
    changes = {}
    if min_bytes is not None:
        changes[b"minBytes"] = min_bytes
    if max_bytes is not None:
        changes[b"maxBytes"] = target.max_bytes_attribute(max_bytes)

    def changed(attribute: re.Match[bytes]) -> bytes:
        name = attribute[1]
        return b' %b="%d"' % (name, changes[name]) if name in changes else attribute[0]

    header = next(tag for tag in _COMMENT_OR_HEADER.finditer(data) if tag[0].startswith(b"<algo"))
    return data[: header.start()] + _ATTRIBUTE.sub(changed, header[0]) + data[header.end() :]


def environment_script(manifest: dict[str, Any]) -> str:
    """The text of env.sh. It needs no Python, and finds its own folder, so a bundle can move."""
    runtime = RUNTIMES[manifest["target"]]
    first_file = manifest["files"][0]["path"]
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
    """The lines that check the bundle's files and the library, as `msl.activate` does."""
    runtime = RUNTIMES[manifest["target"]]
    settings = manifest["environment"]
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
    """The lines that set the environment. A bundle's own file names need no quoting."""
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
