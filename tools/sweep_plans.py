"""Compiles the library's algorithms to MSCCL++ plans, and runs the small ones in the interpreter.

It takes every algorithm of the collectives that MSCCL++ knows, at each rank count, split into nodes
in every way, as packets, as staged plain data and as zero-copy. Every compile includes the
verifier. Each case that is rejected or fails is printed as the command that shows it.
"""

import argparse
import json
import random
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from multiprocessing import Pool
from pathlib import Path
from typing import NamedTuple

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl import MslError, compile_program
from msl.backends.mscclpp.compiler.stages import COLLECTIVE_NAMES
from msl.library.names import library_algorithm, library_names
from tools.oracle import sweep
from tools.oracle.plan_trials import interpret

_MAX_INTERPRETED_BYTES = 40_000
_FORMS = ("LL", False), ("Simple", False), ("Simple", True)
"""Each protocol, and whether it is zero-copy."""

_INTERPRETED = "compiled, verified and interpreted"
_VERIFIED = "compiled and verified"
_REJECTED = "REJECTED by msl"
_FAILED = "FAILED"


class PlanCase(NamedTuple):
    """One compile of a library algorithm. `size` is the ranks, or the nodes and their GPUs."""

    name: str
    size: tuple[int, ...]
    protocol: str
    zero_copy: bool

    def __str__(self) -> str:
        flags = ["ranks"] if len(self.size) == 1 else ["nodes", "gpus-per-node"]
        words = [f"--{flag} {value}" for flag, value in zip(flags, self.size, strict=True)]
        words += f"--protocol {self.protocol}", "--target mscclpp"
        if self.zero_copy:
            words.append("--zero-copy")
        return f"mslc compile {self.name} {' '.join(words)}"


def main() -> int:
    options = _options()
    cases = list(_cases(options.names, options.ranks))
    tally: Counter[str] = Counter()
    with Pool(options.jobs) as pool:
        for case, (outcome, reason) in zip(cases, pool.imap(_run, cases, chunksize=3), strict=True):
            tally[outcome] += 1
            if reason or options.verbose:
                print(f"{case}\n    {outcome}{': ' if reason else ''}{reason}", flush=True)
    for outcome, times in sorted(tally.items()):
        print(f"{times:8,} {outcome}")
    failed = tally[_REJECTED] + tally[_FAILED]
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="algorithms, or their prefixes (default: all)")
    add("--ranks", type=int, nargs="+", default=sweep.RANK_COUNTS, help="default: 2 to 17, and 32")
    add("--jobs", type=int, help="processes (default: one for each core)")
    add("--verbose", action="store_true", help="print every case and its outcome")
    options = parser.parse_args()
    known = [name for name in library_names() if name.startswith(tuple(COLLECTIVE_NAMES))]
    for prefix in options.names:
        if not any(name.startswith(prefix) for name in known):
            parser.error(f"no algorithm of a collective that MSCCL++ knows is called {prefix!r}")
    options.names = [name for name in known if name.startswith(tuple(options.names) or "")]
    return options


def _cases(names: Sequence[str], rank_counts: Sequence[int]) -> Iterator[PlanCase]:
    for ranks in rank_counts:
        for name in names:
            for size in sweep.sizes(name, [ranks]):
                yield from (PlanCase(name, size, *form) for form in _FORMS)


def _run(case: PlanCase) -> tuple[str, str]:
    """The outcome, and the reason if there is no sound plan."""
    try:
        return _compile_and_interpret(case)
    except MslError as error:
        return _REJECTED, str(error)
    except Exception:
        return _FAILED, traceback.format_exc(limit=-4)


def _compile_and_interpret(case: PlanCase) -> tuple[str, str]:
    program = library_algorithm(case.name)(*case.size, protocol=case.protocol)
    assert program is not None
    text = compile_program(program, target="mscclpp", zero_copy=case.zero_copy).text
    if len(text) > _MAX_INTERPRETED_BYTES:
        return _VERIFIED, ""
    plan = json.loads(text)
    nodes = [rank // case.size[-1] for rank in range(len(plan["gpus"]))]
    outcome = interpret(plan, random.Random(str(case)), nodes)
    if outcome.kind != "ok":
        return _FAILED, f"the interpreter found {outcome}"
    return _INTERPRETED, ""


if __name__ == "__main__":
    sys.exit(main())
