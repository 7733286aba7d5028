"""The costs that the library's docstrings state, as formulas for tools/oracle/sweep.py."""

from collections.abc import Callable
from fractions import Fraction

Cost = tuple[int, Fraction]
"""The hops of the longest chain, and the share of the buffer that the busiest rank sends."""
Formula = Callable[..., Cost]
"""It takes the number of ranks, or the number of nodes and the number of GPUs in each."""


def _floor_log2(ranks: int) -> int:
    return ranks.bit_length() - 1


def _ceil_log2(ranks: int) -> int:
    return (ranks - 1).bit_length()


def _surplus(ranks: int) -> int:
    """The number of ranks beyond the largest power of two."""
    return ranks - (1 << _floor_log2(ranks))


def _all_but_own(ranks: int) -> Fraction:
    return Fraction(ranks - 1, ranks)


def _twice(formula: Formula) -> Formula:
    def doubled(*size: int) -> Cost:
        hops, sent = formula(*size)
        return 2 * hops, 2 * sent

    return doubled


def _ring(ranks: int) -> Cost:
    return ranks - 1, _all_but_own(ranks)


def _chain(ranks: int) -> Cost:
    return ranks - 1, Fraction(1)


def _all_pairs(ranks: int) -> Cost:
    return min(1, ranks - 1), _all_but_own(ranks)


def _bruck_hops(ranks: int) -> int:
    """This is ceil(log2(2N/3)), since a short last round overlaps the one before."""
    rounds = _ceil_log2(ranks)
    return rounds - 1 if 4 * ranks <= 3 << rounds else rounds


def _bruck(ranks: int) -> Cost:
    return _bruck_hops(ranks), _all_but_own(ranks)


def _bruck_alltoall(ranks: int) -> Cost:
    set_bits = sum(distance.bit_count() for distance in range(ranks))
    return _bruck_hops(ranks), Fraction(set_bits, ranks)


def _hierarchical(nodes: int, gpus: int) -> Cost:
    return nodes - 1 + gpus - 1, _all_but_own(nodes * gpus)


def _hypercube_hops(ranks: int) -> int:
    dimensions, surplus = _floor_log2(ranks), _surplus(ranks)
    if not surplus:
        return dimensions
    return dimensions + (2 if 2 * surplus > 1 << dimensions else 1)


def _doubling_allgather(ranks: int) -> Cost:
    surplus = _surplus(ranks)
    further = sum(2**t + min(2**t, surplus) for t in range(_floor_log2(ranks))) if surplus else 0
    return _hypercube_hops(ranks), Fraction(ranks - 1 + further, ranks)


def _doubling_allreduce(ranks: int) -> Cost:
    return _hypercube_hops(ranks), Fraction(_ceil_log2(ranks))


def _halving_doubling(ranks: int) -> Cost:
    dimensions = _floor_log2(ranks)
    hops, sent = 2 * dimensions, 2 * _all_but_own(1 << dimensions)
    return (hops + 2, sent + 1) if _surplus(ranks) else (hops, sent)


def _double_tree(ranks: int) -> Cost:
    return 2 * _floor_log2(ranks), Fraction(min(ranks, 4) if ranks > 1 else 0, 2)


def _two_step(nodes: int, gpus: int) -> Cost:
    hops = min(1, nodes - 1) + min(1, gpus - 1)
    return hops, _all_but_own(nodes) + _all_but_own(gpus)


def _three_step(nodes: int, gpus: int) -> Cost:
    ranks = nodes * gpus
    nodes_per_gateway = -(-(nodes - 1) // gpus)
    hops = 1 if 1 in (nodes, gpus) else 3
    return hops, Fraction(ranks - 1 + 2 * nodes_per_gateway * gpus * (gpus - 1), ranks)


def _next_node(nodes: int, gpus: int) -> Cost:
    hops = min(gpus, 3) if nodes > 1 else 1
    return hops, 1 + Fraction(hops - 1, gpus)


SYMMETRIC_COSTS: dict[str, Formula] = {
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
"""The formulas of the allgathers, allreduces and reduce-scatters."""

COSTS: dict[str, Formula] = {
    **SYMMETRIC_COSTS,
    "alltoall_bruck": _bruck_alltoall,
    "alltoall_direct": _all_pairs,
    "alltoall_three_step": _three_step,
    "alltoall_two_step": _two_step,
    "broadcast_binomial_tree": lambda ranks: (_floor_log2(ranks), Fraction(_ceil_log2(ranks))),
    "broadcast_chain": _chain,
    "gather_direct": lambda ranks: (1, Fraction(1, ranks)),
    "reduce_binomial_tree": lambda ranks: (_floor_log2(ranks), Fraction(1)),
    "reduce_chain": _chain,
    "scatter_direct": _all_pairs,
    "sendrecv_next_node": _next_node,
}

ONLY_ON = {"sendrecv_next_node": ("msccl",)}
"""The algorithms that only some targets can run, with those targets."""
