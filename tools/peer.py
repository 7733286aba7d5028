"""Running whole processes of mslc and of a checkout of microsoft/msccl-tools."""

import argparse
import os
import re
import resource
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path
from typing import NamedTuple

MSLC = str(Path(sysconfig.get_path("scripts")) / "mslc")


class Measurement(NamedTuple):
    """The exit status of one process, and the time and memory that it took."""

    status: int
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float


class Caps(NamedTuple):
    """The CPU time and the memory past which the system stops a process."""

    cpu_seconds: int
    megabytes: int

    def impose(self) -> None:
        resource.setrlimit(resource.RLIMIT_CPU, (self.cpu_seconds, self.cpu_seconds + 5))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (self.megabytes * 10**6,) * 2)


class Checkout(NamedTuple):
    """A folder of msl's source, which runs whatever version is installed."""

    folder: Path

    def run(self, arguments: list[str], output: Path, caps: Caps | None = None) -> Measurement:
        # The threads that NumPy would start spin for a while, and count as CPU time.
        environment = os.environ | {"PYTHONPATH": str(self.folder), "OPENBLAS_NUM_THREADS": "1"}
        return measure([sys.executable, "-P", "-m", "msl", *arguments], output, environment, caps)


class Peer(NamedTuple):
    """A checkout of msccl-tools, and the Python interpreter that runs it."""

    checkout: Path
    python: str

    def script(self, name: str) -> str:
        return str(self.checkout / "examples" / "mscclang" / f"{name}.py")

    def compile(self, example: str, output: Path) -> Measurement:
        name, *arguments = example.split()
        environment = os.environ | {"PYTHONPATH": str(self.checkout)}
        return measure([self.python, self.script(name), *arguments], output, environment)

    def compile_with_mslc(self, example: str, output: Path, *options: str) -> Measurement:
        name, *arguments = example.split()
        return measure([MSLC, "compile", *options, self.script(name), "--", *arguments], output)


def add_peer_options(parser: argparse.ArgumentParser, required: bool) -> None:
    parser.add_argument(
        "--peer", type=Path, required=required, metavar="CHECKOUT", help="msccl-tools at 030a750"
    )
    parser.add_argument(
        "--peer-python",
        default=sys.executable,
        metavar="PYTHON",
        help="an interpreter that has msccl-tools' dependencies (default: this one)",
    )


def measure(
    command: list[str],
    output: Path,
    environment: dict[str, str] | None = None,
    caps: Caps | None = None,
) -> Measurement:
    """Runs `command` with its standard output in `output` and its errors beside that."""
    with output.open("wb") as result, errors_of(output).open("wb") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(
            command, stdout=result, stderr=errors, env=environment, preexec_fn=caps and caps.impose
        )
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    megabytes = usage.ru_maxrss * bytes_per_unit / 1e6
    return Measurement(process.returncode, wall, usage.ru_utime + usage.ru_stime, megabytes)


def errors_of(output: Path) -> Path:
    return output.with_suffix(".errors")


def failure_of(taken: Measurement, output: Path) -> str | None:
    """In a few words, why the process that wrote `output` failed; None if it did not."""
    if not taken.status:
        return None
    if taken.status == -signal.SIGXCPU:
        return "out of time"
    errors = errors_of(output).read_text()
    if re.search("MemoryError|out of memory", errors):
        return "out of memory"
    code = re.search(r"error\[([\w-]+)\]", errors)
    return f"refused: {code[1]}" if code else f"status {taken.status}"
