"""Compiles the library's algorithms in every combination, on all cores, and checks their costs.

The combinations are of rank counts, instances, protocols, placements and targets. Hops and data
sent must be those of the docstring, and so must every error that is not a target's hard limit.
A failure is printed as the command that shows it.
"""

import argparse
import sys
import traceback
from collections import Counter
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from msl.backends.msccl.targets import TARGETS
from msl.library.names import library_names
from tools.oracle import sweep

_FAILED = "FAILED"


def main() -> int:
    options = _options()
    axes = options.ranks, options.instances, options.targets, options.sample, options.seed
    cases = [case for name in options.names for case in sweep.cases(name, *axes)]
    outcomes: dict[str, Counter[str]] = {}
    with Pool(options.jobs) as pool:
        for case, (outcome, why) in zip(cases, pool.imap(_run, cases, chunksize=4), strict=True):
            outcomes.setdefault(outcome, Counter())[case.name] += 1
            if why or options.verbose:
                print(f"{case}\n    {why or outcome}", flush=True)
    for outcome, by_name in sorted(outcomes.items()):
        print(f"{by_name.total():8,} {outcome}")
        if len(by_name) < len(options.names):
            print(" " * 12 + ", ".join(f"{name} {times:,}" for name, times in by_name.items()))
    failed = outcomes.get(_FAILED, Counter()).total()
    print(f"{len(cases) - failed} passed, {failed} failed")
    return 1 if failed else 0


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="algorithms, or their prefixes (default: all)")
    add("--ranks", type=int, nargs="+", default=sweep.RANK_COUNTS, help="default: 2 to 17, and 32")
    add("--instances", type=int, nargs="+", default=sweep.INSTANCES, help="default: %(default)s")
    add("--targets", nargs="+", choices=list(TARGETS), default=list(TARGETS))
    add("--sample", type=int, metavar="N", help="only N combinations of each algorithm")
    add("--seed", type=int, default=0, help="picks the sample (default: 0)")
    add("--jobs", type=int, help="processes (default: one for each core)")
    add("--verbose", action="store_true", help="print every combination and its outcome")
    options = parser.parse_args()
    for prefix in options.names:
        if not any(name.startswith(prefix) for name in library_names()):
            parser.error(f"no algorithm is called {prefix!r}; `mslc list` shows them")
    prefixes = tuple(options.names) or ""
    options.names = [name for name in library_names() if name.startswith(prefixes)]
    return options


def _run(case: sweep.Combination) -> tuple[str, str]:
    """The outcome, and the reason if it is a failure."""
    try:
        return sweep.check(case), ""
    except Exception as error:
        is_explained = isinstance(error, AssertionError) and bool(error.args)
        return _FAILED, str(error) if is_explained else traceback.format_exc(limit=-4)


if __name__ == "__main__":
    sys.exit(main())
