"""A communicator: its channels, and how it cuts a call into chunks for them."""

from collections.abc import Iterator, Mapping
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np

from msl.diagnostics import ArgumentError
from msl.nccl.graphs import NcclChannel, floor_log2, joined_ring, joined_tree
from msl.nccl.machine import Machine
from msl.nccl.settings import MAX_CHANNELS, Settings, read_settings
from msl.nccl.tuning import MODELLED, Candidate, candidates

_WARP = 32
_SLOW_RING_SPEED = 12
"""The GB/s up to which a Simple ring gets half the threads."""
_STEPS = 8
"""The number of slots in a connection's buffer."""


class LaunchConfig(NamedTuple):
    """NCCL's choices for one call, which runs `threads` threads on each of its first `channels`."""

    algorithm: str
    protocol: str
    channels: int
    threads: int
    time_us: float


class ElementRange(NamedTuple):
    """A range of a call's elements that one channel handles as a unit.

    In a ring allreduce, its sum is completed at position `last` of the channel's ring.
    """

    start: int
    stop: int
    channel: int
    last: int = 0


class Communicator:
    """An NCCL communicator on a machine, with the settings of its environment.

    In its methods, `collective` is one of `MODELLED`, and `size` is in bytes, counted as nccl-tests
    counts them.
    """

    def __init__(self, machine: Machine, env: Mapping[str, object] | None = None) -> None:
        self.machine = machine
        self.env = {**dict(machine.logged_settings), **(env or {})}
        try:
            self.settings = read_settings(self.env, machine.switch_algorithms)
        except ArgumentError as error:
            logged = [name for name, _ in machine.logged_settings if name not in (env or {})]
            raise _traced_to_the_log(error, logged) from None
        self.channel_count = len(_channel_numbers(machine, self.settings))

    @cached_property
    def channels(self) -> list[NcclChannel]:
        return _build_channels(self.machine, self.settings)

    @cached_property
    def candidates(self) -> dict[str, list[Candidate]]:
        machine, settings, count = self.machine, self.settings, self.channel_count
        return {name: candidates(machine, settings, name, count) for name in MODELLED}

    def fastest(self, collective: str, size: int) -> Candidate:
        return min(self.candidates[collective], key=lambda candidate: candidate.time_us(size))

    def launch_config(self, collective: str, size: int) -> LaunchConfig:
        """The fastest candidate, with fewer channels and then fewer threads for a small call."""
        best = self.fastest(collective, size)
        channels = self.channel_count
        threads, threshold = self._threads(best)
        while size < channels * threads * threshold:
            if channels > 1:
                channels -= 1
            elif threads % 128 == 0:
                threads //= 2
            else:
                break
        if best.protocol == "Simple":  # warps that only synchronize
            threads += _WARP if best.algorithm == "Ring" else 4 * _WARP
        threads = max(threads, 3 * _WARP)
        return LaunchConfig(best.algorithm, best.protocol, channels, threads, best.time_us(size))

    def _threads(self, chosen: Candidate) -> tuple[int, int]:
        """The maximum threads in a channel, and the minimum bytes that are worth a thread."""
        machine, is_ring = self.machine, chosen.algorithm == "Ring"
        if chosen.protocol == "LL":
            return 512, 8 * (machine.ranks if is_ring else 1)
        if chosen.protocol == "LL128":
            return 640, 8
        is_slow = machine.ring_graph.speedintra * machine.search_channels <= _SLOW_RING_SPEED
        return (256 if is_ring and is_slow else 512), 64


def _channel_numbers(machine: Machine, settings: Settings) -> list[int]:
    """For each of the communicator's channels, the distinct channel that it repeats."""
    numbers = list(range(len(machine.logged_channels)))
    if not numbers:
        numbers = list(range(min(MAX_CHANNELS, 2 * machine.search_channels)))
        is_fast = machine.cc == 90 and machine.nodes > 1 and machine.ring_graph.speedintra > 45
        if is_fast and 2 * len(numbers) <= MAX_CHANNELS:
            numbers *= 2
    numbers = numbers[: settings.max_channels]
    return [numbers[c % len(numbers)] for c in range(max(len(numbers), settings.min_channels))]


