"""The files that come with a runtime, which a bundle displaces and so has to match."""

import os
import tempfile
from collections.abc import Sequence
from functools import cached_property
from math import inf
from pathlib import Path
from typing import NamedTuple

from msl.backends.executable import Executable
from msl.backends.registry import backend_of
from msl.backends.target import Target
from msl.diagnostics import Diagnostic, MslError, bad_call, file_error, plural, warning
from msl.ir.collectives import blocks_in_size
from msl.loader.sources import load_executable, renamed
from msl.simulator.predict import Simulator
from msl.support.inputs import read_bytes
from msl.topology import Topology
from msl.tuner.builds import why_unsafe
from msl.tuner.calls import Calls, served
from msl.tuner.evaluate import why_protocol_unsafe

ANY_SIZE = (1 << 63) - 1
"""Where the range of a file without an upper limit ends."""


class ShippedFile:
    """A verified file of the runtime's own. Both bounds of its range are inclusive."""

    def __init__(self, name: str, data: bytes, executable: Executable, topology: Topology) -> None:
        self.name = name
        self.data = data
        self.executable = executable
        self.topology = topology
        signature = executable.signature
        self.collective = signature.collective
        self.ranks = signature.ranks
        self.kind = signature.runtime_call, signature.ranks
        """Only files of one kind can match the same call."""
        self.chunks = signature.chunks
        self.placements = frozenset(signature.inplace)
        """For each kind of call that selects it, whether it is in place."""
        self.min_bytes = max(0, signature.min_bytes)
        self.max_bytes = signature.max_bytes or ANY_SIZE
        self._times: dict[int, float] = {}

    def serves(self, calls: Calls) -> bool:
        """Whether such calls select it at some sizes."""
        if (self.collective, self.ranks) != (calls.collective, calls.topology.ranks):
            return False
        return not self.placements.isdisjoint(served(calls.placement))

    def is_replaced_by(self, chunks: int, other_placements: Sequence[bool]) -> bool:
        """Whether, within one range, every call that selects it would select such a file too."""
        return self.chunks % chunks == 0 and self.placements.issubset(other_placements)

    def selected_span(self, element_bytes: int, min_bytes: int, max_bytes: int) -> range:
        """The sizes from `min_bytes` to `max_bytes` that select it."""
        step = self.chunks * element_bytes
        first = -(-max(1, min_bytes, self.min_bytes) // step) * step
        return range(first, min(max_bytes, self.max_bytes) + 1, step)

    def time(self, size: int) -> float:
        """Its predicted time. Only a file of the machine's own rank count has one."""
        if size not in self._times:
            printed = max(size, self.chunks) * blocks_in_size(self.collective, self.ranks)
            self._times[size] = self._simulator.time(printed)
        return self._times[size]

    @cached_property
    def _simulator(self) -> Simulator:
        return Simulator(self.executable, self.topology)

    def with_range(self, min_bytes: int, max_bytes: int) -> bytes:
        """Its content with another inclusive range. A bound that is the same is left as written."""
        target = self.executable.target.name
        return backend_of(target).with_size_range(
            target,
            self.data,
            None if min_bytes == self.min_bytes else min_bytes,
            None if max_bytes == self.max_bytes else max_bytes,
        )


class ShippedFolder(NamedTuple):
    """What a runtime's own folder holds: the usable files by name, and why others are not."""

    files: tuple[ShippedFile, ...]
    warnings: tuple[Diagnostic, ...]


def read_shipped(folder: str | os.PathLike[str], calls: Calls) -> ShippedFolder:
    """Reads every file as the runtime would, whatever its name. `calls` give the machine."""
    if not isinstance(folder, str | os.PathLike):
        raise bad_call("bad-argument", f"against must name a folder, not {folder!r}")
    folder = os.fspath(folder)
    target = calls.target
    if not target.reads_folder:
        problem = f"{target.name} loads no folder of its own, so there is none to tune against"
        raise bad_call("bad-argument", problem, "give files of your own with --script")
    remedy = "name the runtime's msccl-algorithms folder, beside its library or under share/"
    try:
        with os.scandir(folder) as listing:
            names = sorted((entry.name for entry in listing if not entry.is_dir()), key=os.fsencode)
    except OSError as error:
        problem = f"the folder to tune against cannot be read: {error.strerror}"
        raise file_error("no-input", problem, folder, 0, remedy) from None
    if len(names) > target.max_files:
        problem = f"it has {len(names):,} files, and {target.name} loads {target.max_files:,}"
        raise file_error("limit", problem, folder, 0, remedy)

    files = []
    warnings = []
    has_xml = False
    for name in names:
        try:
            files.append(_usable_file(os.path.join(folder, name), calls))
            has_xml = True
        except MslError as error:
            has_xml |= error.code not in ("not-xml", "no-input")
            reason = error.diagnostics[0].message
            message = f"{name} is left out of the baseline and the bundle: {reason}"
            warnings.append(warning("not-carried", message))
    if not has_xml:
        problem = "the folder to tune against holds no XML file"
        raise file_error("no-input", problem, folder, 0, remedy)
    return ShippedFolder(tuple(files), tuple(warnings))


def _usable_file(path: str, calls: Calls) -> ShippedFile:
    """The file at `path`. Raises MslError, with the reason, if a bundle cannot carry it."""
    if not os.path.isfile(path):  # reading a pipe would never end
        raise bad_call("no-input", "it is not a regular file")
    name = os.path.basename(path)
    data = read_bytes(path)
    executable = load_from_bytes(data, name, calls.target)
    if executable.faults:
        fault = executable.faults[0].diagnostic
        raise bad_call("unfit", f"it is faulty on {calls.target.name}, as {fault.message}")
    file = ShippedFile(name, data, executable, calls.topology)
    resources = executable.resources
    own_calls = calls._replace(collective=file.collective)
    if file.ranks == calls.topology.ranks:
        problem = why_unsafe(executable, own_calls)
    else:  # which links its ranks have is not known
        problem = why_protocol_unsafe(resources.protocol, own_calls)
    if calls.max_channels and resources.channels > calls.max_channels:
        needed = plural(resources.channels, "channel")
        problem = f"it needs {needed}, and --max-channels is {calls.max_channels}"
    if problem:
        raise bad_call("unfit", problem)
    return file


def load_from_bytes(data: bytes, name: str, target: Target) -> Executable:
    """Reads `data` as a compiled file, even if `name` is that of a script."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"schedule{backend_of(target.name).suffix}")
        path.write_bytes(data)
        executable = load_executable(path, target.name)
    return renamed(executable, name)


class Incumbents:
    """The shipped files that serve one kind of call, as rivals of the candidates."""

    def __init__(self, calls: Calls, files: Sequence[ShippedFile] = (), min_bytes: int = 0) -> None:
        self._calls = calls
        max_bytes = max(*calls.sizes, calls.reach)
        self._spans = {
            file: span
            for file in files
            if file.serves(calls)
            and (span := file.selected_span(calls.element_bytes, min_bytes, max_bytes))
        }
        self.files = tuple(self._spans)
        ends = {size for span in self._spans.values() for size in (span[0], span[-1])}
        self.checkpoints = tuple(sorted(ends.difference(calls.sizes)))
        """The ends of their ranges, where the time to beat jumps, unless sampled anyway."""

    def time(self, size: int) -> float:
        """The best time among those whose range holds `size`; infinite if there is none.

        A size that selects no file counts too, as it stands for its neighbours that do.
        """
        holding = (file for file, span in self._spans.items() if span[0] <= size <= span[-1])
        return min((file.time(size) for file in holding), default=inf)

    def admits(self, chunks: int, size: int) -> bool:
        """Whether a file of that many chunks can take over the range around `size` at no loss.

        Where files are tried in order, a shipped one stays behind it for the calls that it misses.
        """
        if self._calls.target.has_file_order:
            return True
        own = served(self._calls.placement)
        return all(
            file.is_replaced_by(chunks, own)
            for file in self._spans
            if file.min_bytes <= size <= file.max_bytes
        )
