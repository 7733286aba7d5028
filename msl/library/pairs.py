"""All-pairs exchanges whose sums are spread over the threadblocks that moved the data."""

from collections.abc import Mapping, Sequence

from msl import Ref


def sent(source: Ref, place: Ref | int, paired: bool) -> Ref:
    """Copies `source` to a range of another rank, or to that rank's scratch.

    Threadblock 2p of a rank sends to rank p. The same one receives from p if `paired`, else 2p+1.
    """
    rank = place.rank if isinstance(place, Ref) else place
    buffer, index = (place.buffer, place.index) if isinstance(place, Ref) else ("addends", None)
    return source.copy(rank, buffer, index, sendtb=2 * rank, recvtb=2 * source.rank + (not paired))


def add_in_shards(total: Ref, addends: Sequence[Ref], ranks: int, paired: bool) -> None:
    """Adds ranges of one rank into `total`, each of whose chunks gets a threadblock if it can."""
    peers = [peer for peer in range(ranks) if peer != total.rank]
    blocks = [2 * peer + (not paired) for peer in peers] + [2 * total.rank]
    shards = [addend.split(addend.size) for addend in addends]
    for number, shard in enumerate(total.split(total.size)):
        for addend in shards:
            shard.reduce(addend[number], sendtb=blocks[number % len(blocks)])


def sum_at_owners(data: Mapping[int, Ref], totals: Mapping[int, Ref], paired: bool) -> None:
    """A reduce-scatter: part r of every rank's `data` is summed in `totals[r]`."""
    parts = {rank: whole.split(len(data)) for rank, whole in data.items()}
    arrived = {
        owner: [sent(parts[peer][owner], owner, paired) for peer in data if peer != owner]
        for owner in data
    }
    for owner, total in totals.items():
        parts[owner][owner].copy(owner, total.buffer, total.index, sendtb=2 * owner)
        add_in_shards(total, arrived[owner], len(data), paired)
