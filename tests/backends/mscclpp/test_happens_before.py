"""The searches and the bit sets agree with a transitive closure over single positions."""

import random
from itertools import combinations, product
from types import SimpleNamespace
from unittest import mock

import networkx as nx
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.backends.mscclpp.verifier import happens_before
from msl.backends.mscclpp.verifier.happens_before import CallOrder, EdgeKind, EventGraph, Gate

RANKS = 3


def random_order(seed):
    generator = random.Random(seed)
    order = EventGraph(RANKS)
    gates = list(order.kernel_starts)

    def add_gate():
        kinds = EdgeKind.SIGNAL, EdgeKind.RELAXED_SIGNAL
        after = {generator.choice(gates): generator.choice(kinds) for _ in range(2)}
        unfinished = [event for event in order.steps if not event.finished_by]
        return order.add_gate(after, [event for event in unfinished if generator.random() < 0.3])

    for _ in range(14):
        if generator.random() < 0.3:
            gates.append(add_gate())
            continue
        length, links = generator.randint(1, 4), []
        for source in generator.choices(order.steps, k=3) if order.steps else ():
            width = generator.randint(1, min(length, source.length))
            start = generator.randint(0, length - width)
            shift = generator.randint(0, source.length - width) - start
            links.append((source, start, start + width, shift, EdgeKind.PACKET))
        order.add_step(SimpleNamespace(length=length), generator.choice(gates), links)
    order.kernel_ends = [add_gate() for _ in range(RANKS)]
    return order


def closure(order, stores):
    graph = nx.DiGraph()
    for event in order.events:
        if isinstance(event, Gate):
            graph.add_node(event)
            for gate, kind in event.after.items():
                if not (stores and kind is EdgeKind.RELAXED_SIGNAL):
                    graph.add_edge(gate, event)
            graph.add_edges_from(((s, p), event) for s in event.finishes for p in range(s.length))
            continue
        graph.add_edges_from((event.gate, (event, p)) for p in range(event.length))
        for source, start, stop, shift, _ in event.links:
            graph.add_edges_from(((source, p + shift), (event, p)) for p in range(start, stop))
    return nx.transitive_closure_dag(graph)


@settings(max_examples=100)
@given(st.integers(), st.booleans())
def test_order_within_a_call(seed, stores):
    order = random_order(seed)
    precedes = closure(order, stores).has_edge
    for earlier, later in product(order.steps, repeat=2):
        for shift in range(1 - later.length, earlier.length) if earlier.index < later.index else ():
            start, stop = max(0, -shift), min(later.length, earlier.length - shift)
            expected = all(precedes((earlier, p + shift), (later, p)) for p in range(start, stop))
            assert order.step_precedes(earlier, later, start, stop, shift, stores) == expected


@settings(max_examples=100)
@given(st.integers())
def test_order_with_the_kernels(seed):
    order = random_order(seed)
    precedes = closure(order, stores=False).has_edge
    calls = CallOrder(order, ports=True)
    for event in order.steps:
        for p, rank in product(range(event.length), range(RANKS)):
            started = calls.starts.throughout(event, p, p + 1) >> rank & 1
            ends_later = calls.ends.throughout(event, p, p + 1) >> rank & 1
            assert started == precedes(order.kernel_starts[rank], (event, p))
            assert ends_later == precedes((event, p), order.kernel_ends[rank])


@settings(max_examples=25)
@given(st.integers(), st.booleans())
def test_order_among_many_gates(seed, stores):
    """There are enough searches here for the later ones to use the paths of earlier ones."""
    generator, order = random.Random(seed), EventGraph(RANKS)
    kinds = EdgeKind.PROGRAM_ORDER, EdgeKind.SIGNAL, EdgeKind.RELAXED_SIGNAL
    for _ in range(25):
        sources = generator.choices(order.events[-6:], k=2)
        after = {source: generator.choice(kinds) for source in sources}
        chain, last_of_chain = sources[0].chain, {gate.chain: gate for gate in order.events}
        continues = after.get(last_of_chain[chain]) is EdgeKind.PROGRAM_ORDER
        order.add_gate(after, chain=chain if continues else None)
    order.kernel_ends = order.events[-RANKS:]
    precedes = closure(order, stores).has_edge
    pairs = list(combinations(order.events, 2))
    generator.shuffle(pairs)
    with mock.patch.object(happens_before, "_LONG_SEARCH", 1):
        for earlier, later in pairs:
            assert order._reaches(earlier, later, stores) == precedes(earlier, later)
    assert order._departures[stores]


@settings(max_examples=50)
@given(st.integers())
def test_one_search_finds_all_gates_before_another(seed):
    order = random_order(seed)
    precedes = closure(order, stores=False).has_edge
    gates = [event for event in order.events[RANKS:] if isinstance(event, Gate)]
    for later in gates:
        others = [gate for gate in gates if gate is not later]
        assert order.gates_before(others, later) == {g for g in others if precedes(g, later)}
