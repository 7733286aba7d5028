"""Exports one call of a schedule or a plan, as a file for each rank."""

import os
from collections.abc import Iterator, Mapping
from numbers import Real
from tempfile import TemporaryDirectory
from typing import NamedTuple

from msl.backends.executable import Executable
from msl.backends.target import CompileOptions
from msl.diagnostics import Diagnostic, MslError, bad_call, plural, warning
from msl.export import chakra
from msl.export.graph import Kind, message_graph
from msl.ir.collectives import blocks_in_size
from msl.loader.sources import Source, load_executable
from msl.pipeline import repair_file
from msl.support.arguments import Arguments, Size, as_path, as_size, public_call
from msl.support.inputs import is_schedule
from msl.support.outputs import check_output, names_folder, termination_deferred
from msl.support.units import format_size

FORMATS = ("chakra",)

_MAX_SIZE = 1 << 50
_MIN_REDUCE_BANDWIDTH = 1e-3


class Exported(NamedTuple):
    """What `export` wrote."""

    files: tuple[str, ...]
    """The path of each rank's file."""
    collective: str
    messages: int
    sent_bytes: int
    """The total over all messages of all ranks."""
    warnings: tuple[Diagnostic, ...]


@public_call
def export(
    source: Source,
    size: Size,
    prefix: str | os.PathLike[str],
    *,
    format: str = "chakra",
    target: str | None = None,
    arguments: Arguments = (),
    reduce_bandwidth: float | None = None,
) -> Exported:
    """Writes a call of `size` bytes, as nccl-tests prints them, to `PREFIX.RANK.et` for ASTRA-sim.

    `source` is a file, a script, a library name, a Program or a compiled file. `reduce_bandwidth`
    is the GB/s at which a rank adds; without it, sums take no time. Raises MslError if the call has
    no defined result or a wrong one even when repaired, and OSError if a file cannot be written.
    """
    if format not in FORMATS:
        raise bad_call("bad-argument", f"unknown format {format!r}; use {', '.join(FORMATS)}")
    size, prefix = _checked_size(size), _checked_prefix(prefix)
    if reduce_bandwidth is not None and not (
        isinstance(reduce_bandwidth, Real) and reduce_bandwidth >= _MIN_REDUCE_BANDWIDTH
    ):
        rule = f"a number of GB/s, at least {_MIN_REDUCE_BANDWIDTH}"
        raise bad_call(
            "bad-argument", f"the reduce bandwidth must be {rule}, not {reduce_bandwidth!r}"
        )
    executable, warnings = _right_or_repaired(source, target, arguments)
    signature = executable.signature
    chunk_bytes = _chunk_bytes(executable, size)
    dataflow = executable.dataflow(signature.inplace[0], chunk_bytes)
    graph = message_graph(dataflow, chunk_bytes // dataflow.rows_per_chunk)
    contents = {
        f"{prefix}.{rank}{chakra.SUFFIX}": chakra.chakra_trace(
            nodes, signature.collective, reduce_bandwidth
        )
        for rank, nodes in enumerate(graph)
    }
    _write_together(contents, os.path.dirname(prefix) or os.curdir)
    sent = [node.size for nodes in graph for node in nodes if node.kind is Kind.SEND]
    warnings += tuple(_warnings(executable, chunk_bytes * signature.chunks))
    return Exported(tuple(contents), signature.collective, len(sent), sum(sent), warnings)


def _right_or_repaired(
    source: Source, target: str | None, arguments: Arguments
) -> tuple[Executable, tuple[Diagnostic, ...]]:
    """The source as it is if its result is right, or else what `mslc compile` makes of the file."""
    try:
        executable = load_executable(source, target, arguments)
        return executable, _check_result(executable)
    except MslError as error:
        # A stream cannot be read a second time.
        is_file = isinstance(source, str | os.PathLike) and os.path.isfile(source)
        if arguments or not (is_file and is_schedule(as_path(source, "a schedule"))):
            raise
        try:
            repaired = repair_file(source, target=target or CompileOptions().target)
        except MslError:
            raise error from None
        executable = load_executable(repaired)
        message = "the file is exported as `mslc compile` repairs it"
        fault = error.diagnostics[0]
        said = warning("repaired", message, fault.site, fault.message)
        return executable, (said, *_check_result(executable))


def _check_result(executable: Executable) -> tuple[Diagnostic, ...]:
    """Raises MslError if the call's result is undefined or wrong. Returns the check's warnings."""
    result = executable.defined_result(executable.signature.inplace[0])
    if wrong := [fault.diagnostic for fault in executable.faults if fault.code == "wrong-result"]:
        raise MslError(*wrong)
    return result.warnings


def _checked_size(size: Size) -> int:
    if (number := as_size(size, "the size")) > _MAX_SIZE:
        raise bad_call("limit", f"the size is over the limit of {format_size(_MAX_SIZE)}")
    return number


def _checked_prefix(prefix: object) -> str:
    text = os.fspath(prefix) if isinstance(prefix, os.PathLike) else prefix
    if not isinstance(text, str) or text in ("", "-") or "\0" in text or names_folder(text):
        rule = "the start of the files' names, such as out/ring for out/ring.0.et"
        raise bad_call("bad-argument", f"the prefix must be {rule}, not {prefix!r}")
    return text


def _chunk_bytes(executable: Executable, size: int) -> int:
    signature, launch = executable.signature, executable.launch()
    blocks = blocks_in_size(signature.collective, signature.ranks)
    unit = blocks * (launch.size_multiple if launch else signature.chunks)
    if size % unit:
        nearest = [multiple * unit for multiple in (size // unit, size // unit + 1) if multiple]
        problem = (
            f"{executable.name} takes only multiples of {plural(unit, 'byte')}, "
            f"which {format_size(size)} is not"
        )
        raise bad_call("bad-size", problem, f"try {' or '.join(map(str, nearest))}")
    return size // (blocks * signature.chunks)


def _warnings(executable: Executable, size: int) -> Iterator[Diagnostic]:
    """What was inferred about the file, and where its runtime would not do as the export does."""
    # A bound on the size matters only if this call is over it, which is said below.
    yield from (each for each in executable.warnings if each.code != "size-limited")
    target, launch = executable.target.name, executable.launch()
    if faults := executable.faults:
        message = f"the file is exported as it is meant, but is faulty on {target}"
        yield warning("faulty-file", message, executable.site, faults[0].diagnostic.message)
    if reason := executable.why_not_selected(size, element_bytes=1):
        message = f"{target} would not select the file for a call of this size"
        yield warning("not-selected", message, executable.site, reason)
    if launch and launch.uses_switch:
        message = "the format has no switch, so what one adds or multicasts becomes many messages"
        yield warning("switch-as-messages", message, executable.site)


def _write_together(contents: Mapping[str, bytes], folder: str) -> None:
    """Replaces no file until all are written, since a mix of two exports would hang a simulator."""
    for path in contents:
        check_output(path)
    os.makedirs(folder, exist_ok=True)
    with termination_deferred(), TemporaryDirectory(prefix=".mslc-", dir=folder) as staging:
        staged = {path: os.path.join(staging, os.path.basename(path)) for path in contents}
        for path, data in contents.items():
            with open(staged[path], "wb") as file:
                file.write(data)
        for path, temporary in staged.items():
            os.replace(temporary, path)
