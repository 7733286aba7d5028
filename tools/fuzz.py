"""Runs the tests' randomized trials for as long as asked, on all cores.

programs:  correct, irregular programs, compiled for every target and run by the interpreter
mutations: changed schedules, on which the verifier must agree with the interpreter
text:      damaged XML text, which must never crash the reader
plans:     the same programs as MSCCL++ plans, on one node or several, run by their interpreter
plan-mutations: changed plans, in which the verifier must find what the interpreter finds
plan-waves: plans and changed plans, on which the verifier's proof with arrays must change nothing

Each trial depends on its seed alone, so `--first SEED --count 1` shows a failure again.
"""

import argparse
import random
import sys
import tempfile
import traceback
from collections import Counter
from functools import partial
from multiprocessing import Pool
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from tools.oracle import plan_trials, trials

TRIALS = {
    "programs": trials.program_trial,
    "mutations": trials.mutation_trial,
    "text": trials.text_trial,
    "plans": plan_trials.plan_program_trial,
    "plan-mutations": plan_trials.plan_mutation_trial,
    "plan-waves": plan_trials.plan_wave_trial,
}
_FAILURE_PREVIEW = 1500


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("trial", choices=list(TRIALS))
    parser.add_argument("--count", type=int, default=1000, help="trials to run (default: 1000)")
    parser.add_argument("--first", type=int, default=0, help="the first seed (default: 0)")
    parser.add_argument("--jobs", type=int, help="processes (default: one for each core)")
    options = parser.parse_args()
    seeds = range(options.first, options.first + options.count)
    tally: Counter[str] = Counter()
    with Pool(options.jobs) as pool:
        for seed, outcomes, failure in pool.imap(partial(run, options.trial), seeds, chunksize=4):
            tally.update(outcomes)
            if failure:
                print(
                    f"seed {seed}: {failure if len(seeds) == 1 else failure[:_FAILURE_PREVIEW]}",
                    flush=True,
                )
    for outcome, times in sorted(tally.items()):
        print(f"{times:8,} {outcome}")
    print(f"{len(seeds) - tally['FAILED']} passed, {tally['FAILED']} failed")
    return 1 if tally["FAILED"] else 0


def run(trial: str, seed: int) -> tuple[int, list[str], str]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            return seed, TRIALS[trial](random.Random(seed), Path(folder)), ""
        except AssertionError as failure:
            return seed, ["FAILED"], str(failure)
        except Exception:
            return seed, ["FAILED"], traceback.format_exc(limit=-4)


if __name__ == "__main__":
    sys.exit(main())
