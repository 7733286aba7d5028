"""A communicator: its channels, and how it cuts a call into chunks for them."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from msl.nccl.graphs import Channel, floor_log2, joined_ring, joined_tree
from msl.nccl.machine import Machine
from msl.nccl.settings import MAX_CHANNELS, Settings, read_settings
from msl.nccl.tuning import MODELLED, Candidate, candidates


def channel_numbers(machine: Machine, settings: Settings) -> list[int]:
    """For each of the communicator's channels, the distinct channel that it repeats."""
    numbers = list(range(len(machine.logged_channels)))
    if not numbers:
        numbers = list(range(min(MAX_CHANNELS, 2 * machine.search_channels)))
        is_fast = machine.cc == 90 and machine.nodes > 1 and machine.ring_graph.speedintra > 45
        if is_fast and 2 * len(numbers) <= MAX_CHANNELS:
            numbers *= 2
    numbers = numbers[: settings.max_channels]
    return [numbers[c % len(numbers)] for c in range(max(len(numbers), settings.min_channels))]


def build_channels(machine: Machine, settings: Settings) -> list[Channel]:
    graphs = machine.graphs * (machine.nodes // len(machine.graphs))
    nodes = list(zip(machine.node_ranks, graphs, strict=True))

    @cache
    def distinct(number: int) -> Channel:
        if machine.logged_channels:
            return machine.logged_channels[number]
        second, search = divmod(number, machine.search_channels)
        rings = [[ranks[gpu] for gpu in node.ring.orderings[search]] for ranks, node in nodes]
        chains = [[ranks[gpu] for gpu in node.tree.orderings[search]] for ranks, node in nodes]
        patterns = [node.tree.pattern for node in graphs]
        return Channel(joined_ring(rings), joined_tree(chains, patterns, bool(second)))

    return [distinct(number) for number in channel_numbers(machine, settings)]


WARP = 32
_SLOW_RING = 12
"""GB/s up to which a Simple ring gets half the threads."""


class Plan(NamedTuple):
    """How one call runs: on the first `channels` channels, each with `threads` threads."""

    algorithm: str
    protocol: str
    channels: int
    threads: int
    time_us: float


class Communicator:
    """`collective` is one of `MODELLED`, and `size` is in bytes, as nccl-tests prints it."""

    def __init__(self, machine: Machine, env: Mapping[str, object] | None = None) -> None:
        self.machine = machine
        self.env = {**dict(machine.logged_settings), **(env or {})}
        self.settings = read_settings(self.env, machine.switch_algorithms)
        self.channel_count = len(channel_numbers(machine, self.settings))

    @cached_property
    def channels(self) -> list[Channel]:
        return build_channels(self.machine, self.settings)

    @cached_property
    def candidates(self) -> dict[str, list[Candidate]]:
        machine, settings, count = self.machine, self.settings, self.channel_count
        return {name: candidates(machine, settings, name, count) for name in MODELLED}

    def fastest(self, collective: str, size: int) -> Candidate:
        return min(self.candidates[collective], key=lambda candidate: candidate.time_us(size))

    def plan(self, collective: str, size: int) -> Plan:
        best = self.fastest(collective, size)
        channels, (threads, threshold) = self.channel_count, self._threads(best)
        while size < channels * threads * threshold:
            if channels > 1:
                channels -= 1
            elif threads % 128 == 0:
                threads //= 2
            else:
                break
        if best.protocol == "Simple":  # warps that only synchronize
            threads += WARP if best.algorithm == "Ring" else 4 * WARP
        threads = max(threads, 3 * WARP)
        return Plan(best.algorithm, best.protocol, channels, threads, best.time_us(size))

    def _threads(self, chosen: Candidate) -> tuple[int, int]:
        """The most threads in a channel, and the bytes that are worth a thread."""
        machine, is_ring = self.machine, chosen.algorithm == "Ring"
        if chosen.protocol == "LL":
            return 512, 8 * (machine.ranks if is_ring else 1)
        if chosen.protocol == "LL128":
            return 640, 8
        is_slow = machine.ring_graph.speedintra * machine.search_channels <= _SLOW_RING
        return (256 if is_ring and is_slow else 512), 64


_STEPS = 8
"""Slots in a connection's buffer."""


class Chunk(NamedTuple):
    """In a ring allreduce, the sum ends at place `last` of the channel's ring."""

    start: int
    stop: int
    channel: int
    last: int = 0


def ring_chunks(
    communicator: Communicator, plan: Plan, count: int, element_bytes: int, per_channel: int
) -> Iterator[Chunk]:
    """`per_channel` is the number of ranks for an allreduce, and 1 for a reduce-scatter's block."""
    largest = _step_bytes(communicator, plan.protocol) // element_bytes
    is_simple, slots = plan.protocol == "Simple", plan.channels * per_channel
    if is_simple:
        largest, granule = 4 * largest, (plan.threads - WARP) * 8 // element_bytes
    elif plan.protocol == "LL":
        granule = plan.threads * (8 // element_bytes)
    else:
        granule = plan.threads * (60 // element_bytes) // 2
    for loop in range(0, count, slots * largest):
        share = -(-(count - loop) // slots)
        if is_simple:
            size = _round_up(min(largest, share), granule)
        elif plan.protocol == "LL" and per_channel == 1 and count - loop < slots * largest:
            size = _round_up(share, granule)
        else:
            size = min(largest, _round_up(share, granule))
        # Rounding up can overrun a loop of an odd buffer size; the next loop then writes last.
        end = min(count, loop + slots * largest)
        for slot, start in enumerate(range(loop, end, size)):
            if is_simple:
                channel, last = divmod(slot, per_channel)
            else:
                last, channel = divmod(slot, plan.channels)
            yield Chunk(start, min(start + size, end), channel, last)


def tree_chunks(
    communicator: Communicator, plan: Plan, count: int, element_bytes: int
) -> Iterator[Chunk]:
    if plan.protocol == "LL":
        size = _step_bytes(communicator, "LL") // element_bytes
        granule = plan.threads * (8 // element_bytes)
    elif plan.protocol == "LL128":
        step = _shrunk_step(communicator, plan, count * element_bytes)
        size = step * 15 // (16 * element_bytes)
        granule = plan.threads * (60 // element_bytes) // 8
    else:
        size = _shrunk_step(communicator, plan, count * element_bytes) // element_bytes
        granule = (plan.threads - 2 * WARP) * 8 * (8 // element_bytes)
    if plan.channels * size > count > 0:
        size = _round_up(-(-count // plan.channels), granule)
    for index, start in enumerate(range(0, count, size)):
        yield Chunk(start, min(start + size, count), index % plan.channels)


def _round_up(number: int, granule: int) -> int:
    return -(-number // granule) * granule


def _step_bytes(communicator: Communicator, protocol: str) -> int:
    """A slot's bytes, less the protocol's flags."""
    slot = communicator.settings.buffer_bytes[protocol] // _STEPS
    return {"LL": slot // 2, "LL128": slot * 15 // 16, "Simple": slot}[protocol]


def _shrunk_step(communicator: Communicator, plan: Plan, size: int) -> int:
    """A tree halves its step until there are enough steps to fill its pipeline."""
    machine = communicator.machine
    stages: list[tuple[float, int]]
    if plan.protocol == "Simple":
        depth = machine.tree_depth
        stages = [(8 * depth, 131072), (4 * depth, 65536), (depth, 32768)]
    else:  # in single precision, as a last bit here can change the chunk size
        per_node = np.float32(machine.ranks / machine.nodes)
        steps = np.float32(1 + floor_log2(machine.nodes) + 0.1 * float(per_node))
        stages = [
            (float(steps * np.float32(factor) / per_node), least)
            for factor, least in ((64, 131072), (16, 32768))
        ]
    step = communicator.settings.buffer_bytes[plan.protocol] // _STEPS
    for wanted, least in stages:
        while size // (plan.channels * step) < wanted and step > least:
            step //= 2
    return step
