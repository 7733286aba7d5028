"""What a chunk holds, exactly: a multiset of input chunks, each named by (rank, index).

Nearly every value is one index summed over distinct ranks. That is packed into an int, a bit for
each rank above the index, so that adding and comparing are single operations. Any other multiset
is a frozenset of (input chunk, multiplicity). Each multiset has exactly one form.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache

from msl.diagnostics import spans
from msl.support.units import MAX_RANKS

Term = tuple[int, int]
"""An input chunk, as its rank and its index."""
Value = int | frozenset[tuple[Term, int]]
Contents = list[Value | None]
"""A buffer's chunks; None is unwritten, or in an expectation, anything."""

INDEX_BITS = 24
_INDEX = (1 << INDEX_BITS) - 1
_RANK_BITS = [1 << (INDEX_BITS + rank) for rank in range(MAX_RANKS)]
_MAX_DESCRIBED_PARTS = 4


def inputs(rank: int, start: int, count: int) -> Contents:
    """`count` consecutive input chunks of `rank`."""
    bit = 1 << (INDEX_BITS + rank)
    return [bit | index for index in range(start, start + count)]


def gathered(ranks: int, start: int, count: int) -> Contents:
    """`count` consecutive input chunks of each rank in turn."""
    return list(_from_each_rank(ranks, start, count))


@lru_cache(maxsize=1)
def _from_each_rank(ranks: int, start: int, count: int) -> list[int]:
    """Kept, because every rank of an allgather expects the same values."""
    if count == 1:
        return [bit | start for bit in _RANK_BITS[:ranks]]
    return [bit | index for bit in _RANK_BITS[:ranks] for index in range(start, start + count)]


def sums(ranks: int, start: int, count: int) -> Contents:
    """`count` consecutive input chunks, each summed over all ranks."""
    return list(_consecutive(((1 << ranks) - 1) << INDEX_BITS | start, count))


@lru_cache(maxsize=1)
def _consecutive(first: int, count: int) -> tuple[int, ...]:
    """Kept, because every rank of an allreduce expects the same values."""
    return tuple(range(first, first + count))


def add(left: Value | None, right: Value | None) -> Value | None:
    """The sum of two values; unwritten if either is."""
    if type(left) is int and type(right) is int:
        if left & right == left & _INDEX == right & _INDEX:
            return left | right
    elif left is None or right is None:
        return None
    return frozenset((terms(left) + terms(right)).items())


def add_ranges(left: Contents, right: Contents) -> Contents:
    return [add(left[0], right[0])] if len(left) == 1 else list(map(add, left, right))


def sum_of(chunks: Iterable[Term]) -> Value | None:
    return _pack(Counter(chunks))


def terms(value: Value) -> Counter[Term]:
    """The input chunks in `value`, with how often each is counted."""
    if isinstance(value, frozenset):
        return Counter(dict(value))
    index, ranks = value & _INDEX, value >> INDEX_BITS
    found: Counter[Term] = Counter()
    while ranks:
        lowest = ranks & -ranks
        found[lowest.bit_length() - 1, index] = 1
        ranks ^= lowest
    return found


def term_count(value: Value) -> int:
    """The number of distinct input chunks in `value`."""
    return len(value) if isinstance(value, frozenset) else (value >> INDEX_BITS).bit_count()


def origin(value: Value | None) -> Term | None:
    """The input chunk that `value` is, unless it is a sum or unwritten."""
    if isinstance(value, int) and (value >> INDEX_BITS).bit_count() == 1:
        return value.bit_length() - INDEX_BITS - 1, value & _INDEX
    return None


def renumbered(value: Value | None, scale: int, shift: int) -> Value | None:
    """`value` with each input index i replaced by i * scale + shift."""
    if value is None:
        return None
    if isinstance(value, int):
        return value + (value & _INDEX) * (scale - 1) + shift
    return frozenset(((rank, index * scale + shift), times) for (rank, index), times in value)


def describe(value: Value | None) -> str:
    return "nothing (never written)" if value is None else _describe(terms(value))


def mismatches(expected: Contents, found: Contents) -> list[tuple[int, Value, Value | None]]:
    """Each index at which something is expected but something else is found, with both."""
    if expected == found:
        return []
    pairs = enumerate(zip(expected, found, strict=True))
    return [(index, want, got) for index, (want, got) in pairs if want and want != got]


def fault(expected: Value, found: Value | None) -> tuple[str, str]:
    """Says how `found` is wrong: returns a kind to group by, and words to follow a chunk's name."""
    if found is None:
        return "unwritten", "is never written"
    wanted, got = terms(expected), terms(found)
    missing, extra = wanted - got, got - wanted
    if not extra:
        return "missing", f"is missing {_name_inputs(missing)}"
    if not missing and extra.keys() <= wanted.keys():
        return "doubled", f"counts {_name_inputs(extra)} more than once"
    if not missing:
        return "foreign", f"also holds {_name_inputs(extra)}"
    return "other", "holds the wrong data"


def _pack(counts: Mapping[Term, int]) -> Value | None:
    indices = {index for _, index in counts}
    if len(indices) == 1 and set(counts.values()) == {1}:
        return sum(1 << (INDEX_BITS + rank) for rank, _ in counts) | indices.pop()
    return frozenset(counts.items()) or None


def _name_inputs(chunks: Iterable[Term]) -> str:
    """Names input chunks without saying how often each is counted."""
    return _describe(dict.fromkeys(chunks, 1), as_sum=False)


def _describe(counts: Mapping[Term, int], as_sum: bool = True) -> str:
    ranks_of = defaultdict(list)
    for (rank, index), times in counts.items():
        ranks_of[index, times].append(rank)
    parts = []
    for (index, times), ranks in sorted(ranks_of.items())[:_MAX_DESCRIBED_PARTS]:
        if len(ranks) == 1:
            text = f"input[{index}] of rank {ranks[0]}"
        elif as_sum:
            text = f"sum of input[{index}] over ranks {spans(ranks)}"
        else:
            text = f"input[{index}] of ranks {spans(ranks)}"
        factor = times if times.bit_length() < 64 else "very many"
        parts.append(text if times == 1 else f"{factor} x {text}")
    if len(ranks_of) > _MAX_DESCRIBED_PARTS:
        parts.append("...")
    return " + ".join(parts)
