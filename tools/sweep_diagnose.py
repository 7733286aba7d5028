"""Counts the false alarms of `diagnose` on right reductions, and the planted bugs that it finds.

python -m tools.sweep_diagnose [--trials 2000] [--bugs 100] [--type bfloat16] [--seed 0]
"""

import argparse
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from msl.emulator import Machine, ProcessGroup, Verdict, diagnose
from msl.emulator.numerics import FLOAT_TYPES, Array, ElementType, element_type

Shape = tuple[int, int]
"""Ranks and elements."""


def _near_constant(random: Generator, shape: Shape) -> Array:
    return random.uniform(1, 2) + 10 ** random.uniform(-3, -1) * random.normal(size=shape)


def _one_large_rank(random: Generator, shape: Shape) -> Array:
    data = random.uniform(0.5, 1, shape) * 10 ** random.uniform(-3.5, -1.5)
    data[random.integers(shape[0])] = random.uniform(1, 2, shape[1])
    return data


def _cancelling(random: Generator, shape: Shape) -> Array:
    data = random.normal(size=shape) * 10 ** random.uniform(-4, 0)
    data[0] = random.normal(size=shape[1])
    data[-1] = -data[0]
    return data


VARIED: dict[str, Callable[[Generator, Shape], Array]] = {
    "normal": lambda r, shape: r.normal(size=shape) * 10 ** r.uniform(-3, 1),
    "uniform": lambda r, shape: r.uniform(size=shape),
    "shifted": lambda r, shape: r.normal(r.uniform(1, 5), size=shape),
    "gradients": lambda r, shape: r.normal(size=shape[1]) + r.normal(size=shape),
    "heavy tails": lambda r, shape: r.standard_t(2, shape),
    "scales by element": lambda r, shape: r.normal(size=shape) * 10 ** r.uniform(-3, 1, shape[1]),
    "sparse": lambda r, shape: r.normal(size=shape) * (r.random(shape) < 0.1),
    "integers": lambda r, shape: r.integers(0, 100, shape),
}
BIASED: dict[str, Callable[[Generator, Shape], Array]] = {
    "lognormal": lambda r, shape: r.lognormal(0, r.uniform(0.5, 2), shape),
    "scales by rank": lambda r, shape: r.random(shape) * 10 ** r.uniform(-3, 0, (shape[0], 1)),
    "replicas": lambda r, shape: np.broadcast_to(r.normal(size=shape[1]), shape),
    "constant": lambda r, shape: np.full(shape, r.uniform(0.1, 10)),
    "constant by rank": lambda r, shape: np.broadcast_to(r.random((shape[0], 1)), shape),
    "near constant": _near_constant,
    "one large rank": _one_large_rank,
    "cancelling": _cancelling,
}
"""Inputs whose rounding errors lean one way, so that a right result looks scaled or incomplete."""
DISTRIBUTIONS = VARIED | BIASED


def _chain(terms: Array) -> Array:
    total: Array = reduce(np.add, terms)
    return total


def _ring(random: Generator, terms: Array) -> Array:
    parts = np.array_split(terms, len(terms), axis=1)
    return np.concatenate([_chain(np.roll(part, -n, axis=0)) for n, part in enumerate(parts)])


def _random_tree(random: Generator, terms: Array) -> Array:
    sums = list(terms)
    while len(sums) > 1:
        sums.append(sums.pop(random.integers(len(sums))) + sums.pop(random.integers(len(sums))))
    total: Array = sums[0]
    return total


def _two_levels(random: Generator, terms: Array) -> Array:
    groups = np.array_split(terms, random.integers(1, min(8, len(terms)) + 1))
    return _chain(np.array([_chain(group) for group in groups]))


