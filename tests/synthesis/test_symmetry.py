import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from msl import dgx1, fully_connected, hypercube, line, load_topology, mesh_2d, ring, star, torus
from msl.support.deadline import Deadline
from msl.synthesis.symmetry import find_symmetry
from tests.synthesis.checks import problem_on, renumbered


def checked_order(topology):
    problem = problem_on(topology)
    images = find_symmetry(problem.network, Deadline()).images.tolist()
    ranks = list(range(topology.ranks))
    assert images[0] == ranks
    for image in images[1:]:
        assert sorted(image) == ranks and all(image[rank] != rank for rank in ranks)
        assert [images[-1][rank] for rank in image] in images
        for src, dst in zip(*problem.linked.nonzero(), strict=True):
            assert topology.link(image[src], image[dst]) == topology.link(src, dst)
    return len(images)


@pytest.mark.parametrize(
    ("topology", "order"),
    [
        (dgx1(), 4),
        (ring(7), 7),
        (fully_connected(6), 6),
        (torus(3, 4), 12),
        (torus(8, 8), 64),
        (hypercube(4), 16),
        (mesh_2d(4, 6), 4),
        (line(5), 1),
        (star(4), 1),
        (load_topology("dgx_a100", 4), 32),
        (load_topology("dgx1", 3), 12),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_the_group_moves_every_rank_and_keeps_the_links(topology, order):
    assert checked_order(topology) == order


@settings(max_examples=20)
@given(st.permutations(range(8)))
def test_the_numbering_of_ranks_does_not_hide_it(order):
    assert checked_order(renumbered(dgx1(), order)) == 4
    assert checked_order(renumbered(ring(8), order)) == 8
