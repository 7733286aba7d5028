"""Checks what a phase is given: its groups, each member's data, and the method."""

from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

from msl.diagnostics import bad_call, plural
from msl.lang.program import Ref
from msl.support.units import checked_integer

Groups = Iterable[Iterable[int]]
Data = Mapping[int, Ref] | Sequence[Ref]
Divisible = Mapping[int, Ref | Sequence[Ref]] | Sequence[Ref | Sequence[Ref]]
"""By rank, a range with a part for each member of the group, or a list of those parts."""

_Method = TypeVar("_Method")


def chosen_method(method: str, known: Mapping[str, _Method]) -> _Method:
    if not isinstance(method, str) or method not in known:
        raise bad_call("bad-argument", f"unknown method {method!r}", f"use {', '.join(known)}")
    return known[method]


def checked_groups(groups: Groups) -> list[list[int]]:
    """The groups as lists. None is empty, and no rank is named twice."""
    checked: list[list[int]] = []
    seen: set[int] = set()
    for group in groups if isinstance(groups, Iterable) else [groups]:
        if isinstance(group, str) or not isinstance(group, Iterable):
            problem = f"groups must be lists of ranks, but one is {group!r}"
            raise bad_call("bad-argument", problem, "write a single group as [[0, 1, 2]]")
        checked.append([checked_integer(rank, "a rank", minimum=0) for rank in group])
        if not checked[-1]:
            raise bad_call("bad-argument", "a group has no ranks", "leave that group out")
        for rank in checked[-1]:
            if rank in seen:
                remedy = "name each rank once; groups that overlap need a call each"
                raise bad_call("bad-rank", f"rank {rank} is in the groups twice", remedy)
            seen.add(rank)
    return checked


def member_ranges(data: Divisible, group: list[int], name: str) -> list[Ref]:
    """Each member's range in the argument `name`. They are equally long."""
    ranges = [_on_rank(_entry(data, rank, name), rank, name) for rank in group]
    check_equally_long(ranges)
    return ranges


def member_parts(data: Divisible, group: list[int], name: str) -> list[list[Ref]]:
    """Each member's range in the argument `name`, as an equal part for every member."""
    parts = [_parts(_entry(data, rank, name), rank, len(group), name) for rank in group]
    check_equally_long([own[0] for own in parts], "parts")
    return parts


def check_equally_long(ranges: Sequence[Ref], what: str = "ranges") -> None:
    for other in ranges:
        if other.size != ranges[0].size:
            sizes = (f"{ref} has {plural(ref.size, 'chunk')}" for ref in (ranges[0], other))
            problem = f"the {what} of a group must be equally long"
            raise bad_call("size-mismatch", problem, ", but ".join(sizes))


def _entry(data: Divisible, rank: int, name: str) -> object:
    if not isinstance(data, Mapping | Sequence):
        problem = f"{name} must be a dict or list with a reference for each rank, not {data!r}"
        raise bad_call("bad-argument", problem)
    try:
        return data[rank]
    except LookupError:
        remedy = "give it a range, or leave it out of the groups"
        raise bad_call("bad-rank", f"{name} has nothing for rank {rank}", remedy) from None


def _on_rank(ref: object, rank: int, name: str) -> Ref:
    if not isinstance(ref, Ref):
        problem = f"{name}[{rank}] must be a reference from chunk(), not {ref!r}"
        raise bad_call("bad-argument", problem)
    if ref.rank != rank:
        remedy = "a list is indexed by rank; for only some ranks, use a dict"
        raise bad_call("bad-rank", f"{name}[{rank}] must be on rank {rank}, but is {ref}", remedy)
    return ref


def _parts(entry: object, rank: int, members: int, name: str) -> list[Ref]:
    if not isinstance(entry, list | tuple):
        whole = _on_rank(entry, rank, name)
        if whole.size % members:
            raise bad_call(
                "size-mismatch",
                f"{whole} has {plural(whole.size, 'chunk')}, which {members} ranks cannot share",
                f"use a multiple of {members} chunks, such as {whole.size + -whole.size % members}",
            )
        return whole.split(members)
    if len(entry) != members:
        problem = f"{name}[{rank}] lists {plural(len(entry), 'part')}"
        raise bad_call("size-mismatch", problem, f"list {members}, one for each rank of its group")
    parts = [_on_rank(part, rank, name) for part in entry]
    check_equally_long(parts, "parts")
    distinct_chunks = {(part.buffer, part.index + i) for part in parts for i in range(part.size)}
    if len(distinct_chunks) < members * parts[0].size:
        problem = f"the parts in {name}[{rank}] overlap"
        raise bad_call("bad-argument", problem, "give each rank of the group chunks of its own")
    return parts
