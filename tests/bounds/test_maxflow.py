import networkx
from hypothesis import given
from hypothesis import strategies as st

from msl.bounds.maxflow import ENDLESS, Flow

VERTICES = st.integers(0, 6)
ARCS = st.dictionaries(
    st.tuples(VERTICES, VERTICES).filter(lambda a: a[0] != a[1]), st.integers(0, 9)
)


def flow_over(arcs):
    return Flow(7, ((tail, head, capacity) for (tail, head), capacity in arcs.items()))


@given(ARCS, st.lists(st.integers(0, 12), min_size=7, max_size=7))
def test_a_pull_moves_what_networkx_does_and_leaves_a_cut_of_that_size(arcs, supplies):
    graph = networkx.DiGraph()
    graph.add_node(0)
    graph.add_weighted_edges_from(((*arc, room) for arc, room in arcs.items()), "capacity")
    graph.add_weighted_edges_from((("source", v, supplies[v]) for v in range(1, 7)), "capacity")
    flow = flow_over(arcs)
    flow.supply[1:] = supplies[1:]

    moved = flow.pull([0])

    assert moved == networkx.maximum_flow_value(graph, "source", 0)
    edges = graph.edges(data="capacity")
    inside = flow.sink_side
    assert moved == sum(room for tail, head, room in edges if head in inside and tail not in inside)


def test_a_pull_stops_at_what_is_wanted_and_the_next_goes_on_from_there():
    flow = flow_over({(1, 2): 5, (2, 0): 9})
    flow.supply[1] = ENDLESS

    assert [flow.pull([0], 3), flow.pull([0], 3), flow.pull([0], 3)] == [3, 2, 0]
    flow.clear()
    assert flow.pull([0]) == 5


def test_a_fork_takes_the_copied_arcs_only_once_joined_and_leaves_its_origin_alone():
    origin = flow_over({(1, 0): 5})
    fork = origin.fork(8)
    fork.add_arc(7, 0, 1)
    fork.add_arc(7, 1, 9)
    fork.supply[7] = origin.supply[1] = 20

    assert fork.pull([0]) == 1
    fork.join(origin)
    assert fork.pull([0]) == 5
    assert origin.pull([0]) == 5
