"""Holds one compile of a library algorithm to its docstring: hops, data sent and refusals."""

import inspect
import random
from collections import Counter, defaultdict
from dataclasses import replace
from fractions import Fraction
from importlib import import_module
from itertools import product
from pathlib import Path
from typing import NamedTuple

from msl import MslError, compile_program
from msl.backends.msccl.compiler.header import Request
from msl.backends.msccl.compiler.scheduler import schedule_trace
from msl.backends.msccl.targets import MAX_COUNT, MAX_ELEMENTS, MAX_PEERS_PER_CHANNEL, TARGETS
from msl.backends.msccl.xml.writer import to_xml
from msl.ir.trace import PROTOCOLS
from msl.lang.program import trace_of
from msl.library.names import library_algorithm
from tools.oracle.metrics import measure
from tools.oracle.xml_interpreter import explain

RANK_COUNTS = (*range(2, 18), 32)
INSTANCES = 1, 2, 3, 4, 8
_MAX_INTERPRETED_STEPS = 400


def _table(name):
    files = sorted(Path(__file__).parent.glob("costs_*.py"))
    modules = [import_module(f"tools.oracle.{file.stem}") for file in files]
    return {key: value for module in modules for key, value in getattr(module, name, {}).items()}


COSTS, REFUSES, ONLY_ON = map(_table, ("COSTS", "REFUSES", "ONLY_ON"))


class Case(NamedTuple):
    name: str
    size: tuple[int, ...]  # The ranks, or the nodes and the GPUs of each.
    instances: int = 1
    protocol: str = "Simple"
    inplace: bool = False
    target: str = "msccl"

    def program(self):
        options = {"instances": self.instances, "protocol": self.protocol, "inplace": self.inplace}
        return library_algorithm(self.name)(*self.size, **options)

    def __str__(self):
        flags = ["ranks"] if len(self.size) == 1 else ["nodes", "gpus-per-node"]
        size = " ".join(f"--{flag} {value}" for flag, value in zip(flags, self.size, strict=True))
        return (
            f"mslc compile {self.name} {size} --instances {self.instances} "
            f"--protocol {self.protocol} --{'' if self.inplace else 'no-'}inplace "
            f"--target {self.target}"
        )


