"""Reads the algorithm JSON of SCCL (msccl-tools), and TACCL's, which extends it."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msl.backends.synthesizers.document import Node
from msl.backends.synthesizers.sends import Send, SendSchedule
from msl.diagnostics import MslError, warning
from msl.ir import values
from msl.ir.collectives import COLLECTIVES, INPUT, OUTPUT, Collective, Rooted, collective_called
from msl.ir.custom import Tabulated
from msl.ir.trace import UNSET
from msl.ir.values import Contents
from msl.support.units import MAX_BUFFER_CHUNKS, MAX_RANKS, MAX_TOTAL_CHUNKS

_MAX_LINKS = 32
"""Each of a pair's parallel links gets a channel, of which every runtime has this many."""


class _Undivided(NamedTuple):
    """The file's `collective`, in which each address still stands for `instance.chunks` of them."""

    inputs: list[list[int]]
    """For each rank, its addresses in order."""
    outputs: list[list[int]]
    ends: list[Contents]


def read_sccl(root: Node) -> SendSchedule:
    tag = root.optional("msccl_type") or root.member("sccl_type")
    if tag.value != "algorithm":
        raise tag.is_not('"algorithm"', "give the file that `msccl solve` or `taccl solve` writes")
    declared = root.member("collective")
    ranks = declared.member("nodes").integer(1, MAX_RANKS)
    undivided = _undivided(declared, ranks)
    stated = root.member("instance").member("chunks")
    parts = _parts(root.member("input_map"), undivided) or stated.integer(1, MAX_BUFFER_CHUNKS)
    listed = root.member("steps")
    steps = [[_send(s, ranks) for s in step.member("sends").items()] for step in listed.items()]
    mapped_parts, evidence = parts, "input_map"
    if (sent_parts := _parts_of_composed(steps, undivided)) > parts:
        parts, evidence = sent_parts, "the sends"
    warnings = []
    if parts != stated.integer(1):
        message = f"instance.chunks is {stated.value}, but is taken to be {parts} as in {evidence}"
        warnings.append(warning("inferred", message, stated.site)._replace(quotes_source=False))
    width = max(map(len, undivided.inputs + undivided.outputs)) * parts
    if width > MAX_BUFFER_CHUNKS or width * ranks > MAX_TOTAL_CHUNKS:
        raise declared.error(f"needs buffers of {width:,} chunks, which is too many", code="limit")
    _check_map(root.member("input_map"), _divided(undivided.inputs, mapped_parts))
    _check_map(root.member("output_map"), _divided(undivided.outputs, mapped_parts))
    name = root.optional("name")
    return SendSchedule(
        name=name.string() if name else "unnamed",
        collective=_collective(declared, undivided).replicated(parts),
        inputs=_divided(undivided.inputs, parts),
        outputs=_divided(undivided.outputs, parts),
        steps=steps,
        node=listed,
        chunk_name=lambda address: f"address {address}",
        gpus_per_node=_gpus_per_node(root.optional("topology"), ranks),
        warnings=tuple(warnings),
    )


def _undivided(declared: Node, ranks: int) -> _Undivided:
    """A rank's buffer has its addresses in order. The chunks that share an address are summed."""
    inputs: list[set[int]] = [set() for _ in range(ranks)]
    sources: list[dict[int, list[int]]] = [defaultdict(list) for _ in range(ranks)]
    for chunk in declared.member("chunks").items():
        address = chunk.member("addr").integer()
        pre, post = (
            {rank.integer(0, ranks - 1) for rank in chunk.member(key).items()}
            for key in ("pre", "post")
        )
        if len(pre) != 1:
            words = f"starts on {len(pre)} ranks, but each input of a call belongs to exactly one"
            raise chunk.error(words, code="unsupported")
        if address in inputs[source := pre.pop()]:
            raise chunk.error(
                f"starts at address {address} of rank {source}, as another chunk does"
            )
        inputs[source].add(address)
        for rank in post:
            sources[rank][address].append(source)
    if not any(sources):
        raise declared.error("has no chunk that must end on a rank")
    index = [{address: n for n, address in enumerate(sorted(row))} for row in inputs]
    ends = [
        [
            values.sum_of((rank, index[rank][address]) for rank in row[address])
            for address in sorted(row)
        ]
        for row in sources
    ]
    return _Undivided(list(map(sorted, inputs)), list(map(sorted, sources)), ends)


