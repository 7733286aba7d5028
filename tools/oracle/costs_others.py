"""The docstrings' figures for the alltoall, rooted and send/recv algorithms."""

from fractions import Fraction


def _floor_log2(ranks):
    return ranks.bit_length() - 1


def _ceil_log2(ranks):
    return (ranks - 1).bit_length()


def _all_but_one_block(ranks):
    return 1, Fraction(ranks - 1, ranks)


def _chain(ranks):
    return ranks - 1, Fraction(1)


def _bruck(ranks):
    rounds = _ceil_log2(ranks)
    set_bits = sum(distance.bit_count() for distance in range(ranks))
    return rounds - (4 * ranks <= 3 << rounds), Fraction(set_bits, ranks)


def _two_step(nodes, gpus):
    return (nodes > 1) + (gpus > 1), Fraction(nodes - 1, nodes) + Fraction(gpus - 1, gpus)


def _three_step(nodes, gpus):
    ranks, served = nodes * gpus, -(-(nodes - 1) // gpus)
    hops = 1 if 1 in (nodes, gpus) else 3
    return hops, Fraction(ranks - 1 + 2 * served * gpus * (gpus - 1), ranks)


def _next_node(nodes, gpus):
    hops = min(gpus, 3) if nodes > 1 else 1
    return hops, 1 + Fraction(hops - 1, gpus)


COSTS = {
    "alltoall_bruck": _bruck,
    "alltoall_direct": _all_but_one_block,
    "alltoall_three_step": _three_step,
    "alltoall_two_step": _two_step,
    "broadcast_binomial_tree": lambda ranks: (_floor_log2(ranks), Fraction(_ceil_log2(ranks))),
    "broadcast_chain": _chain,
    "gather_direct": lambda ranks: (1, Fraction(1, ranks)),
    "reduce_binomial_tree": lambda ranks: (_floor_log2(ranks), Fraction(1)),
    "reduce_chain": _chain,
    "scatter_direct": _all_but_one_block,
    "sendrecv_next_node": _next_node,
}

REFUSES = {}
"""By name, whether an algorithm refuses a size. These serve every size."""

ONLY_ON = {"sendrecv_next_node": ("msccl",)}
