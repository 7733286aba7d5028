"""Metrics for comparing compilers, taken from the MSCCL XML text that they write."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from graphlib import TopologicalSorter
from xml.etree import ElementTree

from tools.oracle.xml_loader import RECEIVES, SENDS

Step = tuple[int, int, int]  # Rank, threadblock and position.


@dataclass(frozen=True)
class Metrics:
    """The size of one file, and the lengths of its critical paths."""

    steps: int  # Over all ranks, nops included.
    max_steps_per_threadblock: int
    threadblocks: int  # Over all ranks.
    max_threadblocks_per_rank: int
    channels: int  # Those that carry a message, whatever nchannels says.
    waits: int
    chain_steps: int  # The longest path of program order, waits and messages; nops are free.
    chain_hops: int  # The maximum number of messages on such a path.
    chunks_sent: tuple[int, ...]  # By rank.
    step_types: Counter[str]
    nchunksperloop: int


def measure(xml_text: str) -> Metrics:
    """Measure a file. One whose steps wait in a circle raises graphlib.CycleError."""
    # A general XML parser, as other compilers' files need not load anywhere to be measured.
    algo = ElementTree.fromstring(xml_text)
    types: dict[Step, str] = {}
    predecessors: dict[Step, list[Step]] = {}
    sends, receives = defaultdict(list), defaultdict(list)
    chunks_sent = [0] * int(algo.attrib["ngpus"])
    waits = 0
    for gpu in algo.iter("gpu"):
        rank = int(gpu.attrib["id"])
        for block in gpu.iter("tb"):
            block_id, send, recv, channel = (
                int(block.attrib[name]) for name in ("id", "send", "recv", "chan")
            )
            for position, element in enumerate(block.iter("step")):
                step = (rank, block_id, position)
                types[step] = element.attrib["type"]
                predecessors[step] = [(rank, block_id, position - 1)] if position else []
                depid, deps, count = (int(element.attrib[n]) for n in ("depid", "deps", "cnt"))
                if depid >= 0:
                    waits += 1
                    predecessors[step].append((rank, depid, deps))
                if count and types[step] in SENDS:
                    sends[rank, send, channel].append(step)
                    chunks_sent[rank] += count
                if count and types[step] in RECEIVES:
                    receives[recv, rank, channel].append(step)
    for connection, senders in sends.items():
        for sender, receiver in zip(senders, receives[connection], strict=False):
            predecessors[receiver].append(sender)

    chain_steps, chain_hops = _longest_chains(types, predecessors)
    blocks_per_rank = [len(gpu.findall("tb")) for gpu in algo.iter("gpu")]
    return Metrics(
        steps=len(types),
        max_steps_per_threadblock=max((position + 1 for _, _, position in types), default=0),
        threadblocks=sum(blocks_per_rank),
        max_threadblocks_per_rank=max(blocks_per_rank, default=0),
        channels=len({channel for _, _, channel in sends}),
        waits=waits,
        chain_steps=chain_steps,
        chain_hops=chain_hops,
        chunks_sent=tuple(chunks_sent),
        step_types=Counter(types.values()),
        nchunksperloop=int(algo.attrib["nchunksperloop"]),
    )


def _longest_chains(
    types: dict[Step, str], predecessors: dict[Step, list[Step]]
) -> tuple[int, int]:
    steps: dict[Step, int] = {}
    hops: dict[Step, int] = {}
    for step in TopologicalSorter(predecessors).static_order():
        before = predecessors.get(step, [])
        cost = int(types.get(step, "nop") != "nop")
        steps[step] = cost + max((steps[other] for other in before), default=0)
        # Only a message links steps of different ranks.
        hops[step] = max((hops[other] + (other[0] != step[0]) for other in before), default=0)
    return max(steps.values(), default=0), max(hops.values(), default=0)