def sizes(name, rank_counts):
    if "gpus_per_node" not in inspect.signature(library_algorithm(name)).parameters:
        return [(ranks,) for ranks in rank_counts]
    return [(m, n // m) for n in rank_counts for m in range(1, n + 1) if n % m == 0]


def cases(
    name, rank_counts=RANK_COUNTS, instances=INSTANCES, targets=tuple(TARGETS), sample=None, seed=0
):
    """Every combination for one algorithm, or a `sample` of them that depends on `seed` alone."""
    choices = product(sizes(name, rank_counts), instances, PROTOCOLS, (False, True), targets)
    every = [Case(name, *choice) for choice in choices]
    if sample is None:
        return every
    return sorted(random.Random(f"{name} {seed}").sample(every, min(sample, len(every))))


def judge(case):
    """What became of `case`, in a few words. Raises AssertionError if that is not as promised."""
    assert case.name in COSTS, "no costs_*.py file has this algorithm"
    refuses = case.name in REFUSES and REFUSES[case.name](*case.size)
    try:
        program = case.program()
    except MslError as error:
        assert refuses, f"refused, which the docstring does not say: {error}"
        return "refused: a size that the method cannot serve"
    assert not refuses, "accepted, though the docstring refuses this size"
    is_served = case.target in ONLY_ON.get(case.name, TARGETS)
    try:
        compiled = compile_program(program, target=case.target)
    except MslError as error:
        if error.code == "unsupported" and not is_served:
            return "refused: a target without this call"
        limit = error.code == "limit" and exceeded_limit(trace_of(program), TARGETS[case.target])
        assert limit, f"refused, but no hard limit is shown to be in the way: {error}"
        return f"refused: over the target's {limit}"
    assert is_served, "accepted, though the docstring refuses this target"
    return _judge_file(case, program, compiled)


def _judge_file(case, program, compiled):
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
    assert data_hops(trace) == hops, f"{problem}; the data's own has {data_hops(trace)}"
    assert roomy.chain_hops == hops, f"{problem}, and {roomy.chain_hops} without any limit"
    if metrics.chain_hops < hops:
        assert case.instances > 1, problem
        assert metrics.chain_hops >= data_hops(trace, whole_messages=False), problem
        return "data as the docstring says, but messages cut for instances shorten the chain"
    assert metrics.threadblocks < roomy.threadblocks * case.instances, f"{problem}, unshared"
    return "data as the docstring says, but shared threadblocks lengthen the chain"


def _expected(program, compiled):
    """The result, for the interpreter, of a file that does not name its collective."""
    if 'coll="custom"' not in compiled.xml:
        return None
    collective = program.collective.replicated(program.instances)
    block, ranks = collective.chunk_factor, range(collective.ranks)
    # In a custom call out of place, a lone block comes first in its buffer.
    own = [rank * block * collective.inplace for rank in ranks]
    starts = {
        "alltoall": lambda: [(r, q * block, q, r * block) for r in ranks for q in ranks],
        "gather": lambda: [(collective.root, q * block, q, own[q]) for q in ranks],
        "scatter": lambda: [(r, own[r], collective.root, r * block) for r in ranks],
        "sendrecv": lambda: [(dst, 0, src, 0) for src, dst in collective.pairs],
    }[collective.name]()
    return {
        (dst, at + i): [(src, origin + i)] for dst, at, src, origin in starts for i in range(block)
    }


def _with_room(case):
    """The figures of one instance, on the same runtime but without its tighter limits."""
    roomy = replace(
        TARGETS[case.target], max_steps=256, max_threadblocks=1024, awaitable_threadblocks=128
    )
    trace = trace_of(case._replace(instances=1).program())
    return measure(to_xml(schedule_trace(trace, Request(roomy))[0]))


def data_hops(trace, whole_messages=True):
    """The most messages in a row that each carry something which the one before delivered.

    Without `whole_messages`, a chunk does not wait for the others that are sent with it.
    """
    depth, moves = defaultdict(int), trace.moves
    for row in zip(*(column.tolist() for column in vars(moves).values()), strict=True):
        move = type(moves)(*row)
        chunks = range(move.count)
        read = [depth[move.src_rank, move.src_buffer, move.src_offset + i] for i in chunks]
        if move.src_rank != move.dst_rank:
            read = [max(read) + 1] * move.count if whole_messages else [hops + 1 for hops in read]
        for i in chunks:
            base = depth[move.dst_rank, move.base_buffer, move.base_offset + i] * move.reduces
            depth[move.dst_rank, move.dst_buffer, move.dst_offset + i] = max(read[i], base)
    return max(depth.values(), default=0)


def exceeded_limit(trace, target):
    """The limit, if any, that no schedule of these transfers could meet; counted afresh.

    An instance has its own connections, and a threadblock serves one each way. Each transfer is a
    step at both ends, though one step can receive and send where the runtime fuses them.
    """
    moves, instances = trace.moves, trace.instances
    steps, peers = Counter(), defaultdict(set)
    columns = moves.src_rank.tolist(), moves.dst_rank.tolist(), moves.count.tolist()
    for src, dst, count in zip(*columns, strict=True):
        if src != dst:
            for end, peer in ((src, "send"), dst), ((dst, "receive"), src):
                steps[end] += -(-count // MAX_COUNT)
                peers[end].add(peer)
    most_peers = max(map(len, peers.values()), default=0)
    both = max if target.runs_fused_steps else sum
    most_steps = max((both((steps[r, "send"], steps[r, "receive"])) for r, _ in peers), default=0)
    needs = {
        "channels": (-(-most_peers // MAX_PEERS_PER_CHANNEL), target.channels),
        "threadblocks": (most_peers, target.max_threadblocks),
        "steps": (most_steps, target.max_threadblocks * target.max_steps),
        "XML elements": (most_steps + most_peers, MAX_ELEMENTS - 1 - trace.collective.ranks),
    }
    return next((name for name, (need, most) in needs.items() if need * instances > most), None)
