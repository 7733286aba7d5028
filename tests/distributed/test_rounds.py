import numpy as np
import pytest

from msl.distributed.rounds import rounds_of
from msl.emulator.calls import PreparedFile
from msl.emulator.numerics import FLOAT_TYPES, combine, element_type
from msl.emulator.samples import orderless_input
from msl.loader.sources import load_executable
from tests.emulator.library_cases import compiled, whole_library


def rounds_of_every_rank(built):
    loaded = load_executable(built)
    listing = PreparedFile(loaded, loaded.schedule.inplace).default_listing
    return [rounds_of(listing, rank) for rank in range(loaded.schedule.ranks)]


def test_exchanges_finish_on_a_backend_with_no_tags_and_no_buffering():
    """As on NCCL: a batch ends only when each of its peers has posted the matching batch."""
    for name, built in whole_library(6).items():
        batches = [
            [(dict(r.outgoing), dict(r.incoming)) for r in rounds if r.outgoing or r.incoming]
            for rounds in rounds_of_every_rank(built)
        ]
        while any(batches):
            posted = {rank: queue[0] for rank, queue in enumerate(batches) if queue}
            matched = [
                (rank, peer)
                for rank, (outgoing, _) in posted.items()
                for peer in outgoing
                if peer in posted and rank in posted[peer][1]
            ]
            assert matched, f"{name} is stuck"
            for rank, peer in matched:
                assert posted[rank][0].pop(peer) == posted[peer][1].pop(rank)
            batches = [queue[not any(queue[0]) :] if queue else queue for queue in batches]


def test_a_ring_takes_a_round_for_each_hop():
    assert {len(rounds) for rounds in rounds_of_every_rank(compiled("allreduce_ring", 8))} == {15}


@pytest.mark.parametrize("name", FLOAT_TYPES)
@pytest.mark.parametrize(("op", "ranks"), [("sum", 8), ("sum", 300), ("prod", 8), ("prod", 300)])
def test_the_data_for_the_backend_reduces_exactly(name, op, ranks):
    inputs = [orderless_input(0, rank, ranks, 64, element_type(name), op) for rank in range(ranks)]
    total = inputs[0]
    for array in inputs[1:]:
        total = combine(op, total, array)
    wanted = getattr(np, op)(np.array(inputs).astype(np.float64), axis=0)
    assert total.tolist() == wanted.tolist()
    assert len(set(wanted)) > 4
