"""A bundle's confirm.sh, which measures its predictions with nccl-tests or rccl-tests."""

import shlex
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from msl.backends.backend import Environment
from msl.ir.collectives import COUNTED_FOR_ALL_RANKS
from msl.support.shared_libraries import RUNTIMES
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


def measuring_commands(every: Sequence[Calls], environment: Environment) -> list[str]:
    """Runs of nccl-tests or rccl-tests, each of which times both placements."""
    passed = " ".join(f"-x {name}" for name in (*environment.paths, *environment.values))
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
    """Whether the benchmark times exactly this size.

    It rounds a rank's share down to 16 bytes, or in older releases to four elements.
    """
    if calls.collective not in COUNTED_FOR_ALL_RANKS:
        return True
    return size % (calls.topology.ranks * max(16, 4 * calls.element_bytes)) == 0