def _nccl(random: Generator, terms: Array) -> Array:
    ranks, results = len(terms), list(terms.copy())
    machine = Machine.default(ranks, nodes=ranks // 8 if ranks % 8 == 0 else 1)
    env = {"NCCL_ALGO": random.choice(["Ring", "Tree"])}
    ProcessGroup(range(ranks), machine=machine, env=env).all_reduce(results)
    total: Array = results[0]
    return total


ORDERS: dict[str, Callable[[Generator, Array], Array]] = {
    "chain": lambda r, terms: _chain(terms),
    "shuffled chain": lambda r, terms: _chain(r.permutation(terms)),
    "falling chain": lambda r, terms: _chain(-np.sort(-terms.astype("f8"), 0).astype(terms.dtype)),
    "ring": _ring,
    "random tree": _random_tree,
    "two levels": _two_levels,
    "nccl": _nccl,
    "wide accumulator": lambda r, terms: terms.astype("f8").sum(axis=0).astype(terms.dtype),
}


class Trial(NamedTuple):
    """One reduction of random data. Its seed decides everything that is not a field."""

    seed: int
    distribution: str
    order: str
    op: str
    ranks: int
    elements: int
    dtype: ElementType

    def verdict(self, divisor: int | None = None, without: int | None = None) -> Verdict:
        """On the right result, or on one with another `divisor` or `without` a rank."""
        random = np.random.default_rng(self.seed)
        data = DISTRIBUTIONS[self.distribution](random, (self.ranks, self.elements))
        inputs = np.clip(data, -500, 500).astype(self.dtype)
        terms = inputs if without is None else np.delete(inputs, without, axis=0)
        add_up, count = ORDERS[self.order], divisor or self.ranks
        factor, kind = np.array(1 / count, self.dtype), random.integers(4)
        if self.op == "sum":
            result = add_up(random, terms)
        elif kind == 0:
            result = add_up(random, terms * factor)
        elif kind == 1:
            result = add_up(random, terms) * factor
        elif kind == 2:
            result = add_up(random, terms / np.array(count, self.dtype))
        else:
            result = add_up(random, terms) / np.array(count, self.dtype)
        return diagnose(inputs, result, op=self.op)


def trials(count: int, seed: int, dtype: str, names: list[str]) -> Iterator[Trial]:
    """Sums and averages of 1 to 4,096 elements on 2 to 64 ranks, with each distribution in turn."""
    random = np.random.default_rng(seed)
    for number in range(count):
        yield Trial(
            int(random.integers(1 << 62)),
            names[number % len(names)],
            str(random.choice(list(ORDERS))),
            str(random.choice(["sum", "avg"])),
            int(random.choice([random.integers(2, 65), 2 ** random.integers(1, 7)])),
            round(2 ** random.uniform(0, 12)),
            element_type(dtype),
        )


def false_alarms(count: int, seed: int, dtype: str = "bfloat16") -> Iterator[str]:
    for trial in trials(count, seed, dtype, list(DISTRIBUTIONS)):
        verdict = trial.verdict()
        if verdict.kind == "error" or verdict.cause:
            yield f"{trial}: {verdict}"


def bugs_found(count: int, seed: int, dtype: str, ranks: int, names: list[str]) -> Counter[str]:
    """How often each planted bug is named, in results of 1,024 elements."""
    found: Counter[str] = Counter()
    for trial in trials(count, seed, dtype, names):
        trial = trial._replace(ranks=ranks, elements=1024)
        scaled = trial._replace(op="avg").verdict(divisor=ranks - 1)
        found["divided by n-1"] += scaled.kind == "error" and scaled.scale is not None
        rank = trial.seed % ranks
        named = trial.verdict(without=rank).missing_rank
        found["missing rank"] += named == rank
        found["wrong rank named"] += named not in (rank, None)
        found["wrong rank named"] += (scaled.missing_rank, scaled.doubled_rank) != (None, None)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000, help="right reductions")
    parser.add_argument("--bugs", type=int, default=100, help="trials for each line of bugs")
    parser.add_argument("--type", choices=FLOAT_TYPES, default="bfloat16")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    alarms = list(false_alarms(options.trials, options.seed, options.type))
    print(*alarms, f"{len(alarms)} false alarms in {options.trials} right reductions", sep="\n")
    for kind, names in ("varied", VARIED), ("biased", BIASED):
        for ranks in 8, 16, 32, 64:
            found = bugs_found(options.bugs, options.seed, options.type, ranks, list(names))
            counts = ", ".join(f"{bug} {count}" for bug, count in found.items())
            print(f"{kind} inputs, {ranks} ranks, of {options.bugs}: {counts}")
    return 1 if alarms else 0


if __name__ == "__main__":
    sys.exit(main())
