import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl.ir import reachability
from msl.ir.columns import ints

NODES = 9
NODE = st.integers(0, NODES - 1)
PAIRS = st.tuples(NODE, NODE)


def answers(edges, pairs):
    columns = (ints([pair[side] for pair in rows]) for rows in (edges, pairs) for side in range(2))
    return reachability.reaches(NODES, *columns).tolist()


@pytest.mark.parametrize("origins_per_pass", [2, 8192])
@settings(max_examples=50)
@given(st.sets(PAIRS), st.lists(PAIRS))
def test_it_agrees_with_the_transitive_closure(origins_per_pass, drawn, pairs):
    edges = sorted((pair for pair in drawn if pair[0] < pair[1]), key=lambda edge: edge[1])
    closure = np.eye(NODES, dtype=bool)
    for source, target in edges:
        closure[:, target] |= closure[:, source]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reachability, "_ORIGINS_PER_PASS", origins_per_pass)
        assert answers(edges, pairs) == [closure[pair] for pair in pairs]


def test_pairs_along_a_chain_need_no_search(monkeypatch):
    monkeypatch.delattr(reachability, "_follow")
    chain = [(node, node + 1) for node in range(NODES - 1)]
    assert all(answers([*chain, (0, NODES - 1)], [(1, NODES - 1), (2, 5)] * 600))
