"""The docstrings' hops and share sent, for the allreduces, allgathers and reduce-scatters."""

from fractions import Fraction
from math import ceil, log2


def _floor_log2(ranks):
    return ranks.bit_length() - 1


def _surplus(ranks):
    return ranks - (1 << _floor_log2(ranks))


def _all_but_own(ranks):
    return Fraction(ranks - 1, ranks)


def _twice(cost):
    return lambda *size: tuple(2 * figure for figure in cost(*size))


def _ring(ranks):
    return ranks - 1, _all_but_own(ranks)


def _all_pairs(ranks):
    return min(1, ranks - 1), _all_but_own(ranks)


def _bruck(ranks):
    return ceil(log2(2 * ranks / 3)), _all_but_own(ranks)


def _hierarchical(nodes, gpus):
    return nodes - 1 + gpus - 1, _all_but_own(nodes * gpus)


def _hypercube_hops(ranks):
    k, surplus = _floor_log2(ranks), _surplus(ranks)
    return k + (surplus > 0) + (2 * surplus > 1 << k)


def _doubling_allgather(ranks):
    surplus = _surplus(ranks)
    further = sum(2**t + min(2**t, surplus) for t in range(_floor_log2(ranks))) if surplus else 0
    return _hypercube_hops(ranks), Fraction(ranks - 1 + further, ranks)


def _doubling_allreduce(ranks):
    return _hypercube_hops(ranks), Fraction(_floor_log2(ranks) + (_surplus(ranks) > 0))


def _halving_doubling(ranks):
    k, folded = _floor_log2(ranks), _surplus(ranks) > 0
    return 2 * k + 2 * folded, 2 * _all_but_own(1 << k) + folded


def _double_tree(ranks):
    return 2 * _floor_log2(ranks), Fraction(min(ranks, 4) if ranks > 1 else 0, 2)


COSTS = {
    "allgather_allpairs": _all_pairs,
    "allgather_bruck": _bruck,
    "allgather_hierarchical": _hierarchical,
    "allgather_recursive_doubling": _doubling_allgather,
    "allgather_ring": _ring,
    "allreduce_allpairs": _twice(_all_pairs),
    "allreduce_double_binary_tree": _double_tree,
    "allreduce_halving_doubling": _halving_doubling,
    "allreduce_hierarchical": _twice(_hierarchical),
    "allreduce_one_shot": lambda ranks: (min(1, ranks - 1), Fraction(ranks - 1)),
    "allreduce_recursive_doubling": _doubling_allreduce,
    "allreduce_ring": _twice(_ring),
    "allreduce_swing": _halving_doubling,
    "reduce_scatter_allpairs": _all_pairs,
    "reduce_scatter_bruck": _bruck,
    "reduce_scatter_hierarchical": _hierarchical,
    "reduce_scatter_recursive_halving": lambda ranks: (_hypercube_hops(ranks), _all_but_own(ranks)),
    "reduce_scatter_ring": _ring,
}

REFUSES = {}
"""Every one of these serves any rank count."""
