"""A bundle's environment, and the shell scripts that set it and measure the result."""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from msl.activation import SCHEDULES
from msl.ir.targets import Target
from msl.tuner.calls import Calls
from msl.tuner.storage import ENVIRONMENT

_PROGRAMS = {"allreduce": "all_reduce", "allgather": "all_gather"}
_TYPES = {1: "int8", 2: "half", 4: "float", 8: "double"}


def environment(target: Target, files: Sequence[str]) -> dict[str, Any]:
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


def environment_script(settings: dict[str, Any], first_file: str) -> str:
    """It finds its own folder, so the bundle can be moved. File names need no quoting."""
    lines = [
        f'export {name}="{":".join(f"$msl_bundle/{part}" for part in parts)}"'
        for name, parts in settings["paths"].items()
    ]
    lines += [f"export {name}={shlex.quote(value)}" for name, value in settings["values"].items()]
    lines += [f"unset {name}" for name in settings["unset"]]
    refusal = ""
    if [SCHEDULES] not in settings["paths"].values():
        refusal = (
            'elif [ "${msl_bundle#*:}" != "$msl_bundle" ]; then\n'
            '    echo "env.sh: the runtime cannot load from a path with a colon" >&2\n'
            "    false\n"
        )
    return (
        "# Makes the runtime load this bundle. Source it in bash or zsh, or from its own folder.\n"
        'msl_bundle=$(CDPATH= cd -- "$(dirname -- "${BASH_SOURCE:-$0}")" >/dev/null && pwd -P)\n'
        f'[ -f "$msl_bundle/{first_file}" ] || msl_bundle=$(pwd -P)\n'
        f'if [ ! -f "$msl_bundle/{first_file}" ]; then\n'
        '    echo "env.sh: the bundle was not found; source this from its folder" >&2\n'
        f"    false\n{refusal}else\n" + "".join(f"    {line}\n" for line in lines) + "fi\n"
    )


def measuring_commands(every: Sequence[Calls], settings: dict[str, Any]) -> list[str]:
    """Runs of nccl-tests or rccl-tests, each of which times both placements."""
    passed = " ".join(f"-x {name}" for name in (*settings["paths"], *settings["values"]))
    commands = []
    for calls in every:
        program = f"{_PROGRAMS.get(calls.collective, calls.collective)}_perf"
        start = f"mpirun -np {calls.topology.ranks} {passed} {program}"
        end = f"-g 1 -d {_TYPES[calls.element_bytes]}"
        end += "" if calls.root is None else f" -r {calls.root}"
        sizes = [calls.printed(size) for size in calls.sizes]
        doubles = all(larger == 2 * smaller for smaller, larger in pairwise(sizes))
        spans = [(sizes[0], sizes[-1])] if doubles else [(size, size) for size in sizes]
        commands += [f"{start} -b {low} -e {high} -f 2 {end}" for low, high in spans]
    return list(dict.fromkeys(commands))


def confirm_script(commands: Sequence[str]) -> str:
    lines = [command.replace("mpirun", 'mpirun "$@"', 1) for command in commands]
    return (
        "#!/bin/sh\n"
        "# Measures what report.html predicts. It needs nccl-tests or rccl-tests on PATH,\n"
        "# built with MPI against this runtime. Arguments, such as --hostfile, go to mpirun.\n"
        f'set -e\n. "$(dirname -- "$0")/{ENVIRONMENT}"\n' + "".join(f"{line}\n" for line in lines)
    )
