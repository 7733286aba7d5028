import pytest

from msl import compile_program, dgx1, fully_connected, load_topology, mesh_2d, torus
from msl.synthesis import synthesize
from msl.synthesis.result import phases_of
from tests.synthesis.checks import check_transfers, rounds_taken, rows


def greedy(topology, collective="allgather", **options):
    return synthesize(collective, topology, method="greedy", **options)


@pytest.mark.parametrize(
    ("topology", "chunks", "steps"),
    [
        (mesh_2d(5, 5), 1, 12),
        (mesh_2d(10, 10), 2, 99),
        (mesh_2d(7, 12), 3, 125),
        (torus(3, 3, 3), 1, 5),
        (torus(3, 4, 5), 2, 20),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_grids_take_the_fewest_steps_that_their_corners_allow(topology, chunks, steps):
    result = greedy(topology, chunks=chunks)
    check_transfers(phases_of(result).copies, topology, "allgather")
    assert result.steps == rounds_taken(phases_of(result).copies, topology) == steps


def test_a_failed_link_is_avoided(workdir, mslc):
    mslc("topo", "dgx1", "-o", "failed.toml")
    text = (workdir / "failed.toml").read_text()
    (workdir / "failed.toml").write_text(text.replace("[0, 3, 2], ", ""))
    result = greedy(load_topology("failed.toml"))
    assert not {(0, 3), (3, 0)} & {row[3:] for row in rows(phases_of(result).copies)}
    assert result.bound.algbw == pytest.approx(800 / 7) and result.gap <= 0.02
    chosen, trees = (
        synthesize("allreduce", result.topology, method=method) for method in (None, "trees")
    )
    assert chosen.method == "greedy" and chosen.algbw > 1.1 * trees.algbw


def test_a_chunk_crosses_the_network_once_for_each_node():
    transfers = phases_of(greedy(load_topology("dgx_a100", 4), chunks=1)).copies
    assert (transfers.src // 8 != transfers.dst // 8).sum() == 32 * 3


def test_a_rank_keeps_to_the_peers_that_a_file_has_room_for():
    result = greedy(fully_connected(72), target="rccl", chunks=1)
    assert compile_program(result.program(), target="rccl").target == "rccl"


def test_the_seed_alone_decides_the_result():
    one, same, other = (rows(phases_of(greedy(dgx1(), chunks=3, seed=s)).copies) for s in (1, 1, 2))
    assert one == same != other
