"""Checks one compile of a library algorithm against its docstring: hops, data sent and errors."""

import inspect
import random
from collections import Counter, defaultdict
from collections.abc import Iterable
from fractions import Fraction
from itertools import product
from types import SimpleNamespace
from typing import NamedTuple

from msl import Compiled, MslError, Program, compile_program
from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.compiler.scheduler import schedule_trace
from msl.backends.msccl.targets import (
    MAX_COUNT,
    MAX_ELEMENTS,
    MAX_PEERS_PER_CHANNEL,
    TARGETS,
    MscclTarget,
)
from msl.backends.msccl.xml.writer import to_xml
from msl.ir.collectives import AllToAll, Gather, Scatter, SendRecv
from msl.ir.trace import PROTOCOLS, Trace
from msl.lang.program import trace_of
from msl.library.names import library_algorithm
from tools.oracle.costs import COSTS, ONLY_ON
from tools.oracle.metrics import Metrics, measure
from tools.oracle.xml_interpreter import Expected, explain

RANK_COUNTS = (*range(2, 18), 32)
INSTANCES = 1, 2, 3, 4, 8
_MAX_INTERPRETED_STEPS = 400


class Combination(NamedTuple):
    """One library algorithm with its arguments, and the target to compile it for."""

    name: str
    size: tuple[int, ...]  # The ranks, or the nodes and the GPUs of each.
    instances: int = 1
    protocol: str = "Simple"
    inplace: bool = False
    target: str = "msccl"

    def program(self) -> Program:
        options = {"instances": self.instances, "protocol": self.protocol, "inplace": self.inplace}
        program = library_algorithm(self.name)(*self.size, **options)
        assert program is not None
        return program

    def __str__(self) -> str:
        flags = ["ranks"] if len(self.size) == 1 else ["nodes", "gpus-per-node"]
        size = " ".join(f"--{flag} {value}" for flag, value in zip(flags, self.size, strict=True))
        return (
            f"mslc compile {self.name} {size} --instances {self.instances} "
            f"--protocol {self.protocol} --{'' if self.inplace else 'no-'}inplace "
            f"--target {self.target}"
        )


