"""Optimal throughput by linear programming, as an oracle that shares no code with the bounds."""

from collections import Counter, defaultdict
from fractions import Fraction
from itertools import pairwise, permutations

from scipy.optimize import linprog
from scipy.sparse import dok_array


def routes_of(topology, pcie=True):
    """Each linked pair's edges in `topology.graph`."""
    pairs = (pair for pair in permutations(range(topology.ranks), 2) if topology.link(*pair))
    routes = {pair: list(pairwise(topology.route(*pair))) for pair in pairs}
    edges = topology.graph.edges
    return {p: r for p, r in routes.items() if pcie or edges[r[0]]["kind"] != "pcie"}


def best_rate(topology, demands, routes=None):
    """The GB/s at which all `demands` can be met at once, over the pairs' routes.

    A demand is a source, and the ranks that each need the same unit of data from it.
    """
    routes = routes_of(topology) if routes is None else routes
    rows = defaultdict(Counter)
    limits = {}
    for demand, (source, destinations) in enumerate(demands):
        for pair, route in routes.items():
            for edge in route:
                rows["wire", edge]["sent", demand, pair] += 1
                limits["wire", edge] = topology.graph.edges[edge]["bandwidth"]
        for sink in destinations:
            rows["kept", demand, sink, sink]["rate"] = 1
            for src, dst in routes:
                flow = "flow", demand, sink, src, dst
                rows["copy", flow].update({flow: 1, ("sent", demand, (src, dst)): -1})
                for rank, sign in ((src, 1), (dst, -1)):
                    if rank != source:
                        rows["kept", demand, sink, rank][flow] += sign
    columns = {"rate": 0}
    entries = {
        (place, columns.setdefault(name, len(columns))): value
        for place, row in enumerate(rows.values())
        for name, value in row.items()
    }
    matrix = dok_array((len(rows), len(columns)))
    for place, value in entries.items():
        matrix[place] = value
    costs = [-1] + [0] * (len(columns) - 1)
    return -linprog(costs, A_ub=matrix, b_ub=[limits.get(row, 0) for row in rows]).fun


def spreading(roots, ranks):
    return [(root, [rank for rank in range(ranks) if rank != root]) for root in roots]


def rate_by_link_load(topology, transfers):
    """The GB/s at which a chunk can be sent, if `transfers` counts each pair's chunks."""
    load = Counter()
    for pair, chunks in transfers.items():
        load.update(dict.fromkeys(pairwise(topology.route(*pair)), chunks))
    edges = topology.graph.edges
    return min(Fraction(edges[edge]["bandwidth"]) / chunks for edge, chunks in load.items())