def _build_channels(machine: Machine, settings: Settings) -> list[NcclChannel]:
    graphs = machine.graphs * (machine.nodes // len(machine.graphs))
    nodes = list(zip(machine.node_ranks, graphs, strict=True))

    @cache
    def distinct(number: int) -> NcclChannel:
        if machine.logged_channels:
            return machine.logged_channels[number]
        second, search = divmod(number, machine.search_channels)
        rings = [[ranks[gpu] for gpu in node.ring.orderings[search]] for ranks, node in nodes]
        chains = [[ranks[gpu] for gpu in node.tree.orderings[search]] for ranks, node in nodes]
        patterns = [node.tree.pattern for node in graphs]
        return NcclChannel(joined_ring(rings), joined_tree(chains, patterns, bool(second)))

    return [distinct(number) for number in _channel_numbers(machine, settings)]


def ring_chunks(
    communicator: Communicator,
    config: LaunchConfig,
    count: int,
    element_bytes: int,
    per_channel: int,
) -> Iterator[ElementRange]:
    """The chunks into which a ring cuts `count` elements.

    `per_channel` is the chunks of one channel in each loop: the number of ranks for an allreduce,
    and 1 for one block of a reduce-scatter.
    """
    largest = _step_bytes(communicator, config.protocol) // element_bytes
    is_simple = config.protocol == "Simple"
    slots = config.channels * per_channel
    if is_simple:
        largest *= 4
        granule = (config.threads - _WARP) * 8 // element_bytes
    elif config.protocol == "LL":
        granule = config.threads * (8 // element_bytes)
    else:
        granule = config.threads * (60 // element_bytes) // 2
    for loop in range(0, count, slots * largest):
        share = -(-(count - loop) // slots)
        if is_simple:
            size = _round_up(min(largest, share), granule)
        elif config.protocol == "LL" and per_channel == 1 and count - loop < slots * largest:
            size = _round_up(share, granule)
        else:
            size = min(largest, _round_up(share, granule))
        # Rounding up can overrun a loop of an odd buffer size; the next loop then writes last.
        end = min(count, loop + slots * largest)
        for slot, start in enumerate(range(loop, end, size)):
            if is_simple:
                channel, last = divmod(slot, per_channel)
            else:
                last, channel = divmod(slot, config.channels)
            yield ElementRange(start, min(start + size, end), channel, last)


def tree_chunks(
    communicator: Communicator, config: LaunchConfig, count: int, element_bytes: int
) -> Iterator[ElementRange]:
    """The chunks into which a tree cuts `count` elements; the channels take them in turn."""
    if config.protocol == "LL":
        size = _step_bytes(communicator, "LL") // element_bytes
        granule = config.threads * (8 // element_bytes)
    elif config.protocol == "LL128":
        step = _shrunk_step(communicator, config, count * element_bytes)
        size = step * 15 // (16 * element_bytes)
        granule = config.threads * (60 // element_bytes) // 8
    else:
        size = _shrunk_step(communicator, config, count * element_bytes) // element_bytes
        granule = (config.threads - 2 * _WARP) * 8 * (8 // element_bytes)
    if config.channels * size > count > 0:
        size = _round_up(-(-count // config.channels), granule)
    for index, start in enumerate(range(0, count, size)):
        yield ElementRange(start, min(start + size, count), index % config.channels)


def _round_up(number: int, granule: int) -> int:
    return -(-number // granule) * granule


def _step_bytes(communicator: Communicator, protocol: str) -> int:
    """A slot's bytes, less the protocol's flags."""
    slot = communicator.settings.buffer_bytes[protocol] // _STEPS
    return {"LL": slot // 2, "LL128": slot * 15 // 16, "Simple": slot}[protocol]


def _shrunk_step(communicator: Communicator, config: LaunchConfig, size: int) -> int:
    """The bytes of a tree's step, which NCCL halves until there are enough to fill its pipeline."""
    machine = communicator.machine
    stages: list[tuple[float, int]]
    if config.protocol == "Simple":
        depth = machine.tree_depth
        stages = [(8 * depth, 131072), (4 * depth, 65536), (depth, 32768)]
    else:  # in single precision, as a last bit here can change the chunk size
        per_node = np.float32(machine.ranks / machine.nodes)
        steps = np.float32(1 + floor_log2(machine.nodes) + 0.1 * float(per_node))
        stages = [
            (float(steps * np.float32(factor) / per_node), min_step)
            for factor, min_step in ((64, 131072), (16, 32768))
        ]
    step = communicator.settings.buffer_bytes[config.protocol] // _STEPS
    for wanted, min_step in stages:
        while size // (config.channels * step) < wanted and step > min_step:
            step //= 2
    return step


def _traced_to_the_log(error: ArgumentError, logged: list[str]) -> ArgumentError:
    """`error`, saying so if the setting that it refuses is one of those that the log reported."""
    refusal = error.diagnostics[0]
    advice = [
        f'the log reports that setting; env={{"{name}": ...}} replaces it, and "" unsets it'
        for name in logged
        if refusal.message.startswith(f"{name} ")
    ]
    return ArgumentError(refusal._replace(details=(*refusal.details, *advice)))
