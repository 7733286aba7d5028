"""Running whole processes of mslc and of a checkout of microsoft/msccl-tools."""

import argparse
import os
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
    command: list[str], output: Path, environment: dict[str, str] | None = None
) -> Measurement:
    """Runs `command` with its standard output in `output` and its errors beside that."""
    with output.open("wb") as result, errors_of(output).open("wb") as errors:
        start = time.perf_counter()
        process = subprocess.Popen(command, stdout=result, stderr=errors, env=environment)
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - start
    process.returncode = os.waitstatus_to_exitcode(status)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    megabytes = usage.ru_maxrss * bytes_per_unit / 1e6
    return Measurement(process.returncode, wall, usage.ru_utime + usage.ru_stime, megabytes)


def errors_of(output: Path) -> Path:
    return output.with_suffix(".errors")
