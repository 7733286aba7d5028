"""The phases that have no root: reduce-scatter, allgather and allreduce."""

from collections.abc import Iterable
from functools import reduce
from itertools import pairwise

from msl.diagnostics import ArgumentError, bad_call
from msl.lang.program import Ref, chunk
from msl.phases.arguments import (
    Data,
    Divisible,
    Groups,
    check_equally_long,
    checked_groups,
    chosen_method,
    member_parts,
    member_ranges,
)
from msl.phases.patterns import METHODS

_ADDENDS = "addends of reduce_scatter"
_GATHERED = "addends of allreduce"
_ONE_SHOT = "one_shot"


def reduce_scatter(
    data: Divisible,
    groups: Groups,
    *,
    method: str = "ring",
    into: Data | None = None,
    ch: int | None = None,
) -> dict[int, Ref]:
    """Sums each group's ranges, and returns each rank's share: member i gets part i.

    It works in `data`, whose other parts are left with partial sums. `into` names ranges to
    copy the shares to. `method` is ring, halving, bruck or allpairs; `ch` is the channel.
    """
    chosen = chosen_method(method, METHODS)
    result: dict[int, Ref] = {}
    for group in checked_groups(groups):
        parts = member_parts(data, group, "data")
        shares = [own[member] for member, own in enumerate(parts)]
        places = shares if into is None else member_ranges(into, group, "into")
        check_equally_long([shares[0], places[0]], "shares and their places")
        for sender, receiver, first, end in chosen.collect(len(group)):
            if end > first + 1:
                addends, totals = parts[sender][first:end], parts[receiver][first:end]
                for addend, total in _messages(addends, totals):
                    total.reduce(addend, ch=ch)
            elif chosen.stages_in_scratch:
                addend = parts[sender][first].copy(group[receiver], _ADDENDS, ch=ch)
                parts[receiver][first].reduce(addend)
            else:
                parts[receiver][first].reduce(parts[sender][first], ch=ch)
        result.update(zip(group, map(_copy, shares, places), strict=True))
    return result


def allgather(
    data: Data,
    groups: Groups,
    *,
    method: str = "ring",
    into: Divisible | None = None,
    ch: int | None = None,
) -> dict[int, Ref]:
    """Gives each rank all shares of its group, in order, and returns the range that covers them.

    They land in `into`, or else on either side of the rank's own share, which undoes the split of
    `reduce_scatter`. `method` is ring, doubling, bruck or allpairs; `ch` is the channel.
    """
    chosen = chosen_method(method, METHODS)
    result: dict[int, Ref] = {}
    for group in checked_groups(groups):
        shares = member_ranges(data, group, "data")
        given = _ranges_around(shares) if into is None else into
        parts = member_parts(given, group, "into")
        check_equally_long([shares[0], parts[0][0]], "shares and their places")
        for member, (rank, share) in enumerate(zip(group, shares, strict=True)):
            whole = given[rank]
            result[rank] = whole if isinstance(whole, Ref) else reduce(Ref.group, whole)
            own = _copy(share, parts[member][member])
            if _overlap(share, result[rank]):  # arrivals may overwrite the original
                shares[member] = own
        for sender, receiver, first, end in chosen.spread(len(group)):
            if end > first + 1:
                sources, places = parts[sender][first:end], parts[receiver][first:end]
                for source, place in _messages(sources, places):
                    _copy(source, place, ch)
            else:
                # An owner sends the original, so as not to wait for its local copy.
                source = shares[first] if first == sender else parts[sender][first]
                place = parts[receiver][first]
                source.copy(group[receiver], place.buffer, place.index, ch=ch)
    return result


def allreduce(
    data: Divisible,
    groups: Groups,
    *,
    method: str = "ring",
    into: Divisible | None = None,
    ch: int | None = None,
) -> dict[int, Ref]:
    """Gives each rank the sum of its group's ranges, by a reduce-scatter and an allgather.

    It works in `data`, and the sum ends there unless `into` names other ranges. `method` is one
    of `reduce_scatter`'s, or one_shot: every rank gets all ranges in one hop, and sums them itself,
    so they are given whole rather than as parts.
    """
    groups = checked_groups(groups)
    if chosen_method(method, {**METHODS, _ONE_SHOT: None}) is None:
        return _one_shot(data, groups, into, ch)
    shares = reduce_scatter(data, groups, method=method, ch=ch)
    return allgather(shares, groups, method=method, into=data if into is None else into, ch=ch)


def _one_shot(
    data: Divisible, groups: list[list[int]], into: Divisible | None, ch: int | None
) -> dict[int, Ref]:
    """All members add in the same order, so that they round alike and end with the same bits."""
    result: dict[int, Ref] = {}
    for group in groups:
        ranges = member_ranges(data, group, "data")
        places = ranges if into is None else member_ranges(into, group, "into")
        check_equally_long([ranges[0], places[0]], "ranges and their places")
        gathered = [[each.copy(rank, _GATHERED, ch=ch) for each in ranges] for rank in group]
        for (total, *addends), place in zip(gathered, places, strict=True):
            for addend in addends:
                total.reduce(addend)
            result[place.rank] = _copy(total, place)
    return result


def _copy(source: Ref, place: Ref, ch: int | None = None) -> Ref:
    return source.copy(place.rank, place.buffer, place.index, ch=ch)


def _overlap(one: Ref, other: Ref) -> bool:
    return one.buffer == other.buffer and -one.size < one.index - other.index < other.size


def _messages(sources: list[Ref], places: list[Ref]) -> Iterable[tuple[Ref, Ref]]:
    """Parts that lie side by side at both ends make one message; others make one each."""
    if _side_by_side(sources) and _side_by_side(places):
        return ((sources[0].group(sources[-1]), places[0].group(places[-1])),)
    return zip(sources, places, strict=True)


def _side_by_side(parts: list[Ref]) -> bool:
    return all(a.buffer == b.buffer and a.index + a.size == b.index for a, b in pairwise(parts))


def _ranges_around(shares: list[Ref]) -> dict[int, Ref]:
    """For each member i, the range of which its share is part i."""
    ranges = {}
    for member, share in enumerate(shares):
        start, size = share.index - member * share.size, len(shares) * share.size
        try:
            ranges[share.rank] = chunk(share.rank, share.buffer, start, size)
        except ArgumentError:
            raise bad_call(
                "bad-index",
                f"{share} is share {member} of {len(shares)}, but the others do not fit around it",
                f"pass into= with a range of {size} chunks on each rank",
            ) from None
    return ranges