def sizes(name: str, rank_counts: Iterable[int]) -> list[tuple[int, ...]]:
    """Each rank count, or for an algorithm that takes nodes, each way to split it into nodes."""
    if "gpus_per_node" not in inspect.signature(library_algorithm(name)).parameters:
        return [(ranks,) for ranks in rank_counts]
    return [(m, n // m) for n in rank_counts for m in range(1, n + 1) if n % m == 0]


def cases(
    name: str,
    rank_counts: Iterable[int] = RANK_COUNTS,
    instances: Iterable[int] = INSTANCES,
    targets: Iterable[str] = tuple(TARGETS),
    sample: int | None = None,
    seed: int = 0,
) -> list[Combination]:
    """Every combination for one algorithm, or a `sample` of them that depends on `seed` alone."""
    choices = product(sizes(name, rank_counts), instances, PROTOCOLS, (False, True), targets)
    every = [Combination(name, *choice) for choice in choices]
    if sample is None:
        return every
    return sorted(random.Random(f"{name} {seed}").sample(every, min(sample, len(every))))


def check(case: Combination) -> str:
    """Returns the outcome in a few words. Raises AssertionError if it contradicts the docstring."""
    assert case.name in COSTS, "tools/oracle/costs.py has no formula for this algorithm"
    try:
        program = case.program()
    except MslError as error:
        raise AssertionError(f"every size must be served, but this one is not: {error}") from error
    is_served = case.target in ONLY_ON.get(case.name, TARGETS)
    try:
        compiled = compile_program(program, target=case.target)
    except MslError as error:
        if error.code == "unsupported" and not is_served:
            return "rejected: a target without this call"
        limit = exceeded_limit(trace_of(program), TARGETS[case.target])
        assert error.code == "limit" and limit, (
            f"rejected, but no hard limit is shown to be in the way: {error}"
        )
        return f"rejected: over the target's {limit}"
    assert is_served, "accepted, though the docstring excludes this target"
    return _check_file(case, program, compiled)


def _check_file(case: Combination, program: Program, compiled: Compiled) -> str:
    hops, sent = COSTS[case.name](*case.size)
    metrics = measure(compiled.xml)
    is_called = all(warning.code != "never-selected" for warning in compiled.warnings)
    if is_called and metrics.steps <= _MAX_INTERPRETED_STEPS:
        found = explain(compiled.xml, case.target, runs=1, expected=_expected(program, compiled))
        assert not found, f"the interpreter found {found[0]}"
    # Not nchunksperloop, which for gather and scatter is one block on some targets only.
    share = Fraction(max(metrics.chunks_sent), program.collective.largest_buffer * case.instances)
    assert share == sent, f"the busiest rank sends {share} of the buffer, not {sent}"
    if metrics.chain_hops == hops:
        return "as the docstring says"
    problem = f"the longest chain has {metrics.chain_hops} hops, not {hops}"
    trace, roomy = trace_of(program), _with_room(case)
    # Out of place, a range that is part input and part sum is two messages. The data's chain can
    # then be shorter than that of the rounds, which only the order of a threadblock's steps shows.
    own = data_hops(trace)
    assert own == hops or (own < hops and not case.inplace), f"{problem}; the data's own has {own}"
    assert roomy.chain_hops == hops, f"{problem}, and {roomy.chain_hops} without any limit"
    if metrics.chain_hops < hops:
        assert case.instances > 1, problem
        assert metrics.chain_hops >= data_hops(trace, whole_messages=False), problem
        return "data as the docstring says, but messages cut for instances shorten the chain"
    take_turns = metrics.channels < case.instances
    is_shared = take_turns or metrics.threadblocks < roomy.threadblocks * case.instances
    assert is_shared, f"{problem}, unshared"
    return "data as the docstring says, but shared threadblocks lengthen the chain"


def _expected(program: Program, compiled: Compiled) -> Expected | None:
    """The result, for the interpreter, of a file that does not name its collective."""
    if 'coll="custom"' not in compiled.xml:
        return None
    collective = program.collective.replicated(program.instances)
    block, ranks = collective.chunk_factor, range(collective.ranks)
    # In a custom call out of place, a lone block comes first in its buffer.
    own = [rank * block if collective.inplace else 0 for rank in ranks]
    # Each entry is a block's destination rank and index, and then its source rank and index.
    if isinstance(collective, SendRecv):
        starts = [(dst, 0, src, 0) for src, dst in collective.pairs]
    elif isinstance(collective, Gather):
        starts = [(collective.root, src * block, src, own[src]) for src in ranks]
    elif isinstance(collective, Scatter):
        starts = [(dst, own[dst], collective.root, dst * block) for dst in ranks]
    else:
        assert isinstance(collective, AllToAll), f"{collective.name} was written as custom"
        starts = [(dst, src * block, src, dst * block) for dst in ranks for src in ranks]
    return {
        (dst, at + i): [(src, origin + i)] for dst, at, src, origin in starts for i in range(block)
    }


def _with_room(case: Combination) -> Metrics:
    """The metrics of one instance, on the same runtime but without its tighter limits."""
    roomy = TARGETS[case.target].replace(
        max_steps=256, max_threadblocks=1024, awaitable_threadblocks=128
    )
    trace = trace_of(case._replace(instances=1).program())
    return measure(to_xml(schedule_trace(trace, Request(roomy))[0]))


def data_hops(trace: Trace, whole_messages: bool = True) -> int:
    """The length of the longest chain of messages, each carrying what the one before delivered.

    Without `whole_messages`, a chunk does not wait for the others that are sent with it.
    """
    depth: defaultdict[tuple[int, int, int], int] = defaultdict(int)
    moves = trace.moves
    for row in zip(*(column.tolist() for column in vars(moves).values()), strict=True):
        move = SimpleNamespace(**dict(zip(vars(moves), row, strict=True)))
        chunks = range(move.count)
        read = [depth[move.src_rank, move.src_buffer, move.src_offset + i] for i in chunks]
        if move.src_rank != move.dst_rank:
            read = [max(read) + 1] * move.count if whole_messages else [hops + 1 for hops in read]
        for i in chunks:
            base = (
                depth[move.dst_rank, move.base_buffer, move.base_offset + i] if move.reduces else 0
            )
            depth[move.dst_rank, move.dst_buffer, move.dst_offset + i] = max(read[i], base)
    return max(depth.values(), default=0)


def exceeded_limit(trace: Trace, target: MscclTarget) -> str | None:
    """The limit, if any, that no schedule of these transfers could meet; counted afresh.

    Instances can share connections, and a threadblock serves one each way. Each transfer is a step
    at both ends, though one step can receive and send where the runtime fuses them.
    """
    moves, instances = trace.moves, trace.instances
    steps: Counter[tuple[int, str]] = Counter()
    peers: defaultdict[tuple[int, str], set[int]] = defaultdict(set)
    columns = moves.src_rank.tolist(), moves.dst_rank.tolist(), moves.count.tolist()
    for src, dst, count in zip(*columns, strict=True):
        if src != dst:
            for end, peer in ((src, "send"), dst), ((dst, "receive"), src):
                steps[end] += -(-count // MAX_COUNT)
                peers[end].add(peer)
    peak_peers = max(map(len, peers.values()), default=0)
    by_rank = [(steps[rank, "send"], steps[rank, "receive"]) for rank, _ in peers]
    peak_steps = instances * max(
        (max(both) if target.runs_fused_steps else sum(both) for both in by_rank), default=0
    )
    needs = {
        "channels": (-(-peak_peers // MAX_PEERS_PER_CHANNEL), target.channels),
        "threadblocks": (peak_peers, target.max_threadblocks),
        "steps": (peak_steps, target.max_threadblocks * target.max_steps),
        "XML elements": (peak_steps + peak_peers, MAX_ELEMENTS - 1 - trace.collective.ranks),
    }
    return next((name for name, (need, limit) in needs.items() if need > limit), None)
