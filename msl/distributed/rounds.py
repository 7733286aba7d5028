"""One rank's share of a schedule, as rounds of local work that each end in one exchange.

An instruction runs in the round of its `hops`, and what it sends leaves at the end of that round.
Both ends of every message therefore post it in the same round, and no round waits for a later one.
"""

import zlib
from collections import defaultdict
from dataclasses import dataclass, field

from msl.emulator.instructions import Listing
from msl.ir.schedule import NOBODY


@dataclass
class Round:
    """Each list has instructions by number, in rising order; a message goes by its sender's."""

    work: list[int] = field(default_factory=list)
    outgoing: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))
    incoming: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))


def plan_rounds(listing: Listing, rank: int) -> list[Round]:
    instructions = listing.instructions
    destination = {i.sender: i.rank for i in instructions if i.sender != NOBODY}
    rounds: dict[int, Round] = defaultdict(Round)
    for number, instruction in enumerate(instructions):
        peer = destination.get(number)
        if instruction.rank == rank:
            rounds[instruction.hops].work.append(number)
            if peer is not None:
                rounds[instruction.hops].outgoing[peer].append(number)
        elif peer == rank:
            rounds[instruction.hops].incoming[instruction.rank].append(number)
    return [rounds[hops] for hops in sorted(rounds)]


def fingerprint(listing: Listing) -> int:
    """Lets ranks find out that they have loaded different files."""
    return zlib.crc32(repr((listing.layouts, listing.instructions)).encode())