def _parts(input_map: Node, undivided: _Undivided) -> int | None:
    """Into how many parts `input_map` cuts each address; None if it does not cut them evenly."""
    listed = sum(len(addresses.items()) for addresses in input_map.members().values())
    parts, rest = divmod(listed, sum(map(len, undivided.inputs)))
    return None if rest else parts


def _parts_of_composed(steps: list[list[Send]], undivided: _Undivided) -> int:
    """The addresses that an allreduce sends; 0 for any other collective.

    `msccl compose allreduce` declares fewer than the reduce-scatter and allgather that it joins.
    """
    if any(row != [0] for row in undivided.inputs + undivided.outputs):
        return 0
    addresses = {send.address for step in steps for send in step}
    return len(addresses) if addresses == set(range(len(addresses))) else 0


def _divided(table: list[list[int]], parts: int) -> list[list[int]]:
    return [[address * parts + part for address in row for part in range(parts)] for row in table]


def _check_map(listed: Node, expected: list[list[int]]) -> None:
    """The maps repeat what `collective` says, so a difference leaves the meaning open."""
    members = listed.members()
    for rank, addresses in enumerate(expected):
        member = members.pop(str(rank), None)
        if sorted(item.integer() for item in (member.items() if member else [])) != addresses:
            raise (member or listed).error(
                f"gives rank {rank} other addresses than `collective` does"
            )
    for member in members.values():
        raise member.error(f"is for none of the {len(expected)} ranks")


def _collective(declared: Node, undivided: _Undivided) -> Collective:
    """The standard collective with these inputs and outputs, or else a custom one."""
    matches = [each for each in _candidates(undivided) if _agrees(each, undivided)]
    name = declared.optional("name")
    claimed = collective_called(name.string().partition("(")[0]) if name else None
    if name and claimed:
        if named := [each for each in matches if isinstance(each, claimed)]:
            return named[0]
        actual = matches[0].name if matches else "no standard collective"
        raise name.error(f"says {claimed.name}, but the chunks' pre and post describe {actual}")
    starts = [values.inputs(rank, 0, len(row)) for rank, row in enumerate(undivided.inputs)]
    return matches[0] if matches else Tabulated(starts, undivided.ends, inplace=False)


def _candidates(undivided: _Undivided) -> Iterator[Collective]:
    ranks = len(undivided.inputs)
    sizes = [len(row) for row in undivided.inputs + undivided.outputs]
    width = max(sizes)
    # A rooted collective has one buffer on the root alone.
    holders = (
        [r for r, row in enumerate(table) if row] for table in (undivided.inputs, undivided.outputs)
    )
    root = min(filter(None, holders), key=len)[0]
    for chunks in dict.fromkeys([min(filter(None, sizes)), max(1, width // ranks)]):
        for kind in COLLECTIVES.values():
            with suppress(MslError):  # over a limit, and so larger than the file's own
                yield (
                    kind(ranks, chunks, root=root)
                    if issubclass(kind, Rooted)
                    else kind(ranks, chunks)
                )


def _agrees(collective: Collective, undivided: _Undivided) -> bool:
    def size(rank: int, buffer: int) -> int:
        return collective.size(rank, buffer) if collective.provides(rank, buffer) else 0

    return all(
        (size(rank, INPUT), size(rank, OUTPUT)) == (len(undivided.inputs[rank]), len(ends))
        and (not ends or collective.ends_with(rank) == ends)
        for rank, ends in enumerate(undivided.ends)
    )


def _send(node: Node, ranks: int) -> Send:
    """SCCL writes three fields. TACCL adds the time, the link, and whether the send reduces."""
    fields = node.items()
    if not 3 <= len(fields) <= 6:
        raise node.is_not("[address, source, destination], with up to three more fields")
    source, destination = (field.integer(0, ranks - 1) for field in fields[1:3])
    link = fields[4].integer() if len(fields) > 4 and fields[4].value is not None else 0
    reduces = None
    if len(fields) == 6:
        operation = fields[5].value
        if operation not in (None, "rrc"):
            raise fields[5].is_not('"rrc" or null')
        reduces = operation == "rrc"
    if source == destination and reduces:  # a copy onto itself is only idle
        raise node.error(f"adds what rank {source} holds to itself")
    channel = link % _MAX_LINKS if link else UNSET
    return Send(fields[0].integer(), source, destination, node, reduces, channel)


def _gpus_per_node(topology: Node | None, ranks: int) -> int | None:
    """TACCL's topology is several copies of one node."""
    gpus = topology and topology.optional("ngpus_per_node")
    return gpus.integer(1) if gpus and ranks % gpus.integer(1) == 0 else None
