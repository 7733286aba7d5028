"""`mslc emulate`: a schedule on real numbers in one process, against the exact result."""

import argparse
import os
import re
from collections.abc import Iterator

from msl.cli.arguments import call_parser, parse_call
from msl.cli.diagnose import json_number, verdict_record
from msl.cli.options import output_folder, positive_size, protect_inputs
from msl.cli.output import diagnostic_record, prints_to_stderr, show, show_json, warn
from msl.diagnostics import plural
from msl.emulator import npy
from msl.emulator.array_files import order_warnings, read_array, read_inputs
from msl.emulator.diagnosis.verdict import Verdict
from msl.emulator.emulation import Emulation, emulate
from msl.loader.flags import count
from msl.support.units import format_size


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    warn([*order_warnings(options.inputs), *order_warnings(options.observed)])
    inputs = read_inputs(options.inputs, options.type) if options.inputs else None
    # Resolved now, as a script may change directory.
    folder = os.path.abspath(options.save) if options.save else None
    with prints_to_stderr():
        emulation = emulate(
            options.file,
            inputs,
            **options.call,
            dtype=options.type,
            size=options.size,
            count=options.count,
            threads=options.threads,
            clamp_half=options.clamp_half,
        )
    verdict = None
    if options.observed:
        arrays = [read_array(path, emulation.dtype) for path in options.observed]
        verdict = emulation.diagnose(arrays if len(arrays) > 1 else arrays[0])
    passed = emulation.ok and not (verdict and verdict.kind == "error")
    if folder and passed:
        seeded = {} if options.inputs else {"input": emulation.inputs}
        npy.write_arrays(folder, seeded | {"output": emulation.outputs})
    warn(emulation.diagnostics, options.quiet)
    if options.json:
        show_json(_record(emulation, verdict))
    else:
        show("\n".join(_lines(emulation, verdict)))
    return 0 if passed else 1


def _parse(arguments: list[str]) -> argparse.Namespace:
    remarks = "The exit status is 1 if the file is faulty or the observed result is an error."
    parser = call_parser(
        "emulate", "the inputs', or float32", "the first that the file serves", remarks
    )
    add = parser.add_mutually_exclusive_group().add_argument
    words = "the call's bytes: a rank's larger buffer, or a block of a gather or scatter "
    words += "(default: about 1MiB, if admitted)"
    add("--size", type=positive_size, metavar="SIZE", help=words)
    add("--count", type=positive_size, metavar="N", help="the call's `count`, in elements")
    words = "a .npy or .pt file for each rank, or one whose first axis is the rank "
    words += "(default: seeded data)"
    add("--inputs", nargs="+", default=[], metavar="ARRAY", help=words)
    add = parser.add_argument
    words = "a result to diagnose: a file for each rank, or one file"
    add("--observed", nargs="+", default=[], metavar="ARRAY", help=words)
    add(
        "--save",
        type=output_folder,
        metavar="DIR",
        help="write each rank's output, and seeded input, there",
    )
    add("--threads", type=count, metavar="N", help="a block's threads, if not the default")
    words = "whether float16 sums stop at 65504 (default: as the target does)"
    add("--clamp-half", action=argparse.BooleanOptionalAction, help=words)
    options = parse_call(parser, arguments)
    written = r"output_\d+\.npy" if options.inputs else r"(in|out)put_\d+\.npy"
    if options.save and os.path.isdir(options.save):
        for name in os.listdir(options.save):
            if re.fullmatch(written, name):
                read = [*options.inputs, *options.observed]
                protect_inputs(parser, os.path.join(options.save, name), read)
    return options


def _lines(emulation: Emulation, verdict: Verdict | None) -> Iterator[str]:
    place = "in" if emulation.inplace else "out of"
    ranks, size = plural(len(emulation.outputs), "rank"), format_size(emulation.size)
    what = f"{emulation.collective} on {emulation.target}"
    yield f"{emulation.name}: {what}, {ranks}, {emulation.protocol}"
    yield f"call:     {emulation.op} of {emulation.dtype}, {size}, {place} place"
    yield f"error:    {emulation.max_ulps:.3g} ulps at most, against the exact result"
    yield f"ranks:    {'agree bit for bit' if emulation.ranks_agree else 'differ in some bits'}"
    yield f"result:   {'ok' if emulation.ok else 'faulty'}"
    if verdict:
        yield f"observed: {verdict}".replace("\n", "\n          ")


def _record(emulation: Emulation, verdict: Verdict | None) -> dict[str, object]:
    return {
        "file": emulation.name,
        "ok": emulation.ok,
        **{name: getattr(emulation, name) for name in ("target", "collective", "protocol")},
        "ranks": len(emulation.outputs),
        "type": emulation.dtype,
        "op": emulation.op,
        "bytes": emulation.size,
        "inplace": emulation.inplace,
        "max_ulps": json_number(emulation.max_ulps),
        "ranks_agree": emulation.ranks_agree,
        "observed": verdict_record(verdict) if verdict else None,
        "diagnostics": list(map(diagnostic_record, emulation.diagnostics)),
    }
